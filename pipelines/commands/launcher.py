"""Runs an execution plan on the chosen runner, for every command that needs a pipeline."""

import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfrecast.conversion.stage import ExecutionPlan, Failed, State
from tfrecast.errors import UsageError
from tfrecast.options import Options
from tfrecast.output.report import Report
from tfrecast.output.staging import StagingDirectory
from tfrecast.pipelines.launch.beam_options import import_beam
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.pipelines.launch.worker_config import configure_workers
from tfrecast.pipelines.launch.worker_pool import PoolExecutor
from tfrecast.progress import PROGRESS_BY_RUN, Progress
from tfrecast.readers.bundles import sum_sizes
from tfrecast.storage.base import get_scheme

_RESULT_FILE = "result"


@dataclass
class Launcher:
    """The process that starts a run and waits for it."""

    runner: Runner
    progress: Progress = field(default_factory=Progress)
    # The report of a failed conversion, if one was recorded.
    failed_report: Report | None = None

    def run_plan(
        self, plan: ExecutionPlan[Any], staging: StagingDirectory, options: Options
    ) -> None:
        # Imported late, so that invalid options and unchanged outputs are reported without Beam.
        import_beam()
        from tfrecast.pipelines.launch.execution import execute_pipeline
        from tfrecast.transforms.graph import ClusterExecutor, RunPlan

        if callable(options.map):
            _check_picklable(options.map)
        PROGRESS_BY_RUN[staging.run_id] = self.progress
        paths, pool = [*options.input, staging.parent], None
        if self.runner.is_local:
            uses_stores, input_bytes = any(map(get_scheme, paths)), sum_sizes(plan.inputs)
            workers, has_map = self.runner.local_worker_count, bool(options.map)
            config = configure_workers(workers, has_map, options.reader, uses_stores, input_bytes)
            pool = PoolExecutor(config, staging.run_id)
        graph = RunPlan(plan, pool or ClusterExecutor(), staging.stores)
        execute_pipeline(graph, self.runner, paths, staging.stop_run, pool)

    def run_read_only[Value](
        self,
        command: str,
        options: Options,
        create_plan: Callable[[StagingDirectory], ExecutionPlan[Value]],
    ) -> State[Value] | Failed:
        """Runs stages that write no output. Their final state is returned through a file."""
        if self.runner.is_submit_only:
            hint = "remove --dry_run and --template_location"
            raise UsageError(f"{command} must wait for its job", hint)
        with tempfile.TemporaryDirectory(prefix="tfrecast-") as directory:
            if not self.runner.is_local:
                directory = self.runner.get_shared_directory(command)
            staging = StagingDirectory(self.runner.stores, directory)
            staging.start_run()
            try:
                plan = replace(create_plan(staging), conclude=partial(_save_state, staging))
                self.run_plan(plan, staging, options)
                return pickle.loads(staging.storage.read_bytes(staging.get_path(_RESULT_FILE)))
            finally:
                staging.delete_directory()


def _check_picklable(function: object) -> None:
    from tfrecast.transforms.beam_internals import check_picklable

    try:
        check_picklable(function)
    except Exception as error:
        raise UsageError(
            f"the map function cannot be sent to workers: {error}",
            "create locks, files and clients inside the function, or pass it as `MODULE:FUNCTION`",
        ) from None


def _save_state(staging: StagingDirectory, state: object) -> None:
    staged = staging.stage_bytes(pickle.dumps(state))
    staging.storage.move_file(staged.path, staging.get_path(_RESULT_FILE))
