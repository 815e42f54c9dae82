"""Decodes serialized records into columns that conform to a schema."""

import functools
import threading

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.conform import Column, conform_columns
from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.key_presence import KeyPresence, KeyTracker
from tfrecast.codec.parser import Key, Parser, find_key_uses
from tfrecast.codec.raw_and_tensors import unpack_cells
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import Checker, Reason, ValidationResult, Violation
from tfrecast.kernels import gather
from tfrecast.kernels.index import RUN, Index
from tfrecast.kernels.memory import Array, concat_ranges
from tfrecast.kernels.wire import BYTES_LIST, KIND_NAMES
from tfrecast.schema.feature import Encoding, Feature
from tfrecast.schema.schema import Schema

_MODES = {
    Encoding.BYTES_LIST: gather.STRINGS,
    Encoding.FLOAT_LIST: gather.FLOATS,
    Encoding.INT64_LIST: gather.INTS,
}
# Half of a column's bytes per record, even if the key is absent. Halving allows larger blocks for
# schemas with thousands of columns, because each column has a fixed cost per block.
_SLOT_BYTES = 4
# Maximum undeclared keys to report individually; the rest share one violation.
_MAX_REPORTED_KEYS = 1000


def _get_stored_type(feature: Feature) -> np.dtype:
    if feature.has_bytes_values:
        return RUN
    if feature.encoding == Encoding.INT64_LIST:
        return np.dtype(np.uint64 if feature.dtype == "uint64" else np.int64)
    return np.dtype(np.uint8 if feature.is_text else np.float32)


class Decoder:
    """Reuses its buffers across blocks, so it is not thread-safe."""

    def __init__(self, schema: Schema, key_presence: KeyPresence | None = None) -> None:
        self.schema = schema
        self._key_tracker = None if key_presence is None else KeyTracker(schema, key_presence)
        self._parser = Parser()
        self._assembled = [i for i, f in enumerate(schema.features) if f.needs_assembly]
        # One entry per key: the features, then their size lists.
        self._stored = stored = list(schema.features)
        self._owners = list(schema.features)
        for feature in (schema.features[index] for index in self._assembled):
            stored += feature.size_features
            self._owners += [feature for _ in feature.size_features]
        self._column_indexes = {Key(f.key, f.is_sequence): i for i, f in enumerate(stored)}
        self._types = [_get_stored_type(feature) for feature in stored]
        self._columns = np.zeros(len(stored), gather.COLUMN)
        self._columns["mode"] = [_MODES.get(f.encoding, gather.BYTE_RANGES) for f in stored]
        self._columns["is_single"] = [f.is_packed or not f.shape for f in stored]
        self._columns["is_list"] = [feature.is_sequence for feature in stored]
        self._keys: list[Key] = []
        self._roles = np.zeros(0, np.int64)
        self._undeclared_keys: dict[Key, None] = {}
        self._explain_undeclared = functools.cache(
            lambda key: hints.explain_undeclared(
                key.text, key.is_list, schema.features, schema.is_inferred
            )
        )

    def decode_records(self, records: Records, result: ValidationResult) -> list[FlatColumn] | None:
        """Returns one column per feature, or None if any record has a violation."""
        if self.schema.is_record:
            return _decode_payloads(records, self.schema, result)
        result.reserve_bytes(len(records) * len(self._columns) * _SLOT_BYTES)
        index = self._parser.parse_records(records, result)
        if result.violations:
            return None
        self._assign_roles()
        data, totals = records.data, self._parser.totals
        gathered = gather.gather_columns(data, index, totals, self._roles, self._columns)
        undeclared = self._find_undeclared(index, result) if gathered.has_undeclared else []
        regions = zip(gathered.before.tolist(), gathered.after.tolist(), strict=True)
        columns = [
            self._build_column(i, data, gathered.buffers, region, result)
            for i, region in enumerate(regions)
        ]
        for i in self._assembled:
            if result.violations or (cells := self._assemble_cells(i, data, columns)) is None:
                return None
            columns[i] = cells, columns[i][1]
        conformed = conform_columns(columns[: len(self.schema.features)], self.schema, result)
        result.violations += undeclared
        return None if result.violations else conformed

    def _assemble_cells(self, index: int, data: Array, columns: list[Column]) -> FlatColumn | None:
        from tfrecast.codec.assembly import assemble_feature

        stored, checker = columns[index]
        keys = (Key(key, checker.feature.is_sequence) for key in checker.feature.keys[1:])
        sizes = {str(key.text): columns[self._column_indexes[key]][0] for key in keys}
        return assemble_feature(data, stored, sizes, checker)

    def _assign_roles(self) -> None:
        if self._keys is not self._parser.keys:
            self._keys, self._roles = self._parser.keys, self._roles[:0]
        if new_keys := self._keys[len(self._roles) :]:
            self._roles = np.append(self._roles, [self._get_role(key) for key in new_keys])

    def _get_role(self, key: Key) -> int:
        if key in self._column_indexes:
            if self._key_tracker:
                self._key_tracker.record_declared(self._owners[self._column_indexes[key]])
            return self._column_indexes[key]
        if key.text is not None and not self.schema.is_ignored(key.text):
            return gather.UNDECLARED
        if self._key_tracker:
            self._key_tracker.record_ignored(key)
        return gather.IGNORED

    def _find_undeclared(self, index: Index, result: ValidationResult) -> list[Violation]:
        rows, key_ids = find_key_uses(index, self._roles == gather.UNDECLARED)
        is_reported = np.zeros(len(self._keys), np.bool_)
        for key_id in np.unique(key_ids).tolist():
            if len(self._undeclared_keys) < _MAX_REPORTED_KEYS:
                self._undeclared_keys[self._keys[key_id]] = None
            is_reported[key_id] = self._keys[key_id] in self._undeclared_keys
        result.undeclared_keys = [str(key.text) for key in self._undeclared_keys]
        groups = np.where(is_reported[key_ids], key_ids.astype(np.int64), len(self._keys))
        order = np.argsort(groups, kind="stable")
        distinct, starts = np.unique(groups[order], return_index=True)
        return [
            self._make_violation(group, np.unique(rows[members]))
            for group, members in zip(distinct.tolist(), np.split(order, starts[1:]), strict=True)
        ]

    def _make_violation(self, key_id: int, rows: Array) -> Violation:
        variants, reason = np.zeros(len(rows), np.bool_), Reason.UNDECLARED
        if key_id == len(self._keys):
            message = f"the record has more undeclared keys than the {_MAX_REPORTED_KEYS:,} named"
            hint = 'drop them with a pattern, such as `ignore: ["debug/*"]`'
            return Violation(None, reason, rows, lambda _: (message, hint), variants)
        key = self._keys[key_id]
        return Violation(key.text, reason, rows, lambda _: self._explain_undeclared(key), variants)

    def _build_column(
        self,
        index: int,
        data: Array,
        buffers: gather.Buffers,
        region: tuple[tuple[int, ...], tuple[int, ...]],
        result: ValidationResult,
    ) -> Column:
        """Returns a view of one column in the shared `buffers`, and reports its invalid cells."""
        feature, is_size_list = self._stored[index], index >= len(self.schema.features)
        start, end = map(gather.Column._make, region)
        values = buffers.values[start.value : end.value].view(self._types[index])
        cells = FlatColumn(values, origin=feature.encoding)
        if start.mode == gather.STRINGS:
            cells.string_offsets = buffers.offsets[start.string_end - 1 : end.string_end]
        if not start.is_single:
            cells.offsets = buffers.offsets[start.cell_end - 1 : end.cell_end]
        if start.is_list:
            cells.record_offsets = buffers.offsets[start.record_end - 1 : end.record_end]
            if not is_size_list:
                result.counts[feature.name, "absent_lists"] = end.absent_lists
        checker = Checker(feature, result, cells.record_offsets)
        if end.absent or end.wrong:
            states = buffers.states[start.state : end.state]
            cells.present = states == gather.PRESENT if end.wrong else states.view(np.bool_)
            if end.wrong and is_size_list:
                _report_wrong_sizes(states, checker)
            elif end.wrong:
                _report_wrong_cells(states, buffers.value_counts[start.state : end.state], checker)
        if feature.is_packed and not feature.needs_assembly:
            cells = unpack_cells(data, cells, checker)
        return cells, checker


class DecoderCache(threading.local):
    """Keeps one decoder per thread, so that its buffers are reused across blocks."""

    def __init__(self, key_presence: KeyPresence | None = None) -> None:
        self._key_presence = key_presence
        self._decoder: Decoder | None = None

    def get_decoder(self, schema: Schema) -> Decoder:
        if self._decoder is None or self._decoder.schema is not schema:
            self._decoder = Decoder(schema, self._key_presence)
        return self._decoder


def _decode_payloads(
    records: Records, schema: Schema, result: ValidationResult
) -> list[FlatColumn] | None:
    checker = Checker(schema.features[0], result)
    if checker.feature.is_packed:
        cells = unpack_cells(records.data, FlatColumn(records.get_ranges()), checker)
    else:
        sizes = records.ends - records.starts
        cells = FlatColumn(concat_ranges(records.data, records.starts, sizes), to_offsets(sizes))
    columns = conform_columns([(cells, checker)], schema, result)
    return None if result.violations else columns


def _report_wrong_sizes(states: Array, checker: Checker) -> None:
    def explain_row(cell: int) -> tuple[str, str]:
        return hints.explain_size_kind(checker.feature.key, states[cell] - gather.INVALID_CELL)

    checker.fail_cells(Reason.WRONG_KIND, states >= gather.INVALID_CELL, explain_row, states)


def _report_wrong_cells(states: Array, counts: Array, checker: Checker) -> None:
    feature = checker.feature
    kind = BYTES_LIST if feature.has_bytes_values else KIND_NAMES.index(feature.encoding)

    def explain_count(cell: int) -> tuple[str, str]:
        explain = hints.explain_packed_count if feature.is_packed else hints.explain_count
        return explain(feature, int(counts[cell]))

    def explain_kind(cell: int) -> tuple[str, str]:
        return hints.explain_kind(feature, states[cell] - gather.INVALID_CELL, int(counts[cell]))

    has_wrong_count = states == gather.INVALID_CELL + kind
    checker.fail_unreadable(Reason.WRONG_SHAPE, has_wrong_count, explain_count, counts)
    is_invalid, variants = states >= gather.INVALID_CELL, counts.astype(np.int64) << 8 | states
    checker.fail_unreadable(Reason.WRONG_KIND, is_invalid, explain_kind, variants)
