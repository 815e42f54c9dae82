"""Chooses the schema with which `diff` reads each side, so that it hides no difference."""

from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from glob import escape
from typing import NamedTuple

from tfrecast.conversion.inputs import InputDataset
from tfrecast.diff.pairing import match_features
from tfrecast.errors import UsageError
from tfrecast.inference.render import Inference, render_schema
from tfrecast.inference.schema_loaders import FeatureInferrer
from tfrecast.schema.feature import VARIABLE, Feature
from tfrecast.schema.schema import Schema
from tfrecast.validation.dataset_checks import ErrorPolicy

_INFERRED, _EMBEDDED = "inferred", "its own"


class ChosenSchema(NamedTuple):
    schema: Schema
    origin: str
    # Parquet lists that are read as feature lists, where a null would be read as an empty list.
    never_null: tuple[str, ...] = ()


class _SchemaSource(IntEnum):
    """The source of a dataset's own schema, from least to most informative."""

    NONE = 0
    EMBEDDED = 1
    SAVED = 2


class _NoFeaturesError(Exception):
    """The records have no keys to infer from, or there are no records."""


def choose_schemas(
    inputs: list[InputDataset], side_schemas: list[Schema | None], shared: Schema | None
) -> list[ChosenSchema]:
    """`side_schemas` are `--schema_a` and `--schema_b`, and `shared` is `--schema`.

    `shared` applies to the side with the lowest `_SchemaSource`. On the other side, its defaults
    and casts would mask the differences that `diff` must report.
    """
    ranks = list(map(_get_schema_source, inputs))
    min_rank = min((ranks[side] for side in range(2) if not side_schemas[side]), default=None)

    def choose_schema(side: int) -> ChosenSchema | None:
        if explicit := side_schemas[side] or (shared if ranks[side] == min_rank else None):
            return ChosenSchema(explicit, explicit.file)
        try:
            return _derive_schema(inputs[side], shared or side_schemas[1 - side])
        except _NoFeaturesError:
            return None

    a, b = choose_schema(0), choose_schema(1)
    if not (available := a or b):
        raise UsageError("neither side has a feature to infer a schema from", "pass --schema")
    fallback = ChosenSchema(available.schema, "the other side's")
    a, b = a or fallback, b or fallback
    return [_align_schema(b.schema, a, inputs[0]), _align_schema(a.schema, b, inputs[1])]


def _get_schema_source(dataset: InputDataset) -> _SchemaSource:
    if dataset.saved_schema:
        return _SchemaSource.SAVED
    is_embedded = dataset.schema_loader and not dataset.schema_error
    return _SchemaSource.EMBEDDED if is_embedded else _SchemaSource.NONE


def _derive_schema(dataset: InputDataset, declared: Schema | None) -> ChosenSchema:
    loader = dataset.schema_loader or _infer_schema
    schema = replace(dataset, schema_loader=loader).infer_embedded_schema(ErrorPolicy()).schema
    if dataset.saved_schema:
        return ChosenSchema(schema, dataset.saved_schema.file)
    origin = _EMBEDDED if dataset.schema_loader else _INFERRED
    if not declared:
        return ChosenSchema(schema, origin)
    schema = _align_partition_dtypes(declared, _drop_ignored_keys(declared, schema), dataset)
    if not dataset.is_parquet:
        return ChosenSchema(schema, origin)
    schema = _align_null_steps(declared, _unwrap_media(declared, schema))
    return ChosenSchema(schema, origin, tuple(f.name for f in schema.features if f.is_sequence))


def _infer_schema(infer_features: FeatureInferrer) -> Inference:
    if not (features := infer_features()):
        raise _NoFeaturesError
    return render_schema(features, 0, "the records", safe_names=False)


def _align_schema(other: Schema, chosen: ChosenSchema, dataset: InputDataset) -> ChosenSchema:
    """Takes from `other` the properties that the files of `dataset` do not determine."""
    schema = chosen.schema
    if chosen.origin in (_INFERRED, _EMBEDDED):
        schema = _align_partition_dtypes(other, schema, dataset)
    if chosen.origin == _INFERRED:
        schema = _align_singleton_lists(other, schema)
    return chosen._replace(schema=schema)


def _align_partition_dtypes(reference: Schema, schema: Schema, dataset: InputDataset) -> Schema:
    keys = {key for file in dataset.files for key, _ in file.partition_keys}
    typed = {
        f.name: replace(f, dtype=peer.dtype, encoding=peer.encoding, unit=peer.unit, nullable=True)
        for f, peer in match_features(schema, reference)
        if f.key in keys and f.is_text and not peer.is_text and not peer.list_depth
    }
    return _replace_features(schema, typed)


def _align_singleton_lists(reference: Schema, schema: Schema) -> Schema:
    """A record does not distinguish a scalar from a list of one value."""
    lists = {
        f.name: replace(f, shape=(VARIABLE,))
        for f, peer in match_features(schema, reference)
        if not f.shape and not f.is_packed and peer.list_depth == f.list_depth + 1
    }
    return _replace_features(schema, lists)


def _align_null_steps(reference: Schema, schema: Schema) -> Schema:
    """Only a feature list can hold nulls, and Parquet does not record which lists were one."""
    sequences = {
        f.name: replace(
            f, is_sequence=True, nullable=True, shape=f.shape[1:], row_lengths=f.row_lengths[:-1]
        )
        for f, peer in match_features(schema, reference)
        if peer.is_sequence and peer.nullable and f.shape
    }
    return _replace_features(schema, sequences)


def _unwrap_media(reference: Schema, schema: Schema) -> Schema:
    """`--huggingface` stores a media file as a struct of its bytes and an unused path."""
    by_key = {feature.key: feature for feature in schema.features}
    media_names = [f.name for f in reference.features if f.media]
    names = [name for name in media_names if name not in by_key and f"{name}/bytes" in by_key]
    contents = {name: by_key[f"{name}/bytes"] for name in names}
    renamed = {feature.name: replace(feature, name=name) for name, feature in contents.items()}
    return _ignore_keys(_replace_features(schema, renamed), (f"{name}/path" for name in names))


def _drop_ignored_keys(reference: Schema, schema: Schema) -> Schema:
    paired = {feature.name for feature, _ in match_features(schema, reference)}
    keys = (f.key for f in schema.features if f.name not in paired and reference.is_ignored(f.key))
    return _ignore_keys(schema, keys)


def _replace_features(schema: Schema, by_name: dict[str, Feature]) -> Schema:
    return replace(schema, features=tuple(by_name.get(f.name, f) for f in schema.features))


def _ignore_keys(schema: Schema, keys: Iterable[str]) -> Schema:
    ignored = set(keys)
    features = tuple(feature for feature in schema.features if feature.key not in ignored)
    return replace(schema, features=features, ignore=(*schema.ignore, *map(escape, ignored)))
