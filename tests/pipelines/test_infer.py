import importlib.util
import json
import re
import zlib

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.datasets import CORPUS, CORPUS_DATASETS, NOT_EXAMPLES, needs_corpus, write_dataset
from support.records import EmptyList, make_example, write_tfrecords
from tfrecast import DataError
from tfrecast.pipelines import convert, infer, validate

needs_tfmd = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_metadata"), reason="needs the tfmd extra"
)


def serialize_tensor(*shape, dtype=1):
    dims = b"".join(bytes([0x12, 2, 8, size]) for size in shape)
    content = np.ones(shape, np.float32).tobytes()
    return bytes([8, dtype, 0x12, len(dims)]) + dims + bytes([0x22, len(content)]) + content


def infer_and_validate(tmp_path, records, **options):
    data = write_tfrecords(tmp_path / "data", records)
    result = infer(data, **options)
    assert validate(data, result.schema)["status"] == "succeeded"
    return result


def parse_feature_line(result, name):
    (line,) = (line for line in result.text.splitlines() if line.startswith(f"  {name}: "))
    declaration, _, comment = line.removeprefix(f"  {name}: ").partition("#")
    return declaration.strip(), comment.strip()


ABSENT = object()
KEY_CASES = {
    "integers are never narrowed": ([1, -3], "int64", "-3 to 1"),
    "floats": ([0.5, -2.0, -1.0], "float32", "-2.0 to 0.5"),
    "NaN is outside the range": (
        [np.nan, 2.0, -np.nan, -np.inf],
        "float32",
        "-inf to 2.0, and 2 NaNs",
    ),
    "NaN and one number": ([np.nan, 2.0], "float32", "2.0, and 1 NaN"),
    "only NaN": ([np.nan], "float32", "always NaN"),
    "images": ([b"\x89PNG", b"\xff\xd8\xff\xe0"], "bytes", "4 bytes; these look like PNG or JPEG"),
    "compressed": ([zlib.compress(b"")] * 2 + [bytes(8)], "bytes", "8 bytes; most look like zlib"),
    "raw bytes that start like an image": (
        [b"\x89PNG", bytes(4), bytes(4)],
        "bytes",
        "4 bytes; if these are numbers, give their dtype and `encoding: raw`",
    ),
    "tensors that no dtype holds": (
        [bytes.fromhex("080e 1204 12020802 2204 c03f627f")],
        "bytes",
        "14 bytes; serialized tensors of bfloat16, kept as they are",
    ),
    "text": (["é\n", ""], "string", "0 to 3 bytes"),
    "control bytes are not text": ([b"\0\1", b"abc"], "bytes", "2 to 3 bytes"),
    "truncated UTF-8 character": ([b"a", "é".encode()[:1] * 2], "bytes", "1 to 2 bytes"),
    "fixed length": ([[1, 2], [3, 4]], "{dtype: int64, shape: [2]}", "1 to 4"),
    "variable length": ([[1], [2, 2]], "{dtype: int64, shape: [-1]}", "1 to 2 values; 1 to 2"),
    "an empty list is not null": (
        [7, EmptyList("float_list")],
        "{dtype: int64, shape: [-1]}",
        None,
    ),
    "only empty lists": ([EmptyList("float_list")], "{dtype: float32, shape: [-1]}", "0 values"),
    "absent": ([1, ABSENT], "{dtype: int64, nullable: true}", "in 1 of 2 records; always 1"),
    "no kind": ([None, 1], "{dtype: int64, nullable: true}", "in 1 of 2 records; always 1"),
    "tensors": (
        [serialize_tensor(2, 3), serialize_tensor(4, 3)],
        "{dtype: float32, encoding: tensor, shape: [-1, 3]}",
        None,
    ),
    "tensors of two dtypes": ([serialize_tensor(2), serialize_tensor(2, dtype=3)], "bytes", None),
    "tensors of two ranks": ([serialize_tensor(2), serialize_tensor(2, 1)], "bytes", None),
    "one value is no tensor": ([serialize_tensor(2), b"\xff"], "bytes", None),
    "raw bytes that parse as a tensor": ([b"\x08\x01"], "bytes", None),
}


@pytest.mark.parametrize(("values", "declaration", "comment"), KEY_CASES.values(), ids=KEY_CASES)
def test_declaration_matches_observed_values(tmp_path, values, declaration, comment):
    records = [
        make_example({"id": 0} | ({} if value is ABSENT else {"x": value})) for value in values
    ]
    actual = parse_feature_line(infer_and_validate(tmp_path, records), "x")
    assert actual == (declaration, comment or actual[1])


def test_feature_list_may_share_a_key_with_a_feature(tmp_path):
    result = infer_and_validate(
        tmp_path, [make_example({"x": 1}, {"x": [[0.5, 1.0], None]}), make_example({"x": 2})]
    )
    declaration = "{key: x, dtype: float32, shape: [2], nullable: true}"
    assert parse_feature_line(result, "x_2") == (
        declaration,
        "in 1 of 2 records; 2 steps; 0.5 to 1.0",
    )


def test_last_duplicate_key_determines_dtype(tmp_path):
    result = infer_and_validate(tmp_path, [make_example({"x": "old"}) + make_example({"x": 5})])
    assert parse_feature_line(result, "x") == ("int64", "always 5")


def test_key_with_no_kind_is_reported(tmp_path):
    result = infer_and_validate(tmp_path, [make_example({"x": None})])
    assert parse_feature_line(result, "x")[0] == "{dtype: bytes, nullable: true}"
    assert result.warnings == ['feature "x" never has a kind; it is declared as nullable bytes']


def test_mixed_kinds_name_a_file_for_each(tmp_path, cli):
    write_tfrecords(tmp_path / "in/a", [make_example({"x": 1})] * 2)
    write_tfrecords(tmp_path / "in/b", [make_example({"x": 0.5})])
    code, out, err = cli("infer", "--input", tmp_path / "in")
    assert code == 1
    assert "x: int64" in out
    assert f"int64_list in {tmp_path}/in/a, float_list in {tmp_path}/in/b" in err
    with pytest.raises(DataError, match="its kind differs"):
        convert(tmp_path / "in", tmp_path / "out")
    report = convert(tmp_path / "in", tmp_path / "out", max_rejects=1)
    assert (report["records_written"], report["records_rejected"]) == (2, 1)


SPECIAL_KEYS = ["", "on", "1e3", "a: b", "#", "a/b", "a.b", "a_b", "A_B", "a_b_2", "9", "é", "名"]
SPECIAL_KEYS += ["_PARTITIONTIME", "<<", "~", "\u2028", '"', "k" * 2000, "k" * 2001]


@pytest.mark.parametrize("safe_names", [False, True])
def test_special_keys_are_preserved(tmp_path, safe_names):
    record = make_example(dict.fromkeys(SPECIAL_KEYS, 1))
    features = infer_and_validate(tmp_path, [record], safe_names=safe_names).schema.features
    names = {feature.key: feature.name for feature in features}
    assert sorted(names) == sorted(SPECIAL_KEYS)
    assert (names["on"], names["a_b_2"]) == ("on", "a_b_2")
    assert len({name.lower() for name in names.values()}) == len(names)
    if safe_names:
        assert all(re.fullmatch(r"[A-Za-z_]\w{0,299}", name, re.ASCII) for name in names.values())
        assert (names["é"], names["_PARTITIONTIME"]) == ("e", "f__PARTITIONTIME")


@pytest.mark.parametrize(("sample", "ids"), [(8, "0 to 301"), (2, "100 to 300")])
def test_sample_is_distributed_over_shards(tmp_path, sample, ids):
    result = infer(write_dataset(tmp_path, [100] * 4), sample=sample)
    assert (result.records, parse_feature_line(result, "id")[1]) == (sample, ids)
    assert "a sample" in result.text


def test_too_many_keys_are_refused(tmp_path):
    record = make_example({f"k{n}": n for n in range(50_001)})
    with pytest.raises(DataError, match="maximum of 50,000 different keys"):
        infer(write_tfrecords(tmp_path / "data", [record]))


def test_output_replaces_only_an_inferred_schema(tmp_path, cli, schema_file):
    command = ("infer", "--input", write_dataset(tmp_path / "in", [2]), "--output")
    path = tmp_path / "new/inferred.yaml"
    assert [cli(*command, path, *flags).code for flags in ([], [], ["--overwrite"])] == [0, 2, 0]
    before = schema_file.read_text()
    assert cli(*command, schema_file, "--overwrite").code == 2
    assert schema_file.read_text() == before


def test_convert_infers_but_never_changes_an_outputs_columns(tmp_path):
    data, out = write_tfrecords(tmp_path / "data", [make_example({"x": 1})]), tmp_path / "out"
    convert(data, out)
    assert "x: int64" in (tmp_path / "out.meta/schema.yaml").read_text()
    convert(write_tfrecords(data, [make_example({"x": 2}), make_example()]), out, overwrite=True)
    with pytest.raises(DataError, match='"x" was int64, and is now a list of int64'):
        convert(write_tfrecords(data, [make_example({"x": [1, 2]})]), out, overwrite=True)
    assert pq.read_table(out).to_pydict() == {"x": [2, None]}
    failed = json.loads((tmp_path / "out.meta/failed/report.json").read_text())
    assert failed["error"]["reason"] == "schema_changed"


@needs_corpus
@pytest.mark.parametrize("dataset", CORPUS_DATASETS, ids=lambda path: path.name)
def test_corpus_validates_against_its_inferred_schema(dataset):
    report = validate(dataset / "data", infer(dataset / "data").schema, allow_missing_shards=True)
    rows = json.loads((dataset / "expected.json").read_text())["rows"]
    assert (report["status"], report["records_read"]) == ("succeeded", rows)


@needs_corpus
@pytest.mark.parametrize("command", ["infer", "head"])
@pytest.mark.parametrize("file", NOT_EXAMPLES, ids=lambda path: path.name)
def test_other_messages_are_refused_by_name(cli, command, file):
    code, out, err = cli(command, "--input", file)
    assert (code, out) == (1, "")
    assert file.name in err
    assert "not an Example" in err


@needs_corpus
@needs_tfmd
@pytest.mark.parametrize("name", ["penguin", "taxi_tfx", "tfx_sequence"])
def test_corpus_tfx_schemas_import(name):
    data = CORPUS / name / "data"
    schema = infer(data, tfmd=CORPUS / name / "schema.pbtxt").schema
    assert validate(data, schema, allow_missing_shards=True)["status"] == "succeeded"


@needs_tfmd
def test_tfx_schema_is_kept_where_data_conforms(tmp_path):
    pbtxt = tmp_path / "schema.pbtxt"
    pbtxt.write_text("""
        feature { name: "grid" type: INT shape { dim { size: 2 } dim { size: 2 } }
                  int_domain { min: 0 max: 3 } }
        feature { name: "gone" type: FLOAT shape { } }
        feature { name: "changed" type: BYTES presence { min_fraction: 1 } }
    """)
    records = [
        make_example({"grid": [1, 2, 3, 4], "changed": value, "new": 1}) for value in (1, None)
    ]
    result = infer_and_validate(tmp_path, records, tfmd=pbtxt)
    assert [feature.name for feature in result.schema.features] == [
        "grid",
        "gone",
        "changed",
        "new",
    ]
    assert parse_feature_line(result, "grid")[0] == "{dtype: int64, shape: [2, 2], min: 0}"
    assert parse_feature_line(result, "gone")[0] == "{dtype: float32, nullable: true}"
    assert [warning.split()[1] for warning in result.warnings] == [
        f'"{name}"' for name in ("grid", "gone", "changed", "changed", "new")
    ]


@needs_tfmd
def test_tfx_bounds_are_kept_with_nan(tmp_path):
    pbtxt = tmp_path / "schema.pbtxt"
    pbtxt.write_text("""
        feature { name: "a" type: FLOAT float_domain { min: 0 max: 1 } }
        feature { name: "b" type: FLOAT float_domain { max: 0.25 disallow_nan: true } }
    """)
    result = infer_and_validate(
        tmp_path, [make_example({"a": x, "b": x}) for x in (0.5, np.nan)], tfmd=pbtxt
    )
    assert (
        parse_feature_line(result, "a")[0]
        == "{dtype: float32, min: 0.0, max: 1.0, allow_nan: true}"
    )
    assert result.warnings == [
        'feature "b" has max 0.25 in the TFX schema, but runs from 0.5 to 0.5 in the data',
        'feature "b" has no NaN in the TFX schema, but has some in the data',
    ]
