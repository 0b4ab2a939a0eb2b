"""A program's function as it is written: evaluated in float64, whatever types it names."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hlo
from covan_jax.verification.evaluation import Inputs
from hlo import Module
from hlo.semantics import Bound, Rounding, Value, epsilon
from hlo.semantics.interpreter import Compute
from hlo.semantics.library import is_annotation

FLOAT32 = epsilon("f32")
_SMALL = 16  # a whole number up to this was hardly rounded from another

Constant = tuple[str, str]  # its type and its literal


@dataclass(frozen=True)
class IdealInputs(Inputs):
    """Its trials disturb a result as float32 would at most, so bfloat16 hides no small fault.

    A constant was rounded before the program saw it. It is disturbed as its own type says, unless
    it is among the `trusted`.
    """

    trusted: frozenset[Constant] = frozenset()

    @staticmethod
    def of(inputs: Inputs, trusted: frozenset[Constant]) -> "IdealInputs":
        return IdealInputs(inputs.arrays, invented=True, library=inputs.library, trusted=trusted)

    def rounding(self, trial: int | None) -> Rounding:
        return super().rounding(None) if trial is None else _FineRounding(trial, self.trusted)


class _FineRounding(Rounding):
    def __init__(self, trial: int, trusted: frozenset[Constant]) -> None:
        super().__init__(trial, own_range=False)
        self._trial, self._trusted = trial, trusted

    def __call__(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        instruction = bound.instruction
        if instruction.opcode == "constant":
            return self._constant(instruction, compute(operands))
        if is_annotation(instruction):
            return compute(operands)
        shapes = (leaf for s in (instruction.shape, *bound.operand_shapes) for leaf in s.leaves())
        coarsest = max((epsilon(shape.dtype) for shape in shapes), default=0)
        if coarsest <= FLOAT32:
            return super().__call__(bound, operands, compute)
        plain = compute(operands)
        if not isinstance(plain, np.ndarray) or not epsilon(instruction.shape.dtype):
            return plain
        error = np.asarray(super().__call__(bound, operands, compute)) - plain
        return np.asarray(plain + np.where(np.isfinite(error), error, 0) * (FLOAT32 / coarsest))

    def _constant(self, instruction: hlo.Instruction, x: Any) -> Value:
        own, key = epsilon(instruction.shape.dtype), _key(instruction)
        if not own or key in self._trusted:
            return np.asarray(x)
        # A constant has one error, however often it is used.
        seed = random.Random(f"{self._trial // 2}{key}").randrange(2**32)
        signs = np.random.default_rng(seed).choice([-1, 1], x.shape) * (-1) ** self._trial
        is_exact = (x == np.round(x)) & (np.abs(x) <= _SMALL)
        return np.asarray(np.where(is_exact, x, x * (1 + signs * own / 2)))


def narrow_constants(module: Module) -> frozenset[Constant]:
    """Those that are coarser than float32."""
    instructions = hlo.instructions_by_name(module).values()
    return frozenset(
        _key(it)
        for it in instructions
        if it.opcode == "constant" and not it.shape.is_tuple and epsilon(it.shape.dtype) > FLOAT32
    )


def _key(constant: hlo.Instruction) -> Constant:
    return constant.shape.dtype, constant.operation.literal
