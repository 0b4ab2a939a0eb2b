"""What the kernels of one compilation write, copy, send and hand to libraries."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import hlo
from covan_jax.regression.sides import Side, runs
from hlo import opcodes

_LIBRARY_FUSION = re.compile(r'"kind":\s*"(__\w+)"')
_IDLE = opcodes.PLUMBING | {"fusion", "reshape"}


class Cost(NamedTuple):
    instruction: int
    what: str  # a type, an opcode or a library's name
    bytes: int  # each time
    equations: tuple[int, ...]  # that it is charged to


def type_name(shape: hlo.Shape) -> str:
    leaves = shape.leaves()
    return ", ".join(leaf.array_type for leaf in leaves[:2])


def _result_shape(instruction: hlo.Instruction) -> hlo.Shape:
    return opcodes.result_shape(instruction.opcode, instruction.shape)


def total(side: Side, costs: Iterator[Cost]) -> int:
    return sum(cost.bytes * runs(side.instructions[cost.instruction]) for cost in costs)


def _is_copy(side: Side, kernel: int) -> bool:
    working = {side.instructions[it].opcode for it in side.record.members[kernel]} - _IDLE
    return bool(working) and working <= opcodes.COPIES


def copies(side: Side) -> Iterator[Cost]:
    """The kernels that only copy or transpose."""
    for kernel in side.record.kernels:
        if _is_copy(side, kernel):
            shape = _result_shape(side.parsed(kernel))
            yield Cost(kernel, type_name(shape), shape.bytes, side.charged(kernel))


def collectives(side: Side) -> Iterator[Cost]:
    for collective in side.tables.collectives:
        number = collective.instruction
        opcode = opcodes.without_phase(side.instructions[number].opcode)
        yield Cost(number, opcode, collective.bytes, side.charged(number))


def tensors(side: Side) -> Iterator[Cost]:
    """What the other kernels write to memory."""
    for kernel in side.record.kernels:
        if side.instructions[kernel].role != "collective" and not _is_copy(side, kernel):
            for result in side.results(kernel):
                made = side.producer(result)
                it, shape = side.instructions[made], _result_shape(side.parsed(result))
                if it.opcode == "dynamic-update-slice":  # in place
                    shape = side.parsed(it.operands[1]).shape
                elif it.opcode == "custom-call":  # without its workspace
                    shape = next(iter(shape.leaves()), shape)
                moved = it.opcode in opcodes.REARRANGING or not it.equations
                equations = side.charged(kernel) if moved else it.equations
                yield Cost(made, type_name(shape), shape.bytes, equations)


def library_calls(side: Side) -> Iterator[Cost]:
    for kernel in side.record.kernels:
        it = side.parsed(kernel)
        if it.opcode == "custom-call":
            name = hlo.string(it.attributes["custom_call_target"])
        elif found := _LIBRARY_FUSION.search(it.attributes.get("backend_config", "")):
            name = found[1]
        else:
            continue
        members = [side.instructions[member] for member in side.record.members[kernel]]
        heavy = [m for m in members if m.opcode in opcodes.ACCUMULATING] or members
        yield Cost(kernel, name.lstrip("_"), it.shape.bytes, heavy[0].equations)
