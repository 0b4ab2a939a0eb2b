"""Finds the fused multiply-add behind an output, by evaluating the last stage with and without it.

A code generator may compute `a * b + c` with one rounding, though no HLO says so.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax.verification.evaluation import Inputs
from covan_jax.verification.outputs import Departure
from covan_jax.verification.stages import Stages
from hlo import Instruction, Module
from hlo.semantics import Bound, Value
from hlo.semantics.interpreter import Compute

# In a kernel's code these are gone, or folded into the multiply-add.
_TRANSPARENT = frozenset(
    {"bitcast", "broadcast", "copy", "negate", "reshape", "reverse", "slice", "transpose"}
)


class MultiplyAdd(NamedTuple):
    path: tuple[Instruction, ...]  # from the multiply to the operand of the addition
    addition: Instruction


class Fusing:
    """An `around` for `Evaluation`, that gives some additions what their product lost."""

    def __init__(self, fused: Sequence[MultiplyAdd]) -> None:
        self._products = {each.addition.name: each.path[-1].name for each in fused}
        self._on_the_way = {instruction.name for each in fused for instruction in each.path}
        self._lost: dict[str, Any] = {}

    def __call__(self, bound: Bound, operands: Sequence[Any], compute: Compute) -> Value:
        instruction = bound.instruction
        if product := self._products.get(instruction.name):
            k, operands = instruction.operands.index(product), list(operands)
            operands[k] = operands[k].astype(np.longdouble) + self._lost[product]
        value = compute(operands)
        if instruction.name in self._on_the_way and instruction.opcode == "multiply":
            lost = operands[0].astype(np.longdouble) * operands[1] - value
            self._lost[instruction.name] = np.nan_to_num(lost).astype(operands[0].dtype)
        elif instruction.name in self._on_the_way:
            self._lost[instruction.name] = compute([self._lost[instruction.operands[0]]])
        return value


def find(stages: Stages, inputs: Inputs, departure: Departure) -> list[MultiplyAdd]:
    """As few as reproduce the real output; the last of them is needed for that. [] if none do."""

    def reproduces(fused: Sequence[MultiplyAdd]) -> bool:
        return departure.is_shown_by(stages.evaluate(stages.last, inputs, around=Fusing(fused)))

    choices = list(_choices(stages.module(stages.last)))
    for side in 0, -1:  # of two products, either may be the fused one
        fused = [choice[side] for choice in choices]
        if fused and reproduces(fused):
            count = bisect_left(range(len(fused)), True, key=lambda n: reproduces(fused[:n]))
            return fused[:count]
    return []


def _choices(module: Module) -> Iterator[list[MultiplyAdd]]:
    """For each addition inside a kernel, the products that it could take unrounded."""
    instructions = hlo.instructions_by_name(module)

    def path_to(name: str) -> tuple[Instruction, ...]:
        path = [instructions[hlo.split_operand(name)[0]]]
        while path[0].opcode in _TRANSPARENT:
            path.insert(0, instructions[hlo.split_operand(path[0].operands[0])[0]])
        return tuple(path)

    for instruction in instructions.values():
        if instruction.opcode in ("add", "subtract") and instruction.shape.dtype.startswith("f"):
            paths = map(path_to, instruction.operands)
            if choice := [MultiplyAdd(p, instruction) for p in paths if p[0].opcode == "multiply"]:
                yield choice
