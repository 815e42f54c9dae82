"""Before the commit: builds stats.json, and compares the dataset with its baseline."""

from dataclasses import dataclass

from tfrecast.errors import UsageError
from tfrecast.output.destination import Destination
from tfrecast.output.names import REPORT, STATS
from tfrecast.output.report import Report
from tfrecast.schema.schema import Schema
from tfrecast.storage.base import join_path
from tfrecast.validation.drift_checks import check_drift, check_shrink
from tfrecast.validation.metrics import ReadMetrics
from tfrecast.validation.statistics_json import (
    Json,
    describe_statistics,
    dump_statistics,
    make_baseline_error,
    parse_statistics,
)


@dataclass(frozen=True)
class Baseline:
    """The meta directory to compare with."""

    location: Destination
    # Otherwise it belongs to the output that is replaced, and may not exist.
    is_explicit: bool

    @staticmethod
    def from_path(destination: Destination, path: str | None) -> Baseline:
        location = Destination(destination.stores, path, path) if path else destination
        return Baseline(location, bool(path))

    def read_row_count(self) -> int | None:
        """Returns None in a first run."""
        location = self.location
        has_files = location.storage.list_directory(location.output)
        report = location.read_report() if has_files else None
        if report and report.get("status") == "succeeded":
            return report["records_written"]
        if not self.is_explicit:
            return None
        if statistics := self.read_statistics():
            return statistics["rows"]
        raise UsageError(
            f"--baseline {location.meta} has no {REPORT} of a published output, and no {STATS}",
            "name an output's meta directory, such as OUTPUT.meta",
        )

    def read_statistics(self) -> Json | None:
        text, path = self.location.read_meta_file(STATS), join_path(self.location.meta, STATS)
        return None if text is None else parse_statistics(text, path)

    def check_readable(self, needs_statistics: bool) -> None:
        """Raises the errors that would otherwise fail the run just before its commit."""
        self.read_row_count()
        if needs_statistics and (statistics := self.read_statistics()):
            try:
                check_drift(statistics, statistics, 1, self.location.meta)
            except LookupError, TypeError, ValueError, AttributeError, ArithmeticError:
                raise make_baseline_error(join_path(self.location.meta, STATS)) from None


@dataclass(frozen=True)
class BaselineCheck:
    # The output schema, or None if no statistics are requested.
    schema: Schema | None
    baseline: Baseline
    max_drift: float | None
    max_shrink: float | None

    def check_dataset(self, metrics: ReadMetrics, report: Report) -> dict[str, bytes]:
        """Raises `DataError` if a gate fails, adds warnings to `report`, and returns stats.json."""
        schema, splits = self.schema, report["splits"]
        statistics = describe_statistics(metrics.statistics, schema, splits) if schema else None
        if self.max_drift is not None or self.max_shrink is not None:
            report["warnings"] += self._check_gates(report["records_written"], statistics)
        return {STATS: dump_statistics(statistics)} if statistics else {}

    def _check_gates(self, row_count: int, statistics: Json | None) -> list[str]:
        meta = self.baseline.location.meta
        if (baseline_rows := self.baseline.read_row_count()) is None:
            limits = {"--max_drift": self.max_drift, "--max_shrink": self.max_shrink}
            gates = " and ".join(flag for flag, limit in limits.items() if limit is not None)
            return [f"this is a first run, with no baseline to compare with, so {gates} passed"]
        if self.max_shrink is not None:
            check_shrink(baseline_rows, row_count, self.max_shrink, meta)
        if self.max_drift is None or statistics is None:
            return []
        if (baseline_statistics := self.baseline.read_statistics()) is None:
            return [f"the baseline {meta} had no {STATS} to compare with, so --max_drift passed"]
        return check_drift(baseline_statistics, statistics, self.max_drift, meta)
