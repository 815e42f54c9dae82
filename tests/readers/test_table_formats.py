"""Directories whose files are not one table's rows: transactional tables and mixed tables."""

import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA
from support.directories import write_files
from support.interception import intercept_calls
from support.parquet import write_parquet
from tfrecast import Schema
from tfrecast.errors import DataError, UsageError
from tfrecast.pipelines import read

pytestmark = pytest.mark.usefixtures("loop_executor")

UUID = "0f3a9c1e-0000-4000-8000-0123456789ab"
# By format: a file of its log, and the directory of its data files.
LAYOUTS = {
    "Delta": ("_delta_log/00000000000000000000.json", "dt=1/hour=2"),
    "Hudi": (".hoodie/hoodie.properties", "2027/01"),
    "Iceberg": (f"metadata/00001-{UUID}.metadata.json", "data/dt=1"),
    "Spark streaming": ("_spark_metadata/0", "dt=1/hour=2"),
}


def write_log(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text("{}")


def read_ids(*arguments):
    return read(*arguments).read_all()["id"].to_pylist()


@pytest.mark.parametrize("table_format", LAYOUTS)
@pytest.mark.parametrize(
    "pattern",
    [
        *("lake", "lake/t", "lake/t/*", "lake/t/**", "**/*.parquet", "lake/t/{top}", "link"),
        *("lake/t/{data}", "lake/t/{data}/*", "lake/t/{data}/a.parquet", "lake/t/*/*/a.parquet"),
    ],
)
def test_table_is_rejected_through_any_path(tmp_path, table_format, pattern):
    log, data = LAYOUTS[table_format]
    root = tmp_path / "lake/t"
    write_log(root, log)
    write_parquet(root / data / "a.parquet", {"id": [1]})
    (tmp_path / "link").symlink_to(root / data)
    with pytest.raises(UsageError, match=f"{root} is .*{table_format}") as raised:
        read(tmp_path / pattern.format(data=data, top=data.split("/")[0]))
    assert "export the table" in raised.value.hint
    assert "**" not in raised.value.hint


def test_streamed_tfrecords_are_rejected(tmp_path):
    write_log(write_files(tmp_path, {"dt=1/a": [0]}), "_spark_metadata/0")
    with pytest.raises(UsageError, match="Spark streaming"):
        read(tmp_path / "dt=1/a", PARSED_NUMBERED_SCHEMA)


def test_files_beside_a_table_are_read(tmp_path):
    write_log(tmp_path / "table", LAYOUTS["Delta"][0])
    write_parquet(tmp_path / "table/part.parquet", {"id": [1]})
    write_parquet(tmp_path / "data/export.parquet", {"id": [2]})
    write_log(tmp_path, "metadata/dataset.metadata.json")
    assert read_ids(tmp_path / "data") == read_ids(tmp_path / "*/export.parquet") == [2]


def test_tfrecord_directory_needs_no_extra_listing(tmp_path, monkeypatch):
    data = write_files(tmp_path / "in", {f"dt={day}/a": [day] for day in range(20)})
    calls = []
    intercept_calls(monkeypatch, ["list_directory"], lambda *call: calls.append(call[-1]))
    read(data, Schema.parse('features: {id: int64}\nignore: ["*"]'))
    assert sorted(calls) == sorted(map(str, [data, *data.iterdir()]))


@pytest.mark.parametrize("other", ["meta/tasks.parquet", "data/tasks.parquet"])
def test_two_tables_are_rejected_unless_schema_combines_them(tmp_path, other):
    frames = write_parquet(tmp_path / "data/0.parquet", {"id": [1], "frame": [0], "task_id": [7]})
    tasks = write_parquet(tmp_path / other, {"task_id": [7], "task": ["lift"]})
    with pytest.raises(DataError, match="different tables") as raised:
        read(tmp_path / "**")
    assert (raised.value.file, str(frames) in raised.value.message) == (str(tasks), True)
    features = {"id": {"dtype": "int64", "nullable": True}, "task_id": "int64"}
    schema = Schema.from_dict({"features": features, "ignore": ["frame", "task"]})
    assert read_ids(tmp_path / "**", schema) == [1, None]


@pytest.mark.parametrize("versions", ["id id,a id,a,b,c", "id,a,old id,a,new", "id,a id,b id,a,b"])
def test_versions_of_one_table_are_read(tmp_path, versions):
    for index, names in enumerate(versions.split()):
        write_parquet(tmp_path / f"{index}.parquet", {name: [index] for name in names.split(",")})
    assert read_ids(tmp_path) == list(range(index + 1))
