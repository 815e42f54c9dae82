"""Installs an earlier commit of tfrecast as the baseline for `--against`."""

import subprocess
import sys
import tempfile
from pathlib import Path


def install_commit(commit: str, data_dir: Path, python: str) -> Path:
    """Returns a `PYTHONPATH` entry with `commit`, which uses the libraries of `python`."""
    site = data_dir / f"tfrecast-{commit}"
    if not site.exists():
        archive = subprocess.run(["git", "archive", commit], check=True, stdout=subprocess.PIPE)
        with tempfile.TemporaryDirectory() as checkout:
            subprocess.run(["tar", "-x", "-C", checkout], check=True, input=archive.stdout)
            # pip runs on the harness's Python version, which the commit need not support.
            flags = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python"]
            install = ["pip", "install", *flags, "--target", site, checkout]
            subprocess.run([sys.executable, "-m", *install], check=True)
        subprocess.run([python, "-m", "compileall", "-q", site], check=True)
    return site
