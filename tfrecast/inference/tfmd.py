"""Applies the order, shapes and bounds of a TFX schema wherever the data satisfies them."""

import math
from typing import Any

import numpy as np

from tfrecast.codec.parser import Key
from tfrecast.errors import UsageError
from tfrecast.inference.feature_summary import FeatureSummaries, FeatureSummary
from tfrecast.inference.inferred_feature import DTYPE_OF_KIND, InferredFeature
from tfrecast.kernels import key_statistics
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST, KIND_NAMES
from tfrecast.schema.feature import VARIABLE, format_shape

_KIND_OF_TYPE = {1: BYTES_LIST, 2: INT64_LIST, 3: FLOAT_LIST}
_FEATURE_LISTS = "##SEQUENCE##"


def parse_tfmd(source: bytes, file: str) -> dict[Key, Any]:
    """Returns the features that a schema.pbtxt declares, in declaration order."""
    from google.protobuf import text_format

    try:
        from tensorflow_metadata.proto.v0 import schema_pb2
    except ImportError:
        hint = "install tfrecast with its `tfmd` extra, or `pip install tensorflow-metadata`"
        raise UsageError("--tfmd needs tensorflow-metadata", hint) from None
    try:
        schema = text_format.Parse(source.decode("utf-8-sig"), schema_pb2.Schema())
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        hint = "pass the schema.pbtxt that SchemaGen wrote, as UTF-8 text"
        raise UsageError(f"{file} is not a TFX schema: {str(error)[:300]}", hint) from None
    declared: dict[Key, Any] = {}
    for feature in schema.feature:
        if feature.name == _FEATURE_LISTS:
            declared |= {Key(step.name, True): step for step in feature.struct_domain.feature}
        else:
            declared[Key(feature.name, False)] = feature
    return declared


def reconcile_features(
    declared: dict[Key, Any], features: list[InferredFeature], summaries: FeatureSummaries
) -> list[InferredFeature]:
    """Where `declared` and the data disagree, follows the data and adds a warning."""
    by_key = {inferred.key: inferred for inferred in features}
    ordered = []
    for key, feature in declared.items():
        inferred = by_key.pop(key, None) or InferredFeature(
            key, {"dtype": "bytes", "nullable": True}, ["in no record"], ["is in no record"]
        )
        _reconcile_feature(inferred, feature, summaries.get(key))
        ordered.append(inferred)
    for inferred in by_key.values():
        inferred.warnings.append("is in the data but not in the TFX schema")
    return ordered + list(by_key.values())


def _reconcile_feature(
    inferred: InferredFeature, feature: Any, summary: FeatureSummary | None
) -> None:
    options, kind = inferred.options, _KIND_OF_TYPE.get(feature.type)
    shape = [dim.size for dim in feature.shape.dim] if feature.HasField("shape") else None
    if summary is None or not summary.kinds:
        options["dtype"] = DTYPE_OF_KIND[kind or BYTES_LIST]
        if shape is None or math.prod(shape) != 1:
            options["shape"] = shape if shape and min(shape) > 0 else [VARIABLE]
        if summary is not None:
            inferred.comments[-1] = "never has a kind; the dtype is the TFX schema's"
            inferred.warnings = ["never has a kind; it is declared as nullable"]
        return

    def warn_mismatch(expected: str, actual: str) -> None:
        inferred.warnings.append(f"{expected} in the TFX schema, but {actual} in the data")

    if options.get("nullable") and feature.presence.min_fraction == 1:
        warn_mismatch("is always present", "has nulls")
    if kind != summary.kinds[0]:
        warn_mismatch(f"is {KIND_NAMES[kind or 0]}", KIND_NAMES[summary.kinds[0]])
        return
    if shape is not None and math.prod(shape) != summary.get_constant(key_statistics.LENGTH):
        warn_mismatch(f"has shape {format_shape(shape)}", "other lengths")
    elif shape and math.prod(shape) > 1:
        options["shape"] = shape
    elif feature.value_count.max > 1 and "encoding" not in options:
        is_fixed = feature.value_count.min == feature.value_count.max
        options["shape"] = options.get("shape", [VARIABLE]) if is_fixed else [VARIABLE]
    domain = {INT64_LIST: feature.int_domain, FLOAT_LIST: feature.float_domain}.get(kind)
    low, high = summary.get_value_range(kind) or (np.inf, -np.inf)
    for bound in ("min", "max"):
        if domain is not None and domain.HasField(bound):
            limit = getattr(domain, bound)
            is_satisfied = low >= limit if bound == "min" else high <= limit
            if is_satisfied:
                options[bound] = limit if kind == INT64_LIST else float(str(np.float32(limit)))
            else:
                warn_mismatch(f"has {bound} {limit}", f"runs from {low} to {high}")
    if kind == FLOAT_LIST and summary.counts[key_statistics.NANS]:
        # TFX does not apply bounds to NaN.
        if options.keys() & {"min", "max"}:
            options["allow_nan"] = True
        if feature.float_domain.disallow_nan:
            warn_mismatch("has no NaN", "has some")
