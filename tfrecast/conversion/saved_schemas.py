"""The schema with which outputs of tfrecast are read: the schema.yaml that they were saved with."""

from dataclasses import replace
from functools import reduce
from glob import escape

from tfrecast.conversion.published_inputs import PublishedOutput, ShardLocation
from tfrecast.errors import UsageError
from tfrecast.formatting import escape_text, quote_text
from tfrecast.inference.render import HEADING, Inference, choose_column_names
from tfrecast.output.existing_output import is_edited
from tfrecast.output.names import SCHEMA
from tfrecast.readers.discovery import InputFile
from tfrecast.schema.feature import Feature
from tfrecast.schema.schema import Schema
from tfrecast.storage.base import join_path


def load_saved_schema(files: list[InputFile], locations: dict[str, ShardLocation]) -> Schema:
    """Raises `UsageError` unless saved schemas describe all of `files`."""
    outputs = list(dict.fromkeys(locations[f.path].output for f in files if f.path in locations))
    saved_path = join_path(outputs[0].destination.meta, SCHEMA)
    hint = f"pass --schema, starting from {saved_path}, or read them separately"
    if other := next((file for file in files if file.path not in locations), None):
        message = f"the input mixes the output {outputs[0].destination.output} with {other.path}"
        raise UsageError(f"{message}, which has no saved schema", hint)
    directory_keys = {key for file in files for key, _ in file.partition_keys}
    storage = outputs[0].destination.storage
    schemas = storage.map_requests(lambda output: _load_schema(output, directory_keys), outputs)
    return reduce(lambda first, second: _merge_schemas(first, second, hint), schemas)


def _load_schema(output: PublishedOutput, directory_keys: set[str]) -> Schema:
    destination, options = output.destination, output.report["options"]
    path, text = join_path(destination.meta, SCHEMA), destination.read_meta_file(SCHEMA)
    if text is None:
        raise UsageError(f"{path} is missing", "restore or rebuild the output, or pass --schema")
    if is_edited(destination, SCHEMA, output.report):
        raise UsageError(f"{path} has been edited", "to use it, pass it with --schema")
    schema = Schema.parse(text, path)
    # A partition directory that `--input` names gives no column.
    partitions = set(options.get("partition_by") or ())
    schema = schema.with_features(
        f for f in schema.features if f.name in directory_keys or f.name not in partitions
    )
    # The saved `ignore:` is that of the output's own input, except in a `record:` schema.
    ignore = [escape(name) for name in sorted(partitions) if schema.is_record]
    if options.get("huggingface"):
        ignore += [escape(f"{f.name}/path") for f in schema.features if f.media]
    schema = replace(schema, ignore=tuple(ignore))
    if options["format"] != "parquet":
        return schema
    names = {feature.name for feature in schema.features} | directory_keys
    # Parquet columns have the features' names, so a key that is also a name would be ambiguous.
    if any(f.key != f.name and f.key in names for f in schema.features):
        schema = replace(schema, features=tuple(f.with_key(f.name) for f in schema.features))
    return replace(schema, is_record=False) if directory_keys else schema


def _merge_schemas(first: Schema, second: Schema, hint: str) -> Schema:
    """A feature is nullable if it is in either schema, or if only one of them has it."""
    if first == second:
        return first

    def make_nullable(feature: Feature) -> Feature:
        return replace(feature, nullable=True, default=None, default_shape=())

    by_name = [{feature.name: feature for feature in s.features} for s in (first, second)]
    merged = []
    for name, feature in (by_name[0] | by_name[1]).items():
        a, b = (features.get(name) for features in by_name)
        is_conflict = a and b and make_nullable(a) != make_nullable(b)
        if is_conflict or (a != b and (first.is_record or second.is_record)):
            message = f"{first.file} and {second.file} declare {quote_text(name)} differently"
            raise UsageError(message, hint)
        merged.append(feature if a == b else make_nullable(feature))
    ignore = tuple(dict.fromkeys((*first.ignore, *second.ignore)))
    return replace(first, features=tuple(merged), ignore=ignore)


def describe_saved_schema(
    schema: Schema, row_count: int, is_parquet: bool, safe_names: bool
) -> Inference:
    """Returns `schema` in the form of an inference result."""
    if safe_names:
        schema = _sanitize_names(schema, is_parquet)
    heading = f"{HEADING} from {escape_text(schema.file)}.\n"
    # `replace` drops the saved text, whose comments and layout are the user's.
    return Inference(heading + replace(schema).to_yaml().decode(), row_count, [], [])


def _sanitize_names(schema: Schema, is_parquet: bool) -> Schema:
    old_names = [feature.name for feature in schema.features]
    names = dict(zip(old_names, choose_column_names(old_names, safe_names=True), strict=True))

    def rename_feature(feature: Feature) -> Feature:
        name = names[feature.name]
        if schema.is_record and not is_parquet:
            feature = feature.with_key(name)
        elif is_parquet and name != feature.name:
            feature = feature.with_key(feature.name)
        shape = (names.get(size, size) if isinstance(size, str) else size for size in feature.shape)
        return replace(feature, name=name, shape=tuple(shape))

    features = tuple(map(rename_feature, schema.features))
    return replace(schema, features=features, is_record=schema.is_record and not is_parquet)
