"""Builds the schema of a TensorFlow Datasets directory from its features.json."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tfrecast.codec.parser import Key
from tfrecast.formatting import escape_text, format_count, quote_text
from tfrecast.inference.inferred_feature import InferredFeature
from tfrecast.inference.render import Inference, render_schema
from tfrecast.inference.tfds_features import Leaf, read_leaves
from tfrecast.inference.tfds_sample import sample_keys
from tfrecast.limits import MAX_YAML_NODES
from tfrecast.readers.tfds import FEATURES, TfdsDirectory, read_metadata
from tfrecast.schema.feature import NO_LABEL
from tfrecast.storage.base import join_path
from tfrecast.storage.registry import StorageRegistry

_ENCODINGS = {"bytes": "raw", "zlib": "zlib"}
# Reserves most of the schema's YAML nodes for other features.
_MAX_LABELS = MAX_YAML_NODES // 4


def infer_tfds_schema(
    stores: StorageRegistry,
    dataset: TfdsDirectory,
    infer_features: Callable[[], list[InferredFeature]],
    safe_names: bool,
) -> Inference:
    """Calls `infer_features`, which reads records, only for keys that features.json omits."""
    storage = stores.get_storage(dataset.directory)
    record_count = sum(filter(None, dataset.record_counts.values()))
    leaves = read_leaves(storage, join_path(dataset.directory, FEATURES))
    if leaves is None:
        source = format_count(record_count, "record")
        inference = render_schema(infer_features(), record_count, source, safe_names)
        warning = (
            f"{escape_text(dataset.directory)} has no {FEATURES}, so the schema is inferred from"
            " the records; it has their keys, and no shapes or class names"
        )
        return replace(inference, warnings=[warning, *inference.warnings])
    unknown_leaves = [leaf for leaf in leaves if leaf.unknown]
    inferred_by_leaf = _group_by_leaf(infer_features(), leaves) if unknown_leaves else {}
    text_keys = {_get_values_key(leaf) for leaf in leaves if leaf.dtype == "string"}
    sampled = sample_keys(stores, dataset, text_keys)
    files = storage.list_directory(dataset.directory)
    features = []
    for leaf in leaves:
        if leaf.unknown:
            features += inferred_by_leaf[leaf.name]
            continue
        is_binary = _get_values_key(leaf) in sampled.binary_keys
        typed_leaf = replace(leaf, dtype="bytes", note="not UTF-8") if is_binary else leaf
        feature = _declare_leaf(typed_leaf)
        if leaf.class_count is not None:
            path = join_path(dataset.directory, leaf.labels_file)
            labels_content = read_metadata(storage, path) if leaf.labels_file in files else None
            _add_classes(feature, leaf, labels_content)
        features.append(feature)
    declared = {key for feature in features for key in _list_stored_keys(feature)}
    needs_inference = inferred_by_leaf or sampled.all_keys - declared
    unlisted = [f for f in infer_features() if f.key not in declared] if needs_inference else []
    source = f"the {FEATURES} of a TFDS dataset"
    inference = render_schema(features + unlisted, record_count, source, safe_names)
    notes = [(leaf.name, f"is {leaf.unknown}; its keys are") for leaf in unknown_leaves]
    notes += [(str(f.key.text), f"is not in {FEATURES}; it is") for f in unlisted]
    warnings = [f"feature {quote_text(n)} {note} inferred from the records" for n, note in notes]
    return replace(inference, warnings=warnings + inference.warnings)


def _list_stored_keys(feature: InferredFeature) -> list[Key]:
    options: dict[str, Any] = feature.options
    names = [options.get("key", feature.key.text), options.get("shape_key")]
    names += [*options.get("row_lengths", ()), *options.get("shape_row_lengths", ())]
    return [Key(name, feature.key.is_list) for name in names if name is not None]


def _group_by_leaf(
    features: list[InferredFeature], leaves: list[Leaf]
) -> dict[str, list[InferredFeature]]:
    """Assigns each feature to the leaf whose name is the longest prefix of its key, if any."""
    by_leaf: dict[str, list[InferredFeature]] = {leaf.name: [] for leaf in leaves}
    for feature in features:
        name = str(feature.key.text)
        # An unknown class at the root of the tree has the empty name.
        while name and name not in by_leaf:
            name = name.rpartition("/")[0]
        by_leaf.get(name, []).append(feature)
    return by_leaf


def _declare_leaf(leaf: Leaf) -> InferredFeature:
    options: dict[str, object] = {}
    if _get_values_key(leaf) != leaf.name:
        options["key"] = _get_values_key(leaf)
    options["dtype"] = leaf.dtype
    if leaf.encoding != "none":
        options["encoding"] = _ENCODINGS[leaf.encoding] + ("_rows" if leaf.lengths else "")
    if leaf.lengths or leaf.shape:
        options["shape"] = [*leaf.lengths, *leaf.shape]
    if leaf.has_shape_key:
        options["shape_key"] = _get_flat_key(f"{leaf.name}/shape", leaf)
    if lengths := _get_length_keys(_get_values_name(leaf), leaf):
        options["row_lengths"] = lengths
        if leaf.has_shape_key:
            options["shape_row_lengths"] = _get_length_keys(f"{leaf.name}/shape", leaf)
    if leaf.optional and not leaf.lengths:
        options["nullable"] = True
    if leaf.media:
        options["media"] = leaf.media
    return InferredFeature(Key(leaf.name, False), options, [str(leaf.note)] if leaf.note else [])


def _get_values_name(leaf: Leaf) -> str:
    return f"{leaf.name}/value" if leaf.has_shape_key else leaf.name


def _get_values_key(leaf: Leaf) -> str:
    return _get_flat_key(_get_values_name(leaf), leaf)


def _get_flat_key(name: str, leaf: Leaf) -> str:
    return f"{name}/ragged_flat_values" if len(leaf.lengths) > 1 else name


def _get_length_keys(name: str, leaf: Leaf) -> list[str]:
    return [f"{name}/ragged_row_lengths_{level}" for level in range(len(leaf.lengths) - 1)]


def _add_classes(feature: InferredFeature, leaf: Leaf, labels_content: bytes | None) -> None:
    """Adds the class names if `labels_content` is a valid list of them, otherwise the range."""
    try:
        lines = (labels_content or b"").decode().split("\n")
    except UnicodeDecodeError:
        lines = []
    # Matches how TFDS parses the file.
    names = [line.strip() for line in lines if line.strip()]
    class_count = leaf.class_count or len(names)
    if 0 < len(names) == len(set(names)) == class_count <= _MAX_LABELS:
        feature.options["labels"] = names
        return
    if leaf.class_count:
        feature.options |= {"min": NO_LABEL, "max": leaf.class_count - 1}
    if labels_content is not None:
        feature.warnings.append(
            f"gets no class names: {quote_text(leaf.labels_file)} must have a different line of"
            f" UTF-8 text for each class, and at most {_MAX_LABELS:,}"
        )
