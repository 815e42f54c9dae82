"""Flattens the tree in a TFDS features.json into its leaves.

A node has one of three forms:

    {"pythonClassName": CLASS, "tensor": {...}}           a protobuf message, as JSON
    {"type": CLASS, "content": {...}, "proto_cls": NAME}  the same message, wrapped
    {"type": CLASS, "content": {...}}                     the oldest: a constructor's arguments
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tfrecast.formatting import quote_text
from tfrecast.limits import MAX_INFERRED_KEYS
from tfrecast.readers.tfds import make_metadata_error, parse_integer, parse_json, read_metadata
from tfrecast.schema.feature import DTYPES, VARIABLE
from tfrecast.storage.base import Storage

_PACKAGE = "tensorflow_datasets.core.features."
_DTYPES_IN_LISTS = {"str": "string", "object": "string", "bfloat16": "float32"}


@dataclass(frozen=True)
class Leaf:
    """A feature without child features."""

    path: tuple[str, ...] = ()
    # The lengths of the enclosing sequences, outermost first.
    lengths: tuple[int, ...] = ()
    dtype: str = "bytes"
    shape: tuple[int, ...] = ()
    # `none`, `bytes` or `zlib`.
    encoding: str = "none"
    optional: bool = False
    # A class label's count of classes; 0 if it was not recorded.
    class_count: int | None = None
    media: str | None = None
    # A comment for information that no schema option represents.
    note: str | None = None
    # A description of the feature, if its storage format must be inferred from the records.
    unknown: str | None = None

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def has_shape_key(self) -> bool:
        return self.shape.count(VARIABLE) > 1

    @property
    def labels_file(self) -> str:
        return "-".join(part.replace("/", ".") for part in self.path) + ".labels.txt"

    def append_name(self, name: str) -> Leaf:
        return replace(self, path=(*self.path, name))

    def append_length(self, length: int) -> Leaf:
        return replace(self, lengths=(*self.lengths, length))


def read_leaves(storage: Storage, path: str) -> list[Leaf] | None:
    if (content := read_metadata(storage, path)) is None:
        return None
    try:
        leaves = list(islice(iter_leaves(parse_json(content, path), Leaf()), MAX_INFERRED_KEYS + 1))
        names = {leaf.name for leaf in leaves}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        problem = f"the file is not a tree of TFDS features ({type(error).__name__}: {error})"
        raise make_metadata_error(path, problem[:300]) from None
    if not 0 < len(leaves) <= MAX_INFERRED_KEYS:
        problem = f"the file must have from 1 to {MAX_INFERRED_KEYS:,} features"
        raise make_metadata_error(path, problem)
    if len(names) < len(leaves):
        raise make_metadata_error(path, "two features in the file have the same name")
    return leaves


def iter_leaves(tree: Any, parent: Leaf) -> Iterator[Leaf]:
    """`parent` holds the path and lengths of `tree`. A malformed tree raises built-in errors."""
    python_class, content, is_message = _parse_node(tree)
    match python_class.rpartition(".")[2] if python_class.startswith(_PACKAGE) else None:
        case "FeaturesDict":
            children = content.get("features", {}) if is_message else content
            # Some TFDS releases write the children in a nondeterministic order.
            for name in sorted(children):
                yield from iter_leaves(children[name], parent.append_name(name))
        case "Sequence" | "Dataset":
            length = _parse_size(content.get("length"))
            yield from iter_leaves(content["feature"], parent.append_length(length))
        case "Tensor" | "Scalar":
            yield _parse_tensor(content, parent)
        case "ClassLabel":
            class_count = content.get("numClasses") or content.get("num_classes") or 0
            yield replace(parent, dtype="int64", class_count=parse_integer(class_count))
        case "Text" if content.get("use_encoder"):
            yield replace(parent, dtype="int64", shape=(VARIABLE,), note="token ids")
        case "Text":
            # The file does not record whether a text is optional.
            yield replace(parent, dtype="string", optional=True)
        case "Translation" if not content.get("use_encoder"):
            for name in content["languages"]:
                yield replace(parent.append_name(name), dtype="string")
        case "TranslationVariableLanguages":
            for name in ("language", "translation"):
                yield replace(parent.append_length(VARIABLE).append_name(name), dtype="string")
        case "BBoxFeature":
            yield replace(parent, dtype="float32", shape=(4,), note=content.get("bboxFormat"))
        case "Image" | "LabeledImage":
            yield _parse_image(content, parent)
        case "Video":
            yield _parse_image(content, parent.append_length(_parse_shape(content)[0]))
        case "Audio":
            yield _parse_audio(content, parent)
        case _:
            yield replace(parent, unknown=f"of the unknown class {quote_text(python_class)}")


def _parse_node(tree: Any) -> tuple[str, dict[str, Any], bool]:
    """Returns the class name, the content, and whether that is a protobuf message."""
    if "type" in tree:
        content = tree["content"]
        parsed = json.loads(content) if isinstance(content, str) else content
        return tree["type"], parsed, bool(tree.get("proto_cls"))
    if "jsonFeature" in tree:
        return tree["pythonClassName"], json.loads(tree["jsonFeature"]["json"]), False
    (content,) = (value for value in tree.values() if isinstance(value, dict))
    return tree["pythonClassName"], content, True


def _parse_size(value: object) -> int:
    # A schema does not allow a fixed size of 0, but a variable dimension can be empty.
    return VARIABLE if value is None else parse_integer(value, VARIABLE) or VARIABLE


def _parse_shape(content: dict[str, Any]) -> tuple[int, ...]:
    shape = content.get("shape", [])
    sizes = shape.get("dimensions", []) if isinstance(shape, dict) else shape
    return tuple(map(_parse_size, sizes))


def _parse_tensor(content: dict[str, Any], parent: Leaf) -> Leaf:
    dtype, encoding = content["dtype"].lower(), (content.get("encoding") or "none").lower()
    shape = _parse_shape(content)
    if encoding == "none":
        dtype = _DTYPES_IN_LISTS.get(dtype, dtype)
        is_ragged = len(parent.lengths) > 1 or VARIABLE in parent.lengths
        # Only one dimension can be derived from the value count. TFDS cannot read other shapes.
        is_readable = shape.count(VARIABLE) <= 1 and not (VARIABLE in shape and is_ragged)
    else:
        is_readable = encoding in ("bytes", "zlib")
    if not is_readable or dtype not in DTYPES:
        return replace(parent, unknown=f"a tensor of {dtype} that no schema describes")
    optional = bool(content.get("optional"))
    return replace(parent, dtype=dtype, shape=shape, encoding=encoding, optional=optional)


def _parse_image(content: dict[str, Any], parent: Leaf) -> Leaf:
    if content.get("dtype") == "float32":
        return replace(parent, note="PNG whose four channels are the bytes of a float32")
    return replace(parent, media="image")


def _parse_audio(content: dict[str, Any], parent: Leaf) -> Leaf:
    if content.get("lazyDecode") or content.get("lazy_decode"):
        return replace(parent, media="audio")
    rate = content.get("sampleRate") or content.get("sample_rate")
    note = f"samples at {rate} Hz" if rate else "samples"
    return replace(_parse_tensor(content, parent), note=note)
