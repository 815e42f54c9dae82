import pytest

from support.codec import make_schema
from tfrecast import Schema, SchemaError
from tfrecast.schema.matching import check_match, check_parquet_names


def make_tensor_schema(shape):
    return make_schema(f"{{dtype: int64, encoding: tensor, shape: {shape}}}")


def is_compatible(schema, output):
    try:
        check_match(schema, output)
    except SchemaError:
        return False
    return True


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("[]", "[1]", True),
        ("[]", "[2]", False),
        ("[6]", "[2, 3]", True),
        ("[6]", "[2, 2]", False),
        ("[6]", "[-1, 2]", True),
        ("[6]", "[-1, 4]", False),
        ("[6]", "[8], pad: 0", True),
        ("[6]", "[4], pad: 0", False),
        ("[6]", "[-1, -1]", False),
        ("[-1]", "[]", True),
        ("[-1, 4]", "[8]", True),
        ("[-1, 4]", "[6]", False),
        ("[2, 3]", "[-1, -1]", True),
        ("[2, 3, 4]", "[-1, -1, 5]", False),
    ],
)
def test_shape_compatibility(source, target, expected):
    assert is_compatible(make_tensor_schema(source), make_tensor_schema(target)) is expected


def test_every_mismatch_is_reported_with_its_line():
    schema = Schema.parse("features: {label: int64, image: bytes, n: int64, m: int8}", "in.yaml")
    output = Schema.parse(
        "features:\n  lable: int64\n  image: uint8\n  zzz: bool\n  m: float32\n"
        "sequence_features:\n  n: int64",
        "out.yaml",
    )
    with pytest.raises(SchemaError) as raised:
        check_match(schema, output)
    assert str(raised.value).split("\n  ")[1:] == [
        'out.yaml:2: feature "lable": in.yaml has no such column; did you mean `label`?',
        'out.yaml:3: feature "image": bytes cannot become uint8; to read bytes as numbers, declare'
        " `encoding: raw` or `encoding: tensor` in the input schema",
        'out.yaml:4: feature "zzz": in.yaml has no such column; to rename a key, use `key:`',
        'out.yaml:7: feature "n": move it under `features:`, as in the input schema',
    ]


def test_disjoint_wide_schemas_get_suggestions():
    schema, output = (
        Schema.parse("features:\n" + "".join(f"  {stem}_{n}: int8\n" for n in range(10_000)))
        for stem in ("feature", "faeture")
    )
    with pytest.raises(SchemaError, match="10,000 errors") as raised:
        check_match(schema, output)
    assert "did you mean `feature_42`?" in raised.value.mistakes[42].message


def test_bytes_is_compatible_with_string():
    assert is_compatible(make_schema("bytes"), make_schema("string"))


def test_parquet_names_must_differ_by_more_than_case():
    schema = Schema.parse("features:\n  id: int8\n  é: int8\n  ID: int8\n  É: int8", "s.yaml")
    with pytest.raises(SchemaError) as raised:
        check_parquet_names(schema)
    first, second = raised.value.mistakes
    assert (first.file, first.line, second.line) == ("s.yaml", 4, 5)
    assert first.message.startswith('column "ID" differs from "id" on line 2 only by letter case')
    assert first.message.endswith("rename it, and keep its key with `key: ID`")
    check_parquet_names(Schema.parse("features: {id: int8, id_2: {key: ID, dtype: int8}}"))
