"""Says what is wrong with a tensor, as far as its values show it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.verification.against.arrangement import agree, is_close, reordering
from covan_jax.verification.against.counterparts import (
    Counterparts,
    Match,
    Reading,
    View,
    views,
)
from covan_jax.verification.against.parting import Parting, read_by
from covan_jax.verification.against.tensors import Tensor, Trace, upstream
from covan_jax.verification.against.values import Values
from hlo import opcodes
from hlo.semantics import Bound, Unsupported
from hlo.semantics.values import Array

_LARGEST_FACTOR = 4096  # by which one number is said to be a multiple of another


class Diagnosis(NamedTuple):
    """The tensors to look at on each side, the first one first."""

    message: str
    ours: Sequence[Tensor]
    theirs: Sequence[Tensor]


def diagnose(
    trail: Sequence[Parting], traces: Sequence[Trace], counterparts: Counterparts
) -> Diagnosis:
    """Of the deepest pair that has lines: a constant has none."""
    with_lines = (
        p for p in reversed(trail) if all(list(located(t, [x])) for t, x in zip(traces, p))
    )
    parting = next(with_lines, trail[0])
    for side, (tensor, opposite) in enumerate([parting, parting[::-1]]):
        if found := _unsummed(side, tensor, opposite, traces, counterparts):
            return found if side == 0 else Diagnosis(found.message, found.theirs, found.ours)
    ours, theirs = parting
    name = f"PROGRAM's {_name(traces[0], ours)}"
    if _is_reordered(ours, theirs):
        message = f"{name} is equal to OTHER's, {reordering(ours, theirs)}."
        return Diagnosis(message, _moves(ours), _moves(theirs))
    # A factor that one side alone has makes a tensor that the other has no operation for.
    pairs = [tuple(parting)]
    if _is_extra(traces[0], ours, theirs, counterparts):
        pairs += product([ours], _in_order(counterparts.of(read_by(ours))))
    if _is_extra(traces[1], theirs, ours, counterparts):
        pairs += product(_in_order(counterparts.of(read_by(theirs))), [theirs])
    for a, b in pairs:
        if scaled := _scaled(traces[0], a, b):
            return Diagnosis(f"PROGRAM's {_name(traces[0], a)} is {scaled}.", [a], [b])
    if numbers := _other_number(ours, theirs):
        return Diagnosis(f"{name} takes {numbers}.", [ours], [theirs])
    other = _name(traces[1], theirs)
    return Diagnosis(f"{name} differs from OTHER's {other}.", _moves(ours), _moves(theirs))


def _is_extra(trace: Trace, tensor: Tensor, opposite: Tensor, counterparts: Counterparts) -> bool:
    """Whether the other side has ended, or goes straight on to what this side does next."""
    readers = (it for it in trace.tensors.values() if it.is_recognisable and tensor in read_by(it))
    is_skipped = opposite.instruction.opcode in (it.instruction.opcode for it in readers)
    return counterparts.is_lacking(tensor) and (is_skipped or not counterparts.is_lacking(opposite))


def _in_order(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The latest first."""
    return sorted(tensors, key=lambda tensor: -tensor.order)


def _moves(tensor: Tensor) -> list[Tensor]:
    """It, and whatever else has moved its elements since they were computed."""
    chain = [tensor]
    while not chain[-1].is_recognisable and chain[-1].operands:
        chain.append(chain[-1].operands[0])
    return [tensor, *(it for it in chain[1:-1] if not it.is_border)]


def _unsummed(
    side: int, tensor: Tensor, opposite: Tensor, traces: Sequence[Trace], counterparts: Counterparts
) -> Diagnosis | None:
    """A tensor that reads the terms of a sum over devices, and not as they should be read."""
    trace, (own, other) = traces[side], (traces[side].side.name, traces[1 - side].side.name)
    is_end, name = not counterparts.is_lacking(tensor), _name(trace, tensor)
    for operand in [tensor] if is_end else tensor.operands:
        for source in operand.sources:
            match = counterparts.pending(source, {*opposite.sources, *read_by(opposite)})
            if match is None:
                continue
            terms = f"{own}'s {_name(trace, source)}"
            fact = f"The {_reduction(match.reading)} of {terms} would be {other}'s"
            missing = f"{fact}: a {'psum' if match.reading.divisor == 1 else 'pmean'} is missing"
            if is_end:
                return Diagnosis(f"{missing}.", [source, tensor], [match.tensor])
            if _is_sum(tensor):
                if wrong := _other_axes(trace, tensor, match):
                    return Diagnosis(f"{fact}, but {wrong}.", [tensor, source], [match.tensor])
            elif _is_cured(side, tensor, operand, match.reading, counterparts):
                if any(_is_sum(it) and tensor in read_by(it) for it in trace.tensors.values()):
                    message = f"{fact}, but its {name} comes before the sum, and acts on each term."
                    return Diagnosis(message, [tensor, source], [opposite, match.tensor])
                message = f"{missing} before its {name}."
                return Diagnosis(message, [source, tensor], [match.tensor, opposite])
    return None


def _is_sum(tensor: Tensor) -> bool:
    return tensor.instruction.opcode in opcodes.SUMMING_COLLECTIVES


def _reduction(reading: Reading) -> str:
    assert reading.summed
    if reading.divisor == len(reading.summed.groups[0]):
        return f"mean over {reading.summed}"
    divided = f", divided by {reading.divisor}," if reading.divisor > 1 else ""
    return f"sum over {reading.summed}{divided}"


def _other_axes(trace: Trace, collective: Tensor, match: Match) -> str | None:
    groups = hlo.device_groups(collective.instruction, trace.side.stages.devices)
    for axes in trace.axes:
        if set(map(frozenset, axes.groups)) == set(map(frozenset, groups)):
            name = _name(trace, collective)
            return None if axes == match.reading.summed else f"its {name} is over {axes}"
    return None


def _is_cured(
    side: int, tensor: Tensor, operand: Tensor, reading: Reading, counterparts: Counterparts
) -> bool:
    """Whether it would have a counterpart, were the terms summed before it reads them."""
    bound, totals = tensor.bound, reading.of(operand.held)
    assert bound
    alone = Bound(bound.instruction, bound.operand_shapes, bound.computations)
    results = []
    try:
        for device in tensor.held.keys() & totals.keys():
            xs = [totals[device] if x is operand else x.held[device] for x in tensor.operands]
            results.append(list(hlo.leaves(alone.compute(xs)))[tensor.key[2]])
    except (Unsupported, KeyError):  # a collective, or an operand from another device's branch
        return False
    relative, absolute = View(operand, reading).values.tolerance
    tolerance = relative + tensor.tolerance[0], absolute + tensor.tolerance[1]
    return counterparts.equal_to(side, Values(results, tolerance)) is not None


def _values(tensor: Tensor) -> Values:
    return View(tensor, Reading()).values


def _is_reordered(ours: Tensor, theirs: Tensor) -> bool:
    own = _values(ours)
    return own.sorted.size > 2 and own.equals(_values(theirs)) and agree(ours, theirs) is False


def _other_number(ours: Tensor, theirs: Tensor) -> str | None:
    if ours.instruction.opcode != theirs.instruction.opcode:
        return None
    a, b = ([x.pieces[0].flat[0] for x in t.operands if x.is_fill] for t in (ours, theirs))
    if len(a) == len(b) == 1 and a != b and np.isrealobj([a, b]):
        return f"{a[0]:.7g} where OTHER's takes {b[0]:.7g}"
    return None


def _scaled(trace: Trace, ours: Tensor, theirs: Tensor) -> str | None:
    other = _values(theirs)
    for view in views(trace, ours):
        if view.reading.divisor == 1 and (factor := _factor(view.values, other)):
            summed = f", once it is summed over {view.reading.summed}"
            return f"{times(factor)} OTHER's{summed if view.reading.summed else ''}"
    return None


def _factor(ours: Values, theirs: Values) -> float | None:
    if not (ours.sorted.any() and theirs.sorted.any()):
        return None
    size = np.abs(ours.sorted).max() / np.abs(theirs.sorted).max()
    reach = 2 * (ours.tolerance[0] + theirs.tolerance[0])
    if abs(size - 1) <= reach and ours.equals(theirs):
        return None
    if np.count_nonzero(theirs.sorted) < 3 and not is_round(size, reach):
        return None
    for factor in size, -size:
        if Values([ours.sorted / factor], (reach, ours.tolerance[1] / size)).equals(theirs):
            return float(factor)
    return None


def is_round(factor: float, reach: float) -> bool:
    """Whether it is a whole number, or one over a whole number."""
    large = max(abs(factor), 1 / abs(factor))
    return large <= _LARGEST_FACTOR and abs(large - round(large)) <= min(reach * large, 1e-3)


def times(factor: float) -> str:
    if abs(factor) < 0.9 and is_round(factor, 1e-4):
        return f"{'-' if factor < 0 else ''}1/{round(1 / abs(factor))} of"
    return f"{factor:.6g} times"


def located(trace: Trace, tensors: Sequence[Tensor]) -> Iterator[int]:
    """Their equations. For one without a line, that of the last tensor before it that has one."""

    def has_line(tensor: Tensor) -> bool:
        equation = trace.equation(tensor)
        return equation is not None and trace.side.record.line_of(equation) is not None

    for tensor in tensors:
        before = upstream([tensor], lambda tensor: not has_line(tensor))
        for found in list(filter(has_line, before))[-1:]:
            equation = trace.equation(found)
            assert equation is not None
            yield equation


def _name(trace: Trace, tensor: Tensor) -> str:
    equation = trace.equation(tensor)
    if tensor.bound is None:
        return "argument"
    if tensor.instruction.opcode == "constant" or equation is None:
        return "constant" if tensor.is_literal else f"`{tensor.instruction.opcode}`"
    row = trace.side.record.tables.equations[equation]
    name = f"`{row.primitive.removesuffix('_invariant')}`"
    return f"{name} in the backward pass" if row.direction == "backward" else name


def multiple(found: Array, expected: Array, reach: float) -> str | None:
    """Such as "8 times", if the one array is a multiple of the other."""
    if found.dtype.kind != "f" or not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return None
    if not (found.any() and expected.any()):
        return None
    largest = np.abs(expected).argmax()
    factor = float(found.flat[largest] / expected.flat[largest])
    if not factor or abs(factor - 1) <= reach:
        return None
    if np.unique(expected).size < 3 and not is_round(factor, reach):
        return None
    tolerance = 0, reach * float(np.abs(found).max())
    return times(factor) if is_close(found, factor * expected, tolerance) else None
