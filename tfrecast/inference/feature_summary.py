"""Per-key statistics of a dataset, computed for each block and merged."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tfrecast.codec.parser import Key, Parser
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.errors import DataError
from tfrecast.kernels import key_statistics
from tfrecast.kernels.memory import Array
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST
from tfrecast.limits import MAX_INFERRED_KEYS
from tfrecast.readers.base import Block

KINDS = (BYTES_LIST, FLOAT_LIST, INT64_LIST)


@dataclass
class FeatureSummary:
    """One key's row of `key_statistics.KeyStatistics`."""

    counts: Array
    minimums: Array
    maximums: Array
    # For each kind, the first file that has it.
    files: dict[int, str] = field(default_factory=dict)

    def merge_summary(self, later: FeatureSummary) -> None:
        self.counts = self.counts + later.counts
        self.minimums = np.minimum(self.minimums, later.minimums)
        self.maximums = np.maximum(self.maximums, later.maximums)
        self.files = later.files | self.files

    def get_range(self, measure: int) -> tuple[int, int] | None:
        low, high = int(self.minimums[measure]), int(self.maximums[measure])
        return (low, high) if low <= high else None

    def get_constant(self, measure: int) -> int | None:
        minimum = int(self.minimums[measure])
        return minimum if minimum == self.maximums[measure] else None

    def get_value_range(self, kind: int) -> tuple[float, float] | None:
        """Returns the minimum and maximum value (excluding NaN), or size for bytes values."""
        extremes = self.get_range(kind)
        if extremes is None or kind != FLOAT_LIST:
            return extremes
        bits = np.array([key_statistics.rank_float(rank) for rank in extremes], np.int32)
        low, high = bits.view(np.float32)
        return low, high

    @property
    def kinds(self) -> list[int]:
        """The kinds by descending frequency. Empty lists count only if the key has no values."""
        with_values = [kind for kind in KINDS if self.counts[kind]]
        return sorted(with_values, key=lambda kind: -self.counts[kind]) or list(self.files)[:1]


FeatureSummaries = dict[Key, FeatureSummary]


def add_summary(summaries: FeatureSummaries, key: Key, summary: FeatureSummary) -> None:
    if key in summaries:
        summaries[key].merge_summary(summary)
    elif len(summaries) < MAX_INFERRED_KEYS:
        summaries[key] = summary
    else:
        raise DataError(
            f"the records have more than the maximum of {MAX_INFERRED_KEYS:,} different keys",
            "write a schema for the keys that you need, and list the rest under `ignore:`",
            "too_many_keys",
        )


class BlockMeasures(NamedTuple):
    measures: key_statistics.KeyStatistics
    block: Block
    rows: Array


class FeatureSummarizer:
    def __init__(self) -> None:
        self.summaries: FeatureSummaries = {}
        self._parser = Parser()

    def measure_block(
        self, block: Block, rows: Array, result: ValidationResult
    ) -> BlockMeasures | None:
        if (records := block.get_examples(rows, result)) is None:
            return None
        index = self._parser.parse_records(records, result)
        if result.violations:
            return None
        measures = key_statistics.measure_keys(records.data, index, len(self._parser.keys))
        return BlockMeasures(measures, block, rows)

    def add_measures(self, measured: BlockMeasures) -> None:
        """Must be called before the next `measure_block`, which may reassign key indexes."""
        measures, block, rows = measured
        for key_index in np.flatnonzero(measures.counts[:, key_statistics.RECORDS]).tolist():
            key = self._parser.keys[key_index]
            summary = FeatureSummary(*(array[key_index].copy() for array in measures))
            known_files = self.summaries[key].files if key in self.summaries else {}
            for kind in KINDS:
                measure = key_statistics.FIRST_ROW + kind
                if kind not in known_files and (row_range := summary.get_range(measure)):
                    summary.files[kind] = block.get_locations(rows[[row_range[0]]]).files[0]
            add_summary(self.summaries, key, summary)
