"""Command-line options that several benchmarks share."""

import argparse
import sys
from pathlib import Path
from typing import Any

_SHARED: dict[str, dict[str, Any]] = {
    "--python": {"default": sys.executable, "help": "the interpreter that has tfrecast"},
    "--gigabytes": {"type": float, "default": 2, "help": "uncompressed TFRecords per workload"},
    "--runs": {"type": int, "default": 3},
    "--data_dir": {"type": Path, "default": "build/bench", "help": "for cached inputs and outputs"},
}


def make_parser(description: str | None, *shared_flags: str) -> argparse.ArgumentParser:
    """Returns a parser with `shared_flags` and `--data_dir`."""
    parser = argparse.ArgumentParser(description=description)
    for flag in (*shared_flags, "--data_dir"):
        parser.add_argument(flag, **_SHARED[flag])
    return parser
