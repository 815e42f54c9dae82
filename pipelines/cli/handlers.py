"""Runs each command and prints its result. Each handler imports its own dependencies."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping

from tfrecast.conversion.processor_builder import load_schema, resolve_paths
from tfrecast.errors import TfrecastError
from tfrecast.formatting import escape_text, format_count
from tfrecast.options import Options
from tfrecast.output.report import dump_report
from tfrecast.output.verification import verify_output
from tfrecast.pipelines.cli import summary
from tfrecast.pipelines.cli.arguments import Invocation
from tfrecast.pipelines.cli.output import print_message, shorten_paths, write_stdout
from tfrecast.pipelines.cli.progress_display import print_notice, show_progress
from tfrecast.pipelines.launch.runners import Runner
from tfrecast.schema.schema import Schema


def dispatch_command(invocation: Invocation) -> int:
    command, options, flags = invocation
    runner = Runner(flags, notify_user=print_notice)
    with runner.stores.translate_errors():
        return _HANDLERS[command](resolve_paths(options), runner)


def _launch_command[T](command: Callable[..., T], options: Options, runner: Runner) -> T:
    from tfrecast.pipelines.commands.launcher import Launcher

    launcher = Launcher(runner)
    with show_progress(launcher.progress):
        return command(options, launcher)


def _run_convert(options: Options, runner: Runner) -> int:
    from tfrecast.pipelines.commands.convert import run_convert
    from tfrecast.pipelines.commands.launcher import Launcher

    launcher = Launcher(runner)
    try:
        with show_progress(launcher.progress):
            report = run_convert(options, launcher)
    except TfrecastError:
        if (report := launcher.failed_report) and options.json:
            write_stdout(dump_report(report))
        # With a --max_rejects of 0, the error message describes the only violation.
        if report and report["violations"] and options.max_rejects.amount:
            print_message("\n".join(summary.format_problems(report)))
        raise
    if report is None:
        print_message("the job was built; this process does not wait for it")
        return 0
    if options.json:
        write_stdout(dump_report(report))
    _print_warnings(report["warnings"])
    print_message("\n".join(summary.format_problems(report) + summary.format_conversion(report)))
    return 0


def _run_validate(options: Options, runner: Runner) -> int:
    from tfrecast.pipelines.commands.validate import run_validate

    report = _launch_command(run_validate, options, runner)
    _print_warnings(report["warnings"])
    if options.json:
        write_stdout(dump_report(report))
    else:
        lines = summary.format_problems(report) + summary.format_validation(report)
        write_stdout(shorten_paths("\n".join(lines) + "\n").encode())
    if report["error"] is None:
        return 0
    error = TfrecastError.from_json(report["error"])
    printed_errors = [*(group["first"] for group in report["violations"]), *report["damaged"]]
    if not any(first["reason"] == report["error"].get("reason") for first in printed_errors):
        print_message(f"error: {error}")
    return error.exit_code


def _run_infer(options: Options, runner: Runner) -> int:
    if schema := load_schema(options.schema, runner.stores):
        _print_feature_spec(schema)
        return 0
    from tfrecast.pipelines.commands.infer import run_infer

    inference = _launch_command(run_infer, options, runner)
    _print_warnings(inference.warnings)
    if options.output:
        features = format_count(len(inference.schema.features), "feature")
        records = format_count(inference.records, "record")
        print_message(f"wrote {escape_text(options.output)}: {features}, from {records}")
    if options.feature_spec:
        _print_feature_spec(inference.schema)
    elif not options.output:
        write_stdout(inference.text.encode())
    for conflict in inference.conflicts:
        print_message(f"error: {conflict}")
    return int(bool(inference.conflicts))


def _print_feature_spec(schema: Schema) -> None:
    from tfrecast.inference.feature_spec import generate_feature_spec

    write_stdout(generate_feature_spec(schema).encode())


def _run_head(options: Options, runner: Runner) -> int:
    from tfrecast.pipelines.cli.rows import print_json_lines, print_table
    from tfrecast.pipelines.commands.streaming import read_head

    rows = read_head(options, runner.stores, lambda warning: _print_warnings([warning]))
    is_interactive = sys.stdout.isatty() and not options.json
    (print_table if is_interactive else print_json_lines)(*rows)
    return 0


def _run_diff(options: Options, runner: Runner) -> int:
    from tfrecast.pipelines.cli.comparison import format_comparison
    from tfrecast.pipelines.commands.diff import run_diff

    result = run_diff(options, runner)
    _print_warnings(result["warnings"])
    _print_result(result if options.json else format_comparison(result))
    return int(not result["equal"])


def _run_verify(options: Options, runner: Runner) -> int:
    result = verify_output(runner.stores, str(options.output), options.meta_dir)
    _print_warnings(result["warnings"])
    _print_result(result if options.json else summary.format_verification(result))
    return int(not result["intact"])


def _print_result(result: Mapping[str, object] | list[str]) -> None:
    """Prints a list as lines of text, and a mapping as JSON."""
    from tfrecast.pipelines.cli.rows import to_json_value

    if isinstance(result, list):
        text = shorten_paths("\n".join(result))
    else:
        text = json.dumps(to_json_value(result), indent=2)
    write_stdout(f"{text}\n".encode())


def _run_stats(options: Options, runner: Runner) -> int:
    from tfrecast.pipelines.cli.stats_table import format_statistics
    from tfrecast.pipelines.commands.stats import run_stats
    from tfrecast.validation.statistics_json import dump_statistics

    statistics, warnings = _launch_command(run_stats, options, runner)
    _print_warnings(warnings)
    output = dump_statistics(statistics) if options.json else format_statistics(statistics).encode()
    write_stdout(output)
    return 0


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"warning: {escape_text(warning)}")


_HANDLERS: dict[str, Callable[[Options, Runner], int]] = {
    "convert": _run_convert,
    "validate": _run_validate,
    "infer": _run_infer,
    "head": _run_head,
    "stats": _run_stats,
    "diff": _run_diff,
    "verify": _run_verify,
}
