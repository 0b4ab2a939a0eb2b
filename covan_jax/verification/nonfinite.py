"""Follows a NaN or an infinity in an output back to the instruction that made it.

Each such element carries its cause forward. One that a mask or an `exp` makes finite loses it, so
only what reaches an output is ever reported.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import hlo
from covan_jax.record.record import Record
from covan_jax.terminal import counted
from covan_jax.verification.evaluation import Evaluation, Inputs
from covan_jax.verification.fused import Fusing, MultiplyAdd
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Verification
from hlo import leaves, opcodes
from hlo.semantics import ELEMENTWISE, Bound, Value
from hlo.semantics.comparison import is_inexact
from hlo.semantics.interpreter import Compute, Interceptor
from hlo.semantics.values import Array

_FINITE = -1
_MOST_CAUSES = 8  # that are told apart in the operands of one instruction
_MOST_REPORTED = 3
_TRIALS = None, 0, 1, 2, 3  # rounding may decide whether a NaN is made
_OPAQUE = frozenset({"custom-call", "sort", "topk"})  # a NaN in an operand moves other elements


@dataclass(frozen=True)
class Cause:
    id: str
    instruction: hlo.Instruction
    is_nan: bool  # else it made an infinity
    operands: tuple[complex, ...] = ()  # of one element, if it is elementwise
    infinity: "Cause | None" = None  # that the NaN was made from

    @property
    def is_constant(self) -> bool:
        return self.instruction.opcode == "constant"

    @property
    def is_argument(self) -> bool:
        return self.instruction.opcode == "parameter"

    def __str__(self) -> str:
        if self.is_argument:
            return f"{'a NaN' if self.is_nan else 'an infinity'} in an argument"
        values = ", ".join(f"{value:.7g}" for value in self.operands)
        return f"{self.instruction.opcode}({values})" if values else self.instruction.opcode


class Tracer:
    """Watches one evaluation. `_marks` has the cause of each element of each living array that is
    not all finite, by the array's `id`, as a position in `causes`."""

    def __init__(self, around: Interceptor | None) -> None:
        self.causes: list[Cause] = []
        self._marks: dict[int, Array] = {}
        self._around = around
        self._compute: Compute  # of the instruction that ran last

    def marks(self, x: Any) -> Array:
        return self._marks.get(id(x), np.array(_FINITE))

    def around(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        value = self._around(bound, operands, compute) if self._around else compute(operands)
        self._compute = compute
        return value

    def see(
        self, name: str, instruction: hlo.Instruction, operands: Sequence[Value], x: Value, _: int
    ) -> None:
        if instruction.opcode in opcodes.TUPLES | opcodes.NESTING:
            return
        for leaf, y in enumerate(leaves(x)):
            is_new = isinstance(y, np.ndarray) and is_inexact(y) and id(y) not in self._marks
            if is_new and not np.isfinite(y).all():
                self._marks[id(y)] = self._attribute(name, instruction, operands, y, leaf)
                weakref.finalize(y, self._marks.pop, id(y))

    def _attribute(
        self, name: str, instruction: hlo.Instruction, operands: Sequence[Any], x: Array, leaf: int
    ) -> Array:
        marks, is_nan, left = np.full(x.shape, _FINITE, np.int32), np.isnan(x), ~np.isfinite(x)

        def made_here(where: Array, nan: bool, infinity: Cause | None = None) -> None:
            if where.any():
                at = np.unravel_index(where.argmax(), x.shape)
                shown = operands if instruction.opcode in ELEMENTWISE else ()
                values = tuple(np.broadcast_to(y, x.shape)[at].item() for y in shown)
                marks[where] = len(self.causes)
                self.causes.append(Cause(name, instruction, nan, values, infinity))

        for number, reach in self._reaches(instruction, operands, leaf):
            cause, reached = self.causes[number], left & reach
            marks[reached], left = number, left & ~reached
            if not cause.is_nan:
                made_here(reached & is_nan, True, cause)
            elif cause.is_constant and instruction.opcode not in opcodes.REARRANGING:
                made_here(reached, True)  # a shared constant has no line, and what picks it has
        made_here(left & is_nan, True)
        made_here(left & ~is_nan, False)
        return marks

    def _reaches(
        self, instruction: hlo.Instruction, operands: Sequence[Any], leaf: int
    ) -> Iterator[tuple[int, Array]]:
        """Each cause in the operands, NaNs first, and the result's elements that it reaches."""
        present = {int(n) for x in leaves(tuple(operands)) for n in np.unique(self.marks(x))}
        numbers = sorted(
            present - {_FINITE},
            key=lambda n: (not self.causes[n].is_nan, self.causes[n].is_constant, n),
        )

        def nans_from(number: int | None) -> Array:
            """With a NaN for that cause, and an ordinary number for every other."""
            changed = list(operands)
            for k, x in enumerate(operands):
                if id(x) in self._marks:
                    marks = self.marks(x)
                    changed[k] = np.where(marks == number, np.nan, np.where(marks == _FINITE, x, 1))
            return np.asarray(np.isnan(list(leaves(self._compute(changed)))[leaf]))

        if numbers and instruction.opcode not in _OPAQUE:
            own = nans_from(None)
            yield from ((number, nans_from(number) & ~own) for number in numbers[:_MOST_CAUSES])
            numbers = numbers[_MOST_CAUSES:]
        if numbers:
            yield numbers[0], np.array(True)


def report(
    original: Original,
    outputs: dict[int, Array],
    fused: Sequence[MultiplyAdd],
    result: Verification,
) -> None:
    """Add a finding for each cause of a NaN or an infinity in the compiled program's `outputs`."""
    record, stages = result.record, original.stages
    if not outputs:
        return

    def in_first(name: str) -> tuple[int, ...]:
        origins = (origin for origin in record.tables.origins if origin.id == name)
        return tuple(origin.equation for origin in origins if origin.equation is not None)

    def in_last(name: str) -> tuple[int, ...]:
        number = record.instruction_numbers.get(name)
        return () if number is None else record.tables.instructions[number].equations

    for trial in _TRIALS:
        if causes := _causes(stages.first, original.inputs, trial, None, outputs):
            _add(causes, in_first, result)
            return
        last = stages.module(stages.last)
        if causes := _causes(last, original.inputs, trial, Fusing(fused), outputs):
            _add(causes, in_last, result)
            return
    what = "NaNs" if any(np.isnan(x).any() for x in outputs.values()) else "infinities"
    result.non_finite = f"the output has {what}"
    result.add("non-finite", f"The output has {what}, and no evaluation reproduces them.")


def _causes(
    module: hlo.Module,
    inputs: Inputs,
    trial: int | None,
    around: Interceptor | None,
    outputs: dict[int, Array],
) -> Counter[Cause]:
    """Of the elements that the evaluation reproduces, with how many each has."""
    tracer, causes = Tracer(around), Counter[Cause]()
    evaluated = Evaluation(module, inputs, trial, tracer.see, tracer.around).outputs
    for k in outputs.keys() & evaluated.keys():
        x, real = evaluated[k].values, outputs[k]
        alike = (np.isnan(x) & np.isnan(real)) | (np.isinf(x) & np.isinf(real))
        marks = np.broadcast_to(tracer.marks(x), x.shape)[alike]
        for number, count in zip(*np.unique(marks[marks != _FINITE], return_counts=True)):
            causes[tracer.causes[number]] += int(count)
    return causes


def _add(
    causes: Counter[Cause], equations_of: Callable[[str], tuple[int, ...]], result: Verification
) -> None:
    def place(cause: Cause) -> str:
        equations = equations_of(cause.id)
        line = next(filter(None, map(result.record.line_of, equations)), cause.id)
        derived = equations and all(_is_derivative(result.record, e) for e in equations)
        return f"the derivative of {line}" if derived else str(line)

    firsts: dict[tuple[str, bool], Cause] = {}  # a loop makes a cause in each iteration
    counts: Counter[Cause] = Counter()
    for cause, count in causes.items():
        if cause.is_nan or not cause.is_constant:  # a mask's infinity is meant
            counts[firsts.setdefault((cause.id, cause.is_nan), cause)] += count
    for cause in sorted(counts, key=lambda c: (not c.is_nan, -counts[c]))[:_MOST_REPORTED]:
        what = "NaNs" if cause.is_nan else "infinities"
        source = str(cause) if cause.is_argument else f"{place(cause)}: {cause}"
        equations = equations_of(cause.id)
        if (before := cause.infinity) and not before.is_constant:
            elsewhere = not before.is_argument and place(before) != place(cause)
            source += f", after {before}" + (f" in {place(before)}" if elsewhere else "")
            equations += equations_of(before.id)
        result.non_finite = result.non_finite or f"the output has {what}, from {source}"
        message = f"The output has {what} in {counted(counts[cause], 'element')}, from {source}."
        result.add("non-finite", message, equations)


def _is_derivative(record: Record, number: int) -> bool:
    """JAX computes a part of a derivative in the forward pass, for its backward half to read."""
    equations = record.tables.equations
    own = equations[number]
    readers = [equation for equation in equations if number in equation.inputs]
    is_residual = bool(readers) and all(
        reader.direction == "backward" and reader.frame == own.frame for reader in readers
    )
    return own.direction == "backward" or is_residual
