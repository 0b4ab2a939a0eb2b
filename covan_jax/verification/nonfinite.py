"""Follows a NaN or an infinity in an output back to the instruction that made it.

Each such element carries its cause forward. One that a mask or an `exp` makes finite loses it, so
only what reaches an output is ever reported.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax.record.record import Record
from covan_jax.terminal import counted
from covan_jax.verification.evaluation import Seen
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


@dataclass(eq=False)
class Cause:
    instruction: hlo.Instruction
    is_nan: bool  # else it made an infinity
    operands: tuple[complex, ...] = ()  # of one element, if it is elementwise
    infinity: "Cause | None" = None  # that the NaN was made from
    id: str = ""  # of the instruction at its call site, once that has been seen

    @property
    def is_constant(self) -> bool:
        return self.instruction.opcode == "constant"

    @property
    def is_argument(self) -> bool:
        return self.instruction.opcode == "parameter"

    @property
    def is_filled_in(self) -> bool:
        """As a failed factorisation or an index out of range does."""
        return self.instruction.opcode == "select"

    def __str__(self) -> str:
        if self.is_argument:
            return f"{'a NaN' if self.is_nan else 'an infinity'} in an argument"
        values = ", ".join(f"{value:.7g}" for value in self.operands)
        return f"{self.instruction.opcode}({values})" if values else self.instruction.opcode


class _Step(NamedTuple):
    instruction: hlo.Instruction
    operands: Sequence[Any]
    compute: Compute


class Tracer:
    """Watches one evaluation. `_marks` has the cause of each element of each living array that is
    not all finite, by the array's `id`, as a position in `causes`."""

    def __init__(self, around: Interceptor | None) -> None:
        self.causes: list[Cause] = []
        self._marks: dict[int, Array] = {}
        self._around = around
        self._named = 0  # how many causes have their ids

    def marks(self, x: Any) -> Array:
        return self._marks.get(id(x), np.array(_FINITE))

    def around(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        value = self._around(bound, operands, compute) if self._around else compute(operands)
        self._mark(_Step(bound.instruction, operands, compute), value)
        return value

    def see(self, seen: Seen) -> None:
        if seen.instruction.opcode == "parameter":
            self._mark(_Step(seen.instruction, (), tuple), seen.value)
        for cause in self.causes[self._named :]:
            cause.id = seen.id
        self._named = len(self.causes)

    def _mark(self, step: _Step, value: Value) -> None:
        for leaf, x in enumerate(leaves(value)):
            is_new = isinstance(x, np.ndarray) and is_inexact(x) and id(x) not in self._marks
            if is_new and not np.isfinite(x).all():
                self._marks[id(x)] = self._attribute(step, x, leaf)
                weakref.finalize(x, self._marks.pop, id(x))

    def _attribute(self, step: _Step, x: Array, leaf: int) -> Array:
        instruction, operands, _ = step
        marks, is_nan, left = np.full(x.shape, _FINITE, np.int32), np.isnan(x), ~np.isfinite(x)

        def made_here(where: Array, nan: bool, infinity: Cause | None = None) -> None:
            if where.any():
                at = np.unravel_index(where.argmax(), x.shape)
                shown = operands if instruction.opcode in ELEMENTWISE else ()
                values = tuple(np.broadcast_to(y, x.shape)[at].item() for y in shown)
                marks[where] = len(self.causes)
                self.causes.append(Cause(instruction, nan, values, infinity))

        for number, reach in self._reaches(step, leaf):
            cause, reached = self.causes[number], left & reach
            marks[reached], left = number, left & ~reached
            if not cause.is_nan:
                made_here(reached & is_nan, True, cause)
            elif cause.is_constant and instruction.opcode not in opcodes.REARRANGING:
                made_here(reached, True)  # a shared constant has no line, and what picks it has
        made_here(left & is_nan, True)
        made_here(left & ~is_nan, False)
        return marks

    def _reaches(self, step: _Step, leaf: int) -> Iterator[tuple[int, Array]]:
        """Each cause in the operands, NaNs first, and the result's elements that it reaches."""
        instruction, operands, compute = step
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
            return np.asarray(np.isnan(list(leaves(compute(changed)))[leaf]))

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
        if causes := _causes(original, 0, trial, None, outputs):
            _add(causes, in_first, result)
            return
        if causes := _causes(original, stages.last, trial, Fusing(fused), outputs):
            _add(causes, in_last, result)
            return
    what = "NaNs" if any(np.isnan(x).any() for x in outputs.values()) else "infinities"
    result.non_finite = f"the output has {what}"
    result.add("non-finite", f"The output has {what}, and no evaluation reproduces them.")


def _causes(
    original: Original,
    stage: int,
    trial: int | None,
    around: Interceptor | None,
    outputs: dict[int, Array],
) -> Counter[Cause]:
    """Of the elements that the evaluation reproduces, with how many each has."""
    tracer, causes = Tracer(around), Counter[Cause]()
    evaluated = original.stages.evaluate(
        stage, original.inputs, trial, tracer.see, tracer.around
    ).outputs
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
    def line(cause: Cause) -> str:
        return str(next(filter(None, map(result.record.line_of, equations_of(cause.id))), cause.id))

    def place(cause: Cause) -> str:
        equations = equations_of(cause.id)
        derived = equations and all(_is_derivative(result.record, e) for e in equations)
        return f"the derivative of {line(cause)}" if derived else line(cause)

    firsts: dict[tuple[str, bool], Cause] = {}  # a loop makes a cause in each iteration
    counts: Counter[Cause] = Counter()
    for cause, count in causes.items():
        if cause.is_nan or not cause.is_constant:  # a mask's infinity is meant
            counts[firsts.setdefault((cause.id, cause.is_nan), cause)] += count
    for cause in sorted(counts, key=lambda c: (not c.is_nan, -counts[c]))[:_MOST_REPORTED]:
        what = "NaNs" if cause.is_nan else "infinities"
        equations = equations_of(cause.id)
        if cause.is_argument:
            source = str(cause)
        elif cause.is_filled_in and equations:
            primitive = result.record.tables.equations[equations[0]].primitive
            source = f"{place(cause)}: {primitive} fills them in"
        else:
            source = f"{place(cause)}: {cause}"
        if (before := cause.infinity) and not before.is_constant:
            elsewhere = not before.is_argument and line(before) != line(cause)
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
