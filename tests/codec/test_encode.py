import numpy as np
import pyarrow as pa
import pytest

from support.codec import is_identical, make_schema
from support.records import make_example
from tfrecast import DataError, Schema, UsageError, decode, encode

INT = "{dtype: int64, nullable: true}"
FLOAT = "{dtype: float32, nullable: true}"
TEXT = "{dtype: string, nullable: true}"
INTS = "{dtype: int64, shape: [-1], nullable: true}"
MATRIX = "{dtype: int8, shape: [2, 2]}"
STRINGS = ["skipped", "a", None, "", "longer than twelve bytes"]
LISTS = [[0, 0], [1, 2], None, [3, 4]]
TENSORS = np.arange(8, dtype=np.int8).reshape(2, 2, 2)


def make_masked_list(values, offsets, mask):
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(mask))


COLUMNS = {
    "narrow integers": (INT, pa.array([9, 1, None], pa.uint8())),
    "bools": ("{dtype: bool, nullable: true}", pa.array([True, False, None, True])),
    "float16": (FLOAT, pa.array(np.float16([9, 1.5, 0]), mask=np.array([False, False, True]))),
    "all null": (INTS, pa.nulls(3)),
    "strings": (TEXT, pa.array(STRINGS)),
    "only null strings": (TEXT, pa.array(["a", None])),
    "large strings": (TEXT, pa.array(STRINGS, pa.large_string())),
    "string views": (TEXT, pa.array(STRINGS, pa.string_view())),
    "dictionary": (TEXT, pa.array(STRINGS).dictionary_encode()),
    "run ends": (INT, pa.RunEndEncodedArray.from_arrays([2, 3], [7, None])),
    "fixed binary": ("{dtype: bytes, nullable: true}", pa.array([b"a", None, b"b"], pa.binary(1))),
    "large list": (INTS, pa.array(LISTS, pa.large_list(pa.int8()))),
    "fixed list": (INTS, pa.array(LISTS, pa.list_(pa.int8(), 2))),
    "list view": (INTS, pa.ListViewArray.from_arrays([0, 2, 0], [1, 1, 3], [1, 2, 3])),
    "large list view": (INTS, pa.array(LISTS, pa.large_list_view(pa.int8()))),
    "values under a null": (INTS, make_masked_list([0, 1, 2], [0, 1, 2, 3], [False, True, False])),
    "lists of null type": (INTS, pa.array([[], [], None])),
    "lists of views": (
        "{dtype: string, shape: [-1]}",
        pa.array([[], ["a"]], pa.list_(pa.string_view())),
    ),
    "nested": (MATRIX, pa.array(TENSORS.tolist())),
}
INVALID_ROWS = {
    "lossy": ("float32", [0.5, 0.1], "lossy"),
    "null": ("int64", [1, None], "missing"),
    "inner null": (INTS, [[1], [1, None]], "missing"),
    "inner null list": (MATRIX, [[[1, 2], [3, 4]], [[1, 2], None]], "missing"),
    "ragged": (MATRIX, [[[1, 2], [3, 4]], [[1], [2, 3, 4]]], "wrong_shape"),
    "other shape": (MATRIX, [[[1, 2], [3, 4]], [[1, 2, 3, 4]]], "wrong_shape"),
    "binary as text": ("string", [b"a", b"\xff"], "invalid_utf8"),
}
INVALID_TYPES = {
    "text as a number": ("int64", pa.array(["1"])),
    "number as text": ("string", pa.array([1])),
    "timestamp": ("int64", pa.array([1], pa.timestamp("s"))),
    "struct": ("int64", pa.array([{"a": 1}])),
    "too deep": (INTS, pa.array([[[1]]])),
    "permuted tensor": (
        MATRIX,
        pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS.swapaxes(1, 2)),
    ),
}


def encode_and_decode(column, schema):
    return decode(encode(pa.table({"x": column}), schema), schema)["x"].to_pylist()


@pytest.mark.parametrize(("options", "array"), COLUMNS.values(), ids=COLUMNS)
def test_arrow_type_round_trips_with_and_without_slicing(options, array):
    column = pa.chunked_array([array, array[:0], array[1:]])
    assert is_identical(encode_and_decode(column, make_schema(options)), column.to_pylist())


def test_flat_list_and_tensor_column_match_shape():
    for column in (
        TENSORS.reshape(2, 4).tolist(),
        pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS),
    ):
        assert encode_and_decode(column, make_schema(MATRIX)) == TENSORS.tolist()


def test_tensor_column_is_not_reshaped():
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)
    with pytest.raises(DataError, match=r"found shape \[2, 2\]"):
        encode_and_decode(column, make_schema("{dtype: int8, shape: [1, 4]}"))


@pytest.mark.parametrize(("options", "values", "reason"), INVALID_ROWS.values(), ids=INVALID_ROWS)
def test_error_record_index_is_global_across_chunks(options, values, reason):
    array = pa.array(values)
    with pytest.raises(DataError) as raised:
        encode_and_decode(pa.chunked_array([array[:1], array]), make_schema(options))
    error = raised.value
    assert (error.feature, error.reason, error.record_index) == ("x", reason, 2)


@pytest.mark.parametrize(("options", "array"), INVALID_TYPES.values(), ids=INVALID_TYPES)
def test_wrong_column_type_raises(options, array):
    with pytest.raises(DataError, match="found values of"):
        encode_and_decode(array, make_schema(options))


def test_error_is_not_attributed_to_valid_row():
    schema = Schema.parse("features: {h: uint8, w: uint8, x: {dtype: int8, shape: [h, w]}}")
    with pytest.raises(DataError, match='record 1: feature "h"'):
        encode(pa.table({"h": [1, 300], "w": [2, 2], "x": [[1, 2], [1, 2]]}), schema)


def test_columns_match_by_name_and_undeclared_column_raises():
    schema = Schema.parse("features: {a: int8, b: {dtype: int8, default: 5}}\nignore: [note]")
    assert encode(pa.table({"note": ["n"], "a": [1]}), schema) == [make_example({"a": 1, "b": 5})]
    with pytest.raises(DataError, match="does not declare it") as raised:
        encode(pa.table({"a": [1], "c": [2]}), schema)
    assert raised.value.feature == "c"


def test_empty_input_returns_empty_output():
    schema = make_schema(INTS)
    batch = decode([], schema)
    assert (batch.num_rows, batch.schema) == (0, schema.arrow_schema)
    assert encode(batch, schema) == []


def test_decode_accepts_buffers_and_arrow_column():
    record, schema = make_example({"x": 1}), make_schema(INT)
    for records in ([bytearray(record)], [memoryview(record)], pa.array([record]), iter([record])):
        assert decode(records, schema).to_pylist() == [{"x": 1}]


@pytest.mark.parametrize(
    ("function", "data", "schema", "expected_text"),
    [
        (decode, b"one record", make_schema(INT), r"pass `\[record\]`"),
        (decode, ["text"], make_schema(INT), "must be bytes, not str"),
        (decode, [b""], "schema.yaml", r"Schema\.load"),
        (encode, pa.table({"x": [1]}), {"x": "int8"}, r"Schema\.load"),
        (encode, {"x": [1]}, make_schema(INT), r"pyarrow\.table"),
    ],
)
def test_invalid_arguments_raise_with_hint(function, data, schema, expected_text):
    with pytest.raises(UsageError, match=expected_text):
        function(data, schema)


def test_varints_of_every_length_match_protobuf():
    schema = Schema.from_dict({"features": {"x": {"dtype": "int64", "shape": [-1]}}})
    rng = np.random.default_rng(0)
    rows = [[2**bits + delta for bits in range(63) for delta in (-1, 0)]]
    for min_shift in (0, 7, 8, 40, 56):
        for size in rng.integers(1, 400, size=20):
            values = rng.integers(2**63, size=size) >> rng.integers(min_shift, 63, size)
            rows.append(np.where(rng.random(size) < 0.01, ~values, values).tolist())
    records = [make_example({"x": row}) for row in rows]
    assert encode(pa.table({"x": rows}), schema) == records
    assert decode(records, schema)["x"].to_pylist() == rows
