"""The caller's side of the `read` and `decode` workloads, shared by tfrecast and the peers."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa

from benchmarks import tfrecords

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
HEAD_ROWS = 1000
HEAD_FILE = "head.arrow"
COUNT_FILE = "rows.txt"

Decode = Callable[[list[bytes]], pa.RecordBatch]


def load_batches(directory: Path) -> list[list[bytes]]:
    """Returns the input's batches. All shards are identical, so only the first is read."""
    paths = sorted(directory.iterdir())
    return list(tfrecords.read_batches([tfrecords.FileRange(paths[0])])) * len(paths)


def decode_on_threads(decode: Decode, batches: Iterable[list[bytes]]) -> Iterator[pa.RecordBatch]:
    """Yields decoded batches in input order, with a read-ahead of `2 * CORES` batches."""
    pending: collections.deque[Future[pa.RecordBatch]] = collections.deque()
    with ThreadPoolExecutor(CORES) as threads:
        for records in batches:
            pending.append(threads.submit(decode, records))
            if len(pending) > 2 * CORES:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def consume_batches(batches: Iterable[pa.RecordBatch], output: Path) -> None:
    """Exhausts `batches`, and saves the row count and the first `HEAD_ROWS` rows to `output`."""
    head, rows = [], 0
    for batch in batches:
        if rows < HEAD_ROWS:
            head.append(batch.slice(0, HEAD_ROWS - rows))
        rows += batch.num_rows
    output.mkdir(exist_ok=True)
    (output / COUNT_FILE).write_text(str(rows))
    with pa.ipc.new_file(output / HEAD_FILE, head[0].schema) as writer:
        writer.write_table(pa.Table.from_batches(head))
