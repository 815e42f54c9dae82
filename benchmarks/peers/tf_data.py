"""tf.data, `tf.io.parse_example` and pyarrow in a process pool."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from benchmarks import in_memory, tfrecords
from benchmarks.data.columns import Column, make_arrow_schema
from benchmarks.peers.arrays import make_column
from benchmarks.peers.job import Job, run_in_pool
from benchmarks.peers.parquet import write_parquet
from benchmarks.workloads import WORKLOADS

_DTYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}

Parsed = list[dict[str, tf.Tensor]]


def convert(job: Job) -> None:
    run_in_pool(_convert_bundle, job, job.iter_bundles(can_split_files=False))


def read(job: Job) -> Iterator[pa.RecordBatch]:
    parse = _make_parser(job.workload_name)
    dataset = _make_dataset(job, job.files).map(parse, in_memory.CORES).prefetch(2)
    return map(_make_assembler(job.workload.columns), dataset)


def decode(job: Job, batches: Iterable[list[bytes]]) -> Iterator[pa.RecordBatch]:
    parse, assemble = _make_parser(job.workload_name), _make_assembler(job.workload.columns)
    return in_memory.decode_on_threads(
        lambda records: assemble(parse(tf.constant(records))), batches
    )


def _convert_bundle(job: Job, bundle: list[tfrecords.FileRange], stem: Path) -> None:
    if len(job.files) >= in_memory.CORES:  # The other workers keep the other cores busy.
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    parsed = map(_make_parser(job.workload_name), _make_dataset(job, bundle).prefetch(1))
    write_parquet(job, map(_make_assembler(job.workload.columns), parsed), stem)


def _make_dataset(job: Job, files: list[tfrecords.FileRange]) -> tf.data.Dataset:
    sample = next(tfrecords.read_batches(files, 1 << 18))
    batch_rows = job.workload.batch_bytes * len(sample) // sum(map(len, sample))
    compression = "GZIP" if job.workload.layout == "gzip" else ""
    paths = [str(file.path) for file in files]
    return tf.data.TFRecordDataset(paths, compression, buffer_size=1 << 20).batch(batch_rows)


@functools.cache  # Tracing is slow, so a worker does it once.
def _make_parser(workload_name: str) -> Callable[[tf.Tensor], Parsed]:
    columns = WORKLOADS[workload_name].columns
    context = {column.name: _make_spec(column) for column in columns if not column.is_sequence}
    sequences = {column.name: _make_spec(column) for column in columns if column.is_sequence}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def parse(records: tf.Tensor) -> Parsed:
        if sequences:
            features, lists, _ = tf.io.parse_sequence_example(records, context, sequences)
            features |= lists
        else:
            features = tf.io.parse_example(records, context)
        return [_to_buffers(features[column.name]) for column in columns]

    return parse


def _make_spec(column: Column) -> Any:
    if column.length or column.null_ratio:
        return tf.io.RaggedFeature(_DTYPES[column.kind])
    return tf.io.FixedLenFeature(
        [] if column.encoding else column.fixed_shape, _DTYPES[column.kind]
    )


def _to_buffers(tensor: tf.Tensor | tf.RaggedTensor) -> dict[str, tf.Tensor]:
    """Builds Arrow buffers in the graph, so that no string becomes a Python object."""
    buffers = {}
    if isinstance(tensor, tf.RaggedTensor):
        buffers["offsets"], tensor = tensor.row_splits, tensor.flat_values
    if tensor.dtype == tf.string:
        buffers["sizes"], tensor = tf.strings.length(tensor), tf.strings.reduce_join(tensor)
    return buffers | {"values": tensor}


def _make_assembler(columns: list[Column]) -> Callable[[Parsed], pa.RecordBatch]:
    schema = make_arrow_schema(columns)
    return lambda parsed: pa.record_batch(list(map(_to_array, columns, parsed)), schema=schema)


def _to_array(column: Column, buffers: dict[str, tf.Tensor]) -> pa.Array:
    if "sizes" in buffers:
        sizes = _view_array(buffers["sizes"])
        ends = np.zeros(len(sizes) + 1, np.int32)
        np.cumsum(sizes, out=ends[1:])
        arrow_buffers = [None, pa.py_buffer(ends), pa.py_buffer(buffers["values"].numpy())]
        values = pa.Array.from_buffers(pa.binary(), len(sizes), arrow_buffers)
    else:
        values = pa.array(_view_array(buffers["values"]))
    return make_column(
        column, values, _view_array(buffers["offsets"]) if "offsets" in buffers else None
    )


def _view_array(tensor: tf.Tensor) -> np.ndarray:
    """Unlike `tensor.numpy()`, makes no copy."""
    return np.asarray(memoryview(tensor)).ravel()
