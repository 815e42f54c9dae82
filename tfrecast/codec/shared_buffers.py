"""Frees the buffers that a block's columns share once they are largely unused."""

from collections import Counter
from dataclasses import replace

import numpy as np

from tfrecast.codec.flat_column import FlatColumn

_SHARED_FIELDS = ("values", "string_offsets", "offsets", "record_offsets")


def compact_buffers(columns: list[FlatColumn]) -> list[FlatColumn]:
    """Returns equal columns that retain little more memory than their own size.

    A cast or dropped column leaves part of a buffer unused, and any other view retains all of it.
    """
    views = [
        (index, name, view)
        for index, column in enumerate(columns)
        for name in _SHARED_FIELDS
        if (view := getattr(column, name)) is not None and isinstance(view.base, np.ndarray)
    ]
    used_bytes: Counter[int] = Counter()
    for _, _, view in views:
        used_bytes[id(view.base)] += view.nbytes
    columns = list(columns)
    for index, name, view in views:
        if view.base.nbytes > 1.5 * used_bytes[id(view.base)]:
            columns[index] = replace(columns[index], **{name: view.copy()})
    return columns
