import random

import pytest

from support.codec import is_identical
from tfrecast import Schema, SchemaError
from tfrecast.limits import MAX_YAML_BYTES
from tfrecast.schema.yaml_tree import Document, format_yaml

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)
)
ALIAS_CHAIN = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(5000))
REJECTED_FILES = {
    "huge": (b"#" * (MAX_YAML_BYTES + 1), "larger than the limit of 16 MiB"),
    "deep": (b"[" * 1_000_000, "deeper than the limit"),
    "deep through aliases": (ALIAS_CHAIN, "deeper than the limit"),
    "alias bomb": (ALIAS_BOMB, "after alias expansion"),
    "repeated long text": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "after alias expansion"),
    "alias of itself": ("a: &a [*a]", "names no anchor"),
    "many documents": ("---\n" * 1_000_000, "a second YAML document"),
    "bad base64": ("a: !!binary '%'", "needs base64"),
}
SPECIAL_STRINGS = [
    *("", " ", "on", "No", "null", "~", "true", "007", "1e3", "0x1f", ".nan", "<<", "=", "-", "a-"),
    *("a: b", "a #b", "*", "&a", "!a", "[a], {b}", "'\"\\", "a\nb\r\t\0", "---", "é😀", "x" * 2000),
    *("\x85\u2028\ufeff\x7f", " padded ", "two words " * 300),
]


def parse_yaml(text):
    document = Document("f")
    root = document.parse_source(text.encode())
    document.raise_issues()
    return root.to_python()


@pytest.mark.parametrize(("text", "expected"), REJECTED_FILES.values(), ids=REJECTED_FILES)
def test_file_exceeding_limit_is_rejected(text, expected):
    with pytest.raises(SchemaError, match=expected):
        Schema.parse(text)


def test_scalars_follow_yaml_1_2():
    assert is_identical(
        parse_yaml("[1e-3, 010, 0o10, 1_000, 12:30, yes, off, TRUE, ~, -.inf, '5', !!str 5]"),
        [0.001, 10, 8, "1_000", "12:30", "yes", "off", True, None, float("-inf"), "5", "5"],
    )


def test_merge_precedence_is_explicit_keys_then_earlier_merges():
    merged = parse_yaml("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")["c"]
    assert merged == {"x": 3, "y": 1, "z": 2}


@pytest.mark.parametrize("text", ["---\na: 1\n---\n", "---\n---\na: 1\n...\n"])
def test_empty_documents_are_ignored(text):
    assert parse_yaml(text) == {"a": 1}


@pytest.mark.parametrize("text", SPECIAL_STRINGS, ids=lambda text: ascii(text[:12]))
def test_format_yaml_round_trips_special_strings(text):
    value = {text: {"key": [text]}}
    assert parse_yaml(format_yaml(value)) == value
    assert "\n" not in format_yaml(value)


def test_format_yaml_round_trips_other_values():
    values = [None, True, -(2**63), 1e-7, 1e22, -0.0, float("nan"), float("inf"), b"\xff", [], {}]
    assert is_identical(parse_yaml(format_yaml(values)), values)


def test_mutated_schema_parses_or_raises_schema_error():
    rng = random.Random(0)
    tokens = "features: { x: &a { dtype: int8 , shape: [ 2 , -1 ] , default: [ 1 , 2 ] , min: 0 } ,"
    tokens = (tokens + " y: { dtype: float16 , shape: [ 3 ] , pad: 1 , max: 2 } , z: *a }").split()
    replacements = [
        *tokens,
        "~",
        ".nan",
        ".inf",
        "9" * 400,
        "true",
        "[]",
        "{}",
        "<<:",
        "!!binary",
        "?",
    ]
    parsed_count = 0
    for _ in range(2000):
        mutated = list(tokens)
        mutated[rng.randrange(len(tokens))] = rng.choice(replacements)
        try:
            parsed_count += bool(Schema.parse(" ".join(mutated)).arrow_schema)
        except SchemaError as error:
            assert error.mistakes
    assert 0 < parsed_count < 2000
