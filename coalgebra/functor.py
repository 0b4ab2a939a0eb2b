"""Partition refinement for any shape of successors."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Protocol, TypeVar

from coalgebra.partition import Partition, number
from coalgebra.system import Move, System

Shape = TypeVar("Shape")
Shape_contra = TypeVar("Shape_contra", contravariant=True)
Weights = Sequence[tuple[int, int | float | Fraction]]


class Functor(Protocol[Shape_contra]):
    """How a state holds its successors."""

    def successors(self, shape: Shape_contra, /) -> Iterable[int]:
        """The states that the shape mentions."""

    def signature(self, shape: Shape_contra, classes: Sequence[int], /) -> Hashable:
        """The shape with each state replaced by its class, in a normal form."""


class _States:
    def successors(self, shape: Iterable[int]) -> Iterable[int]:
        return shape


class Powerset(_States):
    """Successors in any order, where repeats do not count."""

    def signature(self, shape: Iterable[int], classes: Sequence[int]) -> Hashable:
        return frozenset([classes[state] for state in shape])


class Multiset(_States):
    """Successors in any order, where repeats count, like the operands of a sum."""

    def signature(self, shape: Iterable[int], classes: Sequence[int]) -> Hashable:
        return tuple(sorted([classes[state] for state in shape]))


class Ordered(_States):
    """Successors by position, like the operands of a subtraction."""

    def signature(self, shape: Iterable[int], classes: Sequence[int]) -> Hashable:
        return tuple([classes[state] for state in shape])


class Weighted:
    """Pairs (state, weight), as in a Markov chain. The weights into a class add up exactly."""

    def successors(self, shape: Weights) -> Iterable[int]:
        return [state for state, _ in shape]

    def signature(self, shape: Weights, classes: Sequence[int]) -> Hashable:
        totals: dict[int, Fraction] = {}
        for state, weight in shape:
            totals[classes[state]] = totals.get(classes[state], 0) + Fraction(weight)
        return frozenset([(block, total) for block, total in totals.items() if total])


class Labelled:
    """Pairs (label, state), as `System.moves` gives them."""

    def successors(self, shape: Sequence[Move]) -> Iterable[int]:
        return [state for _, state in shape]

    def signature(self, shape: Sequence[Move], classes: Sequence[int]) -> Hashable:
        return frozenset([(label, classes[state]) for label, state in shape])


def refine(
    functor: Functor[Shape], observations: Sequence[Hashable], shapes: Sequence[Shape]
) -> list[int]:
    """The coarsest partition in which the states of a class have one observation and signature."""
    if len(shapes) != len(observations):
        raise ValueError(f"got {len(shapes)} shapes for {len(observations)} observations")
    partition = Partition(observations)
    for _ in rounds(functor, shapes, partition):
        pass
    return number(partition.block_of)


def approximants(system: System, depth: int) -> list[list[int]]:
    """For 0 to `depth` steps: each state's class among those that so many cannot tell apart."""
    partition = Partition(system.observations)
    refinement, classes = rounds(Labelled(), system.moves(), partition), []
    for _ in range(depth + 1):
        classes.append(number(partition.block_of))
        next(refinement, None)
    return classes


def rounds(
    functor: Functor[Shape], shapes: Sequence[Shape], partition: Partition
) -> Iterator[list[int]]:
    """Refine until stable, yielding the states that each round moved to a new block.

    After round k, states share a block if k steps cannot tell them apart. A signature is computed
    again only after a successor has moved, so O(m log n) of them are computed in all.
    """
    predecessors: list[list[int]] = [[] for _ in shapes]
    for source, shape in enumerate(shapes):
        for target in functor.successors(shape):
            if not 0 <= target < len(shapes):
                raise ValueError(f"state {source} leads to {target}, which is not a state")
            predecessors[target].append(source)

    block_of, members = partition.block_of, partition.members
    latest: list[Hashable] = [object()] * len(shapes)
    stale: Iterable[int] = range(len(shapes))
    while stale:
        changed = {}
        for state in stale:
            if len(members[block_of[state]]) > 1:
                signature = functor.signature(shapes[state], block_of)
                # A move can leave a signature as it was, when weights cancel.
                if signature != latest[state]:
                    changed[state] = latest[state] = signature
        moved = partition.split_by(changed)
        yield moved
        stale = {source for state in moved for source in predecessors[state]}
