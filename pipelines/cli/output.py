"""Writes results to stdout and diagnostic messages to stderr."""

import contextlib
import os
import re
import sys


def shorten_paths(text: str) -> str:
    """Makes the paths in `text` that are below the working directory relative to it."""
    try:
        directory = os.getcwd()
    except OSError:
        # The working directory has been deleted.
        return text
    return re.sub(rf"(?<![^\s'(]){re.escape(directory)}/(?=\S)", "", text)


def write_stdout(result: bytes) -> bool:
    """Returns False on a broken pipe, as with `| head`, which must not change the exit code."""
    try:
        sys.stdout.buffer.write(result)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        return False
    return True


def print_message(text: str) -> None:
    # A closed stderr must not change the result of a run.
    with contextlib.suppress(OSError):
        print(shorten_paths(text), file=sys.stderr, flush=True)
