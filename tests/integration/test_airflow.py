"""Runs the documented task in Airflow. `make test-airflow` sets TFRECAST_AIRFLOW."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from support.conversions import read_ids
from support.datasets import NUMBERED_SCHEMA, PROJECT, write_dataset
from support.processes import check_command, run_command

BIN_DIRECTORY = Path(os.environ.get("TFRECAST_AIRFLOW", ""), "bin").absolute()
DAY = "2027-01-04"
PIPE_BYTES = 65536
LOGGING_MAP_MODULE = (
    "import sys\ndef log(batch):\n    print('working', file=sys.stderr)\n    return batch\n"
)

pytestmark = pytest.mark.skipif("TFRECAST_AIRFLOW" not in os.environ, reason="make test-airflow")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    overrides = {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "false"}
    environment = os.environ | overrides | {"NO_GCE_CHECK": "true"}
    check_command(BIN_DIRECTORY / "airflow", "db", "migrate", env=environment)
    return environment


@pytest.fixture
def run_task(environment, tmp_path):
    """Returns a function that runs the task on a local directory, with extra options."""
    write_dataset(tmp_path / "data" / DAY, [300, 300])
    (tmp_path / "schema.yaml").write_text(NUMBERED_SCHEMA)
    (task,) = re.findall("```python\n(.*?)```", (PROJECT / "docs/scheduling.md").read_text(), re.S)
    task = task.replace("s3://bucket", str(tmp_path))
    task = task.replace("/opt/venv/bin/python", sys.executable)

    def run_with_options(**options):
        body = task.replace("pipeline_options={", f"pipeline_options={{**{options!r},")
        dag = "from airflow.sdk import DAG\nwith DAG('nightly'):\n" + textwrap.indent(body, "    ")
        Path(environment["AIRFLOW_HOME"], "dags", "nightly.py").write_text(dag)
        return run_command(
            BIN_DIRECTORY / "airflow", "dags", "test", "nightly", DAY, env=environment
        )

    return run_with_options


def test_task_converts_partition_of_run_date(run_task, tmp_path):
    result = run_task()
    assert result.returncode == 0, result.stdout + result.stderr
    assert read_ids(tmp_path / "out" / DAY) == list(range(600))


def test_large_report_after_stderr_output_does_not_hang(run_task, tmp_path):
    (tmp_path / "logging_map.py").write_text(LOGGING_MAP_MODULE)
    result = run_task(json=True, num_shards=600, map=f"{tmp_path}/logging_map.py:log")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (tmp_path / "out" / f"{DAY}.meta" / "report.json").stat().st_size > PIPE_BYTES
    assert "part-00599-of-00600.parquet" in result.stdout + result.stderr


def test_invalid_data_fails_task(run_task, tmp_path):
    (tmp_path / "schema.yaml").write_text("features:\n  id: string\n  name: string\n")
    result = run_task()
    assert result.returncode != 0
    assert "failed with return code 1" in result.stdout + result.stderr


def test_operator_extracts_submitted_job_id(environment):
    code = (
        "from airflow.providers.google.cloud.hooks import dataflow\n"
        "dataflow.process_line_and_extract_dataflow_job_id_callback(print)('Submitted job: a-1\\n')"
    )
    assert (
        check_command(BIN_DIRECTORY / "python", "-c", code, env=environment).stdout.splitlines()[-1]
        == "a-1"
    )
