"""Runs the examples in the README, the manual and configs/."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.datasets import PROJECT, normalize_summary
from support.records import EmptyList, make_example, write_tfrecords
from tfrecast import Schema
from tfrecast.codec.validation_result import Reason
from tfrecast.options import OPTION_SPECS
from tfrecast.output.report import Report
from tfrecast.pipelines import convert, read

README, DOCS, CONFIGS = PROJECT / "README.md", PROJECT / "docs", PROJECT / "configs"
IMAGE = (np.arange(10_000) % 251).astype(np.uint8).reshape(100, 100)
# Serialized TensorProtos up to their content: the dtype, the shape, and the content's length.
DOUBLE_TENSOR = bytes.fromhex("0802 1200 2208")
IMAGE_TENSOR = bytes.fromhex("0804 1208 12020864 12020864 22904e")
TENTH = np.float64(0.1).tobytes()

# For each example schema: a record, and the row that it must become.
SCHEMA_CASES = {
    "doubles": (
        make_example({"widened": 0.1, "raw": TENTH, "tensor": DOUBLE_TENSOR + TENTH}),
        {"widened": float(np.float32(0.1)), "raw": 0.1, "tensor": 0.1},
    ),
    "defaults": (
        make_example({"age": 7, "likes": ["tea", "rain", "maps"]}),
        {"name": "", "age": 7, "height": 0, "parents": ["", ""], "likes": ["tea", "rain", "maps"]},
    ),
    "lists": (
        make_example({"variable": [1, 2, 3, 4], "padded": [1, 2, 3, 4]}),
        {"variable": [1, 2, 3, 4], "padded": [1, 2, 3, 4, 0, 0, 0, 0]},
    ),
    "images": (
        make_example(
            {
                "from_int64s": IMAGE.ravel().tolist(),
                "from_bytes": IMAGE.tobytes(),
                "from_tensor": IMAGE_TENSOR + IMAGE.tobytes(),
            }
        ),
        dict.fromkeys(["from_int64s", "from_bytes", "from_tensor"], IMAGE.tolist()),
    ),
    "detection": (
        make_example(
            {"height": 1, "width": 2, "pixels": bytes(range(6)), "debug/host": "a"}
            | {"image/boxes": [0.0, 0.25, 0.5, 1.0], "labels": [9]}
        ),
        {"height": 1, "width": 2, "pixels": [[[0, 1, 2], [3, 4, 5]]]}
        | {"boxes": [[0, 0.25, 0.5, 1]], "labels": [9]},
    ),
    "ragged": (
        make_example(
            {"words/values": ["a", "b", "c"], "words/lengths": [2, 0, 1], "label": 1}
            | {"mask/value": zlib.compress(b"\0\1"), "mask/shape": [2, 1]}
            | {"state": [TENTH * 2], "photo": b"\xff"}
        ),
        {"words": [["a", "b"], [], ["c"]], "mask": [[False], [True]], "state": [[0.1, 0.1]]}
        | {"label": 1, "photo": b"\xff"},
    ),
    "payloads": (b"\xff\0", {"frame": b"\xff\0"}),
    "sequences": (
        make_example(
            {"clip": "a"},
            {"audio": [b"\1\2\3\4"], "words": [["hi"], None, EmptyList("bytes_list")]},
        ),
        {"clip": "a", "audio": [[1, 2, 3, 4]], "words": [["hi"], None, []]},
    ),
}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_shell(command, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(
        command, shell=True, cwd=directory, env=os.environ | {"PATH": path}, **options
    )


@pytest.fixture(scope="module")
def demo_clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    shutil.copytree(CONFIGS, directory / "configs")
    assert run_shell("python configs/make_demo_data.py demo/data", directory).returncode == 0
    return directory


@pytest.fixture
def clone(demo_clone, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(demo_clone, tmp_path / "clone"))
    return Path.cwd()


def test_readme_commands_print_documented_output(clone):
    sessions = [
        re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]
        for block in find_code_blocks(README, "console")
    ]
    commands = [entry.split("\n", 1) for session in sessions for entry in session]
    assert len(commands) >= 7
    for command, expected_output in commands:
        result = run_shell(command, clone)
        assert normalize_summary(result.stdout) == normalize_summary(expected_output), command
        assert result.returncode == int(expected_output.startswith("error:"))


def test_readme_shows_the_demo_schema():
    assert find_code_blocks(README, "yaml") == [(CONFIGS / "schemas/demo.yaml").read_text()]


@pytest.mark.parametrize(
    ("page", "written"), [(README, "demo/stock/part*"), (DOCS / "python.md", "demo/good/part*")]
)
def test_python_snippets_run(clone, page, written):
    for snippet in find_code_blocks(page, "python"):
        exec(snippet, {})
    if page == README:
        assert sum(pq.read_metadata(file).num_rows for file in clone.glob(written)) == 10_000
    else:
        assert read(written, "configs/schemas/demo.yaml").read_all().num_rows == 10_000


@pytest.mark.parametrize("name", SCHEMA_CASES)
def test_example_schema_converts(tmp_path, name):
    record, row = SCHEMA_CASES[name]
    data = write_tfrecords(tmp_path / "data", [record])
    convert(data, tmp_path / "out", CONFIGS / "schemas" / f"{name}.yaml")
    assert pq.read_table(tmp_path / "out").to_pylist() == [row]


def test_nightly_job_rebuilds_in_place(clone, cli):
    for _ in range(2):
        assert cli("convert", "--config", "configs/jobs/nightly_parquet.yaml").code == 0
    assert pq.read_table("demo/nightly")["id"].to_pylist() == list(range(10_000))


def test_training_job_shuffles_and_re_encodes(clone, cli):
    assert cli("convert", "--config", "configs/jobs/training_set.yaml").code == 0
    source = read("demo/data", "configs/schemas/demo.yaml").read_all().to_pylist()
    expected = [
        ((row["tokens"] + [0] * 16)[:16], row["price"] or 0, row["stars"]) for row in source
    ]
    written = read("demo/train", "demo/train.meta/schema.yaml").read_all().to_pylist()
    rows = [tuple(row.values()) for row in written]
    assert rows != expected
    assert sorted(rows) == sorted(expected)


def test_every_config_is_run():
    assert {path.stem for path in CONFIGS.rglob("*.yaml")} == {
        *SCHEMA_CASES,
        *("demo", "training", "nightly_parquet", "training_set", "logs"),
    }


def test_schemas_in_the_manual_load():
    page = DOCS / "schema.md"
    assert len(Schema.parse(find_code_blocks(page, "yaml")[0]).features) == 10
    declarations = re.findall(r"\| `(\{dtype.*?\})`", page.read_text())
    assert len(declarations) >= 6
    for declaration in declarations:
        Schema.parse(f"features:\n  x: {declaration}")


def test_manual_covers_every_option_reason_and_report_field():
    usage, outputs = ((DOCS / page).read_text() for page in ("command-line.md", "outputs.md"))
    assert [name for name in OPTION_SPECS if f"-{name}" not in usage] == []
    assert [word for word in (*Reason, *Report.__annotations__) if f"`{word}`" not in outputs] == []


@pytest.mark.parametrize("page", [README, *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
