"""What the kernels of one compilation write, copy, send and hand to libraries."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.actions import result_shape
from covan_jax.regression.sides import REARRANGING, Side, runs

_LIBRARY_FUSION = re.compile(r'"kind":\s*"(__\w+)"')
_COPYING = frozenset({"copy", "copy-start", "transpose"})
_IDLE = frozenset({"bitcast", "fusion", "parameter", "reshape", "tuple"})


class Cost(NamedTuple):
    instruction: int
    what: str  # a type, an opcode or a library's name
    bytes: int  # each time
    equations: tuple[int, ...]  # that it is charged to


def type_name(shape: hlo.Shape) -> str:
    leaves = shape.leaves()
    return ", ".join(f"{it.dtype}[{','.join(map(str, it.dims))}]" for it in leaves[:2])


def total(side: Side, costs: Iterator[Cost]) -> int:
    return sum(cost.bytes * runs(side.instructions[cost.instruction]) for cost in costs)


def _is_copy(side: Side, kernel: int) -> bool:
    opcodes = {side.instructions[it].opcode for it in side.record.members[kernel]} - _IDLE
    return bool(opcodes) and opcodes <= _COPYING


def copies(side: Side) -> Iterator[Cost]:
    """The kernels that only copy or transpose."""
    for kernel in side.record.kernels:
        if _is_copy(side, kernel):
            shape = result_shape(side.parsed(kernel))
            yield Cost(kernel, type_name(shape), shape.bytes, side.charged(kernel))


def collectives(side: Side) -> Iterator[Cost]:
    for collective in side.tables.collectives:
        number = collective.instruction
        opcode = side.instructions[number].opcode.removesuffix("-start")
        yield Cost(number, opcode, collective.bytes, side.charged(number))


def tensors(side: Side) -> Iterator[Cost]:
    """What the other kernels write to memory."""
    for kernel in side.record.kernels:
        if side.instructions[kernel].role != "collective" and not _is_copy(side, kernel):
            for result in side.results(kernel):
                made = side.producer(result)
                it, shape = side.instructions[made], result_shape(side.parsed(result))
                if it.opcode == "dynamic-update-slice":  # in place
                    shape = side.parsed(it.operands[1]).shape
                elif it.opcode == "custom-call":  # without its workspace
                    shape = next(iter(shape.leaves()), shape)
                moved = it.opcode in REARRANGING or not it.equations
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
        heavy = [m for m in members if m.opcode in ("dot", "convolution", "reduce")] or members
        yield Cost(kernel, name.lstrip("_"), it.shape.bytes, heavy[0].equations)
