import os
import random
import subprocess
import sys

import google_crc32c
import pytest
from llvmlite import binding, ir

from tfrecast.kernels.crc import compute_crc32c, emit_instruction

# Covers two iterations of the three-lane loop, and every tail length.
DATA = random.Random(0).randbytes(1700)
GENERIC_CPU_SCRIPT = """
import sys
from numba.core.registry import cpu_target
from tfrecast.kernels.crc import compute_crc32c
assert "+crc" not in cpu_target.target_context.codegen().magic_tuple()[2]
data = sys.stdin.buffer.read()
print(*(compute_crc32c(data[:size]) for size in range(len(data))))
"""


@pytest.mark.parametrize("alignment", range(8))
def test_crc_matches_reference_for_every_length(alignment):
    parts = [memoryview(DATA)[alignment:end] for end in range(alignment, len(DATA))]
    assert list(map(compute_crc32c, parts)) == [google_crc32c.value(bytes(part)) for part in parts]


def test_crc_extends_previous_value():
    assert compute_crc32c(DATA[801:], compute_crc32c(DATA[:801])) == google_crc32c.value(DATA)


def test_table_fallback_matches_reference():
    stdout = subprocess.check_output(
        [sys.executable, "-c", GENERIC_CPU_SCRIPT],
        input=DATA,
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
    )
    expected = [google_crc32c.value(DATA[:size]) for size in range(len(DATA))]
    assert list(map(int, stdout.split())) == expected


@pytest.mark.parametrize(("bits", "name"), {8: "crc32cb", 32: "crc32cw", 64: "crc32cx"}.items())
def test_arm_target_emits_crc_instruction(bits, name):
    triple = "aarch64-unknown-linux-gnu"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(features="+crc")
    except RuntimeError:
        pytest.skip("this llvmlite has no Arm target")
    module = ir.Module()
    signature = ir.FunctionType(ir.IntType(64), [ir.IntType(64), ir.IntType(bits)])
    function = ir.Function(module, signature, "step")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(emit_instruction(builder, triple, "+neon,+crc", *function.args))
    compiled = binding.parse_assembly(str(module))
    compiled.verify()
    assert f"\t{name}\t" in machine.emit_assembly(compiled)
