"""Parquet to TFRecords without tfrecast, a file at a time on each core.

Prints the elapsed seconds, excluding imports.
"""

import argparse
import importlib
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import tfrecords
from benchmarks.data.columns import Column
from benchmarks.data.datasets import DATASETS
from benchmarks.in_memory import CORES

_BATCH_BYTES = 2 << 20
_LARGE_TYPES = {
    "bytes_list": pa.large_binary(),
    "int64_list": pa.int64(),
    "float_list": pa.float32(),
}


def _read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    file = pq.ParquetFile(path)
    rows = max(1, _BATCH_BYTES * file.metadata.num_rows // path.stat().st_size)
    return file.iter_batches(min(rows, 8192), use_threads=False)


def convert_with_loop(dataset: str, source: Path, target: Path) -> None:
    """Fills each message in place, which is quicker than nesting constructors."""
    import tensorflow as tf

    kinds = [(column.name, column.kind) for column in DATASETS[dataset]]
    with tf.io.TFRecordWriter(str(target)) as writer:
        for batch in _read_batches(source):
            arrays = (a.cast(pa.binary()) if a.type == pa.string() else a for a in batch.columns)
            for row in zip(*(array.to_pylist() for array in arrays), strict=True):
                example = tf.train.Example()
                features = example.features.feature
                for (name, kind), value in zip(kinds, row, strict=True):
                    if isinstance(value, list):
                        getattr(features[name], kind).value.extend(value)
                    elif value is not None:
                        getattr(features[name], kind).value.append(value)
                writer.write(example.SerializeToString())


def convert_with_tfx_bsl(dataset: str, source: Path, target: Path) -> None:
    from tfx_bsl.coders import example_coder

    encoder = example_coder.RecordBatchToExamplesEncoder()
    with open(target, "wb") as file:
        for batch in _read_batches(source):
            lists = [_wrap_in_lists(batch[column.name], column) for column in DATASETS[dataset]]
            file.write(
                tfrecords.frame_records(encoder.encode(pa.record_batch(lists, batch.schema.names)))
            )


def _wrap_in_lists(array: pa.Array, column: Column) -> pa.Array:
    """tfx-bsl takes a list for every feature, scalars included."""
    element = _LARGE_TYPES[column.kind]
    if column.length or column.fixed_shape:
        return array.cast(pa.large_list(element))
    mask = array.is_null() if array.null_count else None
    offsets = np.arange(len(array) + 1)
    return pa.LargeListArray.from_arrays(offsets, array.cast(element), mask=mask)


# The conversion function, and the module to import before the workers are forked.
PEERS = {
    "loop": (convert_with_loop, "tensorflow"),
    "tfx-bsl": (convert_with_tfx_bsl, "tfx_bsl.coders.example_coder"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("dataset", choices=DATASETS)
    parser.add_argument("--input", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    convert, library = PEERS[options.peer]
    importlib.import_module(library)
    start_time = time.perf_counter()
    options.output.mkdir()
    tasks = [
        (options.dataset, path, options.output / f"part-{index:05}.tfrecord")
        for index, path in enumerate(sorted(options.input.iterdir()))
    ]
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(convert, tasks, chunksize=1)
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()
