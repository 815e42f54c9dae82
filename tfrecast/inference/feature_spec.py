"""Generates Python code that parses a schema's records with TensorFlow, without importing it.

User-supplied text enters the generated code only through `repr`, and never in a comment.
"""

import math
from collections.abc import Iterable

from tfrecast.inference.feature_spec_helpers import HELPERS
from tfrecast.schema.dimensions import is_size_column
from tfrecast.schema.feature import VARIABLE, Element, Encoding, Feature, format_shape
from tfrecast.schema.schema import Schema

_LIST_TYPES = {Encoding.INT64_LIST: "tf.int64", Encoding.FLOAT_LIST: "tf.float32"}
_LIST_ENCODINGS = (Encoding.INT64_LIST, Encoding.FLOAT_LIST, Encoding.BYTES_LIST)
_COMPRESSED_ENCODINGS = (Encoding.ZLIB, Encoding.ZLIB_ROWS)
# decode_raw lacks these, so they are decoded as signed and then reinterpreted.
_SIGNED_TYPES = {"uint32": "tf.int32", "uint64": "tf.int64"}


def generate_feature_spec(schema: Schema) -> str:
    """Returns code for the feature specs and `parse(serialized)`, which decodes one record."""
    helpers: set[str] = set()
    columns: list[_ColumnCode] = []
    for index in schema.shape_order:
        feature = schema.features[index]
        columns.append(_ColumnCode(feature, schema.is_record, list(columns), helpers))
    body = [line for column in columns for line in column.emit_lines()]
    spec_dicts = []
    if not schema.is_record:
        spec_dicts.append(_format_spec_dict("feature_spec", columns, is_sequence=False))
        call = "features = tf.io.parse_single_example(serialized, feature_spec)"
        if any(feature.is_sequence for feature in schema.features):
            spec_dicts.append(_format_spec_dict("sequence_feature_spec", columns, is_sequence=True))
            arguments = "serialized, feature_spec, sequence_feature_spec"
            call = f"features, lists = tf.io.parse_single_sequence_example({arguments})"
        body.insert(0, call)
    if labels := [(f.name, repr(list(f.labels))) for f in schema.features if f.labels]:
        spec_dicts.append("# Class names, by label index.\n" + _format_dict("labels", labels))
    parse = "\n    ".join(["def parse(serialized):", "columns = {}", *body, "return columns"])
    functions = [code.strip() for name, code in HELPERS.items() if name in helpers]
    header = "\n\n".join(["import tensorflow as tf", *spec_dicts])
    return "\n\n\n".join([header, *functions, parse]) + "\n"


def _format_spec_dict(name: str, columns: list[_ColumnCode], is_sequence: bool) -> str:
    selected = [column for column in columns if column.feature.is_sequence == is_sequence]
    return _format_dict(name, [spec for column in selected for spec in column.emit_specs()])


def _format_dict(name: str, entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join([f"{name} = {{", *(f"    {key!r}: {code}," for key, code in entries), "}"])


def _format_literal(value: Element) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value)


class _ColumnCode:
    """Generates the code for `feature`. The `preceding` columns may define its named dimensions."""

    def __init__(
        self, feature: Feature, is_record: bool, preceding: list[_ColumnCode], helpers: set[str]
    ) -> None:
        self.feature, self._is_record = feature, is_record
        self._preceding, self._helpers = preceding, helpers
        self._dtype = "tf.string" if feature.is_text else f"tf.{feature.stored_dtype}"
        self._stored_type = _LIST_TYPES.get(feature.encoding, "tf.string")
        self._is_list = feature.encoding in _LIST_ENCODINGS
        # Whether a value may be stored as an empty list, which tf.io parses as an absent one.
        is_variable = feature.is_ragged or feature.fixed_count is None
        has_free_count = feature.pad is not None or (is_variable and feature.shape_key is None)
        self._may_be_empty = feature.is_ragged or (has_free_count and not feature.is_packed)
        # With two variable dimensions, other columns may define sizes that no empty value has.
        has_empty_form = feature.is_ragged or feature.sizes.count(VARIABLE) == 1
        self._missing_is_empty = self._may_be_empty and has_empty_form and not feature.default
        self.has_null_axis = feature.nullable and not self._missing_is_empty
        self._is_fixed_length = self._has_fixed_length()

    def _has_fixed_length(self) -> bool:
        feature = self.feature
        if feature.nullable or feature.outer_rank or self._may_be_empty:
            return False
        if self._is_list and feature.fixed_count is None:
            return False
        if feature.default is None:
            return True
        # A spec's default has the stored type, which must represent it exactly.
        is_integer = feature.numpy_type.kind in "bi" and feature.encoding == Encoding.INT64_LIST
        is_exact = is_integer or self._dtype == self._stored_type
        return self._is_list and is_exact and not feature.is_sequence

    def emit_specs(self) -> list[tuple[str, str]]:
        feature, spec = self.feature, f"tf.io.RaggedFeature({self._stored_type})"
        if self._is_fixed_length:
            arguments = [format_shape(feature.shape if self._is_list else ()), self._stored_type]
            if feature.default is not None:
                values = [int(v) if self._stored_type == "tf.int64" else v for v in feature.default]
                default = ", ".join(map(_format_literal, values))
                if len(values) != feature.fixed_count:
                    default = f"[{default}] * {feature.fixed_count}"
                elif feature.shape:
                    default = f"[{default}]"
                arguments.append(f"default_value={default}")
            if feature.is_sequence:
                arguments.append("allow_missing=True")
            spec_class = "FixedLenSequenceFeature" if feature.is_sequence else "FixedLenFeature"
            spec = f"tf.io.{spec_class}({', '.join(arguments)})"
        sizes = [(key, "tf.io.RaggedFeature(tf.int64)") for key in feature.keys[1:]]
        return [(feature.key, spec), *sizes]

    def emit_lines(self) -> list[str]:
        feature, comments = self.feature, []
        if feature.time_unit:
            comments.append(f"Number of {feature.unit or 'days'} since 1970-01-01 UTC.")
        if self.has_null_axis:
            comments.append("Has an extra axis: of size 1, or of size 0 for a null.")
        elif feature.nullable:
            comments.append("A null is empty.")
        value = self._emit_steps() if feature.is_sequence else self._emit_value()
        comment = [f"# {' '.join(comments)}"] if comments else []
        return [*comment, f"columns[{feature.name!r}] = {value}"]

    def _emit_call(self, helper: str, *arguments: object) -> str:
        self._helpers.add(helper)
        return f"{helper}({', '.join(map(str, arguments))})"

    def _emit_lookup(self, key: str) -> str:
        if self._is_record:
            return "serialized"
        return f"lists[{key!r}][step]" if self.feature.is_sequence else f"features[{key!r}]"

    def _emit_steps(self) -> str:
        feature, stored = self.feature, f"lists[{self.feature.key!r}]"
        if self._is_fixed_length and self._is_list:
            return self._emit_cast(stored)
        if self._emit_value() == self._emit_lookup(feature.key):
            return stored
        step_count = f"tf.size({stored})" if self._is_fixed_length else f"{stored}.nrows()"
        arguments = f"lambda step: {self._emit_value()}, tf.range({step_count})"
        if feature.fixed_count is None or feature.is_ragged or self.has_null_axis:
            rank = len(feature.shape) + self.has_null_axis
            return self._emit_call("stack_ragged_steps", arguments, self._dtype, rank)
        spec = f"tf.TensorSpec({format_shape(feature.shape)}, {self._dtype})"
        return f"tf.map_fn({arguments}, fn_output_signature={spec})"

    def _emit_value(self) -> str:
        """Returns the expression for the value of one record or one step."""
        feature, value = self.feature, self._emit_present_value()
        if self._is_fixed_length or self._missing_is_empty:
            return value
        if self.has_null_axis:
            empty = format_shape([0, *(max(size, 0) for size in feature.sizes)])
            value, missing = f"{value}[None]", f"tf.zeros({empty}, {self._dtype})"
        elif feature.default is not None:
            shape = feature.default_shape if feature.fixed_count is None else feature.shape
            missing = self._emit_constant(feature.default, shape)
        else:
            return value
        if self._may_be_empty:
            step = ["step"] if feature.is_sequence else []
            is_present = self._emit_call("is_stored", "serialized", repr(feature.key), *step)
        else:
            # A list may be empty if `shape_key` holds its shape.
            key = (feature.fixed_count is None and feature.shape_key) or feature.key
            is_present = f"tf.size({self._emit_lookup(key)}) > 0"
        return f"tf.cond({is_present}, lambda: {value}, lambda: {missing})"

    def _emit_constant(self, values: Iterable[Element], shape: Iterable[int | str]) -> str:
        literals = [_format_literal(bool(v) if self.feature.dtype == "bool" else v) for v in values]
        literal = literals[0] if len(literals) == 1 else f"[{', '.join(literals)}]"
        return f"tf.constant({literal}, {self._dtype}, {format_shape(shape)})"

    def _emit_present_value(self) -> str:
        feature, stored = self.feature, self._emit_lookup(self.feature.key)
        if self._is_list and self._is_fixed_length:
            return self._emit_cast(stored)
        if feature.is_ragged:
            lengths = ", ".join(map(self._emit_lookup, feature.row_lengths))
            rows = self._emit_rows()
            ragged = f"tf.RaggedTensor.from_nested_row_lengths({rows}, [{lengths}])"
            return ragged if lengths else rows
        if feature.pad is not None:
            pad = self._emit_constant([feature.pad], ())
            values = self._emit_flat_values()
            values = self._emit_call("pad_values", values, feature.fixed_count, pad)
            return f"tf.reshape({values}, {format_shape(feature.shape)})"
        if feature.encoding == Encoding.TENSOR:
            sizes = [None if size == VARIABLE else size for size in feature.sizes]
            return f"tf.ensure_shape({self._emit_decoding()}, {sizes})"
        values = self._emit_flat_values()
        if feature.sizes == (VARIABLE,):
            return values
        if feature.sizes.count(VARIABLE) <= 1:
            return f"tf.reshape({values}, {format_shape(feature.sizes)})"
        if feature.shape_key is not None:
            shape = f"tf.reshape({self._emit_lookup(feature.shape_key)}, [{len(feature.shape)}])"
        else:
            shape = self._emit_call("infer_shape", f"tf.size({values})", self._emit_dims(feature))
        return f"tf.reshape({values}, {shape})"

    def _emit_rows(self) -> str:
        feature, row = self.feature, self.feature.row
        if row.fixed_count is not None:
            return f"tf.reshape({self._emit_flat_values()}, {format_shape([VARIABLE, *row.shape])})"
        if feature.shape_key is not None:
            shapes = f"tf.reshape({self._emit_lookup(feature.shape_key)}, [-1, {len(row.shape)}])"
        else:
            byte_counts = f"tf.strings.length({self._emit_decompression()})"
            counts = f"{byte_counts} // {feature.numpy_type.itemsize}"
            shapes = self._emit_call("infer_shape", counts, self._emit_dims(row))
        return self._emit_call("make_ragged_rows", self._emit_flat_values(), shapes)

    def _emit_flat_values(self) -> str:
        """Returns the expression for all elements as a tensor of rank 1."""
        feature, stored = self.feature, self._emit_lookup(self.feature.key)
        if self._is_list:
            return self._emit_cast(stored)
        if feature.encoding != Encoding.TENSOR:
            return self._emit_decoding()
        flat = f"tf.reshape({self._emit_decoding()}, [-1])"
        if not feature.is_ragged:
            return flat
        empty = f"tf.zeros([0], {self._dtype})"
        return f"tf.cond(tf.size({stored}) > 0, lambda: {flat}, lambda: {empty})"

    def _emit_cast(self, stored: str) -> str:
        if self._dtype == self._stored_type:
            return stored
        is_same_bits = (self._dtype, self._stored_type) == ("tf.uint64", "tf.int64")
        return f"tf.{'bitcast' if is_same_bits else 'cast'}({stored}, {self._dtype})"

    def _emit_decompression(self) -> str:
        stored = self._emit_lookup(self.feature.key)
        is_compressed = self.feature.encoding in _COMPRESSED_ENCODINGS
        return f"tf.io.decode_compressed({stored}, 'ZLIB')" if is_compressed else stored

    def _emit_decoding(self) -> str:
        content = self._emit_decompression()
        if not self._is_fixed_length:
            content = f"tf.strings.reduce_join({content})"
        if self.feature.encoding == Encoding.TENSOR:
            return f"tf.io.parse_tensor({content}, {self._dtype})"
        if signed := _SIGNED_TYPES.get(self.feature.stored_dtype):
            return f"tf.bitcast(tf.io.decode_raw({content}, {signed}), {self._dtype})"
        return f"tf.io.decode_raw({content}, {self._dtype})"

    def _emit_dims(self, row: Feature) -> str:
        sizes = (self._emit_size(size) if isinstance(size, str) else size for size in row.shape)
        return format_shape(sizes)

    def _emit_size(self, name: str) -> str:
        """Returns the expression for the size of dimension `name` in preceding columns, or -1."""
        sizes = []
        for column in self._preceding:
            other, value = column.feature, f"columns[{column.feature.name!r}]"
            if other.name == name and is_size_column(other):
                if not other.nullable:
                    return value
                sizes.append(f"tf.concat([tf.cast({value}, tf.int64), [-1]], 0)[0]")
            elif name in other.dimension_names:
                axis = other.shape.index(name) + other.is_sequence + column.has_null_axis
                sizes.append(self._emit_call("get_axis_size", value, axis))
        if len(sizes) > 1:
            return f"tf.reduce_max([{', '.join(sizes)}])"
        return sizes[0] if sizes else str(VARIABLE)
