"""Generates random inputs for each parser and compares it with an independent reference."""

import contextlib
import functools
import io
import math
from collections import Counter

import numpy as np

from support import reference, wire
from support.codec import decode_with_errors, is_identical
from support.records import COMPRESSORS, frame_records, make_example, make_header
from tfrecast import DataError, Schema, decode, encode, to_dict
from tfrecast.codec.parser import Parser
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import ValidationResult
from tfrecast.kernels import key_statistics
from tfrecast.kernels.framing import scan_frames
from tfrecast.kernels.memory import as_bytes
from tfrecast.kernels.wire import KIND_NAMES
from tfrecast.readers import tfrecord_ranges
from tfrecast.readers.base import FileRange, ReadLog
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.tfrecord_blocks import BlockReader

# Larger tensors are covered by the limit tests.
_MAX_ELEMENTS = 5000
_MAX_RANK = 3


def _make_declaration(key):
    dtype = "string" if key in wire.TEXT_KEYS else ("bytes", "float32", "int64")[wire.KEYS[key] - 1]
    shape = [] if key in wire.SINGLE_KEYS else [-1]
    return {"key": key, "dtype": dtype, "shape": shape, "nullable": True}


RECORD_SCHEMA = Schema.from_dict(
    {
        section: {f"{section}:{key}": _make_declaration(key) for key in wire.KEYS}
        for section in ("features", "sequence_features")
    }
    | {"ignore": ["*"]}
)


def generate_records(rng, mutation_rate):
    generator = wire.RecordGenerator(rng, mutation_rate)
    return [generator.generate_record() for _ in range(rng.choice([1, 10, 100]))]


def _get_expected_cell(feature, kind, values):
    if not values:
        return values if feature.shape else None
    if kind != feature.encoding or (len(values) > 1 and not feature.shape):
        raise ValueError
    values = [value.decode() for value in values] if feature.dtype == "string" else values
    return values if feature.shape else values[0]


def _get_expected_row(cells):
    """Returns the RECORD_SCHEMA row for the `cells` that protobuf parsed; None for a violation."""
    row = {}
    for feature in RECORD_SCHEMA.features:
        default_cells = [] if feature.is_sequence else [(None, None)]
        feature_cells = cells.get((feature.key, feature.is_sequence), default_cells)
        try:
            values = [_get_expected_cell(feature, *cell) for cell in feature_cells]
        except ValueError:
            return None
        row[feature.name] = values if feature.is_sequence else values[0]
    return row


def check_records(records):
    """Returns the counts of decoded and rejected records."""
    rows, errors = decode_with_errors(records, RECORD_SCHEMA)
    decoded, cells_by_record, valid_records = iter(rows), {}, []
    for index, record in enumerate(records):
        row = None if index in errors else next(decoded)
        is_not_example = any(error.reason == "not_example" for error in errors.get(index, []))
        assert is_not_example != reference.is_example(record)
        # Some protobuf parsers reject padded tags, or a key's bytes that a later key replaces.
        if not is_not_example and (cells := reference.read_features(record)) is not None:
            assert is_identical(row, _get_expected_row(cells))
            cells_by_record[record] = cells
        if row is not None:
            valid_records.append(record)
    with contextlib.suppress(DataError):
        to_dict(records[0])
    encoded = encode(decode(valid_records, RECORD_SCHEMA), RECORD_SCHEMA)
    assert is_identical(
        [_get_expected_row(reference.read_features(item)) for item in encoded], rows
    )
    _check_key_statistics(cells_by_record)
    return len(rows), len(errors)


def _check_key_statistics(cells_by_record):
    parser, block = Parser(), Records.from_payloads(list(cells_by_record))
    index = parser.parse_records(block, ValidationResult(len(block)))
    statistics = key_statistics.measure_keys(block.data, index, len(parser.keys))
    for key_index, key in enumerate(parser.keys):
        entries = [cells[key] for cells in cells_by_record.values() if key in cells]
        cells = [cell for entry in entries for cell in entry]
        kinds = Counter(kind if values or not kind else "empty" for kind, values in cells)
        expected = [kinds[None], *(kinds[kind] for kind in KIND_NAMES[1:])]
        counts = statistics.counts[key_index]
        assert counts[:4].tolist() == expected
        assert (counts[key_statistics.RECORDS], counts[key_statistics.EMPTY]) == (
            len(entries),
            kinds["empty"],
        )
        floats = [v for kind, values in cells if kind == "float_list" for v in values]
        assert counts[key_statistics.NANS] == sum(map(math.isnan, floats))
        non_nan_floats = np.array([v for v in floats if not math.isnan(v)], np.float32)
        values_by_metric = {
            wire.FLOAT_LIST: list(
                map(key_statistics.rank_float, non_nan_floats.view(np.int32).tolist())
            ),
            key_statistics.STEPS: [len(entry) for entry in entries],
            key_statistics.LENGTH: [len(values) for kind, values in cells if kind],
            wire.INT64_LIST: [v for kind, values in cells if kind == "int64_list" for v in values],
        }
        for metric, metric_values in values_by_metric.items():
            extremes = statistics.lows[key_index, metric], statistics.highs[key_index, metric]
            assert not metric_values or extremes == (min(metric_values), max(metric_values))


def _generate_tensor_element(rng, dtype, wire_type):
    if dtype == "bool":
        return bytes([rng.randrange(2)])
    content = rng.randbytes(rng.randrange(5) if dtype == "bytes" else np.dtype(dtype).itemsize)
    if wire_type != wire.VARINT:
        return content
    return wire.encode_varint(int.from_bytes(content, "little", signed=dtype.startswith("int")))


def _generate_tensor(generator, dtype, rank):
    rng, (dtype_number, list_field, wire_type) = generator.rng, reference.TENSOR_TYPES[dtype]
    dims = [rng.choice([0, 1, 2, 2, 3, 5]) for _ in range(rank)]
    shape = [
        generator.encode_field(2, generator.encode_field(1, wire.encode_varint(size), wire.VARINT))
        for size in dims
    ]
    fields, count = generator.encode_split_message(2, shape), math.prod(dims)
    if rng.random() < 0.4:
        content = [_generate_tensor_element(rng, dtype, wire.LEN) for _ in range(count)]
        if dtype == "bytes":
            content = [*(wire.encode_varint(len(item)) for item in content), *content]
        fields.append(generator.encode_field(4, b"".join(content)))
        count = count if generator.draw_rare_event() else 0
    list_length = rng.choice([count, rng.randint(0, count), count + generator.draw_rare_event()])
    values = [_generate_tensor_element(rng, dtype, wire_type) for _ in range(list_length)]
    fields += generator.encode_repeated_field(list_field, values, wire_type)
    fields.insert(
        rng.randint(0, len(fields)),
        generator.encode_field(1, wire.encode_varint(dtype_number), wire.VARINT),
    )
    return b"".join(fields)


def generate_tensors(rng, mutation_rate):
    """Returns cases of (dtype, rank, serialized tensor)."""
    generator = wire.RecordGenerator(rng, 5 * mutation_rate)
    dtype, rank = rng.choice(list(reference.TENSOR_TYPES)), rng.randint(0, _MAX_RANK)
    return [(dtype, rank, _generate_tensor(generator, dtype, rank)) for _ in range(50)]


@functools.cache
def _make_tensor_schema(dtype, rank):
    options = {"dtype": dtype, "encoding": "tensor", "shape": [-1] * rank}
    return Schema.from_dict({"features": {"x": options}})


def check_tensors(cases):
    """Returns the counts of decoded and rejected records."""
    dtype, rank, _ = cases[0]
    records, expected, rejected = [], [], set()
    for _, _, data in cases:
        try:
            dims, values = reference.read_tensor(data, dtype, _MAX_ELEMENTS)
        except reference.ParseError:
            dims = None
        except MemoryError:
            continue
        if dims is not None and len(dims) == rank:
            expected.append({"x": reference.nest_values(values, dims)})
        else:
            rejected.add(len(records))
        records.append(make_example({"x": data}))
    rows, errors = decode_with_errors(records, _make_tensor_schema(dtype, rank))
    assert errors.keys() == rejected
    assert is_identical(rows, expected)
    _check_key_statistics({record: reference.read_features(record) for record in records})
    return len(rows), len(errors)


def _generate_stream(rng, mutation_rate, depth=0):
    frames = []
    for _ in range(rng.choice([0, 1, 3, 12])):
        is_nested = depth == 0 and rng.random() < 0.2
        size = rng.choice([0, 1, 4, 20, 100, 800])
        payload = _generate_stream(rng, mutation_rate, 1) if is_nested else rng.randbytes(size)
        frame = frame_records([payload])
        if rng.random() < 5 * mutation_rate:
            declared_length = rng.choice(
                [rng.randrange(2000), 2**30 + 1, 2**63 - 1, 2**63, 2**64 - 16]
            )
            frame = rng.choice(
                [wire.mutate_bytes(rng, frame), make_header(declared_length) + frame[12:]]
            )
        frames.append(frame)
    return b"".join(frames)


def generate_streams(rng, mutation_rate):
    """Returns one case of (stream, compression, block size, range count)."""
    compression, block_bytes = rng.choice(list(COMPRESSORS)), rng.choice([32, 100, 1000, 100_000])
    return [(_generate_stream(rng, mutation_rate), compression, block_bytes, rng.randint(2, 6))]


def _read_blocks(content, ranges, block_bytes):
    log, records = ReadLog(), []
    for block in BlockReader(
        lambda _: io.BytesIO(content), scan_frames, block_bytes, log
    ).read_blocks(ranges, False):
        rows, validation = np.arange(len(block)), ValidationResult(len(block))
        _, indexes, offsets = block.get_locations(rows)
        block.get_examples(rows, validation)
        crc_matches = ~np.isin(rows, [violation.rows for violation in validation.violations])
        records += zip(
            indexes, offsets, block.get_raw_records(rows).get_payloads(), crc_matches, strict=True
        )
    return records, bool(log.damage_errors)


def check_streams(cases):
    """Returns the counts of intact and damaged streams."""
    # Beam takes seconds to import, and only this check needs it.
    from tfrecast.transforms.tfrecordio import frame_records_with_beam

    ((stream, compression, block_bytes, range_count),) = cases
    offsets, crc_matches, has_bad_length = reference.read_frames(stream)
    for framer in (scan_frames, frame_records_with_beam):
        frames = framer(as_bytes(stream))
        assert (frames.offsets.tolist(), frames.crc_matches.tolist()) == (offsets, crc_matches)
        assert frames.has_bad_length == has_bad_length
    records = [
        (index, start, stream[start + 12 : offsets[index + 1] - 4], crc_matches[index])
        for index, start in enumerate(offsets[:-1])
    ]
    is_damaged = offsets[-1] < len(stream)
    content = COMPRESSORS[compression](stream)
    assert _read_blocks(content, [FileRange("f")], block_bytes) == (records, is_damaged)
    boundaries = [len(stream) * part // range_count for part in range(1, range_count)]
    ranges = tfrecord_ranges.split_file(
        io.BytesIO(stream), InputFile("f", len(stream), ""), boundaries, block_bytes
    )
    assert _read_blocks(stream, ranges, block_bytes) == (records, is_damaged)
    return int(not is_damaged), int(is_damaged)


# For each parser: the function that generates a list of cases, and the one that checks it.
TARGETS = {
    "framing": (generate_streams, check_streams),
    "example": (generate_records, check_records),
    "tensor": (generate_tensors, check_tensors),
}
