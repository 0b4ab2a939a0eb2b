"""Finds the fused multiply-add behind a real result, by evaluating the HLO with and without it.

A code generator may compute `a * b + c` with one rounding, though no HLO says so.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax.verification.verdict import Verification
from hlo import Instruction
from hlo.semantics import Bound, Value
from hlo.semantics.interpreter import Compute
from hlo.semantics.values import Array, storage_dtype

# In a kernel's code these are gone, or folded into the multiply-add.
_TRANSPARENT = frozenset(
    {"bitcast", "broadcast", "copy", "negate", "reshape", "reverse", "slice", "transpose"}
)
_SHORT_SUM = 64  # terms. XLA splits a longer one, in an order that it does not state.


class MultiplyAdd(NamedTuple):
    path: tuple[Instruction, ...]  # from the multiply to the operand of the addition
    addition: Instruction


class Fusing:
    """Stands before `Rounding`, and gives some additions their product unrounded."""

    def __init__(self, fused: Sequence[MultiplyAdd]) -> None:
        self._products = {each.addition.name: each.path[-1].name for each in fused}
        self._on_the_way = {instruction.name for each in fused for instruction in each.path}
        self._unrounded: dict[str, Any] = {}

    def __call__(self, bound: Bound, operands: Sequence[Any], compute: Compute) -> Value:
        name, opcode = bound.instruction.name, bound.instruction.opcode
        if name in self._on_the_way and opcode == "multiply":
            self._unrounded[name] = operands[0].astype(np.longdouble) * operands[1]
        elif name in self._on_the_way:
            x = np.asarray(self._unrounded[bound.instruction.operands[0]])
            self._unrounded[name] = -x if opcode == "negate" else compute([x])
        elif product := self._products.get(name):
            operands = list(operands)
            operands[bound.instruction.operands.index(product)] = np.asarray(
                self._unrounded[product]
            )
        return _summed(bound, *operands) if _is_short_sum(bound) else compute(operands)


def _is_short_sum(bound: Bound) -> bool:
    instruction = bound.instruction
    if instruction.opcode != "reduce" or instruction.shape.dtype not in ("f32", "f64"):
        return False
    return bound.called[0].combiner == "add" and bool(bound.reads and bound.reads[0] <= _SHORT_SUM)


def _summed(bound: Bound, x: Array, total: Array) -> Array:
    """Term by term, as a kernel's loop does it."""
    shape, axes = bound.instruction.shape, hlo.ints(bound.instruction.attributes["dimensions"])
    terms = np.moveaxis(x, sorted(axes), range(len(axes)))
    total = np.broadcast_to(total, shape.dims)
    for at in np.ndindex(terms.shape[: len(axes)]):
        total = np.asarray(total + terms[at], storage_dtype(shape.dtype))
    return total


def find(
    instructions: Mapping[str, Instruction], reproduces: Callable[[Fusing], bool]
) -> list[MultiplyAdd]:
    """As few as reproduce a real result; the last of them is needed for that. [] if none do."""
    choices = list(_choices(instructions))
    for side in 0, -1:  # of two products, either may be the fused one
        fused = [choice[side] for choice in choices]
        if fused and reproduces(Fusing(fused)):
            count = bisect_left(
                range(len(fused)), True, key=lambda n: reproduces(Fusing(fused[:n]))
            )
            return fused[:count]
    return []


def report(
    culprit: MultiplyAdd, effect: str, result: Verification, is_mismatch: bool = True
) -> None:
    record, rows = result.record, result.record.tables.instructions
    numbers = {record.name_of(number): number for number in range(len(rows))}
    addition, product = numbers[culprit.addition.name], numbers[culprit.path[0].name]
    result.add(
        "kernel",
        f"The kernel {rows[rows[addition].kernel].id} computes a multiply and the "
        f"{culprit.addition.opcode} after it as one fused multiply-add, which does not round the "
        f"product. So in {effect}.",
        rows[addition].equations + rows[product].equations,
        is_mismatch=is_mismatch,
        instruction=addition,
    )


def _choices(instructions: Mapping[str, Instruction]) -> Iterator[list[MultiplyAdd]]:
    """For each addition, the products that it could take unrounded."""

    def path_to(name: str) -> tuple[Instruction, ...]:
        path = [instructions[hlo.split_operand(name)[0]]]
        while path[0].opcode in _TRANSPARENT:
            path.insert(0, instructions[hlo.split_operand(path[0].operands[0])[0]])
        return tuple(path)

    for instruction in instructions.values():
        if instruction.opcode in (
            "add",
            "reduce",
            "subtract",
        ) and instruction.shape.dtype.startswith("f"):
            paths = map(path_to, instruction.operands)
            if choice := [MultiplyAdd(p, instruction) for p in paths if p[0].opcode == "multiply"]:
                yield choice
