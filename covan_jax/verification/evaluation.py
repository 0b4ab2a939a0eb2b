"""Runs a stage as far as it can be run: what depends on an unknown tensor is unknown."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import hlo
from covan_jax.modes import Positions
from covan_jax.verification.library import Library, Playback
from hlo import Instruction, Module, Shape, leaves, opcodes, semantics
from hlo.semantics import Bound, Rounding, Unsupported, Value
from hlo.semantics.comparison import Observation
from hlo.semantics.control import zeros
from hlo.semantics.interpreter import Compute, Interceptor, Program
from hlo.semantics.rounding import compact_dtype
from hlo.semantics.rule import Watch
from hlo.semantics.values import Array

SAMPLED_ELEMENTS = 1024  # of an intermediate tensor. Outputs and kernels are compared in full.
SAMPLED_EXECUTIONS = 8  # of an instruction in a loop

_STRUCTURAL = opcodes.CALLS | opcodes.CONTROL_FLOW | opcodes.TUPLES | {"copy", "opt-barrier"}
# TensorFloat-32 and bfloat16, to which these cut the operands of a float32 product by default.
_PRODUCT_EPSILON = {"cuda": 2.0**-10, "rocm": 2.0**-10, "tpu": 2.0**-7}
_ELEMENTS_PER_STEP = 10_000  # take about as long as starting on an instruction


class _Unknown:
    def __bool__(self) -> bool:
        raise Unsupported("a loop's test depends on what could not be evaluated")


UNKNOWN: Any = _Unknown()
See = Callable[[str, Instruction, Sequence[Value], Value, int], None]
"""Is shown an instruction's id, the instruction, its operands, its value, and its earlier runs."""


@dataclass(frozen=True)
class Inputs:
    arrays: Sequence[Array]
    invented: bool = False  # then an overflow says nothing of the program
    runs_on: str = "cpu"  # the platform whose numbers are compared with the evaluation
    library: Library | None = None  # the real results of calls that cannot be evaluated

    @property
    def product_epsilon(self) -> float:
        return _PRODUCT_EPSILON.get(self.runs_on, 0)

    def rounding(self, trial: int | None) -> Rounding:
        return Rounding(trial, not self.invented, self.product_epsilon)


class Evaluation:
    """One run of a stage, finished when it is made. Nothing is unknown without an obstacle.

    `outputs` has the known outputs by number. What a library call is given counts as an output too,
    by its `LibraryOperand`, since the evaluation goes on from the real result whatever it was.
    `around` stands between each instruction and its rounded meaning.
    """

    def __init__(
        self,
        module: Module,
        inputs: Inputs,
        trial: int | None = None,
        see: See | None = None,
        around: Interceptor | None = None,
    ) -> None:
        self.obstacles: dict[str, None] = {}  # why something is unknown
        self.work = 0.0
        self.executions: Counter[str] = Counter()
        self._rounding, self._around = inputs.rounding(trial), around
        self._library = inputs.library and Playback(inputs.library)

        def watch(
            name: str, instruction: Instruction, operands: Sequence[Value], value: Value
        ) -> None:
            if see:
                see(name, instruction, operands, value, self.executions[name])
            self.executions[name] += 1

        shape = module.entry.root.shape
        try:
            with np.errstate(all="ignore"):
                result = self._run(module, inputs, watch if see else None)
        except Unsupported as error:
            result = self._unknown(shape, str(error))
        outputs = [pair for pair in zip(leaves(result), shape.leaves()) if pair[1].dtype != "token"]
        self.output_types = [leaf.dtype for _, leaf in outputs]
        self.outputs: dict[Hashable, Observation] = {
            k: Observation(x, leaf.dtype) for k, (x, leaf) in enumerate(outputs) if x is not UNKNOWN
        }
        if self._library:
            self.outputs |= self._library.operands

    def _run(self, module: Module, inputs: Inputs, watch: Watch | None) -> Value:
        shapes = [parameter.shape for parameter in module.entry.parameters]
        if [np.shape(x) for x in leaves(tuple(inputs.arrays))] != [
            leaf.dims for shape in shapes for leaf in shape.leaves()
        ]:
            raise Unsupported("its parameters have other shapes than the arguments")
        held_as = semantics.working_dtype if inputs.invented else compact_dtype
        given = leaves(tuple(inputs.arrays))
        arguments = [
            hlo.shaped_like(
                shape, (np.asarray(next(given), held_as(s.dtype)) for s in shape.leaves())
            )
            for shape in shapes
        ]
        result: Value = Program(module.entry, module, self._step).run(arguments, watch)
        return result

    def _step(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        instruction = bound.instruction
        structural = instruction.opcode in _STRUCTURAL
        self.work += 1 if structural else 1 + instruction.shape.size / _ELEMENTS_PER_STEP
        if instruction.opcode == "custom-call" and is_uninitialised(instruction):
            return zeros(instruction.shape)
        if self.obstacles and any(
            x is UNKNOWN for x in leaves(_decisive(instruction.opcode, operands))
        ):
            return self._unknown(instruction.shape, None)
        try:
            if structural:
                value = compute(operands)
            elif self._around:
                value = self._around(bound, operands, partial(self._rounded, bound, compute))
            else:
                value = self._rounded(bound, compute, operands)
        except Unsupported as error:
            return self._unknown(instruction.shape, str(error))
        if isinstance(value, np.ndarray) and value.dtype == object:  # taken out of a tuple
            return self._unknown(instruction.shape, None)
        if isinstance(value, np.ndarray) and value.shape != instruction.shape.dims:
            return self._unknown(
                instruction.shape, f"{instruction.name} does not have the shape that it declares"
            )
        return value

    def _rounded(self, bound: Bound, compute: Compute, operands: Sequence[Value]) -> Value:
        try:
            return self._rounding(bound, operands, compute)
        except Unsupported:
            if bound.instruction.opcode != "custom-call":
                raise
            if not bound.instruction.shape.size:  # such as a print
                return zeros(bound.instruction.shape)
            if self._library and (real := self._library.result(bound, operands)) is not None:
                return real
            raise

    def _unknown(self, shape: Shape, obstacle: str | None) -> Value:
        if obstacle:
            self.obstacles[obstacle] = None
        return tuple(self._unknown(s, None) for s in shape.elements) if shape.is_tuple else UNKNOWN


def _decisive(opcode: str, operands: Sequence[Value]) -> tuple[Value, ...]:
    """The operands without which nothing is known of the result."""
    if opcode == "conditional":
        return tuple(operands[:1])
    return () if opcode in _STRUCTURAL else tuple(operands)


def is_uninitialised(call: Instruction) -> bool:
    return hlo.string(call.attributes.get("custom_call_target", '""')) == "AllocateBuffer"


@cache
def sampled_positions(size: int) -> Positions:
    if size <= SAMPLED_ELEMENTS:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).choice(size, SAMPLED_ELEMENTS, replace=False))


def sample(x: Array) -> Array:
    return np.asarray(x.flat[sampled_positions(x.size)])


def invented_inputs(module: Module) -> Iterator[Inputs]:
    """Ordinary values, positive ones for roots and logarithms, and large ones for bounds."""
    rng = np.random.default_rng(0)

    def invent(shape: Shape, change: Callable[[Array], Array]) -> Any:
        if shape.is_tuple:
            return tuple(invent(element, change) for element in shape.elements)
        if not semantics.epsilon(shape.dtype):
            return rng.integers(2 if shape.dtype == "pred" else 8, size=shape.dims)
        # A product with such a matrix keeps its operand's size, so deep networks do not saturate.
        scale = max(shape.dims[-2], 1) ** -0.5 if len(shape.dims) > 1 else 1
        real, imaginary = (change(rng.normal(0, scale, shape.dims)) for _ in range(2))
        return real + 1j * imaginary if shape.dtype.startswith("c") else real

    for change in np.asarray, np.abs, lambda x: 30 * x:
        yield Inputs(
            [invent(instruction.shape, change) for instruction in module.entry.parameters],
            invented=True,
        )
