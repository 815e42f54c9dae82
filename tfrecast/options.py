"""The options of every command, in one table shared by flags, job files and the Python API."""

import csv
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import tfrecast.option_values as values
from tfrecast.errors import UsageError
from tfrecast.formatting import format_choices, format_count, quote_text, suggest_choice
from tfrecast.limits import MAX_SHARDS
from tfrecast.option_values import RejectLimit
from tfrecast.sizes import ACTIVE_SIZES, Sizes

if TYPE_CHECKING:
    from tfrecast.schema.schema import Schema

SHARDING_OPTIONS = ("num_shards", "rows_per_shard", "shard_size")
_COMMAND_LINE = "convert validate infer head stats"
_ALL = f"{_COMMAND_LINE} read diff"
_ROW_COMMANDS = "convert validate head read stats"
# For each command with positional arguments: the option that they set, and their metavars.
POSITIONALS = {"diff": ("input", ("A", "B")), "verify": ("output", ("DIR",))}


class FormatSpec(NamedTuple):
    # `module:Class`, so that `--help` imports no format.
    class_path: str
    # Matches every `suffix` of the class.
    suffix_pattern: str
    # The default comes first.
    compressions: tuple[str, ...]

    def load_class(self) -> Any:
        """Returns a subclass of `ShardFormat`, which is in a higher layer than this module."""
        return resolve_name(self.class_path)


FORMATS = {
    "parquet": FormatSpec(
        "tfrecast.output.parquet:ParquetFormat", r"\.parquet", ("snappy", "zstd", "gzip", "none")
    ),
    "tfrecord": FormatSpec(
        "tfrecast.output.tfrecord:TFRecordFormat", r"\.tfrecord.*", ("none", "gzip", "zlib")
    ),
}
_SUFFIXES = "|".join(spec.suffix_pattern for spec in FORMATS.values())
SHARD_FILE = re.compile(rf"part-[0-9]{{5,}}-of-[0-9]{{5,}}({_SUFFIXES})")


class OptionSpec(NamedTuple):
    parse: Callable[[object], object]
    commands: list[str]
    # The metavar in `--help`; empty for a boolean flag.
    usage: str
    description: str
    # Whether a repeated flag appends to the previous value, rather than replacing it.
    is_repeatable: bool
    # The `module:Class` of the `Operation` that it enables. Operations run in field order.
    operation: str | None


_COMPRESSIONS = dict.fromkeys(name for spec in FORMATS.values() for name in spec.compressions)
_parse_count = values.make_int_parser(0)
_parse_positive = values.make_int_parser(1)
_parse_shard_count = values.make_int_parser(1, MAX_SHARDS)
_parse_seed = values.make_int_parser(0, 2**64 - 1)


def _define_option(
    default: object,
    parse: Callable[[object], object],
    commands: str,
    usage: str,
    description: str,
    is_repeatable: bool = False,
    operation: str | None = None,
) -> Any:
    spec = OptionSpec(parse, commands.split(), usage, description, is_repeatable, operation)
    return field(default=default, metadata={"spec": spec})


def _define_flag(commands: str, description: str) -> Any:
    return _define_option(False, values.parse_bool, commands, "", description)


def _define_path(commands: str, usage: str, description: str) -> Any:
    return _define_option(None, values.parse_path, commands, usage, description)


def _define_names(commands: str, description: str, operation: str | None = None) -> Any:
    return _define_option((), values.parse_names, commands, "A,B", description, True, operation)


def _define_schema(commands: str, description: str) -> Any:
    return _define_option(None, values.parse_schema, commands, "FILE", description)


@dataclass(frozen=True)
class Options:
    input: tuple[str, ...] = _define_option(
        (),
        values.parse_paths,
        _ALL,
        "PATH",
        "files, directories or globs, local or on a Beam file system",
    )
    input_split: str | None = _define_option(
        None, values.parse_split_name, _ALL, "NAME", "read only this split of the input"
    )
    output: str | None = _define_path(
        "convert infer verify", "PATH", "the directory of shards; for infer, a schema file"
    )
    schema: Schema | str | None = _define_schema(_ALL, "the schema of the input records")
    where: str | None = _define_option(
        None,
        values.parse_condition,
        _ROW_COMMANDS,
        "SQL",
        "keep the rows for which this is true",
        True,
        operation="tfrecast.operations.where:Where",
    )
    add: tuple[tuple[str, str], ...] = _define_option(
        (),
        values.parse_assignments,
        _ROW_COMMANDS,
        "NAME=SQL",
        "add or replace a column; repeatable",
        True,
        operation="tfrecast.operations.add:Add",
    )
    map: str | Callable | None = _define_option(
        None,
        values.parse_function,
        _ROW_COMMANDS,
        "MODULE:FUNCTION",
        "call it on each Arrow batch",
        operation="tfrecast.operations.map:Map",
    )
    columns: tuple[str, ...] = _define_names(
        f"{_ROW_COMMANDS} diff",
        "keep these columns; accepts globs",
        operation="tfrecast.operations.select:Select",
    )
    split: tuple[tuple[str, Fraction], ...] = _define_option(
        (),
        values.parse_splits,
        "convert",
        "NAME=SHARE,...",
        "a directory per split: train=90%,eval=10%",
        True,
    )
    split_by: tuple[str, ...] = _define_names(
        "convert", "the columns hashed for the split (default all)"
    )
    split_seed: int | None = _define_option(
        None, _parse_seed, "convert", "N", "seed of the split assignment (default 0)"
    )
    partition_by: tuple[str, ...] = _define_names(
        "convert", "Hive partition directories for these columns"
    )
    format: str = _define_option(
        "parquet",
        values.make_choice_parser(*FORMATS),
        "convert validate",
        "NAME",
        f"{format_choices(FORMATS)} (default parquet)",
    )
    output_schema: Schema | str | None = _define_option(
        None,
        values.parse_schema,
        _ROW_COMMANDS,
        "FILE",
        "chooses, casts and re-encodes the columns",
        operation="tfrecast.operations.recast:Recast",
    )
    compression: str | None = _define_option(
        None,
        values.make_choice_parser(*_COMPRESSIONS),
        "convert",
        "NAME",
        "; ".join(f"{name}: {format_choices(spec.compressions)}" for name, spec in FORMATS.items())
        + " (default the first)",
    )
    huggingface: bool = _define_flag("convert", "store labels and media as `datasets` reads them")
    num_shards: int | None = _define_option(
        None, _parse_shard_count, "convert", "N", "exactly N shards, of equal row counts"
    )
    rows_per_shard: int | None = _define_option(
        None, _parse_positive, "convert", "N", "exactly N rows in every shard but the last"
    )
    shard_size: int | None = _define_option(
        None, values.parse_size, "convert", "SIZE", "shards of about this size, such as 256MB"
    )
    shuffle_seed: int | None = _define_option(
        None, _parse_seed, "convert", "N", "shuffle all records deterministically"
    )
    max_rejects: RejectLimit = _define_option(
        RejectLimit(),
        values.parse_reject_limit,
        "convert validate infer stats",
        "N",
        "maximum count or percentage (0.1%) of rejected records (default 0)",
    )
    allow_damaged: bool = _define_flag(_COMMAND_LINE, "keep the readable prefix of a damaged file")
    allow_missing_shards: bool = _define_flag(_ALL, "accept a -0000i-of-0000N set with gaps")
    min_rows: int = _define_option(
        1, _parse_count, "convert validate", "N", "minimum count of valid records (default 1)"
    )
    stats: bool = _define_flag("convert", "save the columns' statistics as stats.json")
    max_drift: float | None = _define_option(
        None, values.parse_proportion, "convert", "D", "fail if a column's drift exceeds D, 0 to 1"
    )
    max_shrink: float | None = _define_option(
        None,
        values.parse_proportion,
        "convert",
        "SHARE",
        "maximum decrease in row count, such as 20%",
    )
    baseline: str | None = _define_path(
        "convert", "META_DIR", "baseline for drift and shrink (default the output)"
    )
    overwrite: bool = _define_flag("convert infer", "replace an existing tfrecast output")
    rebuild: bool = _define_flag("convert", "reprocess all input, even if unchanged")
    meta_dir: str | None = _define_path(
        "convert verify", "DIR", "for the report, rejects and staging (default OUTPUT.meta)"
    )
    reader: str = _define_option(
        "beam",
        values.make_choice_parser("beam", "scan"),
        _ALL,
        "NAME",
        "beam (default), or scan, which is faster",
    )
    sample: int | None = _define_option(
        None, _parse_positive, "infer", "N", "read only N records, spread over the files"
    )
    safe_names: bool = _define_flag("convert infer", "infer column names that BigQuery accepts")
    tfmd: str | None = _define_path("infer", "FILE", "start from a TFX schema.pbtxt")
    feature_spec: bool = _define_flag("infer", "print Python that parses the records with tf.io")
    key: tuple[str, ...] = _define_names("diff", "the columns that identify a row")
    schema_a: Schema | str | None = _define_schema("diff", "A's schema")
    schema_b: Schema | str | None = _define_schema("diff", "B's schema")
    n: int = _define_option(10, _parse_count, "head", "N", "number of records to show (default 10)")
    json: bool = _define_flag("convert validate stats head diff verify", "print JSON")
    verbose: bool = _define_flag(f"{_COMMAND_LINE} diff verify", "show Beam's log and tracebacks")
    # Not an option.
    sizes: Sizes = field(default_factory=ACTIVE_SIZES.get)

    @staticmethod
    def from_mapping(command: str, arguments: Mapping[str, object]) -> Options:
        """Parses and validates `arguments`. A value of None selects the default."""
        valid_names = list_options(command)
        parsed: dict[str, Any] = {}
        for name, value in arguments.items():
            if name not in valid_names:
                hint = suggest_choice(name, valid_names)
                raise UsageError(f"{command} has no option --{name}", hint)
            if value is not None:
                parsed[name] = parse_option(name, value)
        options = Options(**parsed)
        options._check_combination(command)
        return options

    def _check_combination(self, command: str) -> None:
        if command in POSITIONALS:
            option, names = POSITIONALS[command]
            if len(values.parse_paths(getattr(self, option) or ())) != len(names):
                message = f"{command} needs {format_count(len(names), 'path')}"
                raise UsageError(message, f"run `tfrecast {command} {' '.join(names)}`")
            return
        if command == "infer" and self.schema:
            if not self.feature_spec or self.output:
                message = "infer takes --schema only with --feature_spec, and without --output"
                raise UsageError(message, "drop --schema to infer one from the data")
            return
        for name in ("input", "output") if command == "convert" else ("input",):
            if not getattr(self, name):
                raise UsageError(f"{command} needs --{name}", format_usage_hint(command))
        sharding = [f"--{name}" for name in SHARDING_OPTIONS if getattr(self, name)]
        if len(sharding) > 1:
            raise UsageError(f"{' and '.join(sharding)} are mutually exclusive", "keep one of them")
        compressions = FORMATS[self.format].compressions
        if self.compression not in (None, *compressions):
            message = f"{self.format} cannot be compressed with {self.compression}"
            raise UsageError(message, f"use one of {', '.join(compressions)}")
        if self.huggingface and self.format != "parquet":
            raise UsageError("--huggingface applies only to Parquet", "drop it, or --format")
        if not self.split and (self.split_by or self.split_seed is not None):
            flag = "--split_by" if self.split_by else "--split_seed"
            raise UsageError(f"{flag} needs --split", "add one, such as --split train=90%,eval=10%")
        if self.baseline and self.max_drift is None and self.max_shrink is None:
            raise UsageError("--baseline needs --max_drift or --max_shrink", "add one, or drop it")
        if self.safe_names and self.schema:
            message = "--safe_names applies only to an inferred schema"
            raise UsageError(message, "drop it, and name the columns in the schema with `key:`")

    @property
    def needs_stats(self) -> bool:
        return self.stats or self.max_drift is not None

    @property
    def operation_values(self) -> dict[str, Any]:
        """The non-default values of the options that enable an operation, by option name."""
        current = {name: getattr(self, name) for name in OPERATIONS}
        return {name: value for name, value in current.items() if value != getattr(Options, name)}

    def to_json(self, command: str) -> dict[str, object]:
        return {name: _to_json(getattr(self, name)) for name in list_options(command)}


def _to_json(value: object) -> object:
    if isinstance(value, RejectLimit | Fraction):
        return str(value)
    if isinstance(value, tuple):
        return list(map(_to_json, value))
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    # A schema is represented by its file name.
    return getattr(value, "file", value)


OPTION_SPECS: dict[str, OptionSpec] = {
    option.name: option.metadata["spec"] for option in fields(Options) if option.metadata
}
OPERATIONS = {name: spec.operation for name, spec in OPTION_SPECS.items() if spec.operation}


def list_options(command: str) -> list[str]:
    return [name for name, spec in OPTION_SPECS.items() if command in spec.commands]


def format_usage_hint(command: str) -> str:
    """Returns a usage hint. `read` exists only in Python, so it has no `--help`."""
    if command == "read":
        return f"read() takes {', '.join(list_options(command))}"
    return f"see `tfrecast {command} --help`"


def parse_option(name: str, value: object) -> object:
    try:
        return OPTION_SPECS[name].parse(value)
    except (ValueError, TypeError, ArithmeticError, csv.Error) as error:
        problem = error if isinstance(error, ValueError) else "is not valid"
        displayed = value[0] if isinstance(value, list) and len(value) == 1 else value
        raise UsageError(f"--{name} {quote_text(str(displayed))} {problem}") from None
