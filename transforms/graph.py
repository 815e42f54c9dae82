"""The Beam graph of an execution plan, using only transforms that are correct on all runners."""

import base64
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from tfrecast.conversion.stage import (
    AnyStage,
    ExecutionPlan,
    IndexedTask,
    LoopExecutor,
    TaskResult,
    execute_task,
    merge_stage,
    plan_stage,
)
from tfrecast.errors import TfrecastError
from tfrecast.readers.bundles import sum_sizes
from tfrecast.sizes import DEFAULT_SIZES
from tfrecast.storage.registry import StorageRegistry

# Dask's GroupByKey creates dozens of scheduler tasks for each partition.
MAX_DASK_PARTITIONS = 256
_ERROR_TOKEN = re.compile(r"tfrecast-error:([A-Za-z0-9_=-]+)")
type _Executor = LoopExecutor | ClusterExecutor
type _Function = Callable[[Any], Iterable[Any]]
# Applies a function that returns any number of elements, with the plan's error handling.
type _FlatMap = Callable[[_Function], beam.ParDo]


class ClusterExecutor:
    """Distributes each stage's tasks over the runner's workers."""


class RunPlan(beam.PTransform):
    """Outputs one element: what `plan.conclude` returns for the final state."""

    def __init__(
        self, plan: ExecutionPlan[Any], executor: _Executor, stores: StorageRegistry
    ) -> None:
        super().__init__()
        self._plan, self._executor, self._stores = plan, executor, stores

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        plan, stores = self._plan, self._stores
        flat_map = partial(_create_par_do, stores, plan.on_failure)
        state = begin | "ListInputs" >> beam.Create(self._list_seeds(), reshuffle=False)
        for label, stage in _label_stages(plan.stages):
            state |= label >> RunStage(stage, self._executor, flat_map)
        return state | "Conclude" >> flat_map(partial(_call_once, plan.conclude))

    def _list_seeds(self) -> list[object]:
        """Dask gives every stage as many partitions as `Create` has elements, hence the padding."""
        partition_count = sum_sizes(self._plan.inputs) // (DEFAULT_SIZES.bundle // 4)
        is_padded = isinstance(self._executor, ClusterExecutor)
        padding = min(partition_count, MAX_DASK_PARTITIONS) - 1 if is_padded else 0
        return [self._plan.initial_state, *[None] * padding]


class RunStage(beam.PTransform):
    """Turns the state before `stage` into the state after it."""

    def __init__(self, stage: AnyStage, executor: _Executor, flat_map: _FlatMap) -> None:
        super().__init__()
        self._stage, self._executor, self._flat_map = stage, executor, flat_map

    def expand(self, state: beam.PCollection) -> beam.PCollection:
        stage, flat_map, keyed = self._stage, self._flat_map, tuple[int, Any]
        if isinstance(self._executor, LoopExecutor):
            # The local runner would assign tasks to workers in advance, with no work stealing.
            run_stage = partial(self._executor.run_stage, stage)
            return state | "RunTasks" >> flat_map(partial(_call_once, run_stage))
        return (
            state
            | "PlanTasks" >> flat_map(partial(_plan_tasks, stage)).with_output_types(keyed)
            | "DistributeTasks" >> beam.GroupByKey()
            | "RunTasks" >> flat_map(partial(_run_task, stage)).with_output_types(keyed)
            | "CollectResults" >> beam.GroupByKey()
            | "MergeResults" >> flat_map(partial(_merge_results, stage))
        )


def _label_stages(stages: Iterable[AnyStage]) -> Iterator[tuple[str, AnyStage]]:
    counts = Counter[str]()
    for stage in stages:
        counts[name := type(stage).__name__] += 1
        yield name if counts[name] == 1 else f"{name}{counts[name]}", stage


def _call_once(function: Callable[[Any], object], element: object) -> list[object]:
    return [function(element)]


def _plan_tasks(stage: AnyStage, state: Any) -> Iterable[tuple[int, object]]:
    """Emits the state with its tasks, since side inputs are incorrect on some runners."""
    if state is None:
        return []
    state, tasks = plan_stage(stage, state)
    # The state is last, because some runners assign elements to workers round-robin.
    return enumerate([*tasks, state])


def _run_task(stage: AnyStage, group: tuple[int, Iterable[object]]) -> Iterable[tuple[int, object]]:
    element = next(iter(group[1]))
    if isinstance(element, IndexedTask):
        element = result = execute_task(stage, element)
        for name, count in () if result.error else stage.get_counters(result.value).items():
            Metrics.counter("tfrecast", name).inc(count)
    return [(0, element)]


def _merge_results(stage: AnyStage, group: tuple[int, Iterable[Any]]) -> list[object]:
    elements = list(group[1])
    state = next(each for each in elements if not isinstance(each, TaskResult))
    return [merge_stage(stage, state, (each for each in elements if isinstance(each, TaskResult)))]


def _create_par_do(
    stores: StorageRegistry, on_failure: Callable[[], None], function: _Function
) -> beam.ParDo:
    return beam.ParDo(_GuardedFn(function, stores, on_failure))


class _GuardedFn(beam.DoFn):
    def __init__(
        self, function: _Function, stores: StorageRegistry, on_failure: Callable[[], None]
    ) -> None:
        self._function, self._stores, self._on_failure = function, stores, on_failure

    def process(self, element: Any) -> Iterable[Any]:
        try:
            with self._stores.translate_errors():
                return self._function(element)
        except BaseException as failure:
            self._on_failure()
            if not isinstance(failure, TfrecastError):
                raise
            # Runners preserve an exception's text, but not its type or fields.
            token = base64.urlsafe_b64encode(json.dumps(failure.to_json()).encode()).decode()
            raise RuntimeError(f"{failure}\ntfrecast-error:{token} ") from failure


def extract_error(failure: BaseException) -> TfrecastError | None:
    """Recovers the error that a stage raised from the exception that the runner raised."""
    tokens = _ERROR_TOKEN.findall(str(failure))
    try:
        return TfrecastError.from_json(json.loads(base64.urlsafe_b64decode(tokens[-1])))
    except IndexError, ValueError:
        return None
