"""Kernels skip bounds checks unless NUMBA_BOUNDSCHECK is set before they are compiled."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tfrecast.kernels.index import Indexer
from tfrecast.kernels.jit import BOUNDS_CHECKED
from tfrecast.kernels.memory import as_bytes, concat_ranges

TEST_DIRECTORY = Path(__file__).parent

if BOUNDS_CHECKED:

    def test_out_of_bounds_load_raises():
        with pytest.raises(IndexError):
            Indexer().index_records(as_bytes(b"\x0a"), np.array([0]), np.array([2]))

    def test_out_of_bounds_copy_raises():
        with pytest.raises(IndexError):
            concat_ranges(as_bytes(b"abc"), np.array([1]), np.array([3]))

    def test_out_of_bounds_index_raises():
        with pytest.raises(IndexError):
            concat_ranges(as_bytes(b"abc"), np.array([0, 0]), np.array([1]))

else:

    def test_generated_input_stays_in_bounds():
        names = (
            "test_properties.py",
            "../kernels/test_framing.py",
            "test_payloads.py",
            "test_record_schemas.py",
        )
        files = [*(TEST_DIRECTORY / name for name in names), __file__]
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *files],
            env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "test_out_of_bounds_load_raises PASSED" in result.stdout
