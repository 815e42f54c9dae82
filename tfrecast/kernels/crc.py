"""CRC32C, using the CPU instruction on x86-64 and Arm, and a lookup table elsewhere."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tfrecast.kernels.jit import compile_helper, compile_kernel
from tfrecast.kernels.memory import Array, Buffer, as_bytes, load8, load32, load64

_POLYNOMIAL = 0x82F63B78
_ALL_ONES = 0xFFFFFFFF
MASK_DELTA = 0xA282EAD8
# The instruction has a latency of 3 cycles and a throughput of 1, so 3 lanes are interleaved.
_LANE_BYTES = 256


def _build_byte_table() -> Array:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * _POLYNOMIAL
    return table


def _build_lane_table() -> Array:
    """Returns the CRC of each byte of a CRC state after `_LANE_BYTES` zero bytes."""
    table = np.arange(256) << np.arange(0, 32, 8)[:, None]
    for _ in range(_LANE_BYTES):
        table = (table >> 8) ^ _BYTE_TABLE[table & 0xFF]
    return table


_BYTE_TABLE = _build_byte_table()
_LANE_TABLE = _build_lane_table()


def emit_instruction(builder: Any, triple: str, features: str, crc: Any, word: Any) -> Any:
    """Emits a CRC32C instruction for an 8, 32 or 64-bit `word`. Returns None if unsupported."""
    bits, flags = word.type.width, features.split(",")
    if triple.startswith("x86_64") and "+crc32" in flags:
        state = ir.IntType(max(bits, 32))
        name = f"llvm.x86.sse42.crc32.{state.width}.{bits}"
    elif triple.startswith(("aarch64", "arm64")) and "+crc" in flags:
        state = ir.IntType(32)
        name = "llvm.aarch64.crc32c" + {8: "b", 32: "w", 64: "x"}[bits]
        word = builder.zext(word, ir.IntType(max(bits, 32)))
    else:
        return None
    signature = ir.FunctionType(state, [state, word.type])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.zext(builder.call(function, [builder.trunc(crc, state), word]), crc.type)


def _make_crc_updater(size: int) -> Any:
    def update_with_table(crc: int, word: int) -> int:
        for byte in range(size):
            crc = (crc >> 8) ^ _BYTE_TABLE[(crc ^ (word >> 8 * byte)) & 0xFF]
        return crc

    @intrinsic
    def update_crc(typing: Any, crc: Any, word: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            triple, _, features = context.codegen().magic_tuple()
            narrowed = builder.trunc(args[1], ir.IntType(8 * size))
            updated = emit_instruction(builder, triple, features, args[0], narrowed)
            return updated or context.compile_internal(builder, update_with_table, signature, args)

        return types.int64(types.int64, types.int64), codegen

    return update_crc


_update8, _update32, _update64 = _make_crc_updater(1), _make_crc_updater(4), _make_crc_updater(8)


@compile_helper
def _skip_lane(crc: int) -> int:
    skipped = 0
    for byte in range(4):
        skipped ^= _LANE_TABLE[byte, (crc >> 8 * byte) & 0xFF]
    return skipped


@compile_helper
def _extend_crc(crc: int, data: Array, start: int, end: int) -> int:
    crc ^= _ALL_ONES
    while start + 3 * _LANE_BYTES <= end:
        second = third = 0
        for position in range(start, start + _LANE_BYTES, 8):
            crc = _update64(crc, load64(data, position))
            second = _update64(second, load64(data, position + _LANE_BYTES))
            third = _update64(third, load64(data, position + 2 * _LANE_BYTES))
        crc = _skip_lane(_skip_lane(crc) ^ second) ^ third
        start += 3 * _LANE_BYTES
    while start + 8 <= end:
        crc = _update64(crc, load64(data, start))
        start += 8
    if start + 4 <= end:
        crc = _update32(crc, load32(data, start))
        start += 4
    for position in range(start, end):
        crc = _update8(crc, load8(data, position))
    return crc ^ _ALL_ONES


@compile_helper
def compute_masked_crc(data: Array, start: int, end: int) -> int:
    """Returns the masked CRC32C of `data[start:end]`, as stored in a TFRecord."""
    crc = _extend_crc(0, data, start, end)
    return ((crc >> 15 | crc << 17) + MASK_DELTA) & _ALL_ONES


@compile_kernel
def _compute_crc(crc: int, data: Array) -> int:
    return _extend_crc(crc, data, 0, len(data))


def compute_crc32c(buffer: Buffer, crc: int = 0) -> int:
    """Returns `crc` extended over `buffer`. Releases the GIL."""
    return _compute_crc(crc, as_bytes(buffer))
