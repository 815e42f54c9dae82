"""`run_uninterrupted` completes its action, whichever signals the main thread receives."""

import signal
import sys
import threading
import time

import pytest

from tfrecast.interrupts import run_uninterrupted


def interrupt_main_thread(signal_number=signal.SIGINT):
    signal.pthread_kill(threading.main_thread().ident, signal_number)
    time.sleep(0.05)


def test_result_or_exception_is_propagated():
    assert run_uninterrupted(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        run_uninterrupted(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("handler", "error_type"),
    [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(5), SystemExit)],
)
def test_repeated_interrupts_are_deferred_until_completion(handler, error_type):
    steps = []

    def run_action():
        for step in range(3):
            interrupt_main_thread(signal.SIGUSR1)
            steps.append((step, signal.getsignal(signal.SIGUSR1)))

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error_type):
            run_uninterrupted(run_action)
        assert steps == [(0, handler), (1, handler), (2, handler)]
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("has_started", [False, True])
def test_interrupt_during_thread_start_runs_action_once(monkeypatch, has_started):
    start, calls = threading.Thread.start, []

    def start_and_interrupt(thread):
        monkeypatch.undo()
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_uninterrupted(lambda: calls.append(1))
    assert calls == [1]


def test_simultaneous_signals_are_deferred_until_completion():
    signal_numbers, completions = (signal.SIGUSR1, signal.SIGUSR2), []

    def run_action():
        time.sleep(0.05)
        # Sent to this thread, they stay pending until a third signal wakes the main one.
        for signal_number in signal_numbers:
            signal.pthread_kill(threading.get_ident(), signal_number)
        interrupt_main_thread(signal_numbers[0])
        completions.append(1)

    previous = [
        signal.signal(signal_number, signal.default_int_handler) for signal_number in signal_numbers
    ]
    try:
        with pytest.raises(KeyboardInterrupt):
            run_uninterrupted(run_action)
        assert completions == [1]
    finally:
        for signal_number, handler in zip(signal_numbers, previous, strict=True):
            signal.signal(signal_number, handler)


def test_interrupt_is_detected_when_handler_restarts_system_calls():
    notified, wait_results = threading.Event(), []

    def run_action():
        time.sleep(0.05)
        interrupt_main_thread(signal.SIGUSR1)
        wait_results.append(notified.wait(5))

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    signal.siginterrupt(signal.SIGUSR1, False)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_uninterrupted(run_action, lambda _: notified.set())
        assert wait_results == [True]
    finally:
        signal.signal(signal.SIGUSR1, previous)
