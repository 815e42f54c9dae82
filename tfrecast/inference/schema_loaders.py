"""Schema loaders for self-describing inputs. Each imports its reader lazily."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tfrecast.errors import UsageError
from tfrecast.inference.inferred_feature import InferredFeature
from tfrecast.inference.render import Inference
from tfrecast.readers.base import Source
from tfrecast.readers.discovery import InputFile
from tfrecast.readers.sidecars import read_prefix
from tfrecast.readers.tfds import TfdsDirectory
from tfrecast.sizes import Sizes
from tfrecast.storage.registry import StorageRegistry

# Infers from the records the features that the metadata does not describe.
FeatureInferrer = Callable[[], list[InferredFeature]]
SchemaLoader = Callable[[FeatureInferrer], Inference]


class ParquetInference(NamedTuple):
    columns: tuple[str, ...]
    safe_names: bool
    writes_records: bool


def detect_parquet(
    files: list[InputFile],
    stores: StorageRegistry,
    sizes: Sizes,
    allow_damaged: bool,
    settings: ParquetInference,
) -> tuple[Source, SchemaLoader] | None:
    """Detects the format from the first non-empty file. The source rejects other formats."""
    first = next((file for file in files if file.size), None)
    if first is None or read_prefix(first.path, 3, stores.get_storage(first.path)) != b"PAR":
        return None
    from tfrecast.inference.parquet import infer_parquet_schema
    from tfrecast.readers.parquet import ParquetSource, is_parquet

    if not is_parquet(stores, first):
        return None
    source = ParquetSource(stores, sizes, allow_damaged)
    return source, lambda _: infer_parquet_schema(stores, files, sizes, *settings)


def make_tfds_loader(
    datasets: list[TfdsDirectory], stores: StorageRegistry, safe_names: bool
) -> SchemaLoader:
    def load_schema(infer_features: FeatureInferrer) -> Inference:
        from tfrecast.inference.tfds import infer_tfds_schema

        infer_once = cache(infer_features)
        first, *others = (infer_tfds_schema(stores, d, infer_once, safe_names) for d in datasets)
        for dataset, other in zip(datasets[1:], others, strict=True):
            if other.schema != first.schema:
                raise UsageError(
                    f"{datasets[0].directory} and {dataset.directory} have different features",
                    "convert them separately, or pass a --schema that matches both",
                )
        return first

    return load_schema
