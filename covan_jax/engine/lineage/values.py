"""Which first-stage tensors each class of the current stage holds, and in what order."""

from typing import NamedTuple

from covan_jax.engine.match.relation import Relation
from covan_jax.modes import Modes, compose, inverse


class Held(NamedTuple):
    origin: int
    result: int
    size: int
    modes: Modes | None  # into the class's array
    guarded: bool  # in a branch in a loop, so that it has a value on some iterations only


Holdings = list[tuple[Held, ...]]


def carry_over(holdings: Holdings, relation: Relation) -> Holdings:
    carried: Holdings = [()] * len(relation.new)
    for held, image in zip(holdings, relation.image):
        if held and image:
            new, modes = image
            carried[new] += held if modes is None else _moved(held, modes)
    # An old class has one image, though XLA may have rewritten its duplicates in different ways.
    for new, source in enumerate(relation.source):
        if source and not carried[new] and relation.old.size(source[0]) == relation.new.size(new):
            old, modes = source
            carried[new] = holdings[old] if modes is None else _moved(holdings[old], inverse(modes))
    for new in relation.tainted:
        carried[new] = ()
    return carried


def _moved(held: tuple[Held, ...], modes: Modes) -> tuple[Held, ...]:
    return tuple(h if h.modes is None else h._replace(modes=compose(h.modes, modes)) for h in held)
