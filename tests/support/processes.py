"""Starts, monitors and kills subprocesses for integration tests."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

TFRECAST_COMMAND = (sys.executable, "-m", "tfrecast.pipelines")
# Turns a hang into a failure. It far exceeds any expected duration.
TIMEOUT_SECONDS = 300


def run_command(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options
    )


def check_command(*command, **options):
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def filter_messages(stderr):
    """Returns the lines of `stderr` without progress and job id lines, which vary by run."""
    lines = (line for line in stderr.splitlines() if not line.startswith("Submitted job: "))
    return [line for line in lines if not line.endswith((" so far", " left"))]


@contextmanager
def start_process(*command, log, **options):
    """Yields a process that writes to `log`. On exit, kills the process and its children."""
    with log.open("ab") as file:
        process = psutil.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for target in (*process.children(recursive=True), process):
                target.kill()
        process.wait()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {TIMEOUT_SECONDS} seconds")
        time.sleep(0.02)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get_listening_hosts(process):
    """Returns the IP address of each listening socket of `process`."""
    try:
        sockets = process.net_connections()
    except psutil.Error:
        return []
    return [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
