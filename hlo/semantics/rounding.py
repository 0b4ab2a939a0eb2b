"""Evaluation that rounds each result to its own type, and can add the noise of a real machine."""

import random
from collections.abc import Sequence
from functools import cache
from math import sqrt
from typing import Any

import numpy as np

from hlo.semantics.comparison import is_inexact, magnitude
from hlo.semantics.elementwise import ELEMENTWISE
from hlo.semantics.interpreter import Bound, Compute
from hlo.semantics.values import Array, Value, epsilon, limits, storage_dtype
from hlo.shapes import Shape

_EXACT = frozenset(
    {"abs", "ceil", "clamp", "compare", "complex", "floor", "imag", "is-finite", "maximum"}
    | {"minimum", "negate", "real", "round-nearest-afz", "round-nearest-even", "select", "sign"}
)
_CORRECTLY_ROUNDED = frozenset(
    {"add", "convert", "fma", "multiply", "reduce-precision", "subtract"}
)
_PRODUCTS = frozenset(
    {"cholesky", "convolution", "custom-call", "dot", "fft", "ragged-dot", "triangular-solve"}
)
_REDUCTIONS = frozenset({"reduce", "reduce-window", "scatter", "select-and-scatter"})
_INEXACT = (ELEMENTWISE - _EXACT) | _PRODUCTS | _REDUCTIONS

_LIBRARY_ERROR = 2  # of a function such as tanh, in epsilons of the type that it is computed in
_NOISE_LENGTH = 1 << 18


class Rounding:
    """A `step` for `run` or `Bound`.

    With a `trial` number, each inexact result also moves by a pseudo-random amount of about its
    rounding error. Trials 2k and 2k + 1 move it in opposite ways, so a comparison that rounding
    could decide is seen to flip. `product_epsilon` is that to which a machine cuts the operands of
    a matrix product. Without `own_range`, results stay in float64, and do not overflow.
    """

    def __init__(
        self, trial: int | None = None, own_range: bool = True, product_epsilon: float = 0
    ) -> None:
        self._random = None if trial is None else random.Random(trial // 2)
        self._sign = -1 if trial and trial % 2 else 1
        self._own_range, self._product_epsilon = own_range, product_epsilon

    def __call__(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        instruction = bound.instruction
        if self._sign < 0 and instruction.attributes.get("direction") in ("EQ", "NE"):
            operands = _tied(operands, bound.operand_shapes[0].dtype)
        if instruction.opcode not in _INEXACT or (
            instruction.opcode in _REDUCTIONS and _only_selects(bound)
        ):
            return compute(operands)
        if self._random is None:
            return self._rounded(compute(operands), instruction.shape, None)
        own = _coarsest(instruction.shape)
        error = own
        if instruction.opcode in _PRODUCTS | _REDUCTIONS:
            summed = _summing_error(bound, own)
            cut = self._product_epsilon if instruction.opcode in _PRODUCTS else 0
            operands = [self._moved(x, summed + cut) for x in operands]
            error += summed
        elif (
            instruction.opcode == "convert" and not 0 < epsilon(bound.operand_shapes[0].dtype) < own
        ):
            error = 0
        elif instruction.opcode not in _CORRECTLY_ROUNDED:
            error += _LIBRARY_ERROR * min(own, epsilon("f32"))
        return self._rounded(compute(operands), instruction.shape, error)

    def _rounded(self, value: Value, shape: Shape, error: float | None) -> Value:
        if isinstance(value, tuple):
            return tuple(self._rounded(x, s, error) for x, s in zip(value, shape.elements))
        if self._own_range and is_inexact(value):
            value = value.astype(storage_dtype(shape.dtype)).astype(value.dtype)
            if self._sign < 0:  # most machines flush subnormal numbers
                value = np.where(np.abs(value) < float(limits(shape.dtype).tiny), 0, value)
        return self._moved(value, error) if error else value

    def _moved(self, value: Value, error: float) -> Value:
        if isinstance(value, tuple) or not is_inexact(value):
            return value
        assert self._random
        start = self._random.randrange(_NOISE_LENGTH)
        noise = _noise()[start : start + min(value.size, _NOISE_LENGTH)]
        factors = noise * (self._sign * error) + 1
        factors = factors if factors.size == value.size else np.resize(factors, value.size)
        return np.asarray(value * factors.reshape(value.shape))


@cache
def _noise() -> Array:
    return np.random.default_rng(0).uniform(-1, 1, 2 * _NOISE_LENGTH)


def _tied(operands: Sequence[Any], dtype: str) -> Sequence[Value]:
    """Noise never makes two numbers equal, but a fused multiply-add can."""
    x, y = operands
    if not epsilon(dtype):
        return operands
    size = magnitude(x)
    reach = 2 * epsilon(dtype) * size + 16 * min(epsilon(dtype), epsilon("f32")) * size.max(
        initial=0
    )
    return np.where(np.abs(x - y) <= reach, y, x), y


def _coarsest(shape: Shape) -> float:
    return max((epsilon(leaf.dtype) for leaf in shape.leaves()), default=0)


def _only_selects(bound: Bound) -> bool:
    """Such as a maximum or an argmax, or a scatter that overwrites."""
    called = bound.computations.values()
    return all(
        instruction.opcode not in _INEXACT - {"and", "convert", "or"}
        for c in called
        for instruction in c.instructions
    )


def _summing_error(bound: Bound, own: float) -> float:
    """Errors in a sum add up like the steps of a random walk."""
    if bound.instruction.opcode in _PRODUCTS:
        accumulator = min(own, epsilon("f32"))
    else:
        called = bound.computations.values()
        accumulator = max(
            _coarsest(instruction.shape) for c in called for instruction in c.instructions
        )
    lengths = (length for shape in bound.operand_shapes for length in shape.dims)
    terms = bound.reads[0] if bound.reads else max(lengths, default=1)
    return accumulator * sqrt(terms) / 4
