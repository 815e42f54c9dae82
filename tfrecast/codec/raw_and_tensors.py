"""Unpacks features whose elements are stored in one bytes value: raw, zlib and tensor."""

from dataclasses import replace

import numpy as np

from tfrecast.codec import hints
from tfrecast.codec.flat_column import FlatColumn, to_offsets
from tfrecast.codec.payloads import detect_payloads
from tfrecast.codec.validation_result import Checker, Reason
from tfrecast.kernels import tensor
from tfrecast.kernels.memory import Array, concat_ranges
from tfrecast.schema.feature import Encoding, Feature


def unpack_cells(data: Array, ranges: FlatColumn, checker: Checker) -> FlatColumn:
    """Returns the elements of each cell, a RUN of `data` in `ranges.values`."""
    if checker.feature.encoding == Encoding.TENSOR:
        return _unpack_tensors(data, replace(ranges, origin=Encoding.TENSOR), checker)
    unpack = _unpack_raw if checker.feature.encoding == Encoding.RAW else _unpack_zlib
    return unpack(data, replace(ranges, origin=Encoding.RAW), checker)


def _get_element_type(feature: Feature) -> np.dtype:
    # A bool's byte may be neither 0 nor 1, which the cast from uint8 reports.
    return np.dtype(np.uint8) if feature.dtype == "bool" else feature.numpy_type


def _unpack_raw(data: Array, ranges: FlatColumn, checker: Checker) -> FlatColumn:
    feature, starts, ends = checker.feature, ranges.values["start"], ranges.values["end"]
    sizes = (ends - starts).astype(np.int64)
    width = feature.numpy_type.itemsize
    invalid = sizes % width != 0
    # A single number can have any bits, and is too short to verify a format.
    if feature.fixed_count != 1:
        invalid |= detect_payloads(data, ranges.values) & (sizes > width)
    checker.fail_unreadable(
        Reason.WRONG_SHAPE,
        invalid,
        lambda cell: hints.explain_raw(feature, data[starts[cell] : ends[cell]]),
    )
    sizes[invalid] = 0
    values = concat_ranges(data, starts, sizes).view(_get_element_type(feature))
    present = ranges.get_presence() & ~invalid
    return replace(ranges, values=values, offsets=to_offsets(sizes // width), present=present)


def _unpack_zlib(data: Array, ranges: FlatColumn, checker: Checker) -> FlatColumn:
    from tfrecast.codec.compressed import inflate_cells

    cells = inflate_cells(data, ranges, checker)
    feature, inflated, offsets = checker.feature, cells.values, cells.get_offsets()
    width, sizes = feature.numpy_type.itemsize, cells.get_counts()
    invalid = sizes % width != 0
    checker.fail_unreadable(
        Reason.WRONG_SHAPE,
        invalid,
        lambda cell: hints.explain_raw(feature, inflated[offsets[cell] : offsets[cell + 1]]),
    )
    sizes[invalid] = 0
    values = concat_ranges(inflated, offsets[:-1], sizes) if invalid.any() else inflated
    values, present = values.view(_get_element_type(feature)), cells.get_presence() & ~invalid
    return replace(cells, values=values, offsets=to_offsets(sizes // width), present=present)


def _unpack_tensors(data: Array, ranges: FlatColumn, checker: Checker) -> FlatColumn:
    feature, present = checker.feature, ranges.get_presence()
    rank = len(feature.shape)
    infos = tensor.measure_tensors(data, ranges.values)

    def explain_row(cell: int) -> tuple[str, str]:
        start, end = ranges.values[cell].item()
        return hints.explain_tensor(feature, infos[cell], data[start:end])

    status, dtype_id = infos["status"], tensor.DTYPE_CODES[feature.stored_dtype]
    is_valid = (status == tensor.OK) & (infos["dtype"] == dtype_id)
    checker.fail_unreadable(Reason.TOO_LARGE, status == tensor.TOO_LARGE, explain_row)
    checker.fail_unreadable(Reason.BAD_TENSOR, present & ~is_valid, explain_row)
    dims = infos["dims"][:, :rank].astype(float)
    sizes = np.array(feature.sizes)
    # Rejected here, before the shape check, so that the tensor is never expanded.
    fits = (infos["rank"] == rank) & ((dims <= sizes) | (sizes < 0)).all(axis=1)
    checker.fail_unreadable(
        Reason.WRONG_SHAPE,
        present & ~fits,
        lambda cell: hints.explain_dims(feature, infos["dims"][cell, : infos["rank"][cell]]),
    )
    present = present & is_valid & fits
    infos["count"] *= present
    infos["bytes"] *= present
    offset_bytes = 4 * infos["count"].sum() if feature.is_text else 0
    checker.result.reserve_bytes(infos["bytes"].sum() + offset_bytes)
    elements = tensor.expand_tensors(data, ranges.values, infos, feature.is_text)
    checker.fail_unreadable(Reason.BAD_TENSOR, status == tensor.OUT_OF_RANGE, explain_row)
    return replace(
        ranges,
        values=elements.values.view(_get_element_type(feature)),
        string_offsets=elements.offsets if feature.is_text else None,
        offsets=to_offsets(infos["count"]),
        present=present,
        dims=dims,
    )
