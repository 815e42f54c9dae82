"""Formats features as schema YAML."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from tfrecast.schema.feature import VARIABLE, Element, Feature, get_default_encoding
from tfrecast.schema.times import format_time
from tfrecast.schema.yaml_tree import format_yaml, format_yaml_key


def format_schema(features: Sequence[Feature], ignore: Sequence[str], is_record: bool) -> str:
    runs = [(is_list, list(run)) for is_list, run in groupby(features, lambda f: f.is_sequence)]
    # Each section can occur only once, so interleaved columns are all written under `features`.
    sections = runs if len(runs) <= 2 else [(False, list(features))]
    lines, heading = [], "record:" if is_record else "features:"
    for is_list, members in sections:
        lines.append("sequence_features:" if is_list else heading)
        lines += [f"  {format_declaration(f.name, _get_options(f, is_list))}" for f in members]
    if ignore:
        lines.append(f"ignore: {format_yaml(ignore)}")
    return "\n".join(lines) + "\n"


def format_declaration(name: str, options: dict[str, object]) -> str:
    """Returns the YAML for one feature. The caller must indent it by two spaces."""
    key = format_yaml_key(name)
    colon = "\n  :" if key.startswith("? ") else ":"
    return f"{key}{colon} {format_yaml(options) if len(options) > 1 else options['dtype']}"


def _get_options(feature: Feature, in_list_section: bool) -> dict[str, object]:
    is_default = feature.encoding == get_default_encoding(feature.dtype)
    options = {
        "key": None if feature.key == feature.name else feature.key,
        "dtype": feature.dtype,
        "unit": feature.unit,
        "encoding": None if is_default else feature.encoding,
        "shape": feature.shape or None,
        "shape_key": feature.shape_key,
        "row_lengths": feature.row_lengths or None,
        "shape_row_lengths": feature.shape_row_lengths or None,
        "sequence": (feature.is_sequence and not in_list_section) or None,
        "nullable": feature.nullable or None,
        "default": _format_default(feature),
        "pad": _to_yaml_value(feature.pad, feature),
        "min": _to_yaml_value(feature.min, feature),
        "max": _to_yaml_value(feature.max, feature),
        "allow_nan": feature.allow_nan or None,
        "round": feature.round or None,
        "media": feature.media,
        "labels": feature.labels or None,
    }
    return {option: value for option, value in options.items() if value is not None}


def _format_default(feature: Feature) -> object:
    if feature.default is None:
        return None
    values = [_to_yaml_value(value, feature) for value in feature.default]
    if feature.fixed_count and len(values) == 1:
        return values[0]
    empty_shape = tuple(0 if size == VARIABLE else size for size in feature.sizes)
    if not values and feature.default_shape == empty_shape:
        return []
    return np.array(values, object).reshape(feature.default_shape).tolist()


def _to_yaml_value(value: Element | None, feature: Feature) -> Element | str | None:
    if isinstance(value, bytes):
        text = value.decode(errors="ignore")
        return text if text.encode() == value else value
    if isinstance(value, int) and feature.time_unit:
        return format_time(value, feature.time_unit)
    if isinstance(value, float) and feature.numpy_type.kind == "f":
        # The shortest decimal that round-trips at the dtype's width. A bound may exceed its range.
        with np.errstate(over="ignore"):
            narrow = feature.numpy_type.type(value)
        return float(str(narrow)) if narrow.item() == value else value
    return value
