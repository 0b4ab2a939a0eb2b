"""Finds the tensors at which two programs part, on the way to outputs that differ.

A correct refactoring has tensors without a counterpart too, but its values meet the other's again.
So the search goes back from the outputs, and stops at whatever has a counterpart.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from covan_jax.verification.against.arrangement import agree
from covan_jax.verification.against.counterparts import Counterparts
from covan_jax.verification.against.tensors import Tensor, upstream
from hlo.semantics.library import is_annotation

_PLACEMENT = {"sharding", "frontend_attributes", "dynamic_slice_sizes", "slice_sizes"}


class Parting(NamedTuple):
    ours: Tensor
    theirs: Tensor


def find(ends: Sequence[Parting], counterparts: Counterparts) -> list[Parting]:
    """`ends` are the outputs that differ. Each pair that it gives is an operand of the last."""
    # A loss has fewer tensors to suspect than its gradients have.
    end = min(ends, key=lambda end: end.ours.depth)
    ours, theirs = (_Region([tensor], counterparts) for tensor in end)
    if ours.first:
        start = Parting(ours.first, theirs.facing(ours.first) or end.theirs)
    elif theirs.first:
        start = Parting(ours.facing(theirs.first) or end.ours, theirs.first)
    else:
        start = end
    trail = [start]
    while deeper := next(_disagreeing_operands(trail[-1], counterparts), None):
        trail.append(deeper)
    return trail


def facing(tensor: Tensor, others: Sequence[Tensor], counterparts: Counterparts) -> Tensor | None:
    """The other side's counterpart of a tensor, or else what has its place before `others`."""
    matches = counterparts.matches.get(tensor)
    return matches[0].tensor if matches else _Region(others, counterparts).facing(tensor)


class _Region:
    """What lies between some outputs and the last tensors that have counterparts.

    `frontier` has those without one though all their operands have, the likeliest culprit first.
    """

    def __init__(self, ends: Sequence[Tensor], counterparts: Counterparts) -> None:
        self._counterparts = counterparts

        def is_open(tensor: Tensor) -> bool:
            return not counterparts.matches.get(tensor)

        self.lacking = list(filter(counterparts.is_lacking, upstream(ends, is_open)))
        # An argument of one side alone is a part of that program, as a constant is.
        self.lacking = [tensor for tensor in self.lacking if tensor.bound]
        lacking = set(self.lacking)
        matched = [tensor for tensor in upstream(ends, lambda _: True) if not is_open(tensor)]
        operands = [operand for tensor in matched for operand in tensor.operands]
        rejoining = set(upstream(operands, is_open))

        def rank(tensor: Tensor) -> tuple[bool, int]:
            # What is saved for the backward pass never rejoins, but the programs went past it.
            return tensor in rejoining, -max((x.depth for x in read_by(tensor)), default=0)

        frontier = [tensor for tensor in self.lacking if not lacking & read_by(tensor)]
        self.frontier = sorted(frontier, key=rank)
        self.first = next(iter(self.frontier), None)

    def facing(self, tensor: Tensor) -> Tensor | None:
        """The one that reads most of what a tensor of the other side reads."""

        def shared(own: Tensor) -> tuple[int, bool]:
            return len(wanted & read_by(own)), own in frontier

        wanted, frontier = self._counterparts.of(read_by(tensor)), set(self.frontier)
        return max([*self.frontier, *self.lacking], key=shared, default=None)


def read_by(tensor: Tensor) -> set[Tensor]:
    return {source for operand in tensor.operands for source in operand.sources}


def _disagreeing_operands(pair: Parting, counterparts: Counterparts) -> Iterator[Parting]:
    """Those that hold the same values in another order, or are masks, indices or constants."""
    for a, b in _operands(pair):
        if any(counterparts.pending(x, p.sources) for p, q in ((a, b), (b, a)) for x in q.sources):
            continue
        is_related = counterparts.of(a.sources) & set(b.sources) or not (a.sources or b.sources)
        if is_related and not (a.is_fill or b.is_fill) and agree(a, b) is False:
            yield Parting(a, b)


def _operands(pair: Parting) -> Iterator[Parting]:
    ours, theirs = pair
    if _keeps_order(ours):
        yield Parting(ours.operands[0], theirs)
    elif _keeps_order(theirs):
        yield Parting(ours, theirs.operands[0])
    elif _operation(ours) == _operation(theirs):
        for a, b in zip(ours.operands, theirs.operands):
            crossed = product([a], theirs.operands)
            if a.bound and b.bound and not any(agree(*each) for each in crossed):
                yield Parting(a, b)


def _keeps_order(tensor: Tensor) -> bool:
    instruction = tensor.instruction
    is_silent = instruction.opcode == "convert" or is_annotation(instruction) or tensor.is_border
    return is_silent and bool(tensor.operands)


def _operation(tensor: Tensor) -> object:
    attributes = tensor.instruction.attributes
    kept = {key: value for key, value in attributes.items() if key not in _PLACEMENT}
    return tensor.instruction.opcode, kept, len(tensor.operands)
