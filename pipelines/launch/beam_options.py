"""Validates the flags for Beam, which would ignore a misspelled flag with only a warning."""

import contextlib
import importlib
import json
import re
from collections.abc import Collection, Mapping
from importlib.metadata import distribution
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tfrecast.errors import UsageError
from tfrecast.formatting import find_closest
from tfrecast.options import OPTION_SPECS, format_usage_hint, list_options
from tfrecast.pipelines.launch.process_settings import preserve_root_logger
from tfrecast.transforms import storage_flags

if TYPE_CHECKING:
    from tfrecast.transforms.beam_internals import FlagParser

# The Flink and Spark job servers declare these flags; Beam's Python SDK does not.
_JOB_SERVER_FLAGS = (
    "--checkpointing_interval",
    "--execution_mode_for_batch",
    "--number_of_execution_retries",
    "--execution_retry_delay",
    "--app_name",
    "--bundle_size",
    "--flink_conf_dir",
    "--max_bundle_size",
    "--max_bundle_time_mills",
    "--spark_master",
    "--storage_level",
)
_JOB_SERVER_SWITCHES = ("--disable_metrics", "--object_reuse", "--use_data_stream_for_batch")
_DRY_RUN_FLAGS = ("--dry_run", "--dry-run")


def import_beam() -> ModuleType:
    with preserve_root_logger():
        return importlib.import_module("apache_beam")


def build_flag_parser(flags: list[str]) -> FlagParser:
    """Returns a parser for Beam's flags, and for those of the runners that `flags` mention."""
    import_beam()
    from tfrecast.transforms.beam_internals import FlagParser

    if any("dask" in flag.lower() for flag in flags):
        # A runner's options are registered only when its module is imported.
        with contextlib.suppress(ImportError, AttributeError), preserve_root_logger():
            import apache_beam.runners.dask.dask_runner  # noqa: F401
    parser = FlagParser()
    parser.declare_flags("PortableOptions", _JOB_SERVER_FLAGS, _JOB_SERVER_SWITCHES)
    if "--dask_client_address" not in parser.flags:
        # Dask is not installed, which is an error only for a command that starts a runner.
        parser.declare_flags("DaskOptions", _list_dask_flags(flags))
    return parser


def _list_dask_flags(flags: list[str]) -> list[str]:
    names = (_normalize_flag(flag.partition("=")[0]) for flag in flags if flag.startswith("--"))
    return [name for name in names if name.startswith("--dask_")]


def format_flags(options: Mapping[str, object]) -> list[str]:
    """Formats Beam options from keywords or a job file as command-line flags."""
    return [
        f"--{name}={json.dumps(item) if isinstance(item, dict) else item}"
        for name, value in options.items()
        for item in (value if isinstance(value, list | tuple) else [value])
        if item is not None
    ]


def parse_beam_flags(command: str, flags: list[str]) -> list[str]:
    """Returns `flags` in Beam's syntax. Raises `UsageError` for an unknown or invalid flag."""
    parser = build_flag_parser(flags)
    reject_unknown_flags(command, flags, parser.flags)
    resolved = [each for flag in _join_dry_run_value(flags) for each in _resolve_flag(flag, parser)]
    if parser.parse_known_args(resolved)[1]:
        # The argument is not shown, since it may be part of a secret that contains a space.
        hint = "put each value after its flag, and quote values with spaces"
        raise UsageError("an argument belongs to no option", hint)
    return resolved


def _join_dry_run_value(flags: list[str]) -> list[str]:
    """Gives `--dry_run` a value: Beam requires one, and treats even "false" as true."""
    joined: list[str] = []
    for flag in flags:
        if joined and joined[-1] in _DRY_RUN_FLAGS and not flag.startswith("-"):
            joined[-1] += f"={flag}"
        else:
            joined.append(flag)
    return [f"{flag}=true" if flag in _DRY_RUN_FLAGS else flag for flag in joined]


def _normalize_flag(name: str) -> str:
    return "--" + name[2:].replace("-", "_")


def reject_unknown_flags(command: str, flags: list[str], known: Collection[str] = ()) -> None:
    """Raises `UsageError` for a flag not in `known`, whose default needs no import of Beam."""
    if not known:
        known = [*sorted(list_beam_flags()), *_JOB_SERVER_FLAGS, *_JOB_SERVER_SWITCHES]
        known += [*storage_flags.SWITCHES, *storage_flags.VALUE_FLAGS, *_list_dask_flags(flags)]
    for name in (flag.partition("=")[0] for flag in flags if flag.startswith("--")):
        if name in known or (normalized := _normalize_flag(name)) in known:
            continue
        if normalized[2:] in OPTION_SPECS:
            raise UsageError(f"{name} does not apply to {command}", "remove it")
        options = [f"--{option}" for option in (*list_options(command), "config")]
        match = find_closest(normalized, [*options, *known])
        hint = f"did you mean {match}?" if match else format_usage_hint(command)
        raise UsageError(f"unknown option {name}", hint)


def list_beam_flags() -> set[str]:
    file = distribution("apache-beam").locate_file("apache_beam/options/pipeline_options.py")
    source = Path(str(file)).read_text("utf-8")
    return set(re.findall(r"['\"](--[\w-]+)['\"]", source))


def _resolve_flag(flag: str, parser: FlagParser) -> list[str]:
    if not flag.startswith("--"):
        return [flag]
    raw_name, equals, value = flag.partition("=")
    name = raw_name if raw_name in parser.flags else _normalize_flag(raw_name)

    is_switch = parser.flags[name].is_switch
    if value.lower() == "false" and (is_switch or name in _DRY_RUN_FLAGS):
        return []
    return [name if is_switch and value.lower() == "true" else name + equals + value]
