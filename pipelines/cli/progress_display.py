"""Shows progress on stderr: a bar on a terminal, and periodic plain lines in a log."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tfrecast.formatting import format_size
from tfrecast.pipelines.cli.output import print_message
from tfrecast.progress import Phase, Progress

_TERMINAL_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.2, 15
_BAR_WIDTH = 20
_ERASE_LINE = "\r\x1b[K"


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


def format_progress(phase: Phase | None, elapsed_seconds: float, with_bar: bool) -> str:
    """Shows only the elapsed time if `phase` has no progress, as with remote workers."""
    if phase is None or not (phase.total and phase.done):
        label = phase.label if phase and not phase.total else "running"
        return f"{label}, {_format_duration(elapsed_seconds)} so far"
    fraction = min(phase.done / phase.total, 1)
    rate = phase.done / max(time.monotonic() - phase.start_time, 1e-3)
    speed = format_size(rate) if phase.unit == "bytes" else f"{rate:,.0f} {phase.unit}"
    filled_width = round(fraction * _BAR_WIDTH)
    bar = f" {'━' * filled_width}{'·' * (_BAR_WIDTH - filled_width)}" if with_bar else ""
    remaining = _format_duration(max(phase.total - phase.done, 0) / rate)
    return f"{phase.label}{bar} {fraction:.0%}, {speed}/s, {remaining} left"


def print_notice(text: str) -> None:
    """Prints `text`, erasing the progress bar first."""
    print_message(_ERASE_LINE + text if sys.stderr.isatty() else text)


@contextmanager
def show_progress(progress: Progress, log_seconds: float = _LOG_INTERVAL_SECONDS) -> Iterator[None]:
    is_terminal, start_time, finished = sys.stderr.isatty(), time.monotonic(), threading.Event()

    def draw_line(text: str) -> None:
        with suppress(OSError):
            width = shutil.get_terminal_size().columns - 1
            print(_ERASE_LINE + text[:width], end="", file=sys.stderr, flush=True)

    def run_display_loop() -> None:
        while not finished.wait(_TERMINAL_INTERVAL_SECONDS if is_terminal else log_seconds):
            text = format_progress(progress.phase, time.monotonic() - start_time, is_terminal)
            (draw_line if is_terminal else print_message)(text)

    thread = threading.Thread(target=run_display_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        if is_terminal:
            draw_line("")
