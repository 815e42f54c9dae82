import json
import os
import shutil
import sys

import pytest

from support.conversions import PARSED_NUMBERED_SCHEMA, flip_bits
from support.datasets import PROJECT, make_records, read_files, write_dataset
from support.processes import run_command
from support.records import write_tfrecords
from tfrecast.output.journal import Journal
from tfrecast.pipelines import convert, verify

SHARD = "out/train/part-00001-of-00002.parquet"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    data = write_dataset(root / "data", [40])
    convert(data, root / "out", PARSED_NUMBERED_SCHEMA, split="train=0.5,eval=0.5", num_shards=2)
    return root


@pytest.fixture
def root(published, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(published, tmp_path / "copy"))
    return tmp_path / "copy"


def list_problems(output, **options):
    return [(p["kind"], os.path.relpath(p["path"])) for p in verify(output, **options)["problems"]]


def test_intact_output_verifies_without_writes_or_beam_import(root):
    before = read_files(root)
    script = (
        "import sys; from tfrecast.pipelines.cli import main;"
        "sys.exit(main(['verify', 'out']) or 'apache_beam' in sys.modules)"
    )
    result = run_command(
        sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(PROJECT)}
    )
    assert result.returncode == 0
    assert result.stdout.startswith("intact: out has its 40 rows in 4 shards")
    assert read_files(root) == before


@pytest.mark.parametrize(
    ("path", "change", "kind"),
    [
        (SHARD, None, "missing"),
        (SHARD, lambda old: flip_bits(old, 20, 1), "changed"),
        (SHARD, lambda old: old[:-1], "changed"),
        ("out/_SUCCESS", None, "missing"),
        ("out/_SUCCESS", lambda old: b"x", "changed"),
        ("out/eval/.more.parquet", lambda old: b"", "extra"),
        ("out.meta/schema.yaml", lambda old: old + b"# note\n", "changed"),
        ("out.meta/schema.yaml", None, "missing"),
        ("out.meta/publishing.json", lambda old: Journal("a" * 32, []).to_json(), "unfinished"),
    ],
)
def test_each_problem_is_reported(root, cli, path, change, kind):
    file = root / path
    if change:
        file.write_bytes(change(file.read_bytes() if file.exists() else b""))
    else:
        file.unlink()
    assert list_problems("out") == [(kind, path)]
    code, out, _ = cli("verify", "out")
    assert (code, out.startswith(f"{kind}: {path}: ")) == (1, True)


def test_renamed_directory_is_reported_as_missing_and_extra(root):
    (root / "out/eval").rename(root / "out/test")
    missing = [("missing", f"out/eval/part-0000{n}-of-00002.parquet") for n in range(2)]
    assert list_problems("out") == [*missing, ("extra", "out/test")]


def test_report_is_located_by_meta_dir_or_job_file(root, cli):
    (root / "out.meta").rename(root / "elsewhere")
    code, _, err = cli("verify", "out")
    assert (code, "--meta_dir" in err) == (2, True)
    code, out, _ = cli("verify", "--json", "out", "--meta-dir", "elsewhere")
    assert (code, json.loads(out)["intact"]) == (0, True)
    (root / "job.yaml").write_text("input: data\noutput: out\nmeta_dir: elsewhere\n")
    assert cli("verify", "--config", "job.yaml").code == 0
    assert cli("verify").code == 2


def test_output_with_rejects_is_intact(tmp_path, cli):
    write_tfrecords(tmp_path / "data", [*make_records(range(3)), b"\xff"])
    report = convert(tmp_path / "data", tmp_path / "out", PARSED_NUMBERED_SCHEMA, max_rejects=1)
    assert report["records_rejected"] == 1
    assert cli("verify", tmp_path / "out").code == 0
    shutil.rmtree(tmp_path / "out.meta/rejects")
    assert list_problems(tmp_path / "out") == []


def test_format_version_1_output_is_verified(tmp_path, monkeypatch):
    stored = PROJECT / "tests/output/format_version_1"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "old", copy_function=shutil.copyfile))
    assert verify("out")["intact"]
    shard = tmp_path / "old/out/part-00000-of-00002.tfrecord"
    shard.write_bytes(flip_bits(shard.read_bytes(), 30))
    assert list_problems("out") == [("changed", "out/part-00000-of-00002.tfrecord")]
