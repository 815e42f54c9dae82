"""Progress of the current stage. Only workers in the launcher process can report it."""

import threading
import time
from typing import NamedTuple
from weakref import WeakValueDictionary


class Phase(NamedTuple):
    label: str
    total: int
    # "bytes" or "rows".
    unit: str
    start_time: float
    done: int = 0


class Progress:
    def __init__(self) -> None:
        self.phase: Phase | None = None
        self._lock = threading.Lock()

    def start_phase(self, label: str, total: int = 0, unit: str = "bytes") -> None:
        with self._lock:
            self.phase = Phase(label, total, unit, time.monotonic())

    def add_completed(self, amount: int) -> None:
        with self._lock:
            if self.phase:
                self.phase = self.phase._replace(done=self.phase.done + amount)


# Keyed by run id. An entry exists while the launcher holds a reference to it.
PROGRESS_BY_RUN: WeakValueDictionary[str, Progress] = WeakValueDictionary()


def get_progress(run_id: str) -> Progress:
    return PROGRESS_BY_RUN.get(run_id) or Progress()
