"""Defers Ctrl-C and SIGTERM during work that must complete, such as a commit."""

import threading
from collections.abc import Callable

# After Polars is imported, Ctrl-C does not interrupt a wait that has no timeout.
_POLL_SECONDS = 0.1


def run_uninterrupted[T](
    action: Callable[[], T], on_interrupt: Callable[[BaseException], None] = lambda _: None
) -> T:
    """Runs `action` once to completion, then raises the first interrupt received during it.

    An interrupt is any exception from a signal handler. Handlers run only in the main thread, so
    `action` runs in another thread. If it also raises, its error is the interrupt's `__cause__`.
    `on_interrupt` may cancel `action`, and can be called more than once.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    # Native locks: an interrupt can corrupt the pure-Python `Event`, `Future` and `Thread.join`.
    started, finished = threading.Lock(), threading.Lock()
    finished.acquire()

    def run_once() -> None:
        # An interrupted `start` may or may not have started its thread, so there can be two.
        if not started.acquire(blocking=False):
            return
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)
        finished.release()

    def wait_for_action(interrupt: BaseException | None) -> None:
        if not started.locked():
            try:
                threading.Thread(target=run_once, name="tfrecast-uninterrupted").start()
            except RuntimeError as error:
                errors.append(error)
                return
        if interrupt:
            on_interrupt(interrupt)
        while not finished.acquire(timeout=_POLL_SECONDS):
            pass

    interrupt: BaseException | None = None
    # If two signals arrive together, the second is raised at the inner loop's backward jump.
    while not results and not errors:
        try:
            while not results and not errors:
                try:
                    wait_for_action(interrupt)
                except BaseException as received:
                    interrupt = interrupt or received
        except BaseException as received:
            interrupt = interrupt or received
    if interrupt:
        raise interrupt from (errors[0] if errors else None)
    if errors:
        raise errors[0]
    return results[0]
