"""Stages, the plan that orders them, and the executor that runs them in a plain loop.

A stage turns one state into the next: it plans tasks, workers run them in parallel, and one worker
merges their results in order. States, tasks and results are descriptions, never records.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfrecast.errors import DataError, TfrecastError, UsageError
from tfrecast.output.report import Report
from tfrecast.output.staging import StagedFile
from tfrecast.readers.discovery import InputFile
from tfrecast.validation.metrics import ReadMetrics

# A retry cannot fix these, so they pass through the graph as values.
PERMANENT_ERRORS = (DataError, UsageError)


class CacheableBundle(NamedTuple):
    """What the next run needs, besides the shards, to reuse the result of a source bundle."""

    # None if the result must not be reused.
    key: str | None
    # The index of the first bundle that shares shards with this one.
    group_index: int
    metrics: ReadMetrics
    rejects: list[StagedFile]


@dataclass(frozen=True)
class ReadSummary:
    """The outcome of reading the input, which every later state carries for the report."""

    inputs: list[InputFile]
    metrics: ReadMetrics = field(default_factory=ReadMetrics)
    rejects: list[StagedFile] = field(default_factory=list)
    # Empty unless the write strategy uses the result cache.
    bundles: list[CacheableBundle] = field(default_factory=list)


@dataclass(frozen=True)
class State[Value]:
    summary: ReadSummary
    value: Value


@dataclass(frozen=True)
class Failed:
    summary: ReadSummary
    error: TfrecastError


@dataclass(frozen=True)
class Unchanged:
    """The existing output is what the job would write."""

    report: Report


# All remaining stages pass `Failed` and `Unchanged` through.
type Outcome[Value] = State[Value] | Failed | Unchanged


class Stage[Input, Task, Result, Output](ABC):
    """A picklable value. Every method is idempotent, also under concurrent calls."""

    @abstractmethod
    def plan_tasks(self, state: State[Input]) -> Sequence[Task]: ...

    @abstractmethod
    def run_task(self, task: Task) -> Result: ...

    @abstractmethod
    def merge_results(self, state: State[Input], results: list[Result]) -> Outcome[Output]: ...

    def get_counters(self, result: Result) -> dict[str, int]:
        """The increments of the runner's metrics for one task."""
        return {}


# `ExecutionPlan.add_stage` checks that each stage accepts the output of the previous one.
AnyStage = Stage[Any, Any, Any, Any]


@dataclass(frozen=True)
class ExecutionPlan[Value]:
    """Stages whose final state holds a `Value`."""

    initial_state: State[Any] | Unchanged
    stages: tuple[AnyStage, ...] = ()
    # Turns the final state into the pipeline's only output element.
    conclude: Callable[[Any], object] = lambda outcome: outcome
    # Called in the worker in which a stage raises.
    on_failure: Callable[[], None] = lambda: None

    @property
    def inputs(self) -> list[InputFile]:
        return self.initial_state.summary.inputs if isinstance(self.initial_state, State) else []

    def add_stage[Output](self, stage: Stage[Value, Any, Any, Output]) -> ExecutionPlan[Output]:
        return ExecutionPlan(self.initial_state, (*self.stages, stage))


@dataclass(frozen=True)
class IndexedTask:
    index: int
    value: object


@dataclass(frozen=True)
class TaskResult:
    index: int
    value: object = None
    error: TfrecastError | None = None


def plan_stage(stage: AnyStage, state: Outcome[Any]) -> tuple[Outcome[Any], list[IndexedTask]]:
    if not isinstance(state, State):
        return state, []
    try:
        return state, [IndexedTask(*pair) for pair in enumerate(stage.plan_tasks(state))]
    except PERMANENT_ERRORS as error:
        return Failed(state.summary, error), []


def execute_task(stage: AnyStage, task: IndexedTask) -> TaskResult:
    try:
        return TaskResult(task.index, stage.run_task(task.value))
    except PERMANENT_ERRORS as error:
        return TaskResult(task.index, error=error)


def merge_stage(
    stage: AnyStage, state: Outcome[Any], results: Iterable[TaskResult]
) -> Outcome[Any]:
    """`results` may be in any order, and may contain several attempts at one task."""
    ordered = [result for _, result in sorted({each.index: each for each in results}.items())]
    if not isinstance(state, State):
        return state
    if error := next((result.error for result in ordered if result.error), None):
        return Failed(state.summary, error)
    try:
        return stage.merge_results(state, [result.value for result in ordered])
    except PERMANENT_ERRORS as error:
        return Failed(state.summary, error)


class LoopExecutor:
    """Runs tasks sequentially in the calling thread. `run_plan` needs no Beam pipeline."""

    def run_tasks(self, stage: AnyStage, tasks: list[IndexedTask]) -> Iterable[TaskResult]:
        return (execute_task(stage, task) for task in tasks)

    def run_stage(self, stage: AnyStage, state: Outcome[Any]) -> Outcome[Any]:
        state, tasks = plan_stage(stage, state)
        return merge_stage(stage, state, self.run_tasks(stage, tasks))

    def run_plan(self, plan: ExecutionPlan[Any]) -> Any:
        state: Outcome[Any] = plan.initial_state
        for stage in plan.stages:
            state = self.run_stage(stage, state)
        return plan.conclude(state)
