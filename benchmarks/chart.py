"""Draws tfrecast's speed-up over the fastest peer, one group of bars per workload."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Result

_SERIES = {"default": ("default options", "#1f6feb"), "scan": ("--reader scan", "#a5c8f5")}
_BAR_HEIGHT = 0.38


def draw_chart(results: list[Result], path: Path) -> None:
    results = [result for result in results if any(map(result.get_speedup, _SERIES))]
    figure = Figure(figsize=(7, 1.1 + 0.34 * len(results)), layout="constrained")
    axes = figure.subplots()
    for variant, (label, color) in _SERIES.items():
        rows = [row for row, result in enumerate(results) if result.get_speedup(variant)]
        if rows:
            positions = [row + _get_bar_offset(results[row], variant) for row in rows]
            speedups = [results[row].get_speedup(variant) for row in rows]
            bars = axes.barh(positions, speedups, _BAR_HEIGHT, color=color, label=label)
            axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="#57606a", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(results)), [result.workload.replace("_", " ") for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("times as fast as the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
    figure.legend(loc="outside upper center", ncols=len(_SERIES), frameon=False)
    # Text elements and fixed ids keep the SVG small and deterministic.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tfrecast"}):
        figure.savefig(path, metadata={"Date": None})


def _get_bar_offset(result: Result, variant: str) -> float:
    """Returns the offset that centres a workload's bars on its label."""
    drawn = [name for name in _SERIES if result.get_speedup(name)]
    return (drawn.index(variant) - (len(drawn) - 1) / 2) * _BAR_HEIGHT
