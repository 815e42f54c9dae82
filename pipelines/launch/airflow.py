"""Support for a process that Airflow's Beam operator has started."""

import os
import sys


def is_from_airflow(flags: list[str]) -> bool:
    """Returns whether `flags` has the label that Airflow adds on every runner."""
    labels = (flag for flag in flags if flag.startswith(("--label", "airflow-version")))
    return any("airflow-version" in label for label in labels)


def redirect_stdout() -> None:
    """Redirects stdout to stderr.

    The operator reads the first pipe that has data until EOF, so a long report would fill the other
    pipe and deadlock.
    """
    # The operator would busy-wait on a closed pipe, so a duplicate descriptor keeps it open.
    os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
