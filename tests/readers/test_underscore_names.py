import gzip
import re

import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA
from support.directories import write_files
from support.parquet import write_parquet
from support.records import write_tfrecords
from tfrecast.errors import UsageError
from tfrecast.pipelines import read, validate

pytestmark = pytest.mark.usefixtures("loop_executor")


def read_ids(*arguments):
    return sorted(read(*arguments).read_all()["id"].to_pylist())


@pytest.mark.parametrize("partition", ["", "dt=1/"])
@pytest.mark.parametrize("pattern", ["", "**", "{}*", "{}*.parquet"])
def test_hidden_data_is_rejected_and_both_hints_work(tmp_path, pattern, partition):
    write_parquet(tmp_path / f"{partition}eu.parquet", {"id": [1]})
    write_parquet(tmp_path / f"{partition}_other.parquet", {"id": [2]})
    pattern = tmp_path / pattern.format(partition)
    with pytest.raises(UsageError, match=r"_other\.parquet contains data") as raised:
        read(pattern)
    including, excluding = re.findall("'(.*?)'", raised.value.hint)
    assert read_ids([pattern, including]) == [1, 2]
    assert read_ids(excluding) == [1]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_hint_for_splits_has_no_glob(tmp_path, compress):
    hidden = write_files(tmp_path, {"train/a": [0], "test/a": [1], "test/_b": [2]}) / "test/_b"
    hidden.write_bytes(compress(hidden.read_bytes()))
    with pytest.raises(UsageError, match="_b contains data") as raised:
        validate(tmp_path, PARSED_NUMBERED_SCHEMA)
    assert "*" not in raised.value.hint
    hidden.rename(tmp_path / "test/.b")
    assert validate(tmp_path, PARSED_NUMBERED_SCHEMA)["records_read"] == 2


def test_writers_metadata_is_skipped(tmp_path):
    for name in ("a.parquet", "_metadata", "_common_metadata", "_temporary/0/a.parquet"):
        write_parquet(tmp_path / name, {"id": [1]})
    # A DatasetFeatureStatisticsList with `num_examples: 20`.
    write_tfrecords(tmp_path / "_stats.pb", [b"\x0a\x02\x10\x14"])
    (tmp_path / "_index.json.gz").write_bytes(gzip.compress(b"{}"))
    assert read_ids(tmp_path) == read_ids(tmp_path / "**") == [1]


@pytest.mark.parametrize("pattern", ["", "**", "*", "*/a"])
def test_skipped_directory_is_reported(tmp_path, pattern):
    write_files(tmp_path, {"train/a": [0], "_backup/a": [1]})
    assert validate(tmp_path / pattern, PARSED_NUMBERED_SCHEMA)["skipped"] == [
        f"{tmp_path}/_backup"
    ]


def test_partition_key_may_start_with_an_underscore(tmp_path):
    write_parquet(tmp_path / "_day=1/a.parquet", {"id": [1]})
    assert read(tmp_path).read_all().to_pylist() == [{"id": 1, "_day": "1"}]
