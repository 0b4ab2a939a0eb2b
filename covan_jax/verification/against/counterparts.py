"""Which tensors of two programs hold the same values.

Tensors are compared as sets of numbers. So neither a transposition nor a sharding, nor a scan in
place of a loop in Python, hides a counterpart. The order of the elements is looked at later.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from covan_jax.verification.against.tensors import Axes, Tensor, Trace, elements
from covan_jax.verification.against.values import Values
from hlo import opcodes
from hlo.semantics.values import Array

_FEWEST_IN_A_PART = 3  # distinct values, since a large tensor has any one of them by chance
_LOOSEST = 0.05  # a tensor whose error is larger is like any other


class Reading(NamedTuple):
    """A way to take what the devices hold."""

    summed: Axes | None = None
    divisor: int = 1

    @property
    def is_plain(self) -> bool:
        return self.summed is None and self.divisor == 1

    def of(self, held: dict[int, Array]) -> dict[int, Array]:
        """What each device would then hold."""
        if self.summed:
            groups = [group for group in self.summed.groups if set(group) <= set(held)]
            totals = [np.asarray(sum(held[device] for device in group)) for group in groups]
            held = {device: x for group, x in zip(groups, totals) for device in group}
        if self.divisor == 1:
            return held
        divided = {id(x): np.asarray(x / self.divisor) for x in held.values()}
        return {device: divided[id(x)] for device, x in held.items()}


@dataclass(eq=False)
class View:
    """A tensor under one reading."""

    tensor: Tensor
    reading: Reading
    undivided: "View | None" = None  # which saves sorting again

    @cached_property
    def values(self) -> Values:
        relative, absolute = self.tensor.tolerance
        if self.undivided:
            return self.undivided.values.divided(self.reading.divisor)
        if self.reading.summed:  # the terms can be larger than their sum
            largest = max(np.abs(elements(x)).max(initial=0) for x in self.tensor.pieces)
            absolute += relative * largest if np.isfinite(largest) else 0
        return Values(self.reading.of(self.tensor.held).values(), (relative, absolute))

    @cached_property
    def opcode(self) -> str:
        """A `psum` finishes the operation before it."""
        tensor = self.tensor
        while tensor.instruction.opcode in opcodes.SUMMING_COLLECTIVES and tensor.operands:
            tensor = tensor.operands[0]
        return tensor.instruction.opcode


class Match(NamedTuple):
    """A counterpart of a tensor."""

    tensor: Tensor
    reading: Reading  # of the tensor whose counterpart this is
    is_plain: bool  # on both sides


def views(trace: Trace, tensor: Tensor) -> Iterator[View]:
    """As it is. Where devices differ, also as terms of a sum or a mean, or as a local gradient."""
    yield (plain := View(tensor, Reading()))
    if len(tensor.pieces) == 1 or tensor.pieces[0].dtype == bool:
        return
    equation, equations = trace.equation(tensor), trace.side.record.tables.equations
    is_gradient = equation is not None and equations[equation].direction == "backward"
    varying = [axes for axes in trace.axes if _varies(tensor, axes)]
    names = {axes.names[0] for axes in varying if len(axes.names) == 1}
    varying = [axes for axes in varying if names.issuperset(axes.names)]
    # The gradient of a mean over one device's examples is too large until its `pmean`.
    divisors = {len(axes.groups[0]) for axes in varying} if is_gradient else set()
    for divisor in sorted(divisors):
        yield View(tensor, Reading(None, divisor), plain)
    for axes in varying:
        yield (total := View(tensor, Reading(axes)))
        for divisor in sorted({len(axes.groups[0]), *divisors}):
            yield View(tensor, Reading(axes, divisor), total)


def _varies(tensor: Tensor, axes: Axes) -> bool:
    held = tensor.held
    return any(
        held[device] is not held[first] and not np.array_equal(held[device], held[first])
        for first, *rest in axes.groups
        for device in rest
        if first in held and device in held
    )


class Counterparts:
    """Between two traces. Only a recognisable tensor has any."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.matches: defaultdict[Tensor, list[Match]] = defaultdict(list)
        ours, theirs = (
            [
                view
                for tensor in trace.tensors.values()
                if _can_match(tensor)
                for view in views(trace, tensor)
            ]
            for trace in traces
        )
        pairs = set(_within(ours, theirs)) | {(a, b) for b, a in _within(theirs, ours)}
        for a, b in sorted(pairs, key=lambda pair: [_rank(view) for view in pair]):
            is_plain = a.reading.is_plain and b.reading.is_plain
            self.matches[a.tensor].append(Match(b.tensor, a.reading, is_plain))
            self.matches[b.tensor].append(Match(a.tensor, b.reading, is_plain))
        self._others = [_Extremes(theirs), _Extremes(ours)]

    def of(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        return {match.tensor for tensor in tensors for match in self.matches.get(tensor, ())}

    def is_lacking(self, tensor: Tensor) -> bool:
        return _can_match(tensor) and not self.matches.get(tensor)

    def pending(self, tensor: Tensor, totals: Collection[Tensor] = ()) -> Match | None:
        """What it is a term of, over devices: one of `totals`, or all that it is known as."""
        matches = self.matches.get(tensor, [])
        summed = [match for match in matches if match.reading.summed]
        wanted = [match for match in summed if match.tensor in totals]
        if any(match.reading.is_plain and match.tensor in totals for match in matches):
            return None
        if not wanted and len(summed) < len(matches):
            return None
        return min(wanted or summed, key=lambda match: match.reading.divisor, default=None)

    def equal_to(self, side: int, values: Values) -> Tensor | None:
        """A tensor of the other side, for values that this side might have had."""
        found = (v for v in self._others[side].candidates(values) if values.equals(v.values))
        return next((view.tensor for view in found), None)


def _can_match(tensor: Tensor) -> bool:
    return tensor.is_recognisable and tensor.tolerance[0] < _LOOSEST


def _rank(view: View) -> tuple[int, int, int]:
    summed = view.reading.summed
    return view.tensor.order, len(summed.names) if summed else 0, view.reading.divisor


class _Extremes:
    """The least and the greatest element of many views, which rule out nearly all at once."""

    def __init__(self, every: Sequence[View]) -> None:
        self._views = [view for view in every if view.values.sorted.size]
        rows = [(*view.values.sorted[[0, -1]], *view.values.tolerance) for view in self._views]
        self._columns = np.array(rows).reshape(-1, 4).T
        self._opcodes = np.array([view.opcode for view in self._views], str)

    def candidates(self, large: Values, opcode: str = "") -> list[View]:
        """Those that may be equal to it, and those of an opcode that may be parts of it."""
        if not large.sorted.size:
            return []
        least, greatest, *tolerance = self._columns
        ends = (
            Values([large.sorted[:1]], large.tolerance),
            Values([large.sorted[-1:]], large.tolerance),
        )
        left = ends[0].near(least, *tolerance) & ends[1].near(greatest, *tolerance)
        alike = np.flatnonzero(self._opcodes == opcode)
        least, greatest, *tolerance = self._columns[:, alike]
        left[alike] = large.near(least, *tolerance) & large.near(greatest, *tolerance)
        return [self._views[k] for k in np.flatnonzero(left)]


def _within(smalls: Sequence[View], larges: Sequence[View]) -> Iterator[tuple[View, View]]:
    """Equal sets, or a part and a whole that one operation made: a batch, or a fused product."""
    extremes = _Extremes(smalls)
    for large in (view for view in larges if view.reading.is_plain):
        for small in extremes.candidates(large.values, large.opcode):
            is_part = small.opcode == large.opcode and small.values.sorted.size >= _FEWEST_IN_A_PART
            if (is_part and large.values.has_part(small.values)) or large.values.equals(
                small.values
            ):
                yield small, large
