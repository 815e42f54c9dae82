"""tfx-bsl's decoder and pyarrow in a process pool. It imports neither TensorFlow nor Beam."""

import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders import example_coder, sequence_example_coder

from benchmarks import in_memory, tfrecords
from benchmarks.data.columns import Column, make_arrow_schema
from benchmarks.peers.arrays import make_column
from benchmarks.peers.job import Job, run_in_pool
from benchmarks.peers.parquet import write_parquet

_SEQUENCES = "sequences"  # The struct column in which tfx-bsl puts the feature lists.
_FEATURE_TYPES = {
    "int64_list": schema_pb2.INT,
    "float_list": schema_pb2.FLOAT,
    "bytes_list": schema_pb2.BYTES,
}


class Decoder(threading.local):
    """Decodes serialized records. tfx-bsl's decoders hold state, so each thread gets its own."""

    def __init__(self, columns: list[Column]) -> None:
        self._columns = columns
        self._schema = make_arrow_schema(columns)
        schema = make_tfmd_schema(columns).SerializeToString()
        self.decode_lists = (
            sequence_example_coder.SequenceExamplesToRecordBatchDecoder(_SEQUENCES, schema)
            if any(column.is_sequence for column in columns)
            else example_coder.ExamplesToRecordBatchDecoder(schema)
        ).DecodeBatch

    def __call__(self, records: list[bytes]) -> pa.RecordBatch:
        return convert_lists(self.decode_lists(records), self._columns, self._schema)


def make_tfmd_schema(columns: list[Column]) -> schema_pb2.Schema:
    schema = schema_pb2.Schema()
    sequences = schema_pb2.Feature(name=_SEQUENCES, type=schema_pb2.STRUCT)
    for column in columns:
        parent = sequences.struct_domain if column.is_sequence else schema
        parent.feature.add(name=column.name, type=_FEATURE_TYPES[column.kind])
    if sequences.struct_domain.feature:
        schema.feature.append(sequences)
    return schema


def convert_lists(
    lists: pa.RecordBatch, columns: list[Column], schema: pa.Schema
) -> pa.RecordBatch:
    """Converts tfx-bsl's output, in which even scalars are lists, to `schema`."""
    arrays = []
    for column in columns:
        array = lists[_SEQUENCES].field(column.name) if column.is_sequence else lists[column.name]
        values = array.values.values if column.is_sequence else array.values
        arrays.append(make_column(column, values, array.offsets.to_numpy()))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def convert(job: Job) -> None:
    run_in_pool(_convert_bundle, job, job.iter_bundles(can_split_files=True))


def read(job: Job) -> Iterator[pa.RecordBatch]:
    return decode(job, tfrecords.read_batches(job.files))


def decode(job: Job, batches: Iterable[list[bytes]]) -> Iterator[pa.RecordBatch]:
    return in_memory.decode_on_threads(Decoder(job.workload.columns), batches)


def _convert_bundle(job: Job, bundle: list[tfrecords.FileRange], stem: Path) -> None:
    decoder = Decoder(job.workload.columns)
    batches = tfrecords.read_batches(bundle, job.workload.batch_bytes)
    if job.workload.task == "parquet":
        write_parquet(job, map(decoder, batches), stem)
        return
    encoder = example_coder.RecordBatchToExamplesEncoder()
    suffix = ".tfrecord.gz" if job.workload.task == "tfrecord_gzip" else ".tfrecord"
    with tfrecords.open_file(stem.with_suffix(suffix), "wb") as file:
        for records in batches:
            file.write(tfrecords.frame_records(encoder.encode(decoder.decode_lists(records))))
