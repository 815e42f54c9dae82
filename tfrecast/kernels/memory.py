"""Unaligned loads, stores and copies on byte arrays, and the allocation of kernel arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from tfrecast.kernels.jit import BOUNDS_CHECKED, compile_helper, compile_kernel
from tfrecast.limits import MIB

Array = np.ndarray[Any, Any]
type Buffer = bytes | bytearray | memoryview | Array | pa.Buffer
# Widens an index field in a kernel: numba promotes mixed signed and unsigned integers to float.
int64: Any = np.int64
# Indexing with this type omits the negative-index check.
uint64: Any = np.uint64
# Larger than any block of typical records, so that those incur no page faults.
_LARGE_BYTES = 56 * MIB


def as_bytes(buffer: Buffer) -> Array:
    """Returns a read-only byte view. Kernels take all input as this type, so they compile once."""
    view = np.frombuffer(buffer, np.uint8)
    view.setflags(write=False)
    return view


def allocate_array(count: int, dtype: DTypeLike = np.uint8) -> Array:
    """Returns an uninitialized array from Arrow's pool, which reuses pages that malloc unmaps."""
    size = int(count) * np.dtype(dtype).itemsize
    trim_pool(size)
    return np.frombuffer(pa.allocate_buffer(size), dtype)


def trim_pool(size: int) -> None:
    """Releases the pool's unused pages before an allocation of `size` bytes, if that is large."""
    if size > _LARGE_BYTES:
        pa.default_memory_pool().release_unused()


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, position: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [position])


def _make_loader(bits: int) -> Any:
    @intrinsic
    def load_word(typing: Any, data: Any, position: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _emit_address(context, builder, data, *args)
            word = builder.load(builder.bitcast(address, ir.IntType(bits).as_pointer()), align=1)
            return builder.zext(word, ir.IntType(64))

        return types.int64(data, types.int64), codegen

    return load_word


_load8, _load32, _load64 = _make_loader(8), _make_loader(32), _make_loader(64)


@intrinsic
def _store64(typing: Any, data: Any, position: Any, word: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, data, *args[:2])
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=1)

    return types.void(data, types.int64, types.int64), codegen


@intrinsic
def _memcpy(typing: Any, target: Any, cursor: Any, source: Any, start: Any, size: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target_address = _emit_address(context, builder, target, *args[:2])
        source_address = _emit_address(context, builder, source, *args[2:4])
        cgutils.raw_memcpy(builder, target_address, source_address, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), codegen


@intrinsic
def likely(typing: Any, condition: Any) -> Any:
    """Marks `condition` as almost always true, so that the compiler optimizes for that branch."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag = args[0].type
        function_type = ir.FunctionType(flag, [flag] * 2)
        expect = builder.module.declare_intrinsic("llvm.expect", [flag], function_type)
        return builder.call(expect, [args[0], flag(1)])

    return types.boolean(types.boolean), codegen


def _make_bit_counter(instruction: str) -> Any:
    @intrinsic
    def count_bits(typing: Any, word: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            zero_is_undefined = [] if instruction == "ctpop" else [ir.IntType(1)(0)]
            return getattr(builder, instruction)(args[0], *zero_is_undefined)

        return types.int64(types.int64), codegen

    return count_bits


count_leading_zeros, count_trailing_zeros, count_ones = map(
    _make_bit_counter, ("ctlz", "cttz", "ctpop")
)


@compile_helper
def _check_bounds(data: Array, position: int, size: int) -> None:
    if BOUNDS_CHECKED and (position < 0 or size < 0 or position + size > len(data)):
        raise IndexError("buffer access out of bounds")


@compile_helper
def load8(data: Array, position: int) -> int:
    """Returns `data[position]`, without the negative-index check."""
    _check_bounds(data, position, 1)
    return _load8(data, position)


@compile_helper
def load32(data: Array, position: int) -> int:
    _check_bounds(data, position, 4)
    return _load32(data, position)


@compile_helper
def load64(data: Array, position: int) -> int:
    _check_bounds(data, position, 8)
    return _load64(data, position)


@compile_helper
def store64(data: Array, position: int, word: int) -> None:
    _check_bounds(data, position, 8)
    _store64(data, position, word)


@compile_helper
def store_bytes(data: Array, position: int, word: int, width: int) -> None:
    """Writes the low `width` bytes of `word`, little-endian."""
    for byte in range(width):
        data[position + byte] = (word >> 8 * byte) & 0xFF


@compile_helper
def copy_bytes(target: Array, cursor: int, source: Array, start: int, size: int) -> int:
    """Copies `size` bytes and returns the position after them."""
    _check_bounds(target, cursor, size)
    _check_bounds(source, start, size)
    _memcpy(target, cursor, source, start, size)
    return cursor + size


@compile_helper
def repeat_last(data: Array, position: int, end: int, width: int) -> None:
    """Fills up to `end` with the `width` bytes that precede `position`."""
    start = position - width
    while width and position < end:
        position = copy_bytes(data, position, data, start, min(position - start, end - position))


@compile_kernel
def _concat_ranges(data: Array, starts: Array, sizes: Array, target: Array) -> None:
    cursor = 0
    for index in range(len(starts)):
        cursor = copy_bytes(target, cursor, data, starts[index], sizes[index])


def concat_ranges(data: Array, starts: Array, sizes: Array) -> Array:
    """Returns the concatenation of the byte ranges of `data` given by `starts` and `sizes`."""
    target = allocate_array(sizes.sum())
    _concat_ranges(data, starts.astype(np.int64), sizes.astype(np.int64), target)
    return target


@compile_kernel
def _insert_pattern(
    source: Array, positions: Array, sizes: Array, pattern: Array, target: Array
) -> None:
    cursor = start = 0
    for gap in range(len(positions)):
        cursor = copy_bytes(target, cursor, source, start, positions[gap] - start)
        start, end = positions[gap], cursor + sizes[gap]
        if cursor < end:
            cursor = copy_bytes(target, cursor, pattern, 0, len(pattern))
            repeat_last(target, cursor, end, len(pattern))
        cursor = end
    copy_bytes(target, cursor, source, start, len(source) - start)


def insert_pattern(values: Array, positions: Array, repeats: Array, pattern: Array) -> Array:
    """Returns `values` with `repeats` copies of `pattern` before each of the sorted `positions`."""
    sizes = repeats.astype(np.int64) * pattern.nbytes
    target = allocate_array(values.nbytes + int(sizes.sum()))
    starts = positions.astype(np.int64) * values.itemsize
    _insert_pattern(as_bytes(values), starts, sizes, as_bytes(pattern), target)
    return target.view(values.dtype)
