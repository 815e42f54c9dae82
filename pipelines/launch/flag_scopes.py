"""Which runners each of Beam's flags affects. Beam itself accepts any flag on any runner."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tfrecast.errors import UsageError
from tfrecast.pipelines.launch.airflow import is_from_airflow
from tfrecast.pipelines.launch.beam_options import build_flag_parser

if TYPE_CHECKING:
    from tfrecast.transforms.beam_internals import Flag

LOCAL = "direct"


class _Scope(NamedTuple):
    # Values of `Runner.name`.
    runners: tuple[str, ...]
    description: str


_JOB_SERVERS = ("flink", "spark", "prism", "kafkastreams")
_NO_RUNNERS = _Scope((), "")
_LOCAL = _Scope((LOCAL,), "the local runner")
_DASK = _Scope(("dask",), "Dask")
_DATAFLOW = _Scope(("dataflow",), "Dataflow")
_PORTABLE = _Scope(("portable", *_JOB_SERVERS), "portable runners, such as Flink and Spark")
_SDK_WORKERS = _Scope(("dataflow", *_PORTABLE.runners), "Dataflow and portable runners")
_PROFILED = _Scope((LOCAL, *_SDK_WORKERS.runners), "local, Dataflow and portable runners")
_ALL_RUNNERS = _Scope(("dask", *_PROFILED.runners), "")

# Beam's other groups serve streaming, tests and transforms that tfrecast does not use.
_SCOPE_BY_GROUP = {
    "AwsOptions": _ALL_RUNNERS,
    "AzureOptions": _ALL_RUNNERS,
    "HadoopFileSystemOptions": _ALL_RUNNERS,
    "S3Options": _ALL_RUNNERS,
    "TypeOptions": _ALL_RUNNERS,
    "DaskOptions": _DASK,
    "GoogleCloudOptions": _DATAFLOW,
    "WorkerOptions": _DATAFLOW,
    "DebugOptions": _SDK_WORKERS,
    "ProfilingOptions": _SDK_WORKERS,
    "SetupOptions": _SDK_WORKERS,
    "PortableOptions": _PORTABLE,
    "JobServerOptions": _Scope(_JOB_SERVERS, "runners that start their own job server"),
    "FlinkRunnerOptions": _Scope(("flink", "portable"), "Flink"),
    "SparkRunnerOptions": _Scope(("spark", "portable"), "Spark"),
    "PrismRunnerOptions": _Scope(("prism",), "Prism"),
    "KafkaStreamsRunnerOptions": _Scope(("kafkastreams", "portable"), "Kafka Streams"),
}
# Prefixes of the options whose scope differs from their group's.
_SCOPE_OVERRIDES = {
    _ALL_RUNNERS: (
        *("runner", "job_name", "temp_location", "pickle_library"),
        # The client for Cloud Storage reads these.
        *("project", "no_auth", "impersonate_service_account", "gcp_oauth_scopes", "gcs_"),
        *("enable_bucket_", "enable_gcsio_", "no_gcsio_"),
    ),
    _LOCAL: ("direct_num_workers", "direct_running_mode", "direct_runner_bundle_repeat"),
    _DATAFLOW: ("dry_run", "dataflow_job_file"),
    _SDK_WORKERS: (
        *("resource_hints", "sdk_container_image", "sdk_harness_", "default_sdk_harness_"),
        *("worker_harness_", "max_cache_memory_", "element_processing_timeout_"),
    ),
    _PROFILED: ("profile_cpu", "profile_memory", "profile_location", "profile_sample_rate"),
    # These serve streaming jobs.
    _NO_RUNNERS: ("update", "transform_name_mapping", "enable_streaming_", "create_from_snapshot"),
}
_DRY_RUN_FLAGS = {"--dry_run", "--template_location"}


def filter_runner_flags(flags: list[str], runner: str) -> list[str]:
    """Returns the `flags` that apply to `runner`. Each is `--name` or `--name=value`."""
    # Without --dry_run, a job that was meant to write nothing would write its output.
    dropped = {name for name, _ in _find_inapplicable_flags(flags, runner)} - _DRY_RUN_FLAGS
    return [flag for flag in flags if flag.partition("=")[0] not in dropped]


def check_flag_scopes(flags: list[str], runner: str) -> None:
    for name, scope in _find_inapplicable_flags(flags, runner):
        if name == "--labels" and is_from_airflow(flags):
            continue
        if scope is _NO_RUNNERS:
            raise UsageError(f"{name} does not apply to tfrecast's pipelines", "remove it")
        hint = "remove it, or choose the runner with --runner"
        if name in _DRY_RUN_FLAGS:
            hint = "remove it; `tfrecast validate` checks the data and writes no output"
        raise UsageError(f"{name} applies only to {scope.description}", hint)


def _find_inapplicable_flags(flags: list[str], runner: str) -> Iterator[tuple[str, _Scope]]:
    declared = build_flag_parser(flags).flags if flags else {}
    # The flags that a third-party runner reads are unknown.
    is_known = runner in _ALL_RUNNERS.runners
    for name in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        scope = _get_scope(declared[name])
        is_checked = is_known or scope is _NO_RUNNERS or name in _DRY_RUN_FLAGS
        if is_checked and runner not in scope.runners:
            yield name, scope


def _get_scope(flag: Flag) -> _Scope:
    if flag.group is None:
        return _ALL_RUNNERS
    for scope, prefixes in _SCOPE_OVERRIDES.items():
        if flag.option.startswith(prefixes):
            return scope
    return _SCOPE_BY_GROUP.get(flag.group, _NO_RUNNERS)
