"""Parses a command line and its job file into tfrecast options and Beam flags."""

import argparse
import re
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from tfrecast.errors import UsageError
from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.option_values import BOOLEAN_WORDS
from tfrecast.options import OPTION_SPECS, POSITIONALS, SHARDING_OPTIONS, Options, list_options
from tfrecast.version import VERSION

COMMANDS = {
    "convert": "validate a dataset and write it as shards, in Parquet or another --format",
    "validate": "check every record against a schema, and report all violations",
    "infer": "infer a schema from the data",
    "head": "show the first records",
    "stats": "show each column's statistics, and its anomalies",
    "diff": "compare the rows of two datasets, and show the differences",
    "verify": "check an output's files against its report",
}
_EPILOG = (
    "Beam gets other flags, such as --runner and --direct_num_workers. Exit codes: 0 success,"
    " 1 data error, 2 usage, schema or config error, 3 environment error."
)
_EPILOG_IN_PROCESS = (
    "Runs in this process; only Beam's storage flags apply, such as --s3_endpoint_url. Exit"
    " codes: 0 no difference, 1 a difference or bad data, 2 usage error, 3 environment error."
)


class Invocation(NamedTuple):
    command: str
    options: Options
    beam_flags: list[str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see `{self.prog} --help`")


def _build_parser(command: str) -> _Parser:
    positional_option, positionals = POSITIONALS.get(command, (None, ()))
    # An abbreviated option could match one of Beam's flags.
    parser = _Parser(
        f"tfrecast {command}",
        f"tfrecast {command} {' '.join(positionals) or '--input PATH...'} [options]",
        COMMANDS[command],
        _EPILOG_IN_PROCESS if positionals else _EPILOG,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name in positionals:
        # Optional, because a job file may set it.
        parser.add_argument(name, nargs="?", help=argparse.SUPPRESS)
    for name in list_options(command):
        if name == positional_option:
            continue
        spec = OPTION_SPECS[name]
        keywords: dict[str, Any] = {"metavar": spec.usage}
        if name == "input":
            keywords |= {"nargs": "+", "action": "extend"}
        elif spec.is_repeatable:
            keywords |= {"action": "append"}
        elif not spec.usage:
            keywords = {"nargs": "?", "const": True, "metavar": "BOOL"}
        flags = ["-n", "--n"] if name == "n" else [f"--{name}"]
        parser.add_argument(*flags, help=spec.description.replace("%", "%%"), **keywords)
    parser.add_argument("--config", metavar="FILE", help="a YAML job file; flags override it")
    return parser


def _format_overview() -> str:
    commands = "\n".join(f"  {name:10}{description}" for name, description in COMMANDS.items())
    return (
        "usage: tfrecast COMMAND --input PATH... [options]\n"
        "       tfrecast diff A B [options]\n       tfrecast verify DIR [options]\n\n"
        f"commands:\n{commands}\n\n"
        "`tfrecast COMMAND --help` lists a command's options; --version prints the version."
    )


def _normalize_flag(argument: str) -> str:
    name, equals, value = argument.partition("=")
    option = name[2:].replace("-", "_")
    is_option = name.startswith("--") and option in OPTION_SPECS
    return f"--{option}{equals}{value}" if is_option else argument


def _parse_flags(command: str, arguments: list[str]) -> tuple[dict[str, object], list[str]]:
    """Returns the values of tfrecast options, and the remaining arguments for Beam."""
    parser, arguments = _build_parser(command), list(map(_normalize_flag, arguments))
    if command not in POSITIONALS:
        namespace, beam_flags = parser.parse_known_args(arguments)
        return vars(namespace), beam_flags
    option, names = POSITIONALS[command]
    namespace, beam_flags = parser.parse_known_intermixed_args(_join_flag_values(arguments))
    values = vars(namespace)
    if paths := [values.pop(name) for name in names if name in values]:
        values[option] = paths if len(names) > 1 else paths[0]
    return values, beam_flags


def _join_flag_values(arguments: list[str]) -> list[str]:
    """Joins flags to their values, so argparse never confuses a value with a positional path."""
    joined: list[str] = []
    for previous, argument in pairwise(["", *arguments]):
        if re.fullmatch(r"--[\w-]+", previous) and not argument.startswith("-"):
            spec = OPTION_SPECS.get(previous[2:])
            if not spec or spec.usage or argument.lower() in BOOLEAN_WORDS:
                joined[-1] += "" if previous == "--help" else f"={argument}"
                continue
            joined[-1] += "=true"
        joined.append(argument)
    return joined


def parse_arguments(arguments: list[str], default_command: str | None) -> Invocation:
    """Prints and raises `SystemExit` for `--help` and `--version`."""
    first = arguments[0] if arguments else ""
    if first == "--version" or (not default_command and first in ("-h", "--help", "help")):
        print(f"tfrecast {VERSION}" if first == "--version" else _format_overview())
        raise SystemExit(0)
    if first in COMMANDS:
        command, arguments = first, arguments[1:]
    elif first[:1] not in ("", "-"):
        raise UsageError(f"unknown command {quote_text(first)}", suggest_choice(first, COMMANDS))
    elif default_command:
        command = default_command
    else:
        raise UsageError("no command", f"start with one of {', '.join(COMMANDS)}; see --help")
    values, beam_flags = _parse_flags(command, arguments)
    if beam_flags and not beam_flags[0].startswith("-"):
        hint = "put a glob in quotes" if command in POSITIONALS else "name paths with --input"
        raise UsageError(f"{quote_text(beam_flags[0])} belongs to no option", hint)
    if "config" in values:
        from tfrecast.pipelines.cli.job_file import read_job_file
        from tfrecast.pipelines.launch.runners import merge_flags

        file_values, file_flags = read_job_file(str(values.pop("config")), command, beam_flags)
        # A sharding flag overrides the job file's sharding options, which would conflict with it.
        replaced = SHARDING_OPTIONS if values.keys() & SHARDING_OPTIONS else ()
        values = {k: v for k, v in file_values.items() if k not in replaced} | values
        beam_flags = merge_flags(command, file_flags, beam_flags)
    if command == "head":
        # Importing Beam would dominate the run time.
        values.setdefault("reader", "scan")
    if not beam_flags:
        return Invocation(command, Options.from_mapping(command, values), [])
    from tfrecast.pipelines.launch.beam_options import parse_beam_flags, reject_unknown_flags

    reject_unknown_flags(command, beam_flags)
    options = Options.from_mapping(command, values)
    return Invocation(command, options, parse_beam_flags(command, beam_flags))
