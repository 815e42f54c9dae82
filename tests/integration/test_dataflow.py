"""Dry runs only: Beam builds the job and its packages, and calls no Google service."""

import json
import tarfile
from importlib import metadata
from types import SimpleNamespace

import pytest
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.portability.stager import Stager

from support.datasets import write_dataset
from support.servers import SECRET
from tfrecast.pipelines.cli import main
from tfrecast.version import VERSION

DRY_RUN = (
    "--runner=DataflowRunner",
    "--dry_run=True",
    "--no_auth",
    "--project=some-project",
    "--region=europe-west1",
    "--temp_location=gs://some-bucket/temp",
)
PACKAGE = f"tfrecast-{VERSION}.tar.gz"


@pytest.fixture
def submit_job(s3, schema_file, tmp_path, monkeypatch):
    """Returns a function that does a dry run and returns the job and its staged files."""
    submission, run_pipeline = SimpleNamespace(), DataflowRunner.run_pipeline

    def capture_submission(runner, *run_arguments):
        result = run_pipeline(runner, *run_arguments)
        (environment,) = result.job.proto_pipeline.components.environments.values()
        staged = Stager.extract_staging_tuple_iter(environment.dependencies)
        submission.job, submission.files = result.job, {name: path for path, name, _ in staged}
        if PACKAGE in submission.files:
            with tarfile.open(submission.files[PACKAGE]) as package:
                submission.setup = (
                    package.extractfile(f"tfrecast-{VERSION}/setup.py").read().decode()
                )
        return result

    monkeypatch.setattr(DataflowRunner, "run_pipeline", capture_submission)
    data = s3.upload_directory(write_dataset(tmp_path / "data", [3, 4]), "in")
    arguments = (
        f"--input={data}",
        f"--output={s3.get_url('out')}",
        f"--schema={schema_file}",
        *s3.flags,
    )

    def submit_with_flags(*flags):
        assert main([*arguments, *DRY_RUN, *flags], default_command="convert") == 0
        return submission

    return submit_with_flags


def test_dry_run_preserves_staging_of_interrupted_run(submit_job, s3):
    staged_key = f"staging/run-{'0' * 32}/note-a"
    s3.client.put_object(Bucket=s3.bucket, Key=f"out.meta/{staged_key}", Body=b"")
    submit_job()
    assert s3.list_names("out.meta") == [staged_key]


def test_dry_run_builds_graph_and_writes_nothing(submit_job, s3):
    submission = submit_job("--shuffle_seed=1")
    names = {t.unique_name for t in submission.job.proto_pipeline.components.transforms.values()}
    for stage_name in ("ConvertBundles", "RescatterBuckets", "WriteShards", "CommitOutput"):
        assert any(name.endswith(f"{stage_name}/RunTasks") for name in names)
    assert {call.method for call in s3.calls} <= {"GET", "HEAD"}
    assert SECRET not in str(submission.job.options.get_all_options())


def test_worker_package_pins_library_versions(submit_job):
    setup = submit_job().setup
    for library in ("pyarrow", "duckdb"):
        assert f"{library}=={metadata.version(library)}" in setup
    assert ("apache-beam[aws]" in setup, "azure" in setup) == (True, False)


def test_worker_package_includes_extras_of_each_store(submit_job, azure):
    setup = submit_job(f"--output={azure.get_url('out')}", *azure.flags).setup
    assert all(name in setup for name in ("azure-identity", "azure-storage-blob", "boto3"))


def test_setup_file_is_staged_with_tfrecast(submit_job, tmp_path, monkeypatch):
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom" / "setup.py").write_text(
        "import setuptools\nsetuptools.setup(name='custom')\n"
    )
    monkeypatch.chdir(tmp_path / "custom")
    assert {"workflow.tar.gz", PACKAGE} <= submit_job("--setup_file=setup.py").files.keys()


def test_custom_container_image_skips_worker_package(submit_job):
    assert PACKAGE not in submit_job("--sdk_container_image=example.invalid/image:1").files


def test_airflow_and_template_flags_reach_job(submit_job):
    submission = submit_job(
        "--job_name=nightly-1a2b",
        "--labels=airflow-version=v3-1-0",
        f"--labels={json.dumps({'team': 'data'})}",
        "--staging_location=gs://some-bucket/staging",
        "--service_account_email=worker@example.invalid",
        "--experiments=use_runner_v2",
        "--max_num_workers=40",
        "--no_use_public_ips",
        "--overwrite=true",
    )
    assert submission.job.proto.name == "nightly-1a2b"
    assert dict(submission.job.proto.labels) == {"airflow-version": "v3-1-0", "team": "data"}
    assert submission.job.options.get_all_options()["max_num_workers"] == 40
