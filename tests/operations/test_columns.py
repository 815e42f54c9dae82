import pytest

from support.operations import apply_options, make_table
from tfrecast import Schema
from tfrecast.errors import UsageError
from tfrecast.operations.builder import build_operations

NAMES = ["id", "image/width", "image/height", "x[0]", "x0"]
SCHEMA = Schema.from_dict({"features": dict.fromkeys(NAMES, "int64")})
TABLE = make_table(SCHEMA, **{name: [index] for index, name in enumerate(NAMES)})


@pytest.mark.parametrize(
    ("columns", "expected_names"),
    [
        (("x0", "id"), ["x0", "id"]),
        (("image/*", "id"), ["image/width", "image/height", "id"]),
        (("x0", "*"), ["x0", *NAMES[:-1]]),
        (("x[0]",), ["x[0]"]),
        (("x[01]",), ["x0"]),
    ],
)
def test_columns_are_selected_in_specified_order(columns, expected_names):
    assert apply_options(SCHEMA, TABLE, columns=columns).table == TABLE.select(expected_names)


@pytest.mark.parametrize(
    ("pattern", "expected_hint"),
    [("ID", "mean `id`"), ("imgae/*", "mean `image/*`"), ("", "the columns are id, image/width")],
)
def test_unmatched_pattern_raises_with_hint(pattern, expected_hint):
    with pytest.raises(UsageError) as caught:
        build_operations(SCHEMA, columns=("id", pattern))
    assert expected_hint in caught.value.hint


def test_tensor_keeps_shape_without_its_dimension_columns():
    schema = Schema.parse("features: {h: int64, w: int64, x: {dtype: int64, shape: [h, w]}}")
    table = make_table(schema, h=[1, 2, 2], w=[2, 1, 0], x=[[[1, 2]], [[3], [4]], [[], []]])
    actual = apply_options(schema, table, where="h = 2", add=(("w", "7"),), columns=("x",)).table
    assert actual.to_pydict() == {"x": [[[3], [4]], [[], []]]}


def test_output_schema_is_applied_last():
    options = {"add": (("y", "x0 * 2"),), "output_schema": Schema.parse("features: {y: int8}")}
    assert apply_options(SCHEMA, TABLE, columns=("y", "id"), **options).table.to_pydict() == {
        "y": [8]
    }
    with pytest.raises(UsageError, match='--columns drops "y"'):
        build_operations(SCHEMA, columns=("id",), **options)
