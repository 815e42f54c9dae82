"""Intercepts storage calls, and runs stages with the retries that a Beam runner may perform."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from tfrecast.conversion.stage import LoopExecutor, execute_task, merge_stage, plan_stage
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.storage.local import LocalStorage

WRITE_METHODS = (
    "create_file",
    "move_file",
    "copy_file",
    "delete_files",
    "make_directory",
    "sync_paths",
)
# Excludes the methods that never raise.
STORAGE_METHODS = (
    *WRITE_METHODS,
    "stat_path",
    "open_file",
    "read_bytes",
    "list_directory",
    "lock_directory",
)


def intercept_calls(monkeypatch, operations, hook, storage_class=LocalStorage):
    """Calls `hook(operation, *arguments)` before each of `operations` on `storage_class`."""

    def wrap_method(operation, original):
        def call_with_hook(storage, first_argument, *other_arguments, **keywords):
            first_argument = (
                first_argument if isinstance(first_argument, str) else list(first_argument)
            )
            hook(operation, first_argument, *other_arguments)
            return original(storage, first_argument, *other_arguments, **keywords)

        return call_with_hook

    for name in operations:
        monkeypatch.setattr(storage_class, name, wrap_method(name, getattr(storage_class, name)))


def run_once(action):
    return action()


def run_twice_serially(action):
    action()
    return action()


def run_twice_concurrently(action):
    barrier = threading.Barrier(2)

    def run_after_barrier(_):
        barrier.wait()
        return action()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_after_barrier, range(2)))[-1]


class RepeatingExecutor(LoopExecutor):
    """Passes each call to `attempt` with unpickled copies of its arguments, as a runner does."""

    def __init__(self, attempt=run_once):
        self.attempt, self.calls = attempt, []

    def _call_function(self, function, *arguments):
        from apache_beam.internal import pickler

        pickled = pickler.dumps(arguments)
        self.calls.append(lambda: function(*pickler.loads(pickled)))
        return self.attempt(self.calls[-1])

    def run_stage(self, stage, state):
        state, tasks = self._call_function(plan_stage, stage, state)
        results = [self._call_function(execute_task, stage, task) for task in tasks]
        return self._call_function(merge_stage, stage, state, results)

    def run_plan(self, plan):
        return super().run_plan(replace(plan, conclude=partial(self._call_function, plan.conclude)))


def use_executor(monkeypatch, executor):
    """Makes every command run its plan on `executor`, with no Beam pipeline. Returns `executor`."""

    def run_plan(launcher, plan, staging, options):
        with staging.stores.translate_errors():
            executor.run_plan(plan)

    monkeypatch.setattr(Launcher, "run_plan", run_plan)
    return executor


def use_loop_executor(monkeypatch):
    use_executor(monkeypatch, LoopExecutor())
