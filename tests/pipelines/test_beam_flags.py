import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from support.datasets import read_parquet_ids, write_dataset
from tfrecast.errors import UsageError
from tfrecast.pipelines import read
from tfrecast.pipelines.launch.beam_options import parse_beam_flags
from tfrecast.pipelines.launch.runners import Runner, merge_flags

DATAFLOW = ["--runner=DataflowRunner", "--project=p", "--region=r", "--temp_location=gs://bkt/t"]


@pytest.fixture
def job(tmp_path, schema_file):
    data = write_dataset(tmp_path / "data", [3, 3])
    return f"--input={data}", f"--schema={schema_file}", f"--output={tmp_path / 'out'}"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--direct-num-workers", "2"], ["--direct_num_workers", "2"]),
        (["--no_auth=true", "--streaming=False"], ["--no_auth"]),
        (["--parallelism=8"], ["--parallelism=8"]),
        (["--object_reuse=true", "--max-bundle-size=1"], ["--object_reuse", "--max_bundle_size=1"]),
        (["--dry_run", "--no_auth"], ["--dry_run=true", "--no_auth"]),
        (["--dry_run=False"], []),
        (["--dry-run", "false"], []),
    ],
)
def test_flags_are_normalized_to_beam_syntax(flags, expected):
    assert parse_beam_flags("convert", flags) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--direct_num_wrkers=2"], "did you mean --direct_num_workers?"),
        (["--num_shard=2"], "did you mean --num_shards?"),
        (["--daskaddress=a"], "unknown option --daskaddress"),
        (["--direct_num=2"], "unknown option --direct_num"),
        (["--direct_num_workers=many"], "invalid int value"),
        (["--runner=Flunk"], "Unexpected pipeline runner"),
        (["--dry_run=true"], "applies only to Dataflow"),
        (["--template_location=gs://bkt/t"], "applies only to Dataflow"),
        (["--update"], "--update does not apply to tfrecast's pipelines"),
        (["--streaming"], "--streaming does not apply"),
        (["--no_wait_until_finish"], "does not apply"),
        (["--label", "target"], "--label applies only to Dataflow"),
        (["--labels=team=data"], "--labels applies only to Dataflow"),
        (["--max-num-workers=4"], "choose the runner with --runner"),
        (["--dask_client_address=tcp://127.0.0.1:1"], "applies only to Dask"),
        (["--dask_npartitions", "4"], "applies only to Dask"),
        (["--environment_type=LOOPBACK"], "applies only to portable runners"),
        (["--requirements_file=r.txt"], "applies only to Dataflow and portable runners"),
        (["--experiments=use_runner_v2"], "applies only to Dataflow and portable runners"),
        (["--prism_location=prism"], "applies only to Prism"),
        (["--checkpointing_interval=5"], "applies only to portable runners"),
        (["--direct_embed_docker_python"], "does not apply"),
        (["--no_direct_runner_use_stacked_bundle"], "does not apply"),
        (["--direct_num_workers=-1"], "is negative"),
        (["--runner=DaskRunner", "--direct_num_workers=2"], "applies only to the local runner"),
        ([*DATAFLOW, "--flink_master=m"], "applies only to Flink"),
        (["--s3_secret_access_key=half", "secret-half"], "belongs to no option"),
    ],
)
def test_invalid_flag_is_rejected_before_any_write(cli, job, tmp_path, flags, message):
    result = cli("convert", *job, *flags)
    assert result.code == 2
    assert message in result.err
    assert "secret-half" not in result.err
    assert not list(tmp_path.glob("out*"))


def test_module_accepts_scheduler_flags(job, tmp_path):
    flags = (
        "--runner=DirectRunner",
        "--labels=airflow-version=v3-1-0",
        "--job_name=nightly",
        "--num_shards=2",
        "--overwrite",
        "--allow_damaged=False",
    )
    subprocess.run([sys.executable, "-m", "tfrecast.pipelines", *flags, *job], check=True)
    assert read_parquet_ids(tmp_path / "out") == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("flags", "path", "message"),
    [
        (DATAFLOW, "/data", "cannot reach the local path /data"),
        (DATAFLOW[:2], "s3://bkt/data", "needs --region"),
        ([*DATAFLOW, "--temp_location=s3://bkt/t"], "s3://bkt/data", "on Cloud Storage"),
        ([*DATAFLOW, "--temp_location=gs://bkt"], "s3://bkt/data", "on Cloud Storage"),
    ],
)
def test_dataflow_rejects_unsupported_job(flags, path, message):
    with pytest.raises(UsageError, match=message):
        Runner.from_flags("convert", flags).check_support([path])


@pytest.mark.parametrize(
    ("runner", "flag"),
    [
        ("FlinkRunner", "--flink_master=host:8081"),
        ("FlinkRunner", "--flink_conf_dir=/etc/flink"),
        ("SparkRunner", "--spark_master_url=spark://host:7077"),
        ("PortableRunner", "--storage_level=DISK_ONLY"),
    ],
)
def test_flink_and_spark_accept_their_flags(runner, flag):
    configured = Runner.from_flags("convert", [f"--runner={runner}", flag])
    configured.check_support([])
    assert flag in configured.flags


def _get_settings(scheme, settings):
    return settings


@pytest.mark.parametrize(
    ("runner", "workers_impersonate"),
    [
        ([], True),
        (["--runner=PortableRunner", "--environment_type=LOOPBACK"], True),
        (["--runner=PortableRunner"], False),
        (DATAFLOW, False),
    ],
)
def test_workers_get_storage_options_except_launcher_account(runner, workers_impersonate):
    flags = (
        "--impersonate_service_account=me",
        "--gcp_oauth_scope=s",
        "--gcs_custom_audit_entry=a=b",
    )
    stores = replace(Runner.from_flags("convert", [*runner, *flags]).stores, factory=_get_settings)
    launcher_settings, worker_settings = (
        each.get_storage("gs://bkt") for each in (stores, pickle.loads(pickle.dumps(stores)))
    )
    assert launcher_settings["impersonate_service_account"] == "me"
    assert ("impersonate_service_account" in worker_settings) == workers_impersonate
    assert "s" in worker_settings["gcp_oauth_scopes"]
    assert worker_settings["gcs_custom_audit_entries"] == {"x-goog-custom-audit-a": "b"}


def test_template_launch_is_submit_only():
    assert not Runner.from_flags("convert", DATAFLOW).is_submit_only
    assert Runner.from_flags(
        "convert", [*DATAFLOW, "--template_location=gs://bkt/job"]
    ).is_submit_only


@pytest.mark.parametrize("runner", [[], ["--runner=PortableRunner"], DATAFLOW])
def test_storage_and_scheduler_flags_apply_to_every_runner(runner):
    flags = [
        *("--s3_region_name=r", "--s3_verify=ca.pem", "--hdfs_host=h", "--project=p"),
        *("--blob_service_endpoint=e", "--gcs_custom_audit_entry=a=b"),
        *("--temp_location=gs://bkt/t", "--job_name=nightly"),
        *("--labels=team=data", "--labels=airflow-version=v3-1-0"),
    ]
    Runner.from_flags("convert", runner + flags).check_support(["s3://bkt/data"])


def test_head_and_read_ignore_runner_flags(cli, job, schema_file, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("runner: DataflowRunner\nupdate: true\ndask_client_address: somewhere\n")
    result = cli("head", *job[:2], "--config", config)
    assert (result.code, len(result.out.splitlines()) > 0) == (0, True), result.err
    assert read(tmp_path / "data", schema_file, num_workers=3).read_all().num_rows == 6


@pytest.mark.parametrize(
    ("file_flags", "cli_flags", "expected"),
    [
        (["--region=r", "--project=p"], ["--runner", "direct"], ["--project=p"]),
        (["--direct_num_workers=4"], ["--runner=DaskRunner"], []),
        (["--dry_run=true"], ["--runner=DirectRunner"], ["--dry_run=true"]),
        (["--region=r"], ["--job_name=n"], ["--region=r"]),
        ([], ["--update", "--runner=DirectRunner"], []),
    ],
)
def test_runner_flag_drops_job_file_flags_for_other_runners(file_flags, cli_flags, expected):
    assert merge_flags("convert", file_flags, cli_flags) == expected + cli_flags
