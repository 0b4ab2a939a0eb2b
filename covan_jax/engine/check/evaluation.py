"""Evaluates some elements of a region: small tensors whole, large ones only where they are read."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np

from covan_jax.engine.check.inputs import Array, Trial, bits, draw
from covan_jax.engine.check.regions import Operand, Region, Term
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.axes import SUMMED
from covan_jax.modes import Modes, Positions, inverse, locate
from hlo import Shape, leaves, semantics, shaped_like

MAX_COST = 8_000_000  # in elements, for one trial
_MAX_CALLS = 64  # a term that is read more often than this is computed whole
_MAX_LAZY_DEPTH = 30  # each takes about ten frames of the stack
_HITS_PER_PIECE = 12
_LARGEST_TABLE = 1 << 18  # a constant or an iota up to this size is looked at whole
_PIECEWISE = frozenset({"concatenate", "dynamic-update-slice", "pad"})


class Plan(NamedTuple):
    whole: frozenset[int]  # the terms to compute whole
    cost: float  # in elements
    coverage: float  # below 1 if the samples could miss a piece of some term


def plan(region: Region, samples: int) -> Plan:
    count = len(region.terms)
    demand, calls, depth = [0.0] * count, [0] * count, [0] * count
    for root, _ in (region.old, region.new):
        demand[root], calls[root] = demand[root] + samples, calls[root] + 1
    whole, cost, coverage = set(), 0.0, float("inf")
    for number in reversed(range(count)):
        action, operands, _, size, *_ = region.terms[number]
        reads = _reads(action)
        crowded = calls[number] > _MAX_CALLS or depth[number] > _MAX_LAZY_DEPTH
        if reads is None or demand[number] >= size or (action and crowded):
            whole.add(number)
            calls[number], depth[number] = 1, 0
            cost += _whole_cost(action) if action and action.shape.size <= 4 * size else 0
            demand[number] = size
        elif action:
            coverage = min(coverage, demand[number] / _needed(action, size))
        cost += demand[number]
        sizes = [shape.size for shape in _operand_shapes(action)]
        for k, (operand, _) in enumerate(operands):
            if number in whole and _computed(action, size):
                demand[operand] += sizes[k]
                cost += sizes[k]
            else:
                demand[operand] += demand[number] * (reads[k] if reads else 1)
                cost += demand[number] * (reads[k] if reads else 1) / 4
            calls[operand] += calls[number]
            depth[operand] = max(depth[operand], depth[number] + 1)
    return Plan(frozenset(whole), cost, coverage)


def _reads(action: Action | None) -> Sequence[int] | None:
    return action.bound.reads if action and action.bound else ()


def _computed(action: Action | None, size: int) -> bool:
    """Whether to run it on whole operands. Not where broadcasts make those far larger than it."""
    if action is None or action.bound is None:
        return False
    return action.bound.reads is None or action.shape.size <= 4 * size


def _operand_shapes(action: Action | None) -> list[Shape]:
    shapes = action.bound.operand_shapes if action and action.bound else ()
    return [leaf for shape in shapes for leaf in shape.leaves()]


def _whole_cost(action: Action) -> float:
    size = action.shape.size
    if action.opcode in ("dot", "convolution", "reduce-window"):
        matrix_speed = 30 if any(axis.role == SUMMED for axis in action.axes or ()) else 2
        return size * max(_reads(action) or [1]) / matrix_speed
    return size * (300 if action.opcode in ("sort", "while", "select-and-scatter") else 1)


def _needed(action: Action, size: int) -> float:
    """How many random elements it takes to see every piece of a tensor."""
    if action.kind is Kind.CONSTANT or action.opcode == "iota":
        return min(size, _LARGEST_TABLE)
    if action.opcode not in _PIECEWISE:
        return 1
    pieces = [shape.size for shape in _operand_shapes(action) if shape.dims and shape.size]
    if action.opcode == "pad":
        pieces.append(action.shape.size - pieces[0] if pieces else 0)
    return (
        _HITS_PER_PIECE * action.shape.size / min(n for n in [*pieces, action.shape.size] if n > 0)
    )


class Evaluation:
    """One trial. With `nudge`, the literals that XLA may have rounded are off by that much."""

    def __init__(self, region: Region, whole: frozenset[int], trial: Trial, nudge: int = 0) -> None:
        self.terms, self.trial, self.nudge = region.terms, trial, nudge
        self.arrays: dict[int, Array] = {}
        for number in sorted(whole):
            self.arrays[number] = self._elements(number, np.arange(self.terms[number].size), True)

    def read(self, operand: Operand, positions: Positions) -> Array:
        number, path = operand
        for modes in path:
            positions = locate(modes, positions)
        if number in self.arrays:
            return self.arrays[number][positions]
        return self._elements(number, positions, False)

    def _elements(self, number: int, positions: Positions, whole: bool) -> Array:
        term = self.terms[number]
        if term.action is None:
            values, rounding = draw(self.trial, number, term.dtype, positions), 1e-13
        else:
            at = locate(inverse(term.modes), positions)
            values, rounding = self._apply(term, term.action, at, whole), term.rounding
            if term.dtype[0] == "f":  # a narrow float rounds what it is given
                values = semantics.convert(values, term.dtype)
        if self.nudge and rounding and values.dtype.kind in "fc":
            # Inputs that are equal stay equal, so that a tie is still a tie.
            at = positions if term.action else np.zeros_like(positions)
            seed = 7919 * ((self.nudge + 1) // 2) + (number if term.action else 0)
            up = (bits(seed, at) & np.uint64(1)) == self.nudge % 2
            if term.action or not self.trial.ties:
                values = values * np.where(up, 1 + rounding, 1 - rounding)
        return values

    def _apply(self, term: Term, action: Action, at: Positions, whole: bool) -> Array:
        def read(k: int, positions: Positions) -> Array:
            return self.read(term.operands[k], positions)

        if action.kind is Kind.ARRANGE:
            return read(0, at)
        if action.kind is Kind.INDUCTION:
            start, (_, step) = read(0, at), cast(tuple[str, int], action.name)
            return np.asarray(start + read(1, at).astype(start.dtype) * start.dtype.type(step))
        if action.kind is Kind.BRANCH:
            return read(
                1 + _branch_taken(read(0, np.zeros(1, np.int64)), len(term.operands) - 1), at
            )
        if action.bound is None or not action.shape.size:
            return np.zeros(at.shape, semantics.working_dtype(term.dtype))
        if not (whole and _computed(action, term.size)):
            return action.bound.sample(at, read)
        arrays = (
            read(k, np.arange(prod(shape.dims))).reshape(shape.dims)
            for k, shape in enumerate(_operand_shapes(action))
        )
        value = action.bound.compute([shaped_like(s, arrays) for s in action.bound.operand_shapes])
        return np.asarray(list(leaves(value))[action.result or 0].reshape(-1)[at])


def _branch_taken(selector: Array, branches: int) -> int:
    if selector.dtype == bool:
        return int(not selector[0])
    return int(selector[0]) if 0 <= selector[0] < branches else branches - 1


def viewed(region: Region, old: Modes, new: Modes) -> Region:
    """The region with a view on each of its two results."""
    return region._replace(
        old=(region.old[0], (old, *region.old[1])), new=(region.new[0], (new, *region.new[1]))
    )
