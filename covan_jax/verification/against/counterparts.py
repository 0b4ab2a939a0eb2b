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


class Values:
    """A set of numbers, each known to within a relative and an absolute tolerance."""

    def __init__(self, arrays: Iterable[Array], tolerance: tuple[float, float] = (0, 0)) -> None:
        flat = [elements(x) for x in {id(x): x for x in arrays}.values()]
        every = np.unique(np.concatenate([np.zeros(0), *flat]))
        self.sorted, self.tolerance = every[np.isfinite(every)], tolerance
        self.specials = {str(x) for x in every[~np.isfinite(every)]}

    def near(self, x: Array, relative: float | Array, absolute: float | Array) -> Array:
        """Which of some numbers, with their own tolerance, are among these."""
        if not self.sorted.size:
            return np.zeros(x.shape, bool)
        reach = (relative + self.tolerance[0]) * np.abs(x) + absolute + self.tolerance[1]
        place = np.searchsorted(self.sorted, x - reach).clip(max=self.sorted.size - 1)
        return np.asarray(np.abs(self.sorted[place] - x) <= reach * (1 + 1e-9))

    def __contains__(self, other: "Values") -> bool:
        if not other.specials <= self.specials:
            return False
        some = other.sorted[:: other.sorted.size // 16 + 1]
        return all(self.near(x, *other.tolerance).all() for x in (some, other.sorted))

    def equals(self, other: "Values") -> bool:
        return other in self and self in other


@dataclass(eq=False)
class View:
    """A tensor under one reading."""

    tensor: Tensor
    reading: Reading

    @cached_property
    def values(self) -> Values:
        relative, absolute = self.tensor.tolerance
        if self.reading.summed:  # the terms can be larger than their sum
            largest = max(np.abs(elements(x)).max(initial=0) for x in self.tensor.pieces)
            absolute += relative * largest if np.isfinite(largest) else 0
        return Values(self.reading.of(self.tensor.held).values(), (relative, absolute))

    @property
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
    yield View(tensor, Reading())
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
        yield View(tensor, Reading(None, divisor))
    for axes in varying:
        for divisor in sorted({1, len(axes.groups[0]), *divisors}):
            yield View(tensor, Reading(axes, divisor))


def _varies(tensor: Tensor, axes: Axes) -> bool:
    held = tensor.held
    return any(
        held[device] is not held[first] and not np.array_equal(held[device], held[first])
        for first, *rest in axes.groups
        for device in rest
        if first in held and device in held
    )


class Counterparts:
    """Among some tensors of each of two traces. Only a recognisable tensor has any."""

    def __init__(self, traces: Sequence[Trace], tensors: Sequence[Sequence[Tensor]]) -> None:
        self.matches: defaultdict[Tensor, list[Match]] = defaultdict(list)
        ours, theirs = (
            [view for tensor in own if _can_match(tensor) for view in views(trace, tensor)]
            for trace, own in zip(traces, tensors)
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
        found = (v for v in self._others[side].inside(values) if values.equals(v.values))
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

    def inside(self, large: Values) -> list[View]:
        least, greatest, relative, absolute = self._columns
        left = np.flatnonzero(large.near(greatest, relative, absolute))
        left = left[large.near(least[left], relative[left], absolute[left])]
        return [self._views[k] for k in left]


def _within(smalls: Sequence[View], larges: Sequence[View]) -> Iterator[tuple[View, View]]:
    """Equal sets, or a part and a whole that one operation made: a batch, or a fused product."""
    extremes = _Extremes(smalls)
    for large in larges:
        for small in extremes.inside(large.values):
            if not (small.reading.is_plain or large.reading.is_plain):
                continue
            is_part = small.opcode == large.opcode and small.values.sorted.size >= _FEWEST_IN_A_PART
            if (is_part or large.values in small.values) and small.values in large.values:
                yield small, large
