"""Indexes records without a schema, and rejects all but Examples and SequenceExamples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.flat_column import find_ranges
from tfrecast.codec.records import Records
from tfrecast.codec.validation_result import Reason, ValidationResult, Violation
from tfrecast.kernels.index import OK, Index, Indexer
from tfrecast.kernels.memory import Array
from tfrecast.kernels.signatures import match_signatures
from tfrecast.schema.schema import CONTROL_CHARACTER

# Some datasets have unique keys in each record; above this count, the key table is reset.
_MAX_CACHED_KEYS = 200_000


class Key(NamedTuple):
    # None if the bytes are not text, which indicates another message type.
    text: str | None
    is_list: bool


class Parser:
    def __init__(self) -> None:
        self.indexer = Indexer()
        # Indexed by key ID. Replaced by a new list whenever the key table is reset.
        self.keys: list[Key] = []
        self._table = self.indexer.table
        self._invalid_keys: list[int] = []

    @property
    def totals(self) -> Array:
        """A KEY for each of `keys`, with its totals for the last block."""
        return self._table.keys[: len(self.keys)]

    def parse_records(self, records: Records, result: ValidationResult) -> Index:
        """Returns the index of `records`, which is valid until the next call."""
        if len(self.keys) > _MAX_CACHED_KEYS:
            self.indexer.reset_keys()
        index = self.indexer.index_records(records.data, records.starts, records.ends)
        self._update_keys()
        if len(rows := np.flatnonzero(index.status != OK)):
            _reject_records(records, result, rows, index.status[rows], hints.explain_not_example)
        if self._invalid_keys:
            self._reject_invalid_keys(records, index, result)
        return index

    def _update_keys(self) -> None:
        if self._table is not self.indexer.table:
            self._table, self.keys, self._invalid_keys = self.indexer.table, [], []
        for key_id in range(len(self.keys), self._table.used[0]):
            name = self._table.get_name(key_id)
            text = name.decode(errors="replace")
            is_text = text.encode() == name and not CONTROL_CHARACTER.search(text)
            is_list = bool(self._table.keys[key_id]["is_list"])
            self.keys.append(Key(text if is_text else None, is_list))
            if not is_text:
                self._invalid_keys.append(key_id)

    def _reject_invalid_keys(
        self, records: Records, index: Index, result: ValidationResult
    ) -> None:
        is_invalid = np.zeros(len(self.keys), np.bool_)
        is_invalid[self._invalid_keys] = True
        rows, keys = find_key_uses(index, is_invalid)
        rows, first = np.unique(rows, return_index=True)

        def explain_row(key: int, record: Array) -> tuple[str, str]:
            return hints.explain_invalid_key(self._table.get_name(key), record)

        if len(rows):
            _reject_records(records, result, rows, keys[first], explain_row)


def find_key_uses(index: Index, key_mask: Array) -> tuple[Array, Array]:
    """Returns the row and the key ID of each entry whose key is set in `key_mask`."""
    keys = index.entries["key"][1 : index.first_entry[-1]]
    entries = np.flatnonzero(key_mask[keys])
    return find_ranges(index.first_entry, entries + 1), keys[entries]


def _reject_records(
    records: Records,
    result: ValidationResult,
    rows: Array,
    causes: Array,
    explain: Callable[[int, Array], tuple[str, str]],
) -> None:
    ranges = records.select_rows(rows).get_ranges()

    def explain_row(position: int) -> tuple[str, str]:
        return explain(causes[position], records.data[slice(*ranges[position].item())])

    # A record with the signature of a known format has its own message.
    variants = np.where(match_signatures(records.data, ranges) != 0, -1 - rows, causes)
    result.violations.append(Violation(None, Reason.NOT_EXAMPLE, rows, explain_row, variants))
