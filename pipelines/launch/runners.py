"""Selects the Beam runner and configures it for tfrecast's graph."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tfrecast.errors import UsageError
from tfrecast.pipelines.launch.beam_options import import_beam, parse_beam_flags
from tfrecast.pipelines.launch.flag_scopes import LOCAL, check_flag_scopes, filter_runner_flags
from tfrecast.pipelines.launch.process_settings import (
    preserve_file_system_options,
    preserve_root_logger,
)
from tfrecast.pipelines.launch.worker_config import get_default_workers
from tfrecast.pipelines.launch.worker_package import build_worker_package
from tfrecast.storage.base import get_scheme
from tfrecast.storage.registry import StorageRegistry, is_secret, make_absolute_path
from tfrecast.transforms.file_systems import make_storage_registry

if TYPE_CHECKING:
    from apache_beam import Pipeline
    from apache_beam.options.pipeline_options import PipelineOptions

# Beam's single-machine runners. Some would download Prism or listen on a port, so each name is an
# alias for tfrecast's `LocalRunner`.
_LOCAL_RUNNERS = (
    "bundlebaseddirect",
    "direct",
    "fnapi",
    "interactive",
    "pythonrpcdirect",
    "switchingdirect",
    "testdirect",
)
_DASK_RUNNER = "apache_beam.runners.dask.dask_runner.DaskRunner"
_GCS_DIRECTORY = re.compile(r"gs://[a-z0-9][-_a-z0-9.]+[a-z0-9]/[^\r\n]*")
_IMAGE_OPTIONS = ("sdk_container_image", "environment_config")


@dataclass
class Runner:
    # Beam's flags, already checked. Credentials may be among them.
    flags: list[str] = field(repr=False)
    # Receives messages during the run, such as the id of a cluster job.
    notify_user: Callable[[str], None] = logging.getLogger("tfrecast").info

    def __post_init__(self) -> None:
        self._options: dict[str, Any] = {}
        if self.flags:
            with preserve_root_logger():
                options = _make_pipeline_options(self.flags)
                self._options = options.get_all_options(drop_default=True)

    @staticmethod
    def from_flags(command: str, flags: list[str]) -> Runner:
        """Imports Beam only if there are `flags`, since `head` and `read` may not need it."""
        return Runner(parse_beam_flags(command, flags) if flags else [])

    @property
    def name(self) -> str:
        """In lower case and without "Runner": "direct", "dask", "dataflow"."""
        class_name = self._options.get("runner") or "DirectRunner"
        name = class_name.rpartition(".")[2].lower().removesuffix("runner")
        return LOCAL if name in _LOCAL_RUNNERS else name

    @property
    def is_local(self) -> bool:
        return self.name == LOCAL

    @property
    def is_dry_run(self) -> bool:
        return self.name == "dataflow" and bool(self._options.get("dry_run"))

    @property
    def is_submit_only(self) -> bool:
        """Whether there is no job to wait for: a dry run or a template launch."""
        return self.is_dry_run or (self.name == "dataflow" and "template_location" in self._options)

    @property
    def stores(self) -> StorageRegistry:
        return make_storage_registry(self._options, is_on_cluster=not self.is_local)

    def get_shared_directory(self, command: str) -> str:
        """Returns the directory in which remote workers write a result for the launcher."""
        if not self._options.get("temp_location"):
            hint = "pass --temp_location: a directory that the launcher and all workers can reach"
            message = f"on a cluster, {command} needs a shared directory for its result"
            raise UsageError(message, hint)
        return make_absolute_path(self._options["temp_location"])

    def check_support(self, paths: list[str | None]) -> None:
        """Raises `UsageError` if this runner does not support `self.flags` or `paths`."""
        check_flag_scopes(self.flags, self.name)
        if self.is_local:
            if self._options.get("direct_num_workers", 0) < 0:
                hint = "pass a worker count, or 0 for one worker per core"
                raise UsageError("--direct_num_workers is negative", hint)
        elif self.name == "dataflow":
            self._check_dataflow(list(filter(None, paths)))
        elif self.name == "dask":
            self._check_dask()
        else:
            with self._translate_errors():
                import_beam().runners.create_runner(self._options["runner"])

    def _check_dataflow(self, paths: list[str]) -> None:
        for path in paths:
            if not get_scheme(path):
                message = f"Dataflow's workers cannot reach the local path {path}"
                raise UsageError(message, "use gs:// or s3:// paths")
        # Without these options, Beam would query the network and fail with a less specific error.
        for name in ("project", "region", "temp_location"):
            if name not in self._options:
                raise UsageError(f"Dataflow needs --{name}", "see docs/clusters.md")
        if not _GCS_DIRECTORY.fullmatch(self._options["temp_location"]):
            hint = "pass it as gs://BUCKET/DIRECTORY"
            raise UsageError("Dataflow needs a --temp_location on Cloud Storage", hint)

    def _check_dask(self) -> None:
        try:
            import dask
            import distributed  # noqa: F401
        except ImportError:
            hint = "install tfrecast with its `dask` extra"
            raise UsageError("Dask is not installed", hint) from None
        # With no scheduler, Dask would start a cluster whose dashboard is open to the network.
        is_configured = dask.config.get("scheduler-address", None)
        if not is_configured and not self._options.keys() & {"address", "scheduler_file"}:
            hint = "pass --dask_client_address, or remove --runner to use this machine's cores"
            raise UsageError("Dask needs a scheduler", hint)

    def build_pipeline(self, directory: str, paths: list[str]) -> Pipeline:
        """`directory` must exist until the run ends. Workers need access to `paths`."""
        beam = import_beam()
        # Stages have their own storage settings, and Beam logs and displays its options.
        omitted = {name for name, value in self._options.items() if is_secret(name, value)}
        # Only Dataflow's client needs this option to submit, and Beam omits it for those workers.
        if self.name != "dataflow":
            omitted.add("impersonate_service_account")
        flags = _drop_flags(self.flags, omitted)
        with self._translate_errors():
            if not self.is_local:
                flags += self._get_cluster_flags(directory, paths)
                return beam.Pipeline(options=_make_pipeline_options(flags))
            from tfrecast.transforms.beam_internals import LocalRunner

            with preserve_file_system_options():
                return beam.Pipeline(LocalRunner(), _make_pipeline_options(flags))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, ImportError) as error:
            hint = "check the runner and its options; Dataflow needs the `gcp` extra"
            raise UsageError(self.stores.redact_text(str(error)), hint) from None

    @property
    def local_worker_count(self) -> int:
        # `_options` omits Beam's default of 1, even if a flag sets it.
        is_explicit = any(flag.startswith("--direct_num_workers") for flag in self.flags)
        return self._options.get("direct_num_workers", int(is_explicit)) or get_default_workers()

    def _get_cluster_flags(self, directory: str, paths: list[str]) -> list[str]:
        if self.name == "dask":
            from tfrecast.transforms.graph import MAX_DASK_PARTITIONS

            is_explicit = self._options.keys() & {"npartitions", "partition_size"}
            partition_flags = [] if is_explicit else [f"--dask_npartitions={MAX_DASK_PARTITIONS}"]
            return [f"--runner={_DASK_RUNNER}", *partition_flags]
        setup_file = self._options.get("setup_file")
        flags = [f"--setup_file={make_absolute_path(setup_file)}"] if setup_file else []
        if not find_spec("pip"):
            # Beam would run `pip freeze` and print its failure; uv's environments have no pip.
            flags.append("--experiments=disable_logging_submission_environment")
        uses_docker = self._options.get("environment_type", "DOCKER").upper() == "DOCKER"
        if uses_docker and self.name != "prism" and not self._options.keys() & _IMAGE_OPTIONS:
            flags.append(f"--extra_package={build_worker_package(directory, paths)}")
        return flags


def merge_flags(command: str, file_flags: list[str], cli_flags: list[str]) -> list[str]:
    """Concatenates the flags. `--runner` in `cli_flags` drops `file_flags` for other runners."""
    if not any(flag.partition("=")[0] == "--runner" for flag in cli_flags):
        return file_flags + cli_flags
    return filter_runner_flags(file_flags, Runner.from_flags(command, cli_flags).name) + cli_flags


def _make_pipeline_options(flags: list[str]) -> PipelineOptions:
    # Stages are importable, so the caller's main module is pickled only if a flag requests it.
    options_class = import_beam().options.pipeline_options.PipelineOptions
    return options_class(flags, save_main_session="--save_main_session" in flags)


def _drop_flags(flags: list[str], names: set[str]) -> list[str]:
    """Drops options that take a value, in either form: `--name=value` or `--name value`."""
    dropped = {f"--{name}" for name in names}
    pairs = zip(["", *flags], flags, strict=False)
    return [flag for previous, flag in pairs if not dropped & {previous, flag.partition("=")[0]}]
