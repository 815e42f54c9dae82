"""Parquet in which Hugging Face's `datasets` finds class labels, images, audio and video.

It reads their types from footer metadata, which it applies only to a column that has its own
storage type: a label as int64, and a media file as a struct of `bytes` and `path`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tfrecast.output.formats import BatchWriter
from tfrecast.output.parquet import ParquetFormat, ParquetWriter
from tfrecast.schema.feature import Feature, make_list_type
from tfrecast.schema.schema import Schema
from tfrecast.sizes import Sizes
from tfrecast.storage.checksum import ChecksumWriter


@dataclass(frozen=True)
class HuggingFaceFormat(ParquetFormat):
    """Uses the batches of `ParquetFormat`, and converts annotated columns on write."""

    # The columns that have `labels` or `media`.
    annotated_features: tuple[Feature, ...]

    @classmethod
    def from_schema(cls, schema: Schema, compression: str | None) -> HuggingFaceFormat:
        annotated = tuple(f for f in schema.features if f.labels or f.media)
        return cls(schema.arrow_schema, compression, annotated)

    def make_writer(self, file: ChecksumWriter, sizes: Sizes) -> BatchWriter:
        return _HuggingFaceWriter(file, self, sizes)


class _HuggingFaceWriter(ParquetWriter):
    def __init__(self, file: ChecksumWriter, format: HuggingFaceFormat, sizes: Sizes) -> None:
        super().__init__(file, format.batch_schema, format.compression, sizes)
        self._annotated_features = format.annotated_features

    def _prepare_table(self, table: pa.Table) -> pa.Table:
        for feature in self._annotated_features:
            convert = _wrap_media if feature.media else _cast_labels
            column = table[feature.name]
            chunks = column.chunks or [pa.array([], column.type)]
            stored = pa.chunked_array([_map_list_values(convert, chunk) for chunk in chunks])
            index = table.schema.get_field_index(feature.name)
            table = table.set_column(index, feature.name, stored)
        return table

    def _choose_settings(self, table: pa.Table) -> dict[str, Any]:
        """Applies the settings of each media column to its `bytes` field."""
        media = (f for f in self._annotated_features if f.media)
        paths = (f.name + ".list.element" * f.list_depth for f in media)
        renamed = {path: f"{path}.bytes" for path in paths}
        settings = super()._choose_settings(table)
        for name, value in settings.items():
            if isinstance(value, list):
                settings[name] = [renamed.get(path, path) for path in value]
            elif isinstance(value, dict):
                settings[name] = {renamed.get(path, path): item for path, item in value.items()}
        return settings

    def _build_metadata(self) -> dict[str, str]:
        features = {f.name: _describe_feature(f) for f in self._annotated_features}
        return {"huggingface": json.dumps({"info": {"features": features}})}


def _describe_feature(feature: Feature) -> dict[str, object]:
    declared: dict[str, object] = (
        {"_type": feature.media.capitalize()}
        if feature.media
        else {"_type": "ClassLabel", "names": feature.labels}
    )
    for _ in range(feature.list_depth):
        # Releases from 4.0 on call it `List`, and still read this name.
        declared = {"_type": "Sequence", "feature": declared}
    return declared


def _map_list_values(convert: Callable[[pa.Array], pa.Array], array: pa.Array) -> pa.Array:
    if not pa.types.is_list(array.type):
        return convert(array)
    # A slice shares its values with other rows, so convert only its own range.
    offsets = array.offsets.to_numpy()
    items = _map_list_values(convert, array.values[offsets[0] : offsets[-1]])
    list_type = make_list_type(items.type)
    return pa.ListArray.from_arrays(offsets - offsets[0], items, list_type, mask=array.is_null())


def _cast_labels(values: pa.Array) -> pa.Array:
    return values.cast(pa.int64())


def _wrap_media(contents: pa.Array) -> pa.Array:
    fields = [contents, pa.nulls(len(contents), pa.string())]
    return pa.StructArray.from_arrays(fields, ["bytes", "path"], mask=contents.is_null())
