"""Parses and validates one feature's options from YAML."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tfrecast.formatting import quote_text, suggest_choice
from tfrecast.limits import MAX_RANK, MAX_RECORD_BYTES
from tfrecast.schema.feature import (
    DTYPES,
    MEDIA,
    NO_LABEL,
    TEXT_DTYPES,
    VARIABLE,
    Dimension,
    Element,
    Encoding,
    Feature,
    format_shape,
    get_default_encoding,
)
from tfrecast.schema.times import MAX_SECONDS, TIMESTAMP_UNITS, UNIT_NAMES, count_since_epoch
from tfrecast.schema.yaml_tree import Document, Node

_DTYPE_ALIASES = {
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "str": "string",
    "boolean": "bool",
    "binary": "bytes",
    "datetime": "timestamp",
    "date32": "date",
}
# The widths of these differ between TensorFlow, NumPy and Spark, so raw values would be misread.
_AMBIGUOUS_DTYPES = {
    "float": "`float32` (what a float list holds) or `float64`",
    "int": "`int64` (what an int64 list holds) or `int32`",
    "integer": "`int64` (what an int64 list holds) or `int32`",
}
_UNIT_ALIASES = {UNIT_NAMES[unit]: unit for unit in TIMESTAMP_UNITS} | {"µs": "us", "μs": "us"}
_OPTION_ALIASES = {"type": "dtype", "default_value": "default", "optional": "nullable"}


class _OptionError(Exception):
    """An option's value is invalid. The message includes the fix."""


def parse_feature(name: str, node: Node, is_sequence: bool, document: Document) -> Feature | None:
    """Returns the feature that `node` declares, or None. Adds its issues to `document`."""
    raw_options = node.value if isinstance(node.value, dict) else {"dtype": node}
    options = {option.lower(): value for option, value in raw_options.items()}

    def add_error(line: int, message: str) -> None:
        document.add_issue(line, f"feature {quote_text(name)}: {message}")

    def parse_option(option: str, parser: Callable, *context: Feature) -> dict[str, object]:
        try:
            return {option: parser(options[option], *context)} if option in options else {}
        except _OptionError as error:
            add_error(options[option].line, f"{option} {error}")
            return {}

    if len(options) < len(raw_options):
        add_error(node.line, "an option is given twice, in different letter case; remove one")
    for option in options.keys() - _PARSERS.keys() - _VALUE_PARSERS.keys():
        hint = suggest_choice(_OPTION_ALIASES.get(option, option), [*_PARSERS, *_VALUE_PARSERS])
        add_error(options[option].line, f"unknown option {quote_text(option)}; {hint}")
    if "dtype" not in options:
        add_error(node.line, "no dtype; add one, such as `dtype: int64`")
    fields: dict[str, Any] = {"key": name}
    for option, parser in _PARSERS.items():
        fields |= parse_option(option, parser)
    if "dtype" not in fields or ("shape" in options and "shape" not in fields):
        return None
    if fields["dtype"] == "timestamp" and "unit" not in fields:
        if "unit" not in options:
            example = "`{dtype: timestamp, unit: ms}`"
            add_error(node.line, f"a timestamp needs a unit, s, ms, us or ns; write {example}")
        return None
    if fields["dtype"] != "timestamp" and fields.pop("unit", None):
        add_error(options["unit"].line, "`unit` applies to timestamps; remove it")
    if is_sequence and fields.get("sequence") is False:
        add_error(node.line, "`sequence: false` contradicts its section; move it under `features:`")
    is_sequence |= fields.pop("sequence", False)
    fields.setdefault("encoding", get_default_encoding(fields["dtype"]))
    feature = Feature(name=name, is_sequence=is_sequence, line=node.line, **fields)
    values: dict[str, Any] = {}
    for option, value_parser in _VALUE_PARSERS.items():
        values |= parse_option(option, value_parser, feature)
    if "default" in values:
        values["default"], values["default_shape"] = values["default"]
    feature = replace(feature, **values)
    for conflict in _find_conflicts(feature):
        add_error(node.line, conflict)
    return feature


def _parse_text(node: Node) -> str:
    if node.text is None or node.value is None:
        hint = "a list is declared as `{dtype: ..., shape: [-1]}`"
        raise _OptionError(f"needs one word of text; {hint}")
    return node.text


def _parse_dtype(node: Node) -> str:
    text = _parse_text(node)
    word = text.lower()
    for prefix in ("tf.", "np.", "numpy."):
        word = word.removeprefix(prefix)
    word = _DTYPE_ALIASES.get(word, word)
    if choices := _AMBIGUOUS_DTYPES.get(word):
        raise _OptionError(f"{quote_text(word)} does not specify a width; write {choices}")
    if word not in DTYPES:
        raise _OptionError(f"{quote_text(text)} is unknown; {suggest_choice(word, DTYPES)}")
    return word


def _parse_encoding(node: Node) -> Encoding:
    word = _parse_text(node).lower()
    if word not in list(Encoding):
        raise _OptionError(f"{quote_text(word)} is unknown; {suggest_choice(word, Encoding)}")
    return Encoding(word)


def _check_choice(word: str, choices: tuple[str, ...]) -> str:
    if word not in choices:
        raise _OptionError(f"{quote_text(word)} is unknown; use one of {', '.join(choices)}")
    return word


def _parse_unit(node: Node) -> str:
    word = (node.text or "").lower()
    return _check_choice(_UNIT_ALIASES.get(word, word), TIMESTAMP_UNITS)


def _parse_texts(node: Node, example: str) -> tuple[str, ...]:
    items = node.value if isinstance(node.value, list) else []
    if not items or any(item.text is None or item.value is None for item in items):
        raise _OptionError(f"must be a list of text, such as `{example}`; write null in quotes")
    return tuple(item.text for item in items)


def _parse_labels(node: Node) -> tuple[str, ...]:
    names = _parse_texts(node, "[cat, dog]")
    ((name, count),) = Counter(names).most_common(1)
    if count > 1:
        raise _OptionError(f"has {quote_text(name)} {count} times; labels must be unique")
    return names


def _parse_bool(node: Node) -> bool:
    if not isinstance(node.value, bool):
        raise _OptionError("must be `true` or `false`")
    return node.value


def _parse_shape(node: Node) -> tuple[Dimension, ...]:
    if not isinstance(node.value, list):
        raise _OptionError("must be a list in square brackets, such as `[3]`, `[-1]` or `[]`")
    if len(node.value) > MAX_RANK:
        raise _OptionError(f"has more than the limit of {MAX_RANK} dimensions")
    return tuple(map(_parse_dimension, node.value))


def _parse_dimension(node: Node) -> Dimension:
    size = node.value
    if size is None or size in ("None", "none"):
        return VARIABLE
    if type(size) is int and (size > 0 or size == VARIABLE):
        return size
    if isinstance(size, str) and (size[:1].isalpha() or size[:1] == "_"):
        return size
    text = quote_text(str(node.to_python()))
    raise _OptionError(f"has {text}; a dimension is above 0, -1 or a name")


def _parse_time(node: Node, unit: str) -> int:
    try:
        text = node.value if isinstance(node.value, str) else ""
        count = Fraction(node.value) if type(node.value) is int else count_since_epoch(text, unit)
    except ValueError:
        raise _OptionError(
            f"{quote_text(node.text or '')} is not a time; write 2024-01-31, 2024-01-31T12:00:00Z"
            f" or an integer count of {UNIT_NAMES[unit]} since 1970"
        ) from None
    if count.denominator != 1:
        raise _OptionError(f"{node.text} is not in whole {UNIT_NAMES[unit]}; change one of them")
    if abs(count) > (MAX_SECONDS if unit == "s" else 2**63 - 1):
        raise _OptionError(f"{node.text} is too far from 1970 to count in {UNIT_NAMES[unit]}")
    return int(count)


def _parse_element(node: Node, feature: Feature) -> Element:
    value, dtype = node.value, feature.dtype
    if value is None:
        raise _OptionError('is blank; use `nullable: true` for null, or "" for empty text')
    if node.text is None:
        raise _OptionError("must be a single value")
    if feature.time_unit:
        value = _parse_time(node, feature.time_unit)
    if dtype in TEXT_DTYPES:
        if isinstance(value, bytes) and dtype == "bytes":
            return value
        if not isinstance(value, str):
            raise _OptionError(f"is not text; write it in quotes: {quote_text(node.text)}")
        return value.encode()
    if isinstance(value, str | bytes) or (isinstance(value, bool) and dtype != "bool"):
        example = "`true` or `false`" if dtype == "bool" else "a number, without quotes"
        raise _OptionError(f"{quote_text(node.text)} is not {dtype}; write {example}")
    try:
        with np.errstate(over="raise"):
            stored = feature.numpy_type.type(value)
        if math.isinf(value) and "inf" not in node.text.lower():
            raise OverflowError
    except OverflowError, FloatingPointError, ValueError:
        raise _OptionError(f"{node.text} does not fit {dtype}; widen the dtype") from None
    # `0.1` denotes the float that prints as 0.1, at any width.
    is_float = feature.numpy_type.kind == "f"
    same_digits = is_float and (feature.round or math.isnan(value) or float(str(stored)) == value)
    if stored.item() != value and not same_digits:
        raise _OptionError(f"{node.text} would become {stored} as {dtype}; change one of them")
    return stored.item()


def _parse_bound(node: Node, feature: Feature) -> float:
    if feature.is_text:
        raise _OptionError(f"applies to numbers, not to {feature.dtype}; remove it")
    if feature.time_unit:
        return _parse_time(node, feature.time_unit)
    if type(node.value) not in (int, float) or node.value != node.value:
        raise _OptionError("must be a number, without quotes")
    if feature.numpy_type.kind != "f":
        return node.value
    # `max: 0.1` must accept the float32 that was written as 0.1.
    with np.errstate(over="ignore"):
        bound = feature.numpy_type.type(str(node.value)).item()
    return bound if math.isfinite(bound) else float(str(node.value))


def _parse_default(node: Node, feature: Feature) -> tuple[tuple[Element, ...], tuple[int, ...]]:
    """Returns the flattened values and their shape."""
    nodes, shape = [node], []
    while nodes and all(isinstance(item.value, list) for item in nodes):
        if len({len(item.value) for item in nodes}) > 1:
            raise _OptionError("has lists of different lengths; make them equal")
        shape.append(len(nodes[0].value))
        nodes = [child for item in nodes for child in item.value]
    values = tuple(_parse_element(item, feature) for item in nodes)
    sizes = feature.sizes
    if not shape:
        if feature.fixed_count is None:
            raise _OptionError("must be a list, such as `[]`, since the shape is variable")
        return values, sizes
    if len(shape) == 1 < len(sizes) and (not values or sizes.count(VARIABLE) <= 1):
        inferred = len(values) // math.prod(size for size in sizes if size != VARIABLE)
        shape = [inferred if size == VARIABLE else size for size in sizes]
    is_valid = len(shape) == len(sizes) and math.prod(shape) == len(values)
    pairs = zip(sizes, shape, strict=False)
    if not is_valid or any(expected not in (VARIABLE, actual) for expected, actual in pairs):
        raise _OptionError(f"does not have shape {format_shape(feature.shape)}; change one of them")
    return values, tuple(shape)


def _find_conflicts(feature: Feature) -> list[str]:
    """Returns a message for each invalid combination of individually valid options."""
    fills = [
        fill
        for fill in (*(feature.default or ()), feature.pad)
        if isinstance(fill, int | float) and not (feature.allow_nan and math.isnan(fill))
    ]
    low, high = feature.min, feature.max
    min_bytes = abs(math.prod(feature.sizes)) * feature.numpy_type.itemsize
    supports_text = feature.encoding in (Encoding.BYTES_LIST, Encoding.TENSOR)
    is_float, has_labels = feature.numpy_type.kind == "f", bool(feature.labels)
    has_media = feature.media is not None
    rules = {
        "`default` and `nullable` both define the result for a missing value; keep one": (
            feature.nullable and feature.default is not None
        ),
        f"{feature.dtype} cannot be stored as {feature.encoding}; use bytes_list or tensor": (
            feature.is_text and not supports_text
        ),
        f"{feature.dtype} in a bytes list needs `encoding: raw` or `encoding: tensor`": (
            not feature.is_text and feature.encoding == Encoding.BYTES_LIST
        ),
        "`pad` needs a fixed shape to fill, such as `shape: [128]`": (
            feature.pad is not None and not (feature.shape and feature.fixed_count)
        ),
        "`round` applies to float dtypes; remove it": feature.round and not is_float,
        "`allow_nan` applies to float dtypes; remove it": feature.allow_nan and not is_float,
        "`min` is above `max`; swap them": low is not None and high is not None and low > high,
        "`default` and `pad` must lie within `min` and `max`; widen the bounds": any(
            (low is not None and not fill >= low) or (high is not None and not fill <= high)
            for fill in fills
        ),
        "the shape exceeds the limit of 1 GiB; check its dimensions": min_bytes > MAX_RECORD_BYTES,
        "`media` applies to `dtype: bytes`; remove it": has_media and feature.dtype != "bytes",
        "`labels` applies to integer dtypes; remove it": has_labels and "int" not in feature.dtype,
        "`default` and `pad` must be a label index, or -1; change them": (
            has_labels and any(not NO_LABEL <= f < len(feature.labels) for f in fills)
        ),
    }
    if feature.needs_assembly:
        rules |= _check_row_rules(feature)
    return [message for message, is_violated in rules.items() if is_violated]


def _check_row_rules(feature: Feature) -> dict[str, bool]:
    """Maps each message to whether it applies, for a feature with `needs_assembly`."""
    rank, outer = len(feature.shape), feature.outer_rank
    has_shape_key = feature.shape_key is not None
    cause = "`row_lengths`" if feature.row_lengths else str(feature.encoding)
    return {
        f"{cause} needs a shape such as `{format_shape([VARIABLE] * outer)}`, or a longer one": (
            rank < outer
        ),
        "`shape_key` has no dimension to describe; add its dimensions to the shape": (
            has_shape_key and rank == outer
        ),
        "a tensor stores its own shape; remove `shape_key`": (
            has_shape_key and feature.encoding == Encoding.TENSOR
        ),
        "`shape_row_lengths` needs `shape_key`, and as many keys as `row_lengths`": (
            bool(feature.shape_row_lengths)
            and not (has_shape_key and len(feature.shape_row_lengths) == len(feature.row_lengths))
        ),
        "a dimension after those of `row_lengths` varies; give it a size, or one more key": (
            bool(feature.row_lengths)
            and not (feature.is_by_rows or has_shape_key or feature.row.fixed_count)
        ),
        "a ragged feature takes no `pad`, and only `[]` as its `default`": (
            feature.is_ragged
            and (feature.pad is not None or feature.default_shape[:1] not in ((), (0,)))
        ),
    }


_parse_keys = partial(_parse_texts, example="[words/lengths]")
_PARSERS: dict[str, Callable[[Node], object]] = {
    "key": _parse_text,
    "dtype": _parse_dtype,
    "shape": _parse_shape,
    "encoding": _parse_encoding,
    "nullable": _parse_bool,
    "round": _parse_bool,
    "allow_nan": _parse_bool,
    "unit": _parse_unit,
    "sequence": _parse_bool,
    "shape_key": _parse_text,
    "row_lengths": _parse_keys,
    "shape_row_lengths": _parse_keys,
    "labels": _parse_labels,
    "media": lambda node: _check_choice((node.text or "").lower(), MEDIA),
}
# These parsers depend on the dtype and the shape.
_VALUE_PARSERS: dict[str, Callable[[Node, Feature], object]] = {
    "default": _parse_default,
    "pad": _parse_element,
    "min": _parse_bound,
    "max": _parse_bound,
}
