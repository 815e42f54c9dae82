"""Formats results as Markdown tables: one of times, and one of speed-ups for each reader."""

import statistics
from collections.abc import Iterable

from benchmarks.results import Result, Score
from benchmarks.workloads import BASELINES, TOOLS, VARIANTS

LEGEND = (
    "Times are median process wall times; * marks a single run. ~ marks a run on less data, with "
    "all but its start-up scaled up. tfrecast syncs its output to disk and the peers do not: "
    "'synced' adds the time that syncing their output then took. Output size is over the fastest "
    "peer's."
)


def format_times(results: list[Result]) -> str:
    names = [name for name in TOOLS if any(name in result.timed_scores for result in results)]
    headers = ["seconds", *names, "peak MiB", "peer MiB", "output size", "outputs"]
    return _format_table(headers, (_format_times_row(result, names) for result in results))


def _format_times_row(result: Result, names: list[str]) -> list[str]:
    variants = [score for name, score in result.timed_scores.items() if name in VARIANTS]
    peer = result.fastest_peer
    has_sizes = variants and peer and peer.output_bytes
    return [
        result.workload,
        *(_format_seconds(result.timed_scores.get(name)) for name in names),
        _format_mebibytes(max((score.peak_bytes for score in variants), default=0)),
        _format_mebibytes(peer.peak_bytes if peer else 0),
        f"{variants[0].output_bytes / peer.output_bytes:.2f}" if has_sizes else "",
        "WRONG" if any(score.problem for score in result.scores.values()) else "ok",
    ]


def format_speedups(results: list[Result], variant: str) -> str:
    """Returns a table of the speed-up of `variant` over its baseline and each peer."""
    references = {f"earlier {variant}": (BASELINES[variant], False), "beam": ("beam", False)}
    for peer in ("tfx-bsl", "tf.data"):
        references |= {peer: (peer, False), f"{peer}, synced": (peer, True)}
    columns = {
        header: ratios
        for header, reference in references.items()
        if any(ratios := [result.get_speedup(variant, *reference) for result in results])
    }
    for ratios in columns.values():
        ratios.append(statistics.geometric_mean(filter(None, ratios)))
    names = [*(result.workload for result in results), "geometric mean"]
    rows = zip(names, *(map(_format_ratio, ratios) for ratios in columns.values()), strict=True)
    return _format_table([f"{variant} over", *columns], map(list, rows)) if columns else ""


def _format_table(headers: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headers, ["---", *["--:"] * (len(headers) - 1)], *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_seconds(score: Score | None) -> str:
    if score is None:
        return ""
    prefix, suffix = "~" if score.scale > 1 else "", "*" if len(score.runs) == 1 else ""
    return f"{prefix}{score.seconds:.1f}{suffix}"


def _format_ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}" if ratio else ""


def _format_mebibytes(size: int) -> str:
    return str(size >> 20) if size else ""
