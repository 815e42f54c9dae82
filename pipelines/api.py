"""The commands as functions. Keywords that are not tfrecast options are passed to Beam."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from tfrecast.conversion.processor_builder import resolve_paths
from tfrecast.formatting import escape_text
from tfrecast.inference.render import Inference
from tfrecast.options import OPTION_SPECS, Options
from tfrecast.output.report import Report
from tfrecast.pipelines.commands import streaming
from tfrecast.pipelines.launch.beam_options import format_flags, import_beam
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.pipelines.launch.worker_config import get_usable_cores
from tfrecast.schema.schema import Schema

if TYPE_CHECKING:
    from tfrecast.diff.result import Comparison
    from tfrecast.output.verification import Verification
    from tfrecast.pipelines.commands.launcher import Launcher

PathLike = str | os.PathLike[str]
Input = PathLike | Sequence[PathLike]


def convert(
    input: Input, output: PathLike, schema: Schema | PathLike | None = None, **options: object
) -> Report:
    """Converts a dataset, publishes it and returns the report. Raises `TfrecastError`."""
    from tfrecast.pipelines.commands.convert import run_convert

    report = _launch_command("convert", run_convert, input, output=output, schema=schema, **options)
    for warning in report["warnings"] if report else ():
        _log_warning(warning)
    # `report` is None only for a dry run or a template launch, which do not wait for the job.
    return cast(Report, report)


def validate(input: Input, schema: Schema | PathLike | None = None, **options: object) -> Report:
    """Checks every record. Bad data raises nothing: see the report's `status` and `violations`."""
    from tfrecast.pipelines.commands.validate import run_validate

    return _launch_command("validate", run_validate, input, schema=schema, **options)


def infer(input: Input, **options: object) -> Inference:
    """Infers a schema from the records of `input`."""
    from tfrecast.pipelines.commands.infer import run_infer

    return _launch_command("infer", run_infer, input, **options)


def stats(
    input: Input, schema: Schema | PathLike | None = None, **options: object
) -> dict[str, Any]:
    """Returns each column's statistics, as `tfrecast stats --json` prints them."""
    from tfrecast.pipelines.commands.stats import run_stats

    statistics, warnings = _launch_command("stats", run_stats, input, schema=schema, **options)
    for warning in warnings:
        _log_warning(warning)
    return statistics


def read(
    input: Input, schema: Schema | PathLike | None = None, **options: object
) -> pa.RecordBatchReader:
    """Streams the rows in input order, for DuckDB, Polars or pandas.

    A bad record or a damaged file raises `DataError` when the stream reaches it.
    """
    parsed, runner = _parse_keywords("read", {"input": input, "schema": schema, **options})
    if parsed.reader == "beam":
        import_beam()
    with runner.stores.translate_errors():
        return streaming.read_batches(parsed, runner.stores, get_usable_cores(), _log_warning)


def diff(
    a: PathLike, b: PathLike, schema: Schema | PathLike | None = None, **options: object
) -> Comparison:
    """Compares two datasets' rows: see the result's `equal`. Bad data raises `DataError`."""
    from tfrecast.pipelines.commands.diff import run_diff

    parsed, runner = _parse_keywords("diff", {"input": [a, b], "schema": schema, **options})
    if parsed.reader == "beam":
        import_beam()
    with runner.stores.translate_errors():
        return run_diff(parsed, runner)


def verify(output: PathLike, **options: object) -> Verification:
    """Checks an output's files against its report: see the result's `intact` and `problems`."""
    from tfrecast.output.verification import verify_output

    parsed, runner = _parse_keywords("verify", {"output": output, **options})
    with runner.stores.translate_errors():
        return verify_output(runner.stores, str(parsed.output), parsed.meta_dir)


def _parse_keywords(command: str, keywords: dict[str, object]) -> tuple[Options, Runner]:
    options = {name: keywords.pop(name) for name in list(keywords) if name in OPTION_SPECS}
    runner = Runner.from_flags(command, format_flags(keywords))
    return resolve_paths(Options.from_mapping(command, options)), runner


def _launch_command[Result](
    name: str, command: Callable[[Options, Launcher], Result], input: Input, /, **keywords: object
) -> Result:
    from tfrecast.pipelines.commands.launcher import Launcher

    import_beam()
    options, runner = _parse_keywords(name, {"input": input, **keywords})
    with runner.stores.translate_errors():
        return command(options, Launcher(runner))


def _log_warning(warning: str) -> None:
    logging.getLogger("tfrecast").warning(escape_text(warning))
