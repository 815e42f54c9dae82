import pickle

import numpy as np
import pyarrow as pa
import pytest

from support.codec import make_schema
from support.schemas import PLAIN_DTYPES
from tfrecast import Schema, SchemaError, UsageError

OPTIONS = {
    "shorthand": ("string", {"key": "x", "shape": (), "encoding": "bytes_list", "default": None}),
    "float list": ("float64", {"encoding": "float_list", "nullable": False, "round": False}),
    "int64 list": ("bool", {"encoding": "int64_list"}),
    "key": ("{key: image/boxes, dtype: float32}", {"name": "x", "key": "image/boxes"}),
    "key that looks like a number": ("{key: 007, dtype: int64}", {"key": "007"}),
    "named dimension": ("{dtype: int8, shape: [objects, 4]}", {"shape": ("objects", 4)}),
    "variable dimensions": (
        "{dtype: int8, encoding: tensor, shape: [-1, null, None, none, ~]}",
        {"shape": (-1,) * 5},
    ),
    "letter case": ("{DType: UInt8, Encoding: RAW}", {"dtype": "uint8", "encoding": "raw"}),
    "text default": ('{dtype: string, shape: [2], default: ["", no]}', {"default": (b"", b"no")}),
    "binary default": ("{dtype: bytes, default: !!binary /wA=}", {"default": (b"\xff\0",)}),
    "nested default": (
        "{dtype: int8, shape: [-1, 2], default: [[1, 2], [3, 4]]}",
        {"default": (1, 2, 3, 4), "default_shape": (2, 2)},
    ),
    "flat default": ("{dtype: int8, shape: [-1, 2], default: [1, 2]}", {"default_shape": (1, 2)}),
    "largest default": (f"{{dtype: uint64, default: {2**64 - 1}}}", {"default": (2**64 - 1,)}),
    "0.1 at its width": ("{dtype: float32, default: 0.1}", {"default": (float(np.float32(0.1)),)}),
    "exponent without a point": ("{dtype: float64, min: 1e-3}", {"min": 0.001}),
    "leading zero is decimal": ("{dtype: int64, min: 010, max: 0x10}", {"min": 10, "max": 16}),
    "sequence": ("{dtype: int8, sequence: true}", {"is_sequence": True}),
    "pad": ("{dtype: int32, shape: [128], pad: 0}", {"pad": 0}),
    "flags": ("{dtype: float16, round: True, nullable: true}", {"round": True, "nullable": True}),
}

FEATURE_ERRORS = {
    "misspelt dtype": ("flaot32", 'dtype "flaot32" is unknown; did you mean `float32`?'),
    "unknown dtype": ("complex64", "use one of bool, int8"),
    "float": ("float", "write `float32` (what a float list holds) or `float64`"),
    "int": ("int", "write `int64` (what an int64 list holds) or `int32`"),
    "no dtype": ("{shape: [2]}", "no dtype"),
    "list as a dtype": ("[int64]", "a list is declared as `{dtype: ..., shape: [-1]}`"),
    "blank": ("", "dtype needs one word"),
    "misspelt option": ("{dtype: int64, nulable: true}", "did you mean `nullable`?"),
    "TensorFlow's option": ("{dtype: int64, default_value: 0}", "did you mean `default`?"),
    "option twice": ("{dtype: int64, dtype: int32}", '"dtype" is also on line 1'),
    "option in two cases": ("{dtype: int64, DTYPE: int32}", "an option is given twice"),
    "misspelt encoding": ("{dtype: int64, encoding: tensr}", "did you mean `tensor`?"),
    "raw text": ("{dtype: string, encoding: raw}", "string cannot be stored as raw"),
    "numbers as bytes": ("{dtype: int8, encoding: bytes_list}", "needs `encoding: raw` or"),
    "bare shape": ("{dtype: int64, shape: 3}", "shape must be a list"),
    "zero dimension": ("{dtype: int64, shape: [0]}", "a dimension is above 0"),
    "negative dimension": ("{dtype: int64, shape: [-2]}", "a dimension is above 0"),
    "fractional dimension": ("{dtype: int64, shape: [2.0]}", "a dimension is above 0"),
    "quoted dimension": ("{dtype: int64, shape: ['3']}", "a dimension is above 0"),
    "true as a dimension": ("{dtype: int64, shape: [true]}", "a dimension is above 0"),
    "many dimensions": (f"{{dtype: int64, shape: {[1] * 17}}}", "limit of 16 dimensions"),
    "huge shape": ("{dtype: int64, shape: [100000, 100000]}", "limit of 1 GiB"),
    "two variables": ("{dtype: int64, shape: [-1, -1]}", "only one dimension can be inferred"),
    "two unresolved names": ("{dtype: int64, shape: [h, w]}", "only one dimension can be inferred"),
    "default and nullable": ("{dtype: int64, default: 0, nullable: true}", "keep one"),
    "null default": ("{dtype: int64, default: null}", "use `nullable: true`"),
    "default too large": ("{dtype: uint8, default: 300}", "300 does not fit uint8"),
    "default past float32": ("{dtype: float32, default: 1e39}", "does not fit float32"),
    "default past float64": ("{dtype: float64, default: 1e999}", "does not fit float64"),
    "fractional default": ("{dtype: int64, default: 0.5}", "0.5 would become 0"),
    "2 as bool": ("{dtype: bool, default: 2}", "2 would become True"),
    "default loses digits": ("{dtype: float32, default: 16777217}", "would become"),
    "quoted number": ("{dtype: int64, default: '1'}", "a number, without quotes"),
    "number as text": ("{dtype: string, default: 007}", 'write it in quotes: "007"'),
    "scalar for a list": ("{dtype: int64, shape: [-1], default: 0}", "default must be a list"),
    "list for a scalar": ("{dtype: int64, default: [0]}", "does not have shape []"),
    "short default": ("{dtype: int64, shape: [2], default: [0]}", "does not have shape [2]"),
    "ragged default": ("{dtype: int8, shape: [2, -1], default: [[1], []]}", "different lengths"),
    "pad a scalar": ("{dtype: int64, pad: 0}", "`pad` needs a fixed shape"),
    "pad a variable shape": ("{dtype: int64, shape: [-1], pad: 0}", "`pad` needs a fixed shape"),
    "list as pad": ("{dtype: int64, shape: [2], pad: [0]}", "pad must be a single value"),
    "bounded text": ("{dtype: string, min: 1}", "applies to numbers"),
    "NaN bound": ("{dtype: float32, max: .nan}", "max must be a number"),
    "min above max": ("{dtype: int64, min: 2, max: 1}", "`min` is above `max`"),
    "default out of bounds": ("{dtype: int64, min: 0, default: -1}", "must lie within"),
    "round an integer": ("{dtype: int64, round: true}", "applies to float dtypes"),
    "NaN in an integer": ("{dtype: int64, allow_nan: true}", "applies to float dtypes"),
    "NaN default in bounds": ("{dtype: float32, min: 0, default: .nan}", "must lie within"),
    "yes as a flag": ("{dtype: int64, nullable: yes}", "must be `true` or `false`"),
    "control character": ('{dtype: int64, key: "a\\tb"}', "control character"),
}

FILE_ERRORS = {
    "empty": ("", 1, "no features"),
    "a list": ("- x", 1, "a schema starts with `features:`"),
    "misspelt section": ("# a\nfeature:\n  x: int64", 2, "did you mean `features`?"),
    "section in two cases": ("features: {x: int8}\nFeatures: {y: int8}", 2, "given twice"),
    "dashes": ("features:\n  - x: int64", 1, "with no dashes"),
    "feature twice": ("features:\n  x: int8\n  x: bool", 3, '"x" is also on line 2'),
    "both sections": ("features: {x: int8}\nsequence_features: {x: int8}", 2, "in both sections"),
    "key twice": ("features:\n  x: int8\n  y: {key: x, dtype: int8}", 3, 'same key as "x"'),
    "ignore a mapping": ("features: {x: int8}\nignore: {a: b}", 2, "a list of patterns"),
    "bare star": ("features: {x: int8}\nignore: [*]", 2, "quote text with *"),
    "tab": ("features:\n\tx: int8", 2, "indent with spaces"),
    "two documents": ("features: {x: int8}\n---\nignore: [a]", 3, "a second YAML document"),
    "Latin-1": ("features:\n  é: int8".encode("latin-1"), 2, "save the file as UTF-8"),
    "lone surrogate": ("features:\n  \udc80: int8", 2, "save the file as UTF-8"),
}


def get_parse_error(text):
    with pytest.raises(SchemaError) as raised:
        Schema.parse(text, "s.yaml")
    return raised.value


@pytest.mark.parametrize(("options", "expected"), OPTIONS.values(), ids=OPTIONS)
def test_option_is_parsed(options, expected):
    (feature,) = make_schema(options).features
    assert {name: getattr(feature, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        *zip(PLAIN_DTYPES, PLAIN_DTYPES, strict=True),
        *{"Float32": "float32", "double": "float64", "str": "string"}.items(),
        *{"tf.int64": "int64", "np.uint8": "uint8", "tf.half": "float16"}.items(),
    ],
)
def test_dtype_alias_is_normalized(spelling, expected):
    assert make_schema(spelling).features[0].dtype == expected


@pytest.mark.parametrize(("options", "expected"), FEATURE_ERRORS.values(), ids=FEATURE_ERRORS)
def test_invalid_feature_is_reported(options, expected):
    (issue,) = get_parse_error(f"features: {{x: {options}}}").mistakes
    assert expected in issue.message


@pytest.mark.parametrize(("text", "line", "expected"), FILE_ERRORS.values(), ids=FILE_ERRORS)
def test_invalid_file_is_reported_with_line(text, line, expected):
    (issue,) = get_parse_error(text).mistakes
    assert issue.line == line
    assert expected in issue.message


def test_issues_are_reported_together_in_line_order():
    error = get_parse_error(
        "features:\n  a: strng\n  b:\n    dtype: int8\n    shpe: [2]\nignor: []\n"
    )
    assert error.exit_code == 2
    assert str(error).split("\n  ") == [
        "3 errors in s.yaml",
        's.yaml:2: feature "a": dtype "strng" is unknown; did you mean `string`?',
        's.yaml:5: feature "b": unknown option "shpe"; did you mean `shape`?',
        's.yaml:6: unknown section "ignor"; did you mean `ignore`?',
    ]


def test_invalid_size_column_causes_no_secondary_issue():
    error = get_parse_error("features:\n  h: in64\n  x: {dtype: int8, shape: [h, -1]}")
    assert [issue.line for issue in error.mistakes] == [2]


def test_issue_list_is_truncated():
    error = get_parse_error("features:\n" + "".join(f"  f{n}: float\n" for n in range(250)))
    assert (error.message, len(error.mistakes)) == ("250 errors in s.yaml", 100)
    assert error.hint.startswith("150 more")


def test_names_keep_their_spelling_and_order():
    names = ["on", "no", "null", "007", "1e3", "true", "2027-01-01", "a.b/c", "größe"]
    schema = Schema.parse("features:\n" + "".join(f"  {name}: int8\n" for name in names))
    assert schema.arrow_schema.names == names


def test_arrow_types_are_portable():
    schema = Schema.parse(
        "features: {half: float16, image: {dtype: uint8, shape: [2, 2]}}\n"
        "sequence_features: {steps: bytes}"
    )
    assert [str(field.type) for field in schema.arrow_schema] == [
        str(pa.float32()),
        "list<element: list<element: uint8>>",
        "list<element: binary>",
    ]


@pytest.mark.parametrize(
    ("key", "expected"),
    {"debug/a/b": True, "debug": False, "x[0]": True, "tmp": True, "tmp2": False}.items(),
)
def test_ignore_accepts_globs_and_literal_keys(key, expected):
    schema = Schema.parse('features: {x: int8}\nignore: ["debug/*", "x[0]", tmp]')
    assert schema.is_ignored(key) is expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_load_accepts_common_encodings_and_newlines(tmp_path, encoding, newline):
    text = "# größe\nfeatures:\n  é: {dtype: string, default: ü}\n"
    (tmp_path / "s.yaml").write_text(text, encoding, newline=newline)
    assert Schema.load(tmp_path / "s.yaml") == Schema.parse(text)


def test_missing_file_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent\.yaml"):
        Schema.load(tmp_path / "absent.yaml")


def test_from_dict_accepts_numpy_values_and_tuples():
    options = {"dtype": np.dtype("int8"), "shape": (np.int64(2),), "default": np.array([1, 2])}
    expected = make_schema("{dtype: int8, shape: [2], default: [1, 2]}")
    assert Schema.from_dict({"features": {"x": options}}) == expected


def test_from_dict_rejects_unsupported_objects():
    with pytest.raises(UsageError, match="cannot represent"):
        Schema.from_dict({"features": {"x": float}})


def test_wide_schema_round_trips_through_pickle():
    schema = Schema.parse("features:\n" + "".join(f"  f{n}: int8\n" for n in range(10_000)))
    assert pickle.loads(pickle.dumps(schema)) == schema
    assert len(schema.features) == 10_000
