import os

import duckdb
import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA, read_ids, read_rejects
from support.datasets import make_records, write_dataset
from support.records import write_tfrecords
from tfrecast.errors import DataError, UsageError
from tfrecast.pipelines import convert
from tfrecast.readers.discovery import InputFinder
from tfrecast.transforms.file_systems import make_storage_registry

pytestmark = pytest.mark.usefixtures("loop_executor")

TREE = ["d/b.x", "d/a.y", "d/_stats", "d/.crc", "d/_tmp/c.x", "t/top.x", "t/u/v/low.x", "t/_h/z.x"]


def create_files(root, names):
    for name in names:
        write_tfrecords(root / name, [])


def check_completeness(root, *patterns, allow_missing=False):
    finder = InputFinder(make_storage_registry({}))
    patterns = tuple(f"{root}/{pattern}" for pattern in patterns)
    return finder.check_completeness(patterns, finder.find_files(patterns), allow_missing)


def find_files(root, *patterns, check=False):
    finder = InputFinder(make_storage_registry({}))
    patterns = tuple(f"{root}/{pattern}" for pattern in patterns)
    inputs = finder.find_files(patterns)
    if check:
        finder.check_completeness(patterns, inputs)
    return [file.path.removeprefix(f"{root}/") for file in inputs]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["d"], ["d/a.y", "d/b.x"]),
        (["d/*"], ["d/a.y", "d/b.x"]),
        (["d/[ab].?"], ["d/a.y", "d/b.x"]),
        (["d/b.x", "d/a.y"], ["d/a.y", "d/b.x"]),
        (["d", "d/b.x", "d/*.x", "d"], ["d/a.y", "d/b.x"]),
        (["d/_stats"], ["d/_stats"]),
        (["d/_s*"], ["d/_stats"]),
        (["*/*.x"], ["d/b.x", "t/top.x"]),
        (["t/**"], ["t/top.x", "t/u/v/low.x"]),
        (["**/*.x"], ["d/b.x", "t/top.x", "t/u/v/low.x"]),
        (["t/**/**/low.x"], ["t/u/v/low.x"]),
        (["t/u/*"], ["t/u/v/low.x"]),
        (["{d/b,t/top}.x"], ["d/b.x", "t/top.x"]),
        (["{d,t/u/{v,v}}"], ["d/a.y", "d/b.x", "t/u/v/low.x"]),
        (["d/*.{x,y}"], ["d/a.y", "d/b.x"]),
    ],
    ids=str,
)
def test_patterns_match_expected_files(tmp_path, patterns, expected):
    create_files(tmp_path, TREE)
    assert find_files(tmp_path, *patterns) == expected


@pytest.mark.parametrize("pattern", ["absent", "d/*.z", "empty", "d/b.x/below", "absent/**"])
def test_pattern_without_match_fails_even_if_another_matches(tmp_path, pattern):
    create_files(tmp_path, [*TREE, "empty/_SUCCESS"])
    with pytest.raises(DataError, match="no input file matches") as raised:
        find_files(tmp_path, "d", pattern)
    assert raised.value.file == f"{tmp_path}/{pattern}"


def test_each_alternative_must_match(tmp_path):
    create_files(tmp_path, TREE)
    with pytest.raises(DataError, match=r"d/c\.x"):
        find_files(tmp_path, "d/{b,c}.x")


def test_brace_expansion_is_limited(tmp_path):
    with pytest.raises(UsageError, match="limit of 10,000 alternatives"):
        find_files(tmp_path, "{a,b}" * 40)


@pytest.mark.parametrize("pattern", ["a@2.gz", "a@002.gz", "a@*.gz", "{a,a}@2.gz", "?@2.gz"])
def test_shard_count_pattern_matches_complete_set(tmp_path, pattern):
    shards = ["a-00000-of-00002.gz", "a-00001-of-00002.gz"]
    create_files(tmp_path, [*shards, "a-00000-of-00001", "a-b-00000-of-00002.gz"])
    assert find_files(tmp_path, pattern, check=True) == shards
    (tmp_path / shards[1]).unlink()
    with pytest.raises(DataError, match=f"missing: {shards[1]}"):
        find_files(tmp_path, pattern, check=True)


@pytest.mark.parametrize("pattern", ["{a,b}/x@1", "{a,b}", "{a,b}/*", "{a,b}*", "{a,b}/{x,x}@1"])
def test_existing_path_is_not_expanded(tmp_path, pattern):
    create_files(tmp_path, ["{a,b}/x@1", "a/x@1", "b/x-00000-of-00001"])
    assert find_files(tmp_path, pattern) == ["{a,b}/x@1"]


def test_subdirectories_are_rejected_with_recursive_glob_hint(tmp_path):
    create_files(tmp_path, TREE)
    with pytest.raises(UsageError, match=r"has subdirectories \(u\)") as raised:
        find_files(tmp_path, "t")
    assert f"'{tmp_path}/t/**'" in raised.value.hint


def test_directory_links_cause_no_duplicates_or_cycles(tmp_path):
    create_files(tmp_path, ["d/a"])
    (tmp_path / "alias").symlink_to("d")
    (tmp_path / "d/up").symlink_to("..")
    assert find_files(tmp_path, "d/a", "alias/a") == ["d/a"]
    assert len(find_files(tmp_path, "**")) == 1


def test_file_named_asterisk_does_not_shadow_siblings(tmp_path):
    create_files(tmp_path, ["d/*", "d/a", "d/e/b"])
    assert find_files(tmp_path, "d/**") == ["d/*", "d/a", "d/e/b"]


def test_many_named_files_are_found_by_one_listing(tmp_path):
    names = [f"d/{index:02}" for index in range(40)]
    create_files(tmp_path, names)
    assert find_files(tmp_path, *reversed(names), "d/0*") == names


def test_unmatched_special_files_are_ignored(tmp_path):
    write_dataset(tmp_path / "in", [2, 2])
    os.mkfifo(tmp_path / "in/pipe")
    (tmp_path / "in/loop").symlink_to("loop")
    convert(tmp_path / "in/data-*", tmp_path / "out", PARSED_NUMBERED_SCHEMA)
    assert read_ids(tmp_path / "out") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (os.mkfifo, UsageError, "odd is a pipe"),
        (lambda path: path.symlink_to("nowhere"), DataError, "dangling link"),
    ],
    ids=["pipe", "broken link"],
)
def test_matched_special_file_raises(tmp_path, create, error, message):
    create(write_dataset(tmp_path / "in", [2]) / "odd")
    with pytest.raises(error, match=message):
        convert(tmp_path / "in", tmp_path / "out", PARSED_NUMBERED_SCHEMA)


@pytest.mark.parametrize("name", ["two words", "a[1]", "a*", "данные 数据", "a?%20#", "caf\udce9"])
def test_special_characters_in_paths_are_literal(tmp_path, name):
    glob_match = write_dataset(tmp_path / "a1", [1])
    root = tmp_path / name
    write_tfrecords(root / name / name, [*make_records([7, 8]), b"\xff"])
    for pattern in (root / name / name, root / name, root / name / "*"):
        output = root / f"{name} out"
        convert(pattern, output, PARSED_NUMBERED_SCHEMA, overwrite=True, max_rejects=1)
    output.rename(tmp_path / "out")
    (root / f"{name} out.meta").rename(tmp_path / "out.meta")
    assert duckdb.sql(f"select id from '{tmp_path}/out/*.parquet'").fetchall() == [(7,), (8,)]
    assert len(read_rejects(tmp_path / "out.meta")) == 1
    assert len(list(glob_match.iterdir())) == 1


@pytest.mark.parametrize(
    ("stored", "patterns", "missing"),
    [
        ("a-0-of-2 a-1-of-2", ["d"], None),
        ("a-1-of-2 a-2-of-2", ["d"], None),
        ("a-0-of-2 a-1-of-2", ["d/a-0*"], None),
        ("a-0-of-2", ["d/a-0-of-2"], None),
        ("a-0-of-2 a-1-of-2 b-0-of-2", ["d/a*"], None),
        ("a-0-of-2", ["d"], "1 of 2 shards are missing: a-1-of-2"),
        ("a-0-of-2", ["d/*"], "a-1-of-2"),
        ("a-00-of-03.gz a-02-of-03.gz", ["d"], "a-01-of-03.gz"),
        ("a-0-of-3 a-1-of-3", ["d/a-0-of-3", "d/a-1-of-3"], "a-2-of-3"),
        ("a-0-of-2 b-1-of-2", ["d"], "a-1-of-2"),
        ("a-0-of-999999999", ["d"], "999,999,998 of 999,999,999"),
        ("001-of-003.x 003-of-003.x", ["d"], "1 of 3 shards are missing: 002-of-003.x\n"),
        ("a-1-of-3 a-2-of-3", ["d"], r"a-0-of-3 \(or a-3-of-3, if they count from 1\)"),
        ("a-0-of-2 a-1-of-2 a-2-of-2", ["d"], None),
        ("a-0-of-2 a-2-of-2", ["d"], "1 of 3 shards are missing: a-1-of-2"),
        ("part3of8.x", ["d"], "7 of 8"),
        ("a-0005-of-2048", ["d"], "2,047 of 2,048"),
        ("a-0-of-2-9f.x a-1-of-2-c4.x", ["d"], None),
        ("a-0-of-2.9f a-1-of-2.c4", ["d"], None),
        ("a-0-of-3-9f.x a-2-of-3-c4.x", ["d"], r"missing: a-1-of-3\*.x"),
        ("a-0-of-2-9f.x a-0-of-2-9f.idx a-1-of-2-c4.x a-1-of-2-c4.idx", ["d/*.x"], None),
        ("a-0-of-2.x a-0-of-2.idx a-1-of-2.idx", ["d/*.x"], "a-1-of-2.x"),
        ("a-0-of-2.train.gz a-1-of-2.train.gz a-0-of-2.test.gz", ["d"], "a-1-of-2.test.gz"),
    ],
)
def test_missing_shards_are_detected(tmp_path, stored, patterns, missing):
    create_files(tmp_path / "d", stored.split())
    if missing:
        with pytest.raises(DataError, match=missing):
            find_files(tmp_path, *patterns, check=True)
    else:
        assert find_files(tmp_path, *patterns, check=True)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "template",
    [
        *("birds_{:05}-of-00012.x", "{:03}-of-012", "a.{:02}.of.12", "a_{}_of_12.x", "a{}of12"),
        *("a ({} of 12).x", "A-{:04}-OF-0012", "v2-{:09}-of-12gz", "a-1-of-2-{:02}-of-12"),
    ],
)
def test_shard_sets_are_detected_with_any_separator_and_digit_count(tmp_path, template, first):
    create_files(tmp_path / "d", [template.format(first + index) for index in range(12)])
    assert check_completeness(tmp_path, "d") == []
    (tmp_path / "d" / template.format(2)).unlink()
    with pytest.raises(DataError) as raised:
        check_completeness(tmp_path, "d")
    assert raised.value.reason == "missing_shards"
    assert raised.value.message == f"1 of 12 shards are missing: {template.format(2)}"


@pytest.mark.parametrize(
    "stored",
    [
        "week_1_of_2026 week_2_of_2026 week_1_of_2027",
        "day-001-of-2026.x",
        "top-10-of-500 top-10-of-900 best_3_of_5",
        "20260101_of_20260131",
        "class_2024_of_12",
        "Xq3of8Zk.x 2proof4 1_off_3 0of0",
    ],
)
def test_ordinary_names_are_not_sets(tmp_path, stored):
    create_files(tmp_path / "d", stored.split())
    assert check_completeness(tmp_path, "d") == []


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize(
    ("stored", "names"),
    [
        ("a-0-of-1 a-0-of-2 a-1-of-2", "a-*-of-1 and a-*-of-2"),
        ("a-0-of-1 a-2-of-3", "a-*-of-1 and a-*-of-3"),
        ("a_1of1.x a_1of2.x.gz a_2of2.x.gz", "a_*of1.x and a_*of2.x.gz"),
        ("a-0-of-1-77.x a-0-of-2-9f.x a-1-of-2-c4.x", "a-*-of-1-77.x and a-*-of-2*.x"),
    ],
)
def test_two_sets_with_one_name_are_rejected(tmp_path, stored, names, allow_missing):
    create_files(tmp_path / "d", stored.split())
    with pytest.raises(DataError) as raised:
        check_completeness(tmp_path, "d", allow_missing=allow_missing)
    assert raised.value.reason == "mixed_shard_sets"
    assert raised.value.message.startswith(names)


@pytest.mark.parametrize(
    ("stored", "pattern"),
    [
        ("d/a-0-of-1 d/a-0-of-2 d/a-1-of-2", "d/*-of-2"),
        ("d/a-0-of-1 e/a-0-of-2 e/a-1-of-2", "*"),
        ("d/a-0-of-1 d/b-0-of-2 d/b-1-of-2", "d"),
        ("d/a-0-of-1.test d/a-0-of-2.train d/a-1-of-2.train", "d"),
    ],
)
def test_different_totals_are_accepted_in_separate_directories_or_names(tmp_path, stored, pattern):
    create_files(tmp_path, stored.split())
    assert check_completeness(tmp_path, pattern) == []


def test_partially_read_set_produces_warning(tmp_path):
    create_files(tmp_path, ["d/train-00003-of-00016", "e/a-0-of-3", "e/a-1-of-3", "e/a-2-of-3"])
    expected = ["read 1 of 16 shards of train-*-of-00016"]
    assert check_completeness(tmp_path, "d/train-00003-of-00016") == expected
    assert check_completeness(tmp_path, "d", allow_missing=True) == expected
    assert check_completeness(tmp_path, "e/a-[01]*") == ["read 2 of 3 shards of a-*-of-3"]
    assert check_completeness(tmp_path, "*", allow_missing=True) == [
        f"{expected[0]} in {tmp_path}/d"
    ]


def test_partial_set_warnings_are_limited_and_escaped(tmp_path):
    create_files(tmp_path / "d", [f"\x1b{index}-0-of-2" for index in range(25)])
    warnings = check_completeness(tmp_path, "d", allow_missing=True)
    assert warnings[0] == r"read 1 of 2 shards of \x1b0-*-of-2"
    assert warnings[10:] == ["read only part of 15 more shard sets"]


UUID = "0123456789abcdef" * 2
TEMPORARY_PATHS = [
    f"beam-temp-part-{UUID}/1.part",
    "beam-temp-part-0f3a9c/1.part",
    "temp-beam-2017-05-01_10-20-30-0/1",
    ".temp-beam-1/1",
    f"part_temp_{UUID}/1",
    f"part.tmp{UUID}",
    "part.tempstate8417150316",
    "1.0.0.incompleteA1B2C3/part",
    "incomplete.A1B2C3_1.0.0/part",
    f"incomplete.{UUID}.part",
    f"part.incomplete_{UUID}",
    "part-00000-of-00001.incomplete",
]


@pytest.mark.parametrize("pattern", ["d", "d/*", "d/**", "**", "*"])
def test_temporary_files_are_skipped(tmp_path, pattern):
    create_files(tmp_path / "d", ["part", *TEMPORARY_PATHS])
    assert find_files(tmp_path, pattern) == ["d/part"]


def test_names_similar_to_temporary_files_are_read(tmp_path):
    names = ["beam-temp-202601/a", "beam-temp-hall-20260101/a", "beam-temp-a-decade/a", "tmp/a"]
    names += ["beam-temp-a-0f3a9c", "incomplete/a", "orders.incomplete", "incomplete.x", "a.tmp"]
    create_files(tmp_path, names)
    assert find_files(tmp_path, "**") == sorted(names)


@pytest.mark.parametrize("pattern", ["beam-temp-a-0f3a9c", "beam-temp-a-0f3a9c/1", "beam-temp-*"])
def test_explicitly_named_temporary_directory_is_read(tmp_path, pattern):
    create_files(tmp_path, ["a", "beam-temp-a-0f3a9c/1"])
    assert find_files(tmp_path, pattern) == ["beam-temp-a-0f3a9c/1"]


@pytest.mark.parametrize("name", ["beam-temp-a-0f3a9c", "beam-temp-a-0f3a9c/1", f"a.tmp{UUID}"])
def test_temporary_file_from_shell_glob_is_rejected(tmp_path, name):
    create_files(tmp_path, ["a", "beam-temp-a-0f3a9c/1", f"a.tmp{UUID}"])
    with pytest.raises(UsageError, match="left unfinished"):
        find_files(tmp_path, "a", name)


@pytest.mark.parametrize(
    "duplicate", ["d-00{}-of-002", "d_0000{}_of_00002", "d-0000{}-of-00002.gz"]
)
def test_duplicate_shard_set_is_rejected(tmp_path, duplicate):
    create_files(
        tmp_path / "d",
        [name.format(n) for name in ("d-0000{}-of-00002", duplicate) for n in (0, 1)],
    )
    with pytest.raises(DataError, match="two sets of shards with one name"):
        convert(tmp_path / "d", tmp_path / "out", PARSED_NUMBERED_SCHEMA)
