"""Builds records with protobuf, and TFRecord files from the format's specification."""

import gzip
import struct
import zlib

import google_crc32c

from tfrecast.codec.messages import SequenceExample

COMPRESSORS = {
    "none": bytes,
    "gzip": lambda data: gzip.compress(data, mtime=0),
    "zlib": zlib.compress,
}
_KINDS = {int: "int64_list", float: "float_list", bytes: "bytes_list", str: "bytes_list"}


class EmptyList(str):
    """An empty list of a kind: `EmptyList("int64_list")`."""


def _fill_feature(feature, value):
    if isinstance(value, EmptyList):
        getattr(feature, value).SetInParent()
    elif value is not None:
        values = value if isinstance(value, list) else [value]
        encoded = [item.encode() if isinstance(item, str) else item for item in values]
        getattr(feature, _KINDS[type(values[0])]).value.extend(encoded)


def make_example(features=None, feature_lists=None):
    """Returns a serialized record. The Python type selects the kind; None means no kind."""
    message = SequenceExample()
    for key, value in (features or {}).items():
        _fill_feature(message.context.feature[key], value)
    for key, steps in (feature_lists or {}).items():
        step_features = message.feature_lists.feature_list[key].feature
        for step in steps:
            _fill_feature(step_features.add(), step)
    return message.SerializeToString(deterministic=True)


def compute_masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def make_header(size):
    length = struct.pack("<Q", size)
    return length + compute_masked_crc(length)


def frame_records(payloads):
    return b"".join(
        make_header(len(payload)) + payload + compute_masked_crc(payload) for payload in payloads
    )


def unframe_records(stream):
    payloads, position = [], 0
    while position < len(stream):
        (size,) = struct.unpack_from("<Q", stream, position)
        payloads.append(stream[position + 12 : position + 12 + size])
        position += size + 16
    assert frame_records(payloads) == stream
    return payloads


def write_tfrecords(path, payloads, compression="none"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS[compression](frame_records(payloads)))
    return path


def read_tfrecords(path):
    content = path.read_bytes()
    is_compressed = path.suffix in (".gz", ".zz", ".tfr")
    return unframe_records(
        zlib.decompress(content, zlib.MAX_WBITS | 32) if is_compressed else content
    )
