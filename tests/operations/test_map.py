import subprocess
import sys

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from apache_beam.internal.cloudpickle import cloudpickle

from support.operations import FILE, apply_options, make_table
from tfrecast import Schema
from tfrecast.errors import DataError, UsageError
from tfrecast.operations.builder import build_operations

SCHEMA = Schema.parse("""
features:
  id: {dtype: int64, max: 100}
  text: {dtype: string, nullable: true}
ignore: ["*"]
""")
TABLE = make_table(SCHEMA, id=[0, 1, 2, 3], text=["a b", "c", None, "d"])
SOURCE = """\
from __future__ import annotations
import dataclasses
print("loaded")

@dataclasses.dataclass
class Settings:
    rows: int = 1

def first(batch):
    return batch.slice(0, Settings().rows)

def broken(batch):
    return {}["key"]
"""


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "steps.py").write_text(SOURCE)
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package" / "steps.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def get_map_error(function, **options):
    with pytest.raises(DataError) as caught:
        apply_options(SCHEMA, TABLE, map=function, **options)
    return caught.value


def make_column_setter(name, values):
    return lambda batch: pa.record_batch(batch.to_pydict() | {name: values(batch)})


@pytest.mark.parametrize(
    ("function", "expected_ids"),
    [
        (lambda batch: pa.Table.from_batches([batch, batch]), [0, 1, 2, 3] * 2),
        (lambda batch: batch.slice(1, 2).select(["text", "id"]), [1, 2]),
        (lambda batch: pa.RecordBatch.from_pylist([]), []),
        (lambda batch: pa.table({}), []),
        (make_column_setter("text", lambda batch: batch["text"].dictionary_encode()), [0, 1, 2, 3]),
        (
            make_column_setter("text", lambda batch: batch["text"].cast(pa.large_string())),
            [0, 1, 2, 3],
        ),
        (make_column_setter("text", lambda batch: [None] * len(batch)), [0, 1, 2, 3]),
        ("copy:copy", [0, 1, 2, 3]),
    ],
)
def test_result_may_have_any_row_count_and_arrow_layout(function, expected_ids):
    actual, errors = apply_options(SCHEMA, TABLE, map=function)
    assert (actual["id"].to_pylist(), errors) == (expected_ids, {})


def test_result_violating_schema_rejects_its_record():
    def scale_and_duplicate(batch):
        batch = batch.set_column(0, "id", pc.multiply(batch["id"], 40))
        return pa.concat_batches([batch, batch])

    actual, errors = apply_options(SCHEMA, TABLE, map=scale_and_duplicate)
    assert sorted(actual["id"].to_pylist()) == [0, 0, 40, 40, 80, 80]
    assert (list(errors), errors[3].reason, errors[3].feature) == ([3], "out_of_bounds", "id")
    assert "--map" in errors[3].message


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (
            make_column_setter("words", lambda batch: pc.split_pattern(batch["text"], " ")),
            'adds "words"',
        ),
        (
            make_column_setter("id", lambda batch: pc.divide(batch["id"], 1.0)),
            '"id" as double, not int64',
        ),
        (lambda batch: batch.select(["id"]), 'lacks "text"'),
    ],
)
def test_schema_mismatch_error_suggests_valid_schema(function, expected_message):
    error = get_map_error(function)
    assert expected_message in error.message
    proposed = Schema.parse(error.message.split("it matches this schema:\n")[1])
    actual = apply_options(SCHEMA, TABLE, map=function, output_schema=proposed).table
    assert actual.to_pylist() == function(TABLE.to_batches()[0]).to_pylist()


@pytest.mark.parametrize(
    ("function", "output_schema", "expected"),
    [
        (lambda batch: batch.rename_columns(["photo", "class"]), None, ("image", ("cat", "dog"))),
        (lambda batch: batch, "features: {other: int64}", ("image", ("cat", "dog"))),
        (make_column_setter("image", lambda batch: [[b"crop"]]), None, ("image", ("cat", "dog"))),
        (lambda batch: pa.record_batch({"a": [b"other"], "b": [7]}), None, (None, ())),
    ],
    ids=["renamed", "undeclared", "reshaped", "unrelated"],
)
def test_proposed_schema_keeps_media_and_labels(function, output_schema, expected):
    schema = Schema.parse(
        "features: {image: {dtype: bytes, media: image}, label: {dtype: int64, labels: [cat, dog]}}"
    )
    table = make_table(schema, image=[b"png"], label=[1])
    declared = output_schema and Schema.parse(output_schema)
    with pytest.raises(DataError) as caught:
        apply_options(schema, table, map=function, output_schema=declared)
    proposed = Schema.parse(caught.value.message.split("it matches this schema:\n")[1])
    assert (proposed.features[0].media, proposed.features[1].labels) == expected
    assert not apply_options(schema, table, map=function, output_schema=proposed).errors


def test_output_schema_casts_but_does_not_drop_or_fill_columns():
    def make_options(text):
        return {"output_schema": Schema.parse(f"{{features: {{id: int8, {text}}}, ignore: ['*']}}")}

    actual = apply_options(
        SCHEMA,
        TABLE,
        map="copy:copy",
        columns=("id",),
        **make_options("text: {dtype: bytes, nullable: true}"),
    )
    assert actual.table.schema == pa.schema({"id": pa.int8()})
    error = get_map_error("copy:copy", **make_options("other: {dtype: int64, default: 0}"))
    assert 'lacks "other"; adds "text"' in error.message
    error = get_map_error("copy:copy", **make_options("text: int64"))
    assert (error.feature, error.reason, error.file) == ("text", "map_failed", FILE)


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda batch: None, "returned NoneType"),
        (lambda batch: sys.exit(0), "SystemExit: 0"),
        (lambda batch: batch.append_column("id", batch["id"]), "same name"),
        (make_column_setter("x", lambda batch: [{"a": 1}] * len(batch)), 'no dtype matches "x"'),
    ],
)
def test_invalid_result_or_exit_raises_map_failed(function, expected_message):
    error = get_map_error(function)
    assert (error.reason, expected_message in error.message) == ("map_failed", True)


def test_exception_reports_user_traceback_and_record_location(project_directory):
    error = get_map_error("steps.py:broken", where="id > 0")
    assert (error.reason, error.file, error.record_index) == ("map_failed", FILE, 1)
    assert "to record 3" in error.message
    assert error.message.count('File "') == 1
    assert 'steps.py", line 13, in broken\n    return {}["key"]' in error.message


@pytest.mark.parametrize("name", ["steps.py:first", "steps:first", "my_package.steps:first"])
def test_local_module_is_pickled_by_value_and_executed_once(name, project_directory, capsys):
    pickled = cloudpickle.dumps(build_operations(SCHEMA, map=name))
    assert len(apply_options(SCHEMA, TABLE, map=name).table) == 1
    assert capsys.readouterr().out == "loaded\n"
    for path in list(project_directory.rglob("*.py")):
        path.unlink()
    script = """if True:
        import pickle, sys, pyarrow
        pickled, batch = sys.stdin.buffer.read(), pyarrow.record_batch({"a": [1, 2]})
        print([len(pickle.loads(pickled)[0].function(batch)) for _ in range(2)])
    """
    stdout = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert stdout == b"loaded\n[1, 1]\n"


def test_module_supports_relative_imports(project_directory):
    (project_directory / "my_package" / "outer.py").write_text("from .steps import first")
    assert len(apply_options(SCHEMA, TABLE, map="my_package.outer:first").table) == 1


@pytest.mark.parametrize(
    ("name", "source", "expected_message"),
    [
        ("steps", "", "MODULE:FUNCTION"),
        ("steps.py", "", "MODULE:FUNCTION"),
        ("a/b:f", "", "neither a module nor"),
        ("absent.py:f", "", "No such file"),
        ("absent_module:f", "", "No module named 'absent_module'"),
        ("steps:frist", "", "did you mean `first`"),
        ("bad.py:f", "def f(:", "SyntaxError"),
        ("bad.py:f", "\nimport absent_module", "bad.py:2: ModuleNotFoundError"),
        ("bad.py:f", "raise SystemExit(0)", "SystemExit"),
        ("bad.py:f", "f = 3", "not a callable"),
        ("bad.py:f", "def f(a, b): pass", "'b'"),
    ],
)
def test_invalid_function_name_raises_usage_error(
    name, source, expected_message, project_directory
):
    (project_directory / "bad.py").write_text(source)
    with pytest.raises(UsageError) as caught:
        build_operations(SCHEMA, map=name)
    assert expected_message in str(caught.value)
