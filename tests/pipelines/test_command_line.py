import io
import json
import signal
import subprocess
import sys
import time

import pytest

from support.datasets import read_files, read_parquet_ids, write_dataset
from support.records import make_example, write_tfrecords
from tfrecast import __version__
from tfrecast.options import parse_option
from tfrecast.pipelines.cli import progress_display, summary
from tfrecast.progress import Phase, Progress

MODULE = [sys.executable, "-m", "tfrecast.pipelines"]


@pytest.fixture
def job(tmp_path, schema_file):
    data = write_dataset(tmp_path / "in", [3, 3])
    return ["convert", "--input", data, "--schema", schema_file, "--output", tmp_path / "out"]


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_skip_slow_imports(flag):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *MODULE[1:], flag], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert ("--num_shards" if flag == "--help" else __version__) in result.stdout
    assert "argparse" in imported
    assert not imported & {"apache_beam", "numba", "numpy", "pyarrow"}


def test_run_prints_summary_without_beam_logs(job):
    result = subprocess.run([*MODULE, *job], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    assert [line.split()[:3] for line in result.stderr.splitlines()] == [
        ["read", "6", "records"],
        ["wrote", "6", "rows"],
    ]


def test_closed_pipe_keeps_validation_exit_code(tmp_path, schema_file):
    data = write_tfrecords(tmp_path / "data", [make_example({"id": 1})])
    command = [*MODULE, "validate", "--input", data, "--schema", schema_file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_flags_accept_dashes_and_false(job, cli, tmp_path):
    code, out, _ = cli(*job, "--num-shards=2", "--allow-damaged=false", "--json")
    assert (code, read_parquet_ids(tmp_path / "out")) == (0, [[0, 1, 2], [3, 4, 5]])
    assert json.loads(out)["options"]["allow_damaged"] is False
    assert [cli(*job, f"--overwrite={word}").code for word in ("False", "true")] == [2, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num_shard", "2"], "did you mean --num_shards?"),
        (["--over"], "unknown option --over"),
        (["--runer=DirectRunner"], "did you mean --runner?"),
        (["--sample", "3"], "does not apply to convert"),
        (["--num_shards", "0"], "an integer from 1"),
        (["--num_shards", "2", "--shard_size", "1MB"], "keep one of them"),
        (["--shard_size", "256"], "with its unit"),
        (["--max_rejects", "0.1"], "such as 0.1%"),
        (["--format", "parquett"], "did you mean `parquet`?"),
        (["--compression", "zlib"], "use one of snappy"),
        (["--overwrite", "out"], "true or false"),
        (["--direct_num_workers", "many"], "invalid int value"),
        (["--schema", "absent.yaml"], "cannot read absent.yaml"),
        (["--split", "train=0.9,eval=0.2"], "add up to 110%"),
        (["--split", "train=90,eval=10"], "add up to 10000%"),
        (["--split", "train,eval"], "a fraction above 0"),
        (["--split", "../up=1"], "use letters, digits"),
        (["--split", "a=1/2,A=1/2"], "names a split twice"),
        (["--split_by", "id"], "needs --split"),
        (["--add", "id>=1"], "must be NAME=SQL"),
        (["--add", "len(name)"], "must be NAME=SQL"),
        (["--add", "ID=1", "--add", "x=nmae"], "name"),
        (["--columns", ","], "must name a column"),
        (["--where", ""], "must be text"),
        (["--schema"], "expected one argument"),
    ],
)
def test_usage_error_has_hint(job, cli, tmp_path, flags, message):
    code, out, err = cli(*job, *flags)
    assert (code, out) == (2, "")
    assert message in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no command"),
        (["covert"], "`convert`?"),
        (["validate", "--input", __file__], "--schema"),
    ],
)
def test_incomplete_command_is_usage_error(cli, arguments, message):
    code, _, err = cli(*arguments)
    assert code == 2
    assert message in err


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("shard_size", "256MB", 256_000_000),
        ("shard_size", "1.5 GiB", 3 << 29),
        ("rows_per_shard", "1e6", 1_000_000),
        ("rows_per_shard", "10_000", 10_000),
        ("format", "Parquet", "parquet"),
        ("columns", ['a, "b,c"', "d"], ("a", "b,c", "d")),
        ("add", ['"a=b" = x = 1', "image/w=2"], (("a=b", "x = 1"), ("image/w", "2"))),
        ("split", "a = 1/4, b=.5,c=25 %", (("a", 0.25), ("b", 0.5), ("c", 0.25))),
    ],
)
def test_option_values_are_parsed(option, text, value):
    assert parse_option(option, text) == value


def test_job_file_applies_to_every_command_and_flags_override_it(job, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["Input: [in]", "schema: schema.yaml", "", "output: 2027.10", "num-shards: 6"]
    lines += ["overwrite: yes", "direct_num_workers: 1"]
    (tmp_path / "job.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert cli("convert", "--config", "job.yaml", "--rows_per_shard", 4).code == 0
    assert read_parquet_ids(tmp_path / "2027.10") == [[0, 1, 2, 3], [4, 5]]
    assert cli("validate", "--config", "job.yaml").out.startswith("passed")
    assert cli("head", "--config", "job.yaml").out.count("\n") == 6
    assert "id: int64" in cli("infer", "--config", "job.yaml").out


@pytest.mark.parametrize(("output", "is_written"), [("tables/out", False), ("new.yaml", True)])
def test_infer_uses_job_file_output_only_if_yaml(
    job, cli, tmp_path, monkeypatch, output, is_written
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(f"input: in\noutput: {output}\n")
    printed = cli("infer", "--config", "job.yaml").out
    assert ((tmp_path / output).exists(), "id: int64" in printed) == (is_written, not is_written)


def test_job_file_errors_are_reported_together(cli, tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("input: a\nnum_shard: 2\nformat: csv\ninput: b\ns3_secret_acess_key: hunter2\n")
    code, _, err = cli("convert", "--config", path)
    assert code == 2
    assert [line.split(":")[1] for line in err.splitlines()[1:]] == ["2", "3", "4", "5"]
    assert "did you mean --num_shards?" in err
    assert "hunter2" not in err


def test_control_characters_in_keys_and_paths_are_escaped(tmp_path, cli, schema_file):
    data = write_tfrecords(
        tmp_path / "a\x1b[2Jb", [make_example({"id": 1, "name": "", "\x9b2J": 1})]
    )
    for command in (["validate"], ["convert", "--output", tmp_path / "out"]):
        code, out, err = cli(*command, "--input", data, "--schema", schema_file)
        assert code == 1
        assert r"a\x1b[2Jb" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_cleans_up_and_keeps_existing_output(job, cli, tmp_path, signal_number):
    assert cli(*job).code == 0
    before = read_files(tmp_path / "out")
    large_input = tmp_path / "endless"
    large_input.mkdir()
    shard = write_tfrecords(tmp_path / "shard", [make_example({"id": 1, "name": "x"})] * 200_000)
    for index in range(2000):
        (large_input / str(index)).hardlink_to(shard)
    command = [*MODULE, *job[:2], large_input, *job[3:], "--overwrite"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(tmp_path.glob("out.meta/staging/*/shard-*")):
            time.sleep(0.05)
        process.send_signal(signal_number)
        assert (process.communicate()[1].splitlines()[-1], process.wait()) == ("interrupted", 130)
    assert read_files(tmp_path / "out") == before
    assert sorted(path.name for path in tmp_path.glob("out.meta/*")) == [
        "pieces.ledger",
        "report.json",
        "schema.yaml",
    ]


def test_progress_shows_percentage_rate_and_remaining_time(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 50)
    phase = Phase("converting", total=4_000_000_000, unit="bytes", start_time=0, done=1_000_000_000)
    assert (
        progress_display.format_progress(phase, 50, False) == "converting 25%, 20 MB/s, 2:30 left"
    )
    assert "━" * 5 + "·" * 15 in progress_display.format_progress(phase, 50, True)
    assert progress_display.format_progress(None, 61, False) == "running, 1:01 so far"


def test_progress_is_plain_lines_without_terminal(monkeypatch):
    progress, log = Progress(), io.StringIO()
    monkeypatch.setattr(sys, "stderr", log)
    progress.start_phase("publishing")
    with progress_display.show_progress(progress, log_seconds=0.001):
        while "\n" not in (logged := log.getvalue()):
            pass
    assert logged.startswith("publishing, 0:0")
    assert "\r" not in logged


@pytest.mark.parametrize(
    ("reader", "seconds", "framing", "has_hint"),
    [
        ("beam", 60, 80, True),
        ("beam", 60, 20, False),
        ("beam", 2, 80, False),
        ("scan", 60, 80, False),
    ],
)
def test_summary_suggests_scan_reader_when_framing_dominates(
    job, cli, reader, seconds, framing, has_hint
):
    report = json.loads(cli(*job, "--json", "--reader", reader).out)
    report["timings"] = {"total_seconds": seconds, "work_seconds": 100, "framing_seconds": framing}
    assert ("--reader scan" in summary.format_conversion(report)[-1]) == has_hint
