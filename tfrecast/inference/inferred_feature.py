"""Infers a feature declaration from one key's summary, using only observed properties."""

from dataclasses import dataclass, field

from tfrecast.codec.parser import Key
from tfrecast.formatting import format_count
from tfrecast.inference.feature_summary import FeatureSummaries, FeatureSummary
from tfrecast.kernels import key_statistics
from tfrecast.kernels.signatures import FORMATS
from tfrecast.kernels.tensor import DTYPE_NAMES, get_dtype_name
from tfrecast.kernels.wire import BYTES_LIST, FLOAT_LIST, INT64_LIST, KIND_NAMES, NO_KIND
from tfrecast.schema.feature import VARIABLE

DTYPE_OF_KIND = {BYTES_LIST: "bytes", FLOAT_LIST: "float32", INT64_LIST: "int64"}
_DISPLAY_NAMES = {"RIFF": "WAV or WebP", "NumPy file": ".npy", "TensorProto": "serialized tensors"}


@dataclass
class InferredFeature:
    key: Key
    # The feature's options, as written in the schema file.
    options: dict[str, object]
    # Phrases for the declaration's inline comment.
    comments: list[str] = field(default_factory=list)
    # Reported to the user in addition to the schema.
    warnings: list[str] = field(default_factory=list)
    # Why no declaration matches every record, or None.
    conflict: str | None = None


def infer_features(summaries: FeatureSummaries, record_count: int) -> list[InferredFeature]:
    return [infer_feature(key, summaries[key], record_count) for key in sorted(summaries)]


def infer_feature(key: Key, summary: FeatureSummary, record_count: int) -> InferredFeature:
    feature = InferredFeature(key, {"dtype": "bytes"})
    key_count, no_kind_count = map(int, summary.counts[[key_statistics.RECORDS, NO_KIND]])
    present_count = key_count if key.is_list else key_count - no_kind_count
    if present_count < record_count:
        feature.comments.append(f"in {present_count:,} of {format_count(record_count, 'record')}")
    if key.is_list:
        feature.comments.append(_format_range(summary.get_range(key_statistics.STEPS), "step"))
    if summary.kinds:
        _infer_values(feature, summary)
    else:
        feature.comments.append("never has a kind, so the dtype is a placeholder")
        feature.warnings.append("never has a kind; it is declared as nullable bytes")
    if no_kind_count or not summary.kinds or (key_count < record_count and not key.is_list):
        feature.options["nullable"] = True
    if len(summary.kinds) > 1:
        locations = (f"{KIND_NAMES[kind]} in {summary.files[kind]}" for kind in summary.kinds)
        feature.conflict = f"its kind differs: {', '.join(locations)}"
        feature.comments.append(f"CONFLICT, {feature.conflict}")
    return feature


def _infer_values(feature: InferredFeature, summary: FeatureSummary) -> None:
    kind, length = summary.kinds[0], summary.get_constant(key_statistics.LENGTH)
    options, extremes = feature.options, summary.get_value_range(kind)
    options["dtype"] = DTYPE_OF_KIND[kind]
    if length != 1:
        options["shape"] = [length or VARIABLE]
    if not length:
        feature.comments.append(_format_range(summary.get_range(key_statistics.LENGTH), "value"))
    if kind == BYTES_LIST:
        if extremes is not None:
            _infer_bytes(feature, summary, length)
        return
    nan_count = int(summary.counts[key_statistics.NANS]) if kind == FLOAT_LIST else 0
    if extremes is not None:
        low, high = map(str, extremes)
        value_range = low if low == high else f"{low} to {high}"
        if nan_count:
            feature.comments.append(f"{value_range}, and {format_count(nan_count, 'NaN')}")
        else:
            feature.comments.append(f"always {low}" if low == high else value_range)
    elif nan_count:
        feature.comments.append("always NaN")


def _infer_bytes(feature: InferredFeature, summary: FeatureSummary, length: int | None) -> None:
    are_tensors = not summary.counts[key_statistics.NOT_TENSOR]
    dtype = summary.get_constant(key_statistics.TENSOR_DTYPE)
    rank = summary.get_constant(key_statistics.TENSOR_RANK)
    if are_tensors and length == 1 and dtype in DTYPE_NAMES and rank is not None:
        feature.options |= {"dtype": DTYPE_NAMES[dtype], "encoding": "tensor"}
        if rank:
            sizes = (summary.get_constant(key_statistics.TENSOR_DIM + axis) for axis in range(rank))
            feature.options["shape"] = [size or VARIABLE for size in sizes]
        feature.comments.append("serialized tensors")
        return
    feature.comments.append(_format_range(summary.get_range(BYTES_LIST), "byte"))
    if not summary.counts[key_statistics.NOT_TEXT]:
        feature.options["dtype"] = "string"
    elif are_tensors:
        dtype_name = "several dtypes" if dtype is None else get_dtype_name(dtype)
        feature.comments.append(f"serialized tensors of {dtype_name}, kept as they are")
    elif formats := _describe_formats(summary):
        feature.comments.append(formats)
    elif length == 1 and summary.get_constant(BYTES_LIST):
        feature.comments.append("if these are numbers, give their dtype and `encoding: raw`")


def _describe_formats(summary: FeatureSummary) -> str | None:
    """Names the formats if most values match a signature. A few raw values match by accident."""
    unmatched_count, *counts = summary.counts[key_statistics.SIGNATURE :].tolist()
    if sum(counts) <= unmatched_count:
        return None
    names = [name for name, count in zip(FORMATS[1:], counts, strict=True) if count]
    formats = " or ".join(_DISPLAY_NAMES.get(name, name) for name in names)
    return f"{'most' if unmatched_count else 'these'} look like {formats}"


def _format_range(extremes: tuple[int, int] | None, noun: str) -> str:
    low, high = extremes or (0, 0)
    return format_count(high, noun) if low == high else f"{low:,} to {high:,} {noun}s"
