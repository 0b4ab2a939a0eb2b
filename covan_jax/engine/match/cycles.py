"""Proposes which carries of two stages' loops are the same. The sweep of the body confirms it."""

from collections import Counter
from collections.abc import Hashable

import coalgebra
from covan_jax.engine.graph.actions import Kind, number_type
from covan_jax.engine.graph.loops import Loop
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.match.proposals import NEARBY
from covan_jax.engine.match.relation import Relation


def _type(stage: Quotient, carry: int, sized: bool) -> Hashable:
    shape = stage.definitions[carry].action.shape
    return number_type(shape.dtype), shape.dims if sized else len(shape.dims)


def find_loop(relation: Relation, loop: Loop, taken: set[Loop], sized: bool = True) -> Loop | None:
    """The old loop that carries such tensors and is given the same ones."""
    old, new = relation.old, relation.new
    types = Counter(_type(new, carry, sized) for carry in new.carries(loop))
    given: set[int] = set()
    for node in loop.inputs:
        found = new.classes[node]
        if found in relation.likeness:
            given.add(relation.likeness[found])
        elif opened := relation.open_region(found, NEARBY):
            given |= opened[1]
    best, best_score = None, None
    for other in old.graph.loops:
        counts = other.trip_count, loop.trip_count
        if None not in counts and counts[0] != counts[1]:
            continue
        other_types = Counter(_type(old, carry, sized) for carry in old.carries(other))
        shared = (types & other_types).total()
        if 2 * shared <= types.total():
            continue
        inputs = {old.classes[node] for node in other.inputs}
        score = other.depth == loop.depth, len(given & inputs), other not in taken, shared
        if best_score is None or score > best_score:
            best, best_score = other, score
    return best


def pair_carries(
    relation: Relation, before: Loop, after: Loop, sized: bool = True
) -> dict[int, int]:
    """For each new carry an old one: a bisimilar one, or else the next that starts as it does."""
    old, new = relation.old, relation.new
    olds, news = old.carries(before), new.carries(after)
    pairs: dict[int, int] = {}
    types = [_type(old, carry, sized) for carry in olds]
    if sized and len(set(types)) < len(types):
        blocks = _blocks(relation, before, after)
        _pair_in_order(pairs, {c: blocks[c] for c in olds}, {c: blocks[~c] for c in news})

    def start(carry: int) -> int | None:
        found = new.definitions[carry].classes[0]
        source = relation.source[found]
        return source[0] if source else relation.likeness.get(found)

    _pair_in_order(
        pairs,
        {c: (_type(old, c, sized), old.definitions[c].classes[0]) for c in olds},
        {c: (_type(new, c, sized), start(c)) for c in news},
    )
    _pair_in_order(pairs, dict(zip(olds, types)), {c: _type(new, c, sized) for c in news})
    return pairs


def _pair_in_order(
    pairs: dict[int, int], olds: dict[int, Hashable], news: dict[int, Hashable]
) -> None:
    """XLA adds and removes a loop's tensors, but keeps the order of the rest."""
    free = {old: key for old, key in olds.items() if old not in pairs.values()}
    for new, key in news.items():
        old = next((old for old, other in free.items() if other == key), None)
        if new not in pairs and old is not None:
            pairs[new] = old
            del free[old]


def _blocks(relation: Relation, before: Loop, after: Loop) -> dict[int, int]:
    """The coarsest bisimulation on the union of two loops. A new class `c` has the key `~c`."""
    olds, news = _cycle(relation.old, before), _cycle(relation.new, after)
    fresh = relation.new.definitions[news[0]].node if news else 0

    def outside(found: int) -> int:
        source = relation.source[found]
        # Invariants inside the body are related only later, and until then all look alike.
        return source[0] if source and relation.new.definitions[found].node < fresh else -1

    known = {outside(c) for found in news for c in relation.new.definitions[found].classes}
    first = relation.old.system(olds, 0, lambda found: found if found in known else -1)
    second = relation.new.system(news, len(olds), outside)
    blocks = coalgebra.bisimulation(coalgebra.System(first[0] + second[0], first[1] + second[1]))
    return dict(zip([*olds, *(~found for found in news)], blocks))


def _cycle(stage: Quotient, loop: Loop) -> list[int]:
    """The classes that change from one iteration to the next."""
    seen, todo = set(), stage.carries(loop)
    while todo:
        found = todo.pop()
        leaves = stage.definitions[found].action.kind is Kind.EXIT and stage.loop_of[found] is loop
        if found not in seen and not leaves:
            seen.add(found)
            todo += stage.users[found]
    return sorted(seen)
