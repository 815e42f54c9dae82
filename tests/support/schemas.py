"""Random schemas, and rows that match them."""

import math

import numpy as np

from support.reference import nest_values
from support.wire import generate_text
from tfrecast import Schema
from tfrecast.schema.feature import DTYPES, TEXT_DTYPES, TIME_DTYPES

# Time dtypes are tested separately, since Python's types cannot represent all their values.
PLAIN_DTYPES = [dtype for dtype in DTYPES if dtype not in TIME_DTYPES]
_SHAPES = [[], [], [1], [3], [2, 2], [-1], [-1, 2], [2, -1], ["n"], ["n", 2], [2, "m", "size"]]
_TENSOR_SHAPES = [[-1, -1], ["n", -1, "m"]]


def _list_encodings(dtype):
    if dtype in TEXT_DTYPES:
        return ["bytes_list", "tensor"]
    return ["int64_list", "float_list", "raw", "tensor"]


def _generate_element(rng, dtype, encoding):
    if dtype in TEXT_DTYPES:
        return generate_text(rng) if dtype == "string" else rng.randbytes(rng.randrange(20))
    if dtype == "bool":
        return rng.random() < 0.5
    is_float = dtype.startswith("float")
    if encoding == ("int64_list" if is_float else "float_list"):
        return np.dtype(dtype).type(rng.randrange(128)).item()
    if not is_float:
        limits = np.iinfo(dtype)
        return rng.choice([limits.min, limits.max, 0, rng.randint(limits.min, limits.max)])
    stored_dtype = np.dtype("float32" if (dtype, encoding) == ("float64", "float_list") else dtype)
    return np.frombuffer(rng.randbytes(stored_dtype.itemsize), stored_dtype).item()


def _generate_options(rng):
    dtype = rng.choice(PLAIN_DTYPES)
    encoding = rng.choice(_list_encodings(dtype))
    shape = rng.choice(_SHAPES + _TENSOR_SHAPES if encoding == "tensor" else _SHAPES)
    return {"dtype": dtype, "encoding": encoding, "shape": shape, "nullable": rng.random() < 0.5}


def generate_schema(rng):
    features = {f"f{index}": _generate_options(rng) for index in range(rng.randint(1, 5))}
    features["size"] = {"dtype": "int32", "encoding": rng.choice(_list_encodings("int32"))}
    lists = {f"s{n}": _generate_options(rng) | {"key": f"f{n}"} for n in range(rng.randrange(3))}
    return Schema.from_dict({"features": features, "sequence_features": lists})


def _generate_cell(rng, feature, sizes):
    if feature.nullable and rng.random() < 0.3:
        return None
    dims = [rng.randrange(4) if size == -1 else sizes.get(size, size) for size in feature.shape]
    values = [
        _generate_element(rng, feature.dtype, feature.encoding) for _ in range(math.prod(dims))
    ]
    return nest_values(values, dims)


def generate_row(rng, schema):
    sizes = {"n": rng.randrange(3), "m": rng.randint(1, 2), "size": rng.randint(1, 3)}
    row = {
        feature.name: [_generate_cell(rng, feature, sizes) for _ in range(rng.randrange(3))]
        if feature.is_sequence
        else _generate_cell(rng, feature, sizes)
        for feature in schema.features
    }
    return row | {"size": sizes["size"]}
