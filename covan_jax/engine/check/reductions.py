"""Checks a regrouped reduction by where each element goes, in time that does not grow with it."""

from collections.abc import Sequence
from math import prod

import numpy as np

import hlo
from covan_jax.engine.check.inputs import bits
from covan_jax.engine.check.regions import Operand, Region, Term
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.modes import Modes, Positions, extent, inverse, locate, split

_SAMPLES = 4096
_NEUTRAL = {"add": 0.0, "multiply": 1.0, "maximum": -np.inf, "minimum": np.inf, "or": 0, "and": 1}


def same_reduction(region: Region) -> bool:
    """Whether both sides combine the same elements of one tensor into each result.

    Every step of a chain hands each of its elements to exactly one result. So two chains with one
    combiner agree if they send every element to the same place.
    """
    combiner = next(iter({t.action.combiner for t in region.terms if t.action} - {None}), None)
    if combiner not in _NEUTRAL:
        return False
    chains = [_chain(region.terms, root, combiner) for root in (region.old, region.new)]
    shared = [number for number, _ in chains[0] if number in dict(chains[1])]
    if not shared:
        return False
    size = region.terms[shared[0]].size
    start = (bits(0, np.arange(_SAMPLES)) % np.uint64(size)).astype(np.int64)
    start[:2] = 0, size - 1
    old, new = (_destinations(region.terms, chain, shared[0], start) for chain in chains)
    return bool(np.array_equal(old, new))


def _chain(terms: Sequence[Term], operand: Operand, combiner: str) -> list[Operand]:
    """From a result down, for as long as no element is lost or counted twice."""
    chain = [operand]
    while _regroups(terms, term := terms[operand[0]], combiner) and _passes_on_once(term):
        operand = term.operands[0]
        chain.append(operand)
    return chain


def _passes_on_once(term: Term) -> bool:
    """Devices that hold the same repeat the work, unless a collective adds their tensors up."""
    assert term.action is not None
    (read, *further), exchange = term.operands[0][1], term.action.exchange
    sizes = [prod(size for size, _ in modes) // term.devices for modes in (read, term.modes)]
    given, made = (split(m, (term.devices, n)) for m, n in zip((read, term.modes), sizes))
    if not given or not made or not all(map(_one_to_one, (given[1], made[1], *further))):
        return False
    return extent(given[0]) == extent(made[0]) * (exchange.peers.shape[1] if exchange else 1)


def _one_to_one(modes: Modes) -> bool:
    return extent(modes) == prod(size for size, _ in modes)


def _regroups(terms: Sequence[Term], term: Term, combiner: str) -> bool:
    action = term.action
    if action is None or action.kind is Kind.ARRANGE:
        return action is not None
    if action.exchange:
        sums = action.opcode == "all-reduce" and action.exchange.uniform
        return sums and action.combiner == combiner
    if action.bound is None or len(term.operands) != 2:
        return False
    fill = terms[term.operands[1][0]].action
    if not fill or fill.kind is not Kind.CONSTANT or not fill.bound:
        return False
    neutral = hlo.semantics.constant(fill.bound.instruction.operation).flat[0] == _NEUTRAL[combiner]
    combines = action.opcode == "pad" or action.combiner == combiner
    return bool(neutral and combines and _groups(action) is not None)


def _groups(action: Action) -> list[tuple[int, int, int]] | None:
    """For each dimension of the operand: the padding before it, a group's length, their number."""
    assert action.bound is not None
    attributes, dims = action.bound.instruction.attributes, action.bound.operand_shapes[0].dims
    if action.opcode == "reduce":
        summed = hlo.ints(attributes["dimensions"])
        return [(0, n, 1) if d in summed else (0, 1, n) for d, n in enumerate(dims)]
    if action.opcode == "pad":
        amounts = hlo.padding(attributes["padding"])
        if all(low >= 0 and high >= 0 and not inner for low, high, inner in amounts):
            return [(low, 1, n) for (low, _, _), n in zip(amounts, action.shape.dims)]
    if action.opcode == "reduce-window":
        spans = list(zip(hlo.window(attributes["window"]), dims, action.shape.dims))
        if all(
            (w.stride, w.lhs_dilate, w.rhs_dilate) == (w.size, 1, 1)
            and 0 <= w.low <= w.size * out - n
            for w, n, out in spans
        ):
            return [(w.low, w.size, out) for w, _, out in spans]
    return None


def _destinations(
    terms: Sequence[Term], chain: list[Operand], bottom: int, at: Positions
) -> Positions:
    numbers = [number for number, _ in chain]
    for number, path in reversed(chain[: numbers.index(bottom) + 1]):
        action, devices = terms[number].action, terms[number].devices
        if number != bottom and action:
            if action.bound and not action.exchange:
                groups, dims = _groups(action) or [], action.bound.operand_shapes[0].dims
                at, *coordinates = np.unravel_index(at, (devices, *dims))
                for coordinate, (low, length, count) in zip(coordinates, groups):
                    at = at * count + (coordinate + low) // length
            at = locate(terms[number].modes, at)
        for modes in reversed(path):
            at = locate(inverse(modes), at)
    return at
