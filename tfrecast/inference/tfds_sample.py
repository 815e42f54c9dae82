"""Samples the first records of each TFDS split for properties that features.json omits."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from tfrecast.codec.messages import SequenceExample
from tfrecast.codec.parser import Key
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels.framing import scan_frames
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.readers.tfds import TfdsDirectory
from tfrecast.readers.tfrecord import TFRecordSource
from tfrecast.sizes import DEFAULT_SIZES
from tfrecast.storage.registry import StorageRegistry

_MAX_RECORDS_PER_SPLIT = 100
_MAX_SPLITS = 8


class KeySample(NamedTuple):
    all_keys: set[Key]
    # TFDS has one dtype for text and binary data. These keys have a value that is not UTF-8.
    binary_keys: set[str]


def sample_keys(stores: StorageRegistry, dataset: TfdsDirectory, text_keys: set[str]) -> KeySample:
    """Only `text_keys` are tested for binary values."""
    sampled = KeySample(set(), set())
    for payload in _iter_first_records(stores, dataset):
        # The run itself reports malformed records.
        with suppress(DecodeError):
            record = SequenceExample.FromString(payload)
            features = record.context.feature
            sampled.all_keys.update(Key(key, False) for key in features)
            sampled.all_keys.update(Key(key, True) for key in record.feature_lists.feature_list)
            sampled.binary_keys.update(
                key for key in text_keys if not all(map(_is_utf8, features[key].bytes_list.value))
            )
    return sampled


def _iter_first_records(stores: StorageRegistry, dataset: TfdsDirectory) -> Iterator[bytes]:
    source = TFRecordSource(stores, scan_frames, DEFAULT_SIZES)
    for shards in islice(dataset.splits.values(), _MAX_SPLITS):
        path = next((path for path, record_count in shards.items() if record_count != 0), None)
        if path is None or not stores.get_storage(path).stat_path(path):
            continue
        file_range = FileRange(path, max_records=_MAX_RECORDS_PER_SPLIT)
        block = next(source.read_blocks([file_range], ReadLog(), True), None)
        if not block:
            continue
        if records := block.get_examples(np.arange(len(block)), ValidationResult(len(block))):
            yield from records.get_payloads()


def _is_utf8(value: bytes) -> bool:
    return value.decode(errors="ignore").encode() == value
