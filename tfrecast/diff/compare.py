"""Compares two datasets in up to three passes. Equal datasets need only the first.

1. A digest of every row shows which rows have no match.
2. Digests of those rows' cells show which columns differ.
3. A few unmatched rows are fetched as examples.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from tfrecast.codec.python_values import to_python_rows
from tfrecast.diff.dataset import Dataset, IndexedRows
from tfrecast.diff.digest_matcher import DigestMatcher, ExampleIndexes, open_scratch_database
from tfrecast.diff.encoding import Part, compute_digests, encode_column, encode_constant
from tfrecast.diff.pairing import Pair, format_type, get_key_indexes, pair_columns
from tfrecast.diff.result import ByKey, Comparison, Example, ExampleRow, Side

_EXAMPLES_PER_KIND = 3
# Limits memory: a digest and its row index are far larger than a small value or a null.
_MAX_CELLS = 500_000


@dataclass(frozen=True)
class _Fields:
    """The compared fields of a row: the columns in `pairs`, then the split if `has_split`."""

    pairs: list[Pair]
    has_split: bool

    def encode_fields(self, rows: IndexedRows, side: int) -> list[list[Part]]:
        fields = [encode_column(rows.data[pair[side].name], pair) for pair in self.pairs]
        if self.has_split:
            fields.append(encode_constant(str(rows.split), len(rows.indexes)))
        return fields


class _FetchedRow(NamedTuple):
    row: ExampleRow
    # The digest of each cell, by column name.
    digests: dict[str, bytes]


def compare_datasets(
    a: Dataset, b: Dataset, columns: tuple[str, ...], key: tuple[str, ...]
) -> Comparison:
    pairing = pair_columns(a.processor.schema, b.processor.schema, columns, key)
    key_fields, names = get_key_indexes(pairing, key), [pair[0].name for pair in pairing.compared]
    paths_with_splits = [dataset.path for dataset in (a, b) if dataset.processor.splits]
    fields = _Fields(pairing.compared, len(paths_with_splits) == 2)
    with open_scratch_database(a.thread_count) as connection:
        matcher = DigestMatcher(connection)
        for side, dataset in enumerate((a, b)):
            _add_rows(matcher, dataset, side, fields)
        unmatched = matcher.match_rows()
        for side, dataset in enumerate((a, b) if names or fields.has_split else ()):
            _add_cells(matcher, dataset, side, fields, key_fields)
        by_key = None
        if key:
            changed_count = matcher.pair_by_key()
            by_key = ByKey(
                key=[names[index] for index in key_fields],
                added=unmatched[1] - changed_count,
                removed=unmatched[0] - changed_count,
                changed=changed_count,
                ambiguous_keys=matcher.count_ambiguous_keys(),
            )
            counts = matcher.count_changed_values()
            indexes = matcher.get_paired_examples(_EXAMPLES_PER_KIND)
        else:
            counts = matcher.count_unmatched_values()
            indexes = matcher.get_unmatched_examples(_EXAMPLES_PER_KIND)
    examples = _build_examples(a, b, fields, indexes)
    a.check_input()
    b.check_input()
    warnings = [f"only {path} has splits, so they are not compared" for path in paths_with_splits]
    return Comparison(
        equal=not any([*unmatched, pairing.incomparable, pairing.only_in_a, pairing.only_in_b]),
        a=_describe_side(a, unmatched[0], pairing.only_in_a),
        b=_describe_side(b, unmatched[1], pairing.only_in_b),
        matched_rows=a.row_count - unmatched[0],
        incomparable_columns={
            x.name: {"a": format_type(x), "b": format_type(y)} for x, y in pairing.incomparable
        },
        differing_columns={name: counts[i] for i, name in enumerate(names) if i in counts},
        differing_splits=counts.get(len(names), 0),
        by_key=by_key,
        examples=examples,
        warnings=[] if fields.has_split else warnings,
    )


def _add_rows(matcher: DigestMatcher, dataset: Dataset, side: int, fields: _Fields) -> None:
    for rows in dataset.read_all_rows():
        parts = list(chain(*fields.encode_fields(rows, side)))
        matcher.add_rows(side, rows.indexes, compute_digests(parts, len(rows.indexes)))


def _add_cells(
    matcher: DigestMatcher, dataset: Dataset, side: int, fields: _Fields, key_fields: list[int]
) -> None:
    slice_rows = max(_MAX_CELLS // (len(fields.pairs) + 1), 1)
    unmatched = dataset.read_rows_at(matcher.iter_unmatched_rows(side))
    for rows in (part for batch in unmatched for part in batch.iter_slices(slice_rows)):
        encoded, row_count = fields.encode_fields(rows, side), len(rows.indexes)
        digests = [compute_digests(parts, row_count) for parts in encoded]
        matcher.add_cells(side, rows.indexes, digests)
        if key_fields:
            parts = [part for index in key_fields for part in encoded[index]]
            matcher.add_keys(side, rows.indexes, compute_digests(parts, row_count))


def _describe_side(dataset: Dataset, row_count: int, columns: list[str]) -> Side:
    path, rows, schema = dataset.path, dataset.row_count, dataset.schema_origin
    return Side(
        path=path, rows=rows, schema=schema, unmatched_rows=row_count, unmatched_columns=columns
    )


def _build_examples(
    a: Dataset, b: Dataset, fields: _Fields, indexes: ExampleIndexes
) -> list[Example]:
    rows_a = _fetch_rows(a, 0, fields, [*indexes.only_in_a, *(pair[0] for pair in indexes.changed)])
    rows_b = _fetch_rows(b, 1, fields, [*indexes.only_in_b, *(pair[1] for pair in indexes.changed)])
    examples = [Example(a=rows_a[i].row, b=None, changed_columns=[]) for i in indexes.only_in_a]
    examples += [Example(a=None, b=rows_b[i].row, changed_columns=[]) for i in indexes.only_in_b]
    for old, new in ((rows_a[x], rows_b[y]) for x, y in indexes.changed):
        changed = [name for name, digest in old.digests.items() if digest != new.digests[name]]
        examples.append(Example(a=old.row, b=new.row, changed_columns=changed))
    return examples


def _fetch_rows(
    dataset: Dataset, side: int, fields: _Fields, row_indexes: list[int]
) -> dict[int, _FetchedRow]:
    fetched = {}
    for rows in dataset.read_rows_at(iter([np.array(sorted(row_indexes), np.int64)])):
        cells = {
            pair[0].name: compute_digests(parts, len(rows.indexes))
            for pair, parts in zip(fields.pairs, fields.encode_fields(rows, side), strict=False)
        }
        for index, row in enumerate(to_python_rows(rows.data, dataset.processor.schema)):
            row_index = int(rows.indexes[index])
            file, record_index = dataset.locate_row(row_index)
            values = {pair[0].name: row[pair[side].name] for pair in fields.pairs}
            fetched[row_index] = _FetchedRow(
                ExampleRow(file=file, record_index=record_index, split=rows.split, values=values),
                {name: column[index].tobytes() for name, column in cells.items()},
            )
    return fetched
