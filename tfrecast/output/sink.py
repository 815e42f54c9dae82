"""The `Sink` protocol and the batches that it receives."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from tfrecast.codec.take_batch import take_rows
from tfrecast.operations.partitioner import PartitionAssignment
from tfrecast.readers.bundles import SourceBundle

# The relative directory of unpartitioned rows: the output directory itself.
ROOT_DIRECTORY = ""


@dataclass(frozen=True)
class OutputBatch:
    """Rows encoded by a `ShardFormat`, with their partition assignment."""

    data: pa.RecordBatch
    assignment: PartitionAssignment | None = None

    def __len__(self) -> int:
        return len(self.data)

    def split_by_directory(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Yields each directory and its rows. Scans the batch once for each directory."""
        if self.assignment is None:
            yield ROOT_DIRECTORY, self.data
            return
        for index, directory in enumerate(self.assignment.directories):
            rows = np.flatnonzero(self.assignment.indexes == index)
            if len(rows):
                yield directory, self.data if len(rows) == len(self) else take_rows(self.data, rows)


class Sink[Result](Protocol):
    """A frozen, picklable value."""

    def write_bundle(self, bundle: SourceBundle, batches: Iterator[OutputBatch]) -> Result:
        """Consumes all `batches` and returns a description of the files written."""


class NullSink:
    def write_bundle(self, bundle: SourceBundle, batches: Iterator[OutputBatch]) -> None:
        # A loop's variable would keep each batch while the next is decoded.
        deque(batches, maxlen=0)
