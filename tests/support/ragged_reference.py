"""A slow reference implementation of how records store rows, ragged lists and shape keys."""

import itertools
import math
import zlib

import numpy as np

from tfrecast import Schema
from tfrecast.codec.messages import SequenceExample

NUMERIC_DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]


def generate_options(rng, name, encodings=("list", "raw", "zlib", "raw_rows", "zlib_rows")):
    encoding = rng.choice(encodings)
    is_row_encoding, levels = encoding.endswith("_rows"), rng.choice([0, 0, 1, 2, 3])
    has_shape_key = rng.random() < 0.4
    outer = [
        rng.choice([-1, -1, -1, 2]) for _ in range(levels + 1 if levels or is_row_encoding else 0)
    ]
    row = [rng.choice([-1, 1, 3]) for _ in range(rng.randint(has_shape_key, 3))]
    if not has_shape_key:
        variable_axes = [axis for axis, size in enumerate(row) if size == -1]
        for axis in variable_axes if levels and not is_row_encoding else variable_axes[1:]:
            row[axis] = 2
    options = {"dtype": rng.choice(NUMERIC_DTYPES + ["string", "bytes"] * 2 * (encoding == "list"))}
    options["shape"] = outer + row
    if encoding != "list":
        options["encoding"] = encoding
    if levels:
        options["row_lengths"] = [f"{name}/n{level}" for level in range(levels)]
    if has_shape_key:
        options["shape_key"] = f"{name}/shape"
        if levels and rng.random() < 0.5:
            options["shape_row_lengths"] = [f"{name}/m{level}" for level in range(levels)]
    return options | {"nullable": rng.random() < 0.4, "sequence": rng.random() < 0.2}


def generate_case(rng, rows=12):
    """Returns the options by name, their schema, and rows whose innermost values are arrays."""
    declarations = {name: generate_options(rng, name) for name in "abc"}
    values = [
        {name: _generate_column_value(rng, o) for name, o in declarations.items()}
        for _ in range(rows)
    ]
    return declarations, Schema.from_dict({"features": declarations}), values


def _get_outer_rank(options):
    levels = len(options.get("row_lengths", ()))
    return levels + 1 if levels or options.get("encoding", "").endswith("_rows") else 0


def _generate_column_value(rng, options):
    def generate_cell():
        return (
            None if options["nullable"] and rng.random() < 0.3 else _generate_value(rng, options, 0)
        )

    return (
        [generate_cell() for _ in range(rng.randrange(3))]
        if options["sequence"]
        else generate_cell()
    )


def _generate_value(rng, options, axis):
    sizes = [rng.randrange(3) if size == -1 else size for size in options["shape"][axis:]]
    if axis < _get_outer_rank(options):
        return [_generate_value(rng, options, axis + 1) for _ in range(sizes[0])]
    dtype, count = options["dtype"], math.prod(sizes)
    if dtype in ("string", "bytes"):
        words = [rng.choice(["", "a", "é€", "word"]) for _ in range(count)]
        words = [word.encode() for word in words] if dtype == "bytes" else words
        return np.array(words, object).reshape(sizes)
    choices = {"bool": [0, 1], "uint64": [0, 7, 2**64 - 1]}.get(dtype, range(100))
    return np.array([rng.choice(choices) for _ in range(count)], dtype).reshape(sizes)


def to_python(value):
    if isinstance(value, dict):
        return {name: to_python(item) for name, item in value.items()}
    if isinstance(value, list):
        return [to_python(item) for item in value]
    return None if value is None else value.tolist()


def build_message(row, declarations):
    message = SequenceExample()
    message.context.SetInParent()
    for name, options in declarations.items():
        if not options["sequence"]:
            for key, (kind, values) in _encode_value(row[name], name, options).items():
                _fill_feature(message.context.feature[key], kind, values)
            continue
        keys = [name, *options.get("row_lengths", ()), *options.get("shape_row_lengths", ())]
        for key in keys + ([options["shape_key"]] if "shape_key" in options else []):
            steps = message.feature_lists.feature_list[key].feature
            for step in row[name]:
                feature = steps.add()
                if step is not None:
                    _fill_feature(feature, *_encode_value(step, name, options)[key])
    return message


def _fill_feature(feature, kind, values):
    getattr(feature, kind).SetInParent()
    getattr(feature, kind).value.extend(values)


def _encode_value(value, name, options):
    """Returns the kind and the values of each key."""
    if value is None:
        return {}
    stored, rows = {}, value if _get_outer_rank(options) else [value]
    shape_length_keys = options.get("shape_row_lengths", ())
    for key, shape_length_key in itertools.zip_longest(
        options.get("row_lengths", ()), shape_length_keys
    ):
        stored[key] = stored[shape_length_key or key] = "int64_list", [len(item) for item in rows]
        rows = [inner for item in rows for inner in item]
    if "shape_key" in options:
        stored[options["shape_key"]] = "int64_list", [size for row in rows for size in row.shape]
    dtype, encoding = options["dtype"], options.get("encoding")
    if encoding:
        parts = [row.tobytes() for row in rows]
        parts = parts if encoding.endswith("_rows") else [b"".join(parts)]
        parts = [zlib.compress(part) for part in parts] if "zlib" in encoding else parts
        return stored | {name: ("bytes_list", parts)}
    items = [item for row in rows for item in row.ravel().tolist()]
    if dtype in ("string", "bytes"):
        return stored | {
            name: ("bytes_list", [i.encode() if dtype == "string" else i for i in items])
        }
    if "float" in dtype:
        return stored | {name: ("float_list", items)}
    return stored | {name: ("int64_list", [i - 2**64 if i >= 2**63 else int(i) for i in items])}


def iter_features(message):
    """Yields (key, Feature) for every Feature of `message`."""
    yield from sorted(message.context.feature.items())
    for key, steps in sorted(message.feature_lists.feature_list.items()):
        yield from ((key, step) for step in steps.feature)


def decompress_message(record, declarations):
    """Returns the message with its zlib values decompressed, since compressors differ."""
    message = SequenceExample.FromString(record)
    for key, feature in iter_features(message):
        if "zlib" in declarations.get(key, {}).get("encoding", "") and feature.bytes_list.value:
            feature.bytes_list.value[:] = map(zlib.decompress, list(feature.bytes_list.value))
    return message
