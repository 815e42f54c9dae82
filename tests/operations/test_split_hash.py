import math
import random
from fractions import Fraction

import numpy as np
import pytest

from support.partitioning import HASH_CODE_NAMESPACE, assign_directories, make_rows
from support.schemas import generate_row, generate_schema
from tfrecast.codec.flat_column import FlatColumn
from tfrecast.codec.rows import Rows
from tfrecast.operations.split_partitioner import hash_rows

ROW_COUNT = 100_000
NAN_WITH_PAYLOAD = np.uint64(0xFFF8000000000123).view(np.float64).item()


def hash_all_columns(rows, seed=0):
    return hash_rows(rows, tuple(range(len(rows.columns))), seed)


def hash_value(declaration, value, seed=0, section="features"):
    return hash_all_columns(make_rows({"x": declaration}, section, x=[value]), seed).item()


def declare_list(dtype, *shape):
    return {"dtype": dtype, "shape": list(shape or [-1]), "nullable": True}


def declare_timestamp(unit):
    return {"dtype": "timestamp", "unit": unit}


def make_consecutive_rows(step=1):
    return make_rows({"x": "int64"}, x=np.arange(ROW_COUNT) * step)


def is_uniform(bin_indexes):
    """Runs a chi-squared test on 256 bins, with a false failure rate of about 1e-6."""
    expected = len(bin_indexes) / 256
    statistic = (
        (np.bincount(bin_indexes.astype(int), minlength=256) - expected) ** 2
    ).sum() / expected
    return 160 < statistic < 380


# Users' splits depend on these values. Changing one is a bug, even if the docs change too.
@pytest.mark.parametrize(
    ("declaration", "value", "seed", "expected"),
    [
        ("int64", 42, 0, 0x648F81159543927B),
        ("int64", 42, 1, 0x1F80FFF3F8077959),
        ("int8", -1, -1, 0x3116A816C35898C4),
        (declare_list("string"), None, 0, 0x48218226FF3CD4BF),
        ("float32", 1.5, 0, 0x069D799F4A1220EF),
        ("string", "naïve, and long", 0, 0x91F918D80729A908),
        (declare_list("int32"), [1, 2, 3], 0, 0x8B61DF0BC0562DCC),
        (declare_timestamp("s"), 1_800_000_000, 0, 0x8100B481CF2D9ED8),
        ("date", 42, 0, 0x648F81159543927B),
    ],
)
def test_hash_equals_pinned_value(declaration, value, seed, expected):
    assert hash_value(declaration, value, seed) == expected


def test_row_hash_is_independent_of_column_order():
    for features in ({"x": "int64", "y": "string"}, {"y": "string", "x": "int64"}):
        assert hash_all_columns(make_rows(features, x=[7], y=["a"])).item() == 0x29F8A6BE149EB50B


@pytest.mark.parametrize("seed", range(40))
def test_kernel_matches_documented_definition(seed):
    rng = random.Random(seed)
    schema = generate_schema(rng)
    python_rows = [generate_row(rng, schema) for _ in range(30)]
    rows = make_rows(
        schema, **{name: [row[name] for row in python_rows] for name in python_rows[0]}
    )
    assert hash_all_columns(rows, seed).tolist() == [
        HASH_CODE_NAMESPACE["row_hash"](row, seed) for row in python_rows
    ]

    split_by = tuple(rng.sample(list(python_rows[0]), rng.randint(1, 2)))
    fractions = {"b": Fraction(1, 3), "c": Fraction(1, 2), "a": Fraction(1, 6)}
    assert assign_directories(rows, split=fractions, split_by=split_by, seed=seed) == [
        HASH_CODE_NAMESPACE["split_of"]({name: row[name] for name in split_by}, fractions, seed)
        for row in python_rows
    ]


def test_hash_reads_any_text_length_at_buffer_end():
    for size in range(26):
        text = bytes(range(255, 255 - size, -1))
        assert hash_value("bytes", text) == HASH_CODE_NAMESPACE["row_hash"]({"x": text})


@pytest.mark.parametrize(
    "equivalent_cases",
    [
        [(f"{sign}int{bits}", 1) for sign in ("", "u") for bits in (8, 16, 32, 64)]
        + [
            ("bool", True),
            (declare_list("int64"), [1]),
            ({"dtype": "int64", "encoding": "raw"}, 1),
        ],
        [("int8", -3), ("int64", -3)],
        [("uint32", 2**32 - 1), ("int64", 2**32 - 1)],
        [(f"float{bits}", 0.375) for bits in (16, 32, 64)],
        [("float32", -0.0), ("float64", -0.0), ("float64", 0.0)],
        [
            ("float32", math.nan),
            ("float64", NAN_WITH_PAYLOAD),
            (declare_list("float16"), [math.nan]),
        ],
        [("string", "é"), ("bytes", "é".encode())],
        [(declare_timestamp(unit), -5 * 1000**n) for n, unit in enumerate(["s", "ms", "us", "ns"])],
        [(declare_timestamp("s"), 10**12), (declare_timestamp("us"), 10**18)],
        [(declare_list("int64"), [1, 2, 3, 4]), (declare_list("uint8", 2, 2), [[1, 2], [3, 4]])],
        [
            (declare_list("int64"), []),
            (declare_list("int64"), None),
            ({"dtype": "bool", "nullable": True}, None),
        ],
    ],
)
def test_hash_is_independent_of_value_representation(equivalent_cases):
    assert len({hash_value(*case) for case in equivalent_cases}) == 1


def test_sequence_hashes_as_flattened_values():
    steps = hash_value(declare_list("int64"), [[1], None, [], [2, 3]], section="sequence_features")
    assert steps == hash_value(declare_list("int64"), [1, 2, 3])


def test_hash_ignores_values_masked_by_null():
    schema = make_rows({"x": {"dtype": "int64", "nullable": True}}, x=[None]).schema
    column = FlatColumn(np.array([5, 6]), present=np.array([False, False]))
    assert (
        hash_all_columns(Rows(schema, [column], 2, None)).tolist()
        == [hash_value(declare_list("int64"), None)] * 2
    )


def test_different_values_have_different_hashes():
    texts = [None, [""], ["", ""], ["\0"], ["a"], ["a\0"], ["ab"], ["a", "b"], ["b", "a"]]
    numbers = [None, [0], [0, 0], [0, 1], [1, 0]]
    for dtype, values in (("string", texts), ("int64", numbers)):
        assert len({hash_value(declare_list(dtype), value) for value in values}) == len(values)


def test_one_hot_rows_have_different_hashes():
    columns = {f"c{index}": column for index, column in enumerate(np.eye(40, dtype=bool))}
    assert len(set(hash_all_columns(make_rows(dict.fromkeys(columns, "bool"), **columns)))) == 40


@pytest.mark.parametrize("step", [1, 1000, 2**32])
def test_consecutive_integer_hashes_are_uniform_and_independent(step):
    hashes = hash_all_columns(make_consecutive_rows(step))
    assert is_uniform(hashes >> 56)
    assert is_uniform(hashes & 255)
    assert is_uniform((hashes[::2] >> 60) * 16 + (hashes[1::2] >> 60))


def test_numbered_string_hashes_are_uniform():
    names = [f"user-{index:08}" for index in range(ROW_COUNT)]
    assert is_uniform(hash_all_columns(make_rows({"x": "string"}, x=names)) >> 56)


@pytest.mark.parametrize("seed", [1, 2, 2**32, -1])
def test_seeds_are_independent(seed):
    rows = make_consecutive_rows()
    assert is_uniform((hash_all_columns(rows) >> 60) * 16 + (hash_all_columns(rows, seed) >> 60))


def test_changing_fraction_reassigns_only_the_difference():
    rows = make_consecutive_rows()

    def assign_splits(**percents):
        fractions = {name: Fraction(percent, 100) for name, percent in percents.items()}
        return np.array(assign_directories(rows, split=fractions))

    before, after = (
        assign_splits(eval=5, train=90, test=5),
        assign_splits(eval=10, train=85, test=5),
    )
    is_reassigned = before != after
    assert set(zip(before[is_reassigned], after[is_reassigned], strict=True)) == {("train", "eval")}
    assert is_reassigned.mean() == pytest.approx(0.05, abs=0.003)
    assert (after == "train").mean() == pytest.approx(0.85, abs=0.005)
