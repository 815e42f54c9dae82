"""`convert`: runs a `ConversionJob` under its lock, and leaves a complete dataset in every case."""

import contextlib
from functools import partial

from tfrecast.conversion.job import ConversionJob, create_output_lock
from tfrecast.conversion.stage import Unchanged
from tfrecast.errors import DataError, SchemaError, TfrecastError, UsageError, WorkerError
from tfrecast.formatting import format_count
from tfrecast.interrupts import run_uninterrupted
from tfrecast.options import Options
from tfrecast.output.failures import record_failure
from tfrecast.output.lock import OutputLock
from tfrecast.output.names import FAILED
from tfrecast.output.report import Report
from tfrecast.pipelines.commands.infer import infer_schema
from tfrecast.pipelines.commands.launcher import Launcher
from tfrecast.transforms.tfrecordio import make_tfrecord_source
from tfrecast.validation.metrics import ReadMetrics


def run_convert(options: Options, launcher: Launcher) -> Report | None:
    """Returns None if the job was only submitted."""
    runner = launcher.runner
    runner.check_support([*options.input, options.output, options.meta_dir, options.baseline])
    lock = create_output_lock(options, runner.stores, runner.notify_user)
    try:
        if not runner.is_dry_run:
            lock.recover_earlier_commit()
        report = _run_job(ConversionJob(options, lock, make_tfrecord_source), launcher)
    except BaseException as failure:
        run_uninterrupted(partial(_recover_and_release, lock, failure))
        raise
    run_uninterrupted(lock.release_lock if report else lock.detach_lock)
    return report


def _run_job(job: ConversionJob, launcher: Launcher) -> Report | None:
    runner, options = launcher.runner, job.options
    if not (options.schema or runner.is_local or job.input.require_valid_input().schema_loader):
        raise UsageError("on a cluster, convert needs --schema", "`tfrecast infer` writes one")
    if not runner.is_dry_run:
        job.acquire_lock()
    try:
        plan = job.create_plan(lambda dataset: infer_schema(dataset, options, launcher))
        report = plan.initial_state.report if isinstance(plan.initial_state, Unchanged) else None
        # Dataflow reports a Flex Template that builds no job as failed, so that gets an empty one.
        if not report or runner.is_submit_only:
            launcher.run_plan(plan, job.staging, options)
        if report or runner.is_submit_only:
            return report
        if report := job.destination.read_run_report(job.staging.run_id):
            return report
        raise WorkerError("the pipeline ended without publishing", "check the runner's logs")
    except TfrecastError as error:
        if runner.is_dry_run:
            raise
        return run_uninterrupted(partial(_commit_or_record_failure, error, job, launcher))


def _commit_or_record_failure(
    error: TfrecastError, job: ConversionJob, launcher: Launcher
) -> Report:
    """Raises `error`, unless the new dataset was complete and its commit can be recovered."""
    destination, staging = job.destination, job.staging
    try:
        job.lock.recover_commit()
        if report := destination.read_run_report(staging.run_id):
            return report
    except TfrecastError as recovery_error:
        error = recovery_error
    except OSError:
        pass
    error = destination.stores.redact_error(error)
    # The storage may refuse the report. One that the pipeline wrote is kept, since it has counts.
    with contextlib.suppress(OSError, TfrecastError):
        failure_report = job.reporter.build_report(job.input.files, ReadMetrics(), error)
        record_failure(destination, staging, failure_report, [])
        launcher.failed_report = destination.read_run_report(staging.run_id, FAILED)
    raise error


def _recover_and_release(lock: OutputLock, failure: BaseException) -> None:
    """Adds notes to `failure` that describe what the run leaves on storage."""
    destination = lock.destination
    try:
        # `_commit_or_record_failure` has already recovered from tfrecast's own errors.
        if not isinstance(failure, TfrecastError):
            lock.recover_commit()
            if destination.read_run_report(lock.staging.run_id):
                note = f"the new dataset was complete, and is published in {destination.output}"
                failure.add_note(note)
    except (OSError, TfrecastError) as recovery_error:
        failure.add_note(destination.stores.redact_text(str(recovery_error)))
    finally:
        is_retryable = not isinstance(failure, DataError | SchemaError | UsageError)
        if result_count := lock.release_lock(keep_checkpoints=is_retryable):
            failure.add_note(
                f"kept {format_count(result_count, 'finished source bundle')} in"
                f" {lock.staging.parent}, which the next run reuses and deletes"
            )
