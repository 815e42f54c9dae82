"""Serialized records that share one buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfrecast.kernels.index import RUN
from tfrecast.kernels.memory import Array, as_bytes


@dataclass(frozen=True)
class Records:
    data: Array
    # The offsets of each payload in `data`.
    starts: Array
    ends: Array

    @staticmethod
    def from_payloads(payloads: Sequence[bytes]) -> Records:
        sizes = np.fromiter(map(len, payloads), np.int64, len(payloads))
        ends = np.cumsum(sizes)
        return Records(as_bytes(b"".join(payloads)), ends - sizes, ends)

    def __len__(self) -> int:
        return len(self.starts)

    def select_rows(self, rows: Array) -> Records:
        return Records(self.data, self.starts[rows], self.ends[rows])

    def get_ranges(self) -> Array:
        """Returns a RUN of `data` for each payload."""
        ranges = np.empty(len(self), RUN)
        ranges["start"], ranges["end"] = self.starts, self.ends
        return ranges

    def get_payloads(self) -> list[bytes]:
        view = self.data.data
        ranges = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [bytes(view[start:end]) for start, end in ranges]
