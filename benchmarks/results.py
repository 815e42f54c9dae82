"""Benchmark measurements and the speed-ups derived from them."""

import statistics
from dataclasses import dataclass, field

from benchmarks.workloads import PEERS


@dataclass
class Score:
    """One tool's measurements on one workload."""

    runs: list[float] = field(default_factory=list)
    # The time to fsync the output after each run.
    syncs: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    output_bytes: int = 0
    scale: float = 1  # The extrapolation factor for a run on a subset of the input.
    problem: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.runs)

    @property
    def synced_seconds(self) -> float:
        return statistics.median(map(sum, zip(self.runs, self.syncs, strict=True)))


@dataclass
class Result:
    workload: str
    rows: int
    scores: dict[str, Score]

    @property
    def timed_scores(self) -> dict[str, Score]:
        return {name: score for name, score in self.scores.items() if score.runs}

    @property
    def fastest_peer(self) -> Score | None:
        peers = [score for name, score in self.timed_scores.items() if name in PEERS]
        return min(peers, key=lambda score: score.seconds, default=None)

    def get_speedup(
        self, variant: str, peer: str | None = None, synced: bool = False
    ) -> float | None:
        """Returns the time of `peer` (default: the fastest) divided by the time of `variant`."""
        measured = self.timed_scores.get(variant)
        reference = self.timed_scores.get(peer) if peer else self.fastest_peer
        if not measured or not reference:
            return None
        return (reference.synced_seconds if synced else reference.seconds) / measured.seconds
