"""What a node of the current stage has inherited from the first."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from covan_jax.engine.check.regions import Outcome
from covan_jax.record.tables import Evidence
from hlo import Shape

Numbers = tuple[int, ...]  # sorted


class Support(NamedTuple):
    """How well a link is established. Of several, the least is the weakest and the earliest."""

    strength: int
    stage: int = 0  # of an inferred link: where its check stopped, and why
    cause: str = ""

    @property
    def evidence(self) -> Evidence:
        return _EVIDENCE[self.strength]


_EVIDENCE: tuple[Evidence, ...] = "inferred", "checked", "bisimilar"
CHECKED, BISIMILAR = Support(1), Support(2)
EXPORT = -1  # stands for a stage: the step from the equations to the first one


def inferred(stage: int, cause: str) -> Support:
    return Support(0, stage, cause)


def support_of(outcome: Outcome, stage: int) -> Support:
    return CHECKED if outcome.equal else inferred(stage, outcome.cause)


class Region(NamedTuple):
    """What decides a split that sharding propagation hands on through a part of the program."""

    annotations: frozenset[int]  # origins
    arguments: frozenset[int]  # the numbers of parameters


class Cause(Struct, frozen=True):
    """What made the partitioner add a collective."""

    origins: (
        Numbers  # what needs the tensor elsewhere, or has made its summands; none for an output
    )
    tensor: Numbers  # the origins of what it moves
    regions: frozenset[Region]  # whose splits it reconciles
    constraints: Numbers = ()  # origins; these two are chosen from the regions, at the end
    arguments: Numbers = ()
    stage: int | None = None  # at which it did so; none while that step is being composed


class Piece(NamedTuple):
    """One of the tensors that XLA has joined, to sum them in one all-reduce."""

    shape: Shape
    origins: Numbers
    cause: Cause | None


class Lineage(Struct, frozen=True, gc=False):
    """A node that no pass touches shares this with the node before it."""

    own: Numbers = ()  # the origins that it carries on; all but the first were merged into it
    origins: Numbers = ()  # those, and the ones whose work it has taken over
    helps: Numbers = ()  # the origins of the results that it is a new step towards
    history: Numbers = ()  # events
    support: Support = BISIMILAR
    created: int | None = None  # a stage
    fused: int | None = None  # likewise
    cause: Cause | None = None
    pieces: tuple[Piece, ...] = ()
    pins: Numbers = ()  # the origins of constraints that are gone, but gave it its sharding

    @property
    def work(self) -> Numbers:
        return union([self.origins, self.helps]) if self.helps else self.origins


NOTHING = Lineage()


def union(parts: Iterable[Numbers]) -> Numbers:
    """It gives back a part where it can, since many nodes share few sets."""
    distinct = [part for part in parts if part]
    if len(distinct) < 2:
        return distinct[0] if distinct else ()
    largest = max(distinct, key=len)
    joined = set().union(*{id(part): part for part in distinct}.values())
    return largest if len(joined) == len(largest) else tuple(sorted(joined))
