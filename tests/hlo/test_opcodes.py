import pytest

import hlo
from hlo import opcodes


@pytest.mark.parametrize(
    ("opcode", "plain", "in_flight", "continuation"),
    [
        ("all-gather-start", "all-gather", True, False),
        ("async-update", "async", True, True),
        ("copy-done", "copy", False, True),
        ("dynamic-update-slice", "dynamic-update-slice", False, False),
    ],
)
def test_the_phases_of_an_opcode(opcode, plain, in_flight, continuation):
    assert opcodes.without_phase(opcode) == plain
    assert opcodes.is_async(opcode) == (opcode != plain)
    assert opcodes.is_in_flight(opcode) == in_flight
    assert opcodes.is_continuation(opcode) == continuation


@pytest.mark.parametrize(
    ("opcode", "shape", "result"),
    [
        ("copy-start", "(f32[2]{0:S(1)}, f32[2]{0}, u32[])", "f32[2]{0:S(1)}"),
        ("all-gather-start", "(f32[2], f32[8])", "f32[8]"),
        ("all-reduce-start", "(f32[2], f32[8])", "(f32[2], f32[8])"),
        ("sort", "(f32[2], s32[2])", "(f32[2], s32[2])"),
    ],
)
def test_a_start_computes_only_a_part_of_its_shape(opcode, shape, result):
    assert opcodes.result_shape(opcode, hlo.parse_shape(shape)) is hlo.parse_shape(result)
