import random

import numpy as np
import pytest

from support.differential import check_streams, generate_streams
from support.records import frame_records
from tfrecast.kernels.framing import scan_frames, write_frames
from tfrecast.kernels.memory import as_bytes

FOO_RECORD = bytes.fromhex("0300000000000000 b099490e 666f6f 618abefe")


def test_write_frames_produces_known_record():
    data = np.frombuffer(bytes(12) + b"foo" + bytes(4), np.uint8).copy()
    write_frames(data, np.array([12]), np.array([15]))
    assert data.tobytes() == FOO_RECORD == frame_records([b"foo"])


def test_scan_frames_returns_only_complete_records():
    stream = FOO_RECORD + frame_records([b""])
    for size in range(len(stream) + 1):
        expected = [end for end in (0, len(FOO_RECORD), len(stream)) if end <= size]
        assert scan_frames(as_bytes(stream[:size])).offsets.tolist() == expected


@pytest.mark.parametrize("corruption_rate", [0, 0.01])
def test_readers_match_reference_implementation(corruption_rate):
    rng = random.Random(0)
    corrupt_count = sum(
        check_streams(generate_streams(rng, corruption_rate))[1] for _ in range(200)
    )
    assert bool(corrupt_count) == bool(corruption_rate)
