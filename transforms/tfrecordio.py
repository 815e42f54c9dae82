"""The adapter to Beam's built-in TFRecordIO, which is the default reader.

`ReadFromTFRecord` hides each record's offset and accepts truncated gzip. So tfrecast opens and
decompresses the file itself, and uses the same record reader to frame it and check both CRCs.
"""

import io
import os
import threading

import numpy as np
import pyarrow as pa

from tfrecast.kernels.framing import FRAME_BYTES, LENGTH_BYTES, Frames, scan_frames
from tfrecast.kernels.memory import Array
from tfrecast.limits import MIB
from tfrecast.readers.base import Source
from tfrecast.readers.tfrecord import TFRecordSource
from tfrecast.sizes import Sizes
from tfrecast.storage.registry import StorageRegistry

# An in-memory copy is fastest to read, but a block above this size holds a large record.
_MAX_COPY_BYTES = 8 * MIB
# The reader holds the GIL, so two threads in it at once would only slow each other down.
_reader_lock = threading.Lock()


def _reset_lock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _reader_lock
    _reader_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)


def frame_records_with_beam(data: Array) -> Frames:
    """Returns the frames of the complete records at the start of `data`."""
    # Imported late, so that an invalid or unchanged job does not import Beam.
    from tfrecast.transforms.beam_internals import is_length_error, read_record

    is_small = len(data) <= _MAX_COPY_BYTES
    stream = io.BytesIO(data.data) if is_small else io.BufferedReader(pa.BufferReader(data.data))
    sizes: list[int] = []
    corrupt_indexes, start, has_bad_length = [], 0, False
    while start < len(data):
        framed_count = len(sizes)
        try:
            with _reader_lock:
                while (payload := read_record(stream)) is not None:
                    sizes.append(len(payload))
            break
        except (ValueError, OverflowError, MemoryError) as error:
            start += sum(sizes[framed_count:]) + FRAME_BYTES * (len(sizes) - framed_count)
            size = int.from_bytes(data[start : start + LENGTH_BYTES], "little")
            start, has_bad_length = start + FRAME_BYTES + size, is_length_error(error)
            if has_bad_length or start > len(data):
                break
            if not isinstance(error, ValueError):
                raise
            corrupt_indexes.append(len(sizes))
            sizes.append(size)
    crc_matches = np.ones(len(sizes), np.bool_)
    crc_matches[corrupt_indexes] = False
    ends = np.cumsum(np.fromiter(sizes, np.int64, len(sizes)) + FRAME_BYTES)
    return Frames(np.append(0, ends), crc_matches, has_bad_length)


def make_tfrecord_source(stores: StorageRegistry, reader: str, sizes: Sizes) -> Source:
    frame_records = scan_frames if reader == "scan" else frame_records_with_beam
    return TFRecordSource(stores, frame_records, sizes)
