"""Serializes conformed columns as Examples, or as SequenceExamples if the schema has lists."""

from collections.abc import Sequence

import numpy as np

from tfrecast.codec.casts import to_stored
from tfrecast.codec.disassembly import disassemble_feature, to_bytes_values
from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.parser import Parser
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import BlockSplitError, Checker, ValidationResult
from tfrecast.kernels import serialize
from tfrecast.kernels.framing import FRAME_BYTES, HEADER_BYTES, write_frames
from tfrecast.kernels.memory import Array, allocate_array, as_bytes, concat_ranges, insert_pattern
from tfrecast.kernels.tensor import DTYPE_CODES
from tfrecast.kernels.wire import BYTES_LIST, FIELD_1, FIELD_2, KIND_NAMES
from tfrecast.limits import MAX_RECORD_BYTES
from tfrecast.schema.feature import Encoding, Feature
from tfrecast.schema.schema import Schema

_NO_OFFSETS = np.zeros(0, np.int32)
_NO_DIMS = np.zeros((0, 0), np.int64)


def encode_records(
    columns: list[FlatColumn], schema: Schema, result: ValidationResult
) -> Records | None:
    """Returns records whose buffer is a complete TFRecord stream; None if a value would change."""
    if schema.is_record:
        return _frame_payloads(*_encode_payloads(columns[0], schema.features[0], result))
    return _encode_examples(columns, schema.features, result)


def _encode_payloads(
    cells: FlatColumn, feature: Feature, result: ValidationResult
) -> tuple[Array, Array]:
    """Returns the concatenated payloads and their offsets."""
    if feature.encoding == Encoding.TENSOR:
        # Serializes each tensor as the only value of an Example, then extracts its bytes.
        examples = _encode_examples([cells], [feature], result)
        assert examples is not None
        index = Parser().parse_records(examples, result)
        first_cells = index.entries["first_cell"][index.first_entry[:-1]]
        ranges = index.runs[index.cells["first_run"][first_cells]]
        sizes = ranges["end"] - ranges["start"]
        return concat_ranges(examples.data, ranges["start"], sizes), to_offsets(sizes)
    strings = cells if feature.is_text else to_bytes_values(cells, feature)
    assert strings.string_offsets is not None
    return strings.values, strings.string_offsets


def _frame_payloads(payloads: Array, offsets: Array) -> Records:
    if np.diff(offsets).max() > MAX_RECORD_BYTES:
        raise BlockSplitError
    gaps = np.full(len(offsets), FRAME_BYTES)
    gaps[0], gaps[-1] = HEADER_BYTES, FRAME_BYTES - HEADER_BYTES
    data = insert_pattern(payloads, offsets, gaps, np.zeros(1, np.uint8))
    shifts = np.cumsum(gaps[:-1])
    starts, ends = offsets[:-1] + shifts, offsets[1:] + shifts
    write_frames(data, starts, ends)
    return Records(as_bytes(data), starts, ends)


def _encode_examples(
    columns: list[FlatColumn], features: Sequence[Feature], result: ValidationResult
) -> Records | None:
    sources = [
        _make_source(*part, result)
        for column in zip(columns, features, strict=True)
        for part in disassemble_feature(*column)
    ]
    if result.violations:
        return None
    row_count = result.row_count
    entry_counts = (row_count if s.is_list else int(np.count_nonzero(s.present)) for s in sources)
    result.reserve_bytes(sum(len(s.key) * n for s, n in zip(sources, entry_counts, strict=True)))
    sections = [_Section(FIELD_1, [s for s in sources if not s.is_list], row_count)]
    if lists := [source for source in sources if source.is_list]:
        sections.append(_Section(FIELD_2, lists, row_count))
    sizes = np.zeros(row_count, np.int64)
    for section in sections:
        serialize.measure_section(section.sizes, sizes)
    if sizes.max() > MAX_RECORD_BYTES:
        raise BlockSplitError
    frame_ends = np.cumsum(sizes + FRAME_BYTES)
    starts = frame_ends - sizes - FRAME_BYTES + HEADER_BYTES
    data, cursors = allocate_array(frame_ends[-1]), starts.copy()
    for section in sections:
        serialize.write_section_header(section.tag, section.sizes, data, cursors)
        for column in section.columns:
            serialize.write_column(*column, data, cursors)
    write_frames(data, starts, cursors)
    return Records(as_bytes(data), starts, cursors)


class _Section:
    """A record's features or feature lists, with their sizes. Keys are in schema order."""

    def __init__(self, tag: int, sources: list[serialize.Source], row_count: int) -> None:
        self.tag = tag
        self.sizes = np.zeros(row_count, np.int64)
        self.columns = [
            (source, np.empty(len(source.present), np.int64), np.empty(row_count, np.int64))
            for source in sources
        ]
        for column in self.columns:
            serialize.measure_column(*column, self.sizes)


def _make_source(cells: FlatColumn, feature: Feature, result: ValidationResult) -> serialize.Source:
    values = to_stored(cells, Checker(feature, result, cells.record_offsets))
    is_tensor = feature.encoding == Encoding.TENSOR
    return serialize.Source(
        key=as_bytes(feature.key.encode()),
        kind=BYTES_LIST if feature.is_packed else KIND_NAMES.index(feature.encoding),
        width=0 if feature.is_text else values.itemsize,
        tensor_dtype=DTYPE_CODES[feature.stored_dtype] if is_tensor else serialize.NO_TENSOR,
        is_list=feature.is_sequence,
        values=as_bytes(values),
        string_offsets=_NO_OFFSETS if cells.string_offsets is None else cells.string_offsets,
        cell_offsets=cells.get_offsets(),
        record_offsets=_NO_OFFSETS if cells.record_offsets is None else cells.record_offsets,
        present=cells.get_presence(),
        dims=np.ascontiguousarray(cells.get_shapes(feature)) if is_tensor else _NO_DIMS,
    )
