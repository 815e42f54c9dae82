"""The conversion of each Arrow type, with and without a schema."""

import datetime
import decimal
import struct

import numpy as np
import pyarrow as pa
import pytest

from support.conversions import read_rejects
from support.datasets import CORPUS_DATASETS, needs_corpus
from support.parquet import convert_to_features, parse_features, read_records, write_parquet
from tfrecast import DataError, Schema, decode
from tfrecast.pipelines import convert, infer, read

pytestmark = pytest.mark.usefixtures("loop_executor")

WORDS = ["a", None, "a long word, past a view's twelve bytes", "a"]
WORD_LISTS = [["a", "b"], None, [], ["a"]]
PAIRS = [[1, 2], None, [3, 4], [5, 6]]
EXPECTED_WORDS = [[word.encode()] if word else None for word in WORDS]
EXPECTED_WORD_LISTS = [[b"a", b"b"], None, [], [b"a"]]
CATEGORY = pa.dictionary(pa.int8(), pa.string())
TEXT_TYPES = pa.string(), pa.large_string(), pa.string_view(), pa.binary_view(), CATEGORY
LIST_TYPES = pa.list_, pa.large_list, pa.list_view, pa.large_list_view
TENSORS = pa.ExtensionArray.from_storage(
    pa.fixed_shape_tensor(pa.int8(), [2, 1]), pa.array(PAIRS, pa.list_(pa.int8(), 2))
)
JSON = pa.json_() if hasattr(pa, "json_") else pa.string()
# Each column, and the expected feature lists of its records.
TYPES = [
    *((pa.array(WORDS, arrow_type), EXPECTED_WORDS) for arrow_type in TEXT_TYPES),
    *(
        (pa.array(WORD_LISTS, pa.list_(arrow_type)), EXPECTED_WORD_LISTS)
        for arrow_type in TEXT_TYPES
    ),
    *(
        (pa.array(WORD_LISTS, arrow_type(pa.string())), EXPECTED_WORD_LISTS)
        for arrow_type in LIST_TYPES
    ),
    (pa.array(PAIRS, pa.list_(pa.int16(), 2)), PAIRS),
    (
        pa.array([["a"], None, ["b"], ["a"]], pa.list_(pa.string(), 1)),
        [[b"a"], None, [b"b"], [b"a"]],
    ),
    (TENSORS, PAIRS),
    (pa.array([7, None, 7, 8]).dictionary_encode(), [[7], None, [7], [8]]),
    (pa.array([True, None, False, True]), [[1], None, [0], [1]]),
    (pa.array([2**64 - 1, None, 0, 1], pa.uint64()), [[-1], None, [0], [1]]),
    (pa.array([0.5, None, 1, 2]).cast(pa.float16()), [[0.5], None, [1], [2]]),
    (
        pa.array([0.1, None, 0.1, 0.1]),
        [[struct.pack("<d", 0.1)], None, *[[struct.pack("<d", 0.1)]] * 2],
    ),
    (
        pa.array([b"0" * 16, None, b"1" * 16, b"2" * 16], pa.uuid()),
        [[b"0" * 16], None, [b"1" * 16], [b"2" * 16]],
    ),
    (pa.array(["{}", None, "1", "1"], JSON), [[b"{}"], None, [b"1"], [b"1"]]),
    (pa.array([1, None, -1, 0], pa.timestamp("ns", "Asia/Tokyo")), [[1], None, [-1], [0]]),
    (pa.array([1, None, -1, 0], pa.date32()), [[1], None, [-1], [0]]),
    (pa.array([86_400_000, None, 0, 0], pa.date64()), [[1], None, [0], [0]]),
    (pa.nulls(4), [None] * 4),
    (pa.array([[], None, [], []]), [[], None, [], []]),
]


def parse_schema(text):
    return Schema.parse(text.replace("; ", "\n  ").replace("features: ", "features:\n  "))


@pytest.mark.parametrize(
    "settings", [{}, {"row_group_size": 1}, {"use_dictionary": False}], ids=str
)
def test_each_type_keeps_its_values_around_rejected_row(tmp_path, settings):
    columns = {f"{index} {array.type}": array for index, (array, _) in enumerate(TYPES)}
    source = write_parquet(tmp_path / "in", columns | {"id": [0, 0, 1, 0]}, **settings)
    rows = convert_to_features(source, tmp_path / "all")
    for name, (_, lists) in zip(columns, TYPES, strict=True):
        assert [row.get(name) for row in rows] == lists, name
    strict = Schema.parse(infer(source).text.replace("id: int64", "id: {dtype: int64, max: 0}"))
    assert convert_to_features(source, tmp_path / "some", strict, max_rejects=1) == [
        *rows[:2],
        rows[3],
    ]
    (reject,) = read_rejects(tmp_path / "some.meta")
    assert (reject["record_index"], reject["byte_offset"]) == (2, None)
    kept = parse_features(reject["record"])
    assert {key: kept.get(key, []) for key in rows[2]} == rows[2]


def test_fields_of_structs_are_columns(tmp_path):
    boxes = [[{"x": 1, "tag": {"name": "a"}}, {"x": 2, "tag": {"name": "b"}}], [], None]
    users = [{"id": 1, "home": {"city": "x"}}, {"id": 2, "home": None}, None]
    source = write_parquet(tmp_path / "in", {"user": users, "user.id": [7, 8, 9], "boxes": boxes})
    assert convert_to_features(source, tmp_path / "out") == [
        {"user/id": [1], "user/home/city": [b"x"], "user.id": [7]}
        | {"boxes/x": [1, 2], "boxes/tag/name": [b"a", b"b"]},
        {"user/id": [2], "user.id": [8], "boxes/x": [], "boxes/tag/name": []},
        {"user.id": [9]},
    ]
    name = "{key: boxes/tag/name, dtype: string, shape: [-1], default: []}"
    subset = parse_schema(f'features: name: {name}\nignore: ["*"]')
    assert read(source, subset).read_all().to_pydict() == {"name": [["a", "b"], [], []]}


def test_nested_lists_keep_their_shape(tmp_path):
    columns = {
        "ragged": [[[1], [], [2, 3]], [], None, [[]]],
        "deep": [[[[0.1], []], [[0.2, 0.3]]], [[]], None, []],
        "words": [[["a"], ["b", "c"]], [], None, [[]]],
        "boxes": pa.array([[[1, 2]], [], None, [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int8(), 2))),
        "pairs": pa.array(
            [[[1], []], [[], []], None, [[2], [3]]], pa.list_(pa.list_(pa.int8()), 2)
        ),
    }
    source = write_parquet(tmp_path / "in", columns)
    first = convert_to_features(source, tmp_path / "out")[0]
    assert (first["ragged"], first["ragged/row_lengths_0"]) == ([1, 2, 3], [1, 0, 2])
    round_trip = read(tmp_path / "out", tmp_path / "out.meta/schema.yaml").read_all()
    assert round_trip.to_pydict() == pa.table(columns).to_pydict()


def test_doubles_are_not_narrowed_and_warning_explains_parsing(tmp_path):
    source = write_parquet(tmp_path / "in", {"x": [0.1]})
    (warning,) = convert(source, tmp_path / "out", format="tfrecord")["warnings"]
    assert "tf.io.decode_raw(x, tf.float64)" in warning
    with pytest.raises(DataError, match="round: true"):
        read(source, parse_schema("features: x: float32")).read_all()
    rounded = parse_schema("features: x: {dtype: float32, round: true}")
    assert convert_to_features(source, tmp_path / "rounded", rounded) == [{"x": [np.float32(0.1)]}]


@pytest.mark.parametrize(
    "options", [{"format": "parquet"}, {"format": "tfrecord", "columns": "id"}], ids=str
)
def test_no_warning_about_doubles_unless_they_are_written_to_tfrecords(tmp_path, options):
    source = write_parquet(tmp_path / "in", {"id": [1], "x": [0.1]})
    assert convert(source, tmp_path / "out", **options)["warnings"] == []


def write_int96(path, counts, unit):
    times = pa.array(counts, pa.timestamp(unit))
    columns = {"time": times, "times": pa.ListArray.from_arrays([0, *[1] * len(counts)], times)}
    return write_parquet(path, columns, use_deprecated_int96_timestamps=True, store_schema=False)


@pytest.mark.parametrize(
    ("counts", "unit"),
    [([1, None, -1, 2**63 - 1], "ns"), ([253402300799999999, None, -62135596800000000], "us")],
    ids=["nanoseconds", "years 9999 and 1"],
)
def test_int96_times_are_exact(tmp_path, counts, unit):
    source = write_int96(tmp_path / "in", counts, unit)
    assert [feature.unit for feature in infer(source).schema.features] == [unit, unit]
    rows = convert_to_features(source, tmp_path / "out")
    assert [row.get("time", [None])[0] for row in rows] == counts
    assert rows[0]["times"] == counts[:1]
    other = f"{{dtype: timestamp, unit: {'us' if unit == 'ns' else 'ns'}, nullable: true}}"
    with pytest.raises(DataError) as caught:
        read(source, parse_schema(f"features: time: {other}\nignore: [times]")).read_all()
    assert caught.value.reason == "lossy"


@pytest.mark.parametrize(
    ("array", "hint"),
    [
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), "two lists"),
        (pa.array([[decimal.Decimal("0.10")]]), "smallest unit"),
        (pa.array([datetime.timedelta(1)]), "cast it to an integer"),
        (pa.array([datetime.time(1)]), "cast it to an integer"),
    ],
    ids=["map", "decimal", "duration", "time"],
)
def test_unsupported_type_is_rejected_unless_excluded(tmp_path, array, hint):
    nested = pa.StructArray.from_arrays([array, pa.array([1])], ["odd[0]", "id"])
    source = write_parquet(tmp_path / "in", {"s": nested, "last": [2]})
    declared = "features: s/id: int8; last: int8"
    for schema in (None, parse_schema(declared), parse_schema(f'{declared}; "s/odd[0]": bytes')):
        with pytest.raises(DataError, match=hint) as caught:
            convert(source, tmp_path / "out", schema)
        assert (caught.value.file, caught.value.feature) == (str(source), "s/odd[0]")
    expected = [{"s/id": [1], "last": [2]}]
    assert convert_to_features(source, tmp_path / "chosen", columns=["s/id", "la*"]) == expected
    assert (
        convert_to_features(
            source, tmp_path / "ignored", parse_schema(f"{declared}\nignore: [s/o*]")
        )
        == expected
    )


def test_null_list_element_rejects_row(tmp_path):
    source = write_parquet(tmp_path / "in", {"x": [[1], [2, None], [3]]})
    with pytest.raises(DataError, match="a list holds a null") as caught:
        convert(source, tmp_path / "out")
    assert caught.value.location == f"{source}, record 1"
    assert convert_to_features(source, tmp_path / "out", max_rejects=1) == [{"x": [1]}, {"x": [3]}]


def test_file_schemas_are_unified_losslessly(tmp_path):
    first = {"n": pa.array([1], pa.uint8()), "text": ["a"], "x": pa.array([0.5], pa.float32())}
    first |= {"late": pa.nulls(1), "blank": pa.nulls(1, pa.int32()), "only": [1]}
    first["pair"] = [[]]
    first["time"] = pa.array([1], pa.timestamp("ms"))
    second = {"time": pa.array([1], pa.timestamp("us")), "blank": ["b"], "late": [[1]], "x": [0.1]}
    second |= {"text": [b"\xff"], "n": pa.array([-1], pa.int8())}
    second["pair"] = pa.array([[1, 2]], pa.list_(pa.int8(), 2))
    write_parquet(tmp_path / "in/a", first)
    write_parquet(tmp_path / "in/b", second)
    table = read(tmp_path / "in", infer(tmp_path / "in").schema).read_all()
    assert table["time"].cast(pa.int64()).to_pylist() == [1000, 1]
    assert table.drop_columns("time").to_pydict() == {
        "n": [1, -1],
        "text": [b"a", b"\xff"],
        "x": [0.5, 0.1],
        "late": [None, [1]],
        "blank": [None, "b"],
        "only": [1, None],
        "pair": [[], [1, 2]],
    }


@pytest.mark.parametrize(
    "other", [[0.5], ["1"], [[1]], pa.array([1], pa.uint64()), [True]], ids=str
)
def test_incompatible_types_error_names_both_files(tmp_path, other):
    files = [write_parquet(tmp_path / "in" / n, {"x": x}) for n, x in (("a", [1]), ("b", other))]
    with pytest.raises(DataError, match="its type differs") as caught:
        convert(tmp_path / "in", tmp_path / "out")
    assert all(str(file) in caught.value.message for file in files)


def test_schema_casts_fills_defaults_and_validates(tmp_path):
    columns = {"b": [1.0, 2.5, 3.0], "a": [None, 1, 2], "text": [None, None, "x"]}
    source = write_parquet(tmp_path / "in", columns)
    declared = parse_schema(
        "features: a: {dtype: int8, default: 9}; renamed: {key: b, dtype: int64};"
        " text: {dtype: int64, nullable: true}; absent: {dtype: string, default: none}"
    )
    rows = convert_to_features(source, tmp_path / "out", declared, max_rejects=2)
    assert rows == [{"a": [9], "b": [1], "absent": [b"none"]}]
    assert [r["reason"] for r in read_rejects(tmp_path / "out.meta")] == ["lossy", "wrong_kind"]


def test_undeclared_column_and_misspelt_key_raise(tmp_path):
    source = write_parquet(tmp_path / "in", {"id": [1], "colour": ["red"]})
    misspelt = "features: id: int64; color: {dtype: string, default: none}"
    for text, reason in ((misspelt, "undeclared"), (f'{misspelt}\nignore: ["*"]', "misspelt_key")):
        with pytest.raises(DataError, match="colo") as caught:
            convert(source, tmp_path / "out", parse_schema(text))
        assert caught.value.reason == reason


def test_file_without_declared_columns_keeps_row_count(tmp_path):
    source = write_parquet(tmp_path / "in", {"other": range(5)}, row_group_size=2)
    declared = parse_schema("features: x: {dtype: int8, default: 1}\nignore: [other]")
    assert convert_to_features(source, tmp_path / "out", declared) == [{"x": [1]}] * 5


def test_ambiguous_column_is_rejected(tmp_path):
    source = write_parquet(tmp_path / "in", {"a": [1], "b": [2]})
    swapped = parse_schema("features: a: {key: b, dtype: int8}; b: {key: a, dtype: int8}")
    with pytest.raises(DataError, match="another feature's key"):
        convert(source, tmp_path / "out", swapped)
    duplicates = write_parquet(tmp_path / "twins", {"a": [{"b": 1}], "a/b": [2]})
    with pytest.raises(DataError, match="two columns have this name"):
        infer(duplicates)


def test_rejected_record_omits_dropped_columns(tmp_path):
    columns = {"id": [1, 300], "name": ["a", "b"], "email": ["p", "q"], "card": ["x", "y"]}
    source = write_parquet(tmp_path / "in", columns)
    declared = parse_schema("features: id: int8; name: string; email: string\nignore: [card]")
    convert(source, tmp_path / "out", declared, columns=["name"], max_rejects=1)
    (reject,) = read_rejects(tmp_path / "out.meta")
    assert parse_features(reject["record"]) == {"id": [300], "name": [b"b"]}


@needs_corpus
@pytest.mark.parametrize("dataset", CORPUS_DATASETS, ids=lambda path: path.name)
def test_real_dataset_round_trips_through_parquet(dataset, tmp_path):
    declared, parquet = Schema.load(dataset / "schema.yaml"), tmp_path / "parquet"
    convert(dataset / "data/*", parquet, declared, allow_missing_shards=True)
    original = read(dataset / "data/*", declared, allow_missing_shards=True).read_all()
    for name, schema in (("declared", tmp_path / "parquet.meta/schema.yaml"), ("inferred", None)):
        convert(parquet, tmp_path / name, schema, format="tfrecord")
        saved = Schema.load(tmp_path / f"{name}.meta/schema.yaml")
        round_trip = pa.table(decode(read_records(tmp_path / name), saved))
        # As text, in which NaN equals itself.
        assert round_trip.equals(original) or str(round_trip.to_pydict()) == str(
            original.to_pydict()
        )
