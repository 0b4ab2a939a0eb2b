"""Relates the carries of two stages' loops, by the solver on the union of both.

Carries that are bisimilar there are paired. A rewrite in the body parts all that depend on it, so
the others are paired in their order, with those that take the most steps to tell apart. Either way
the pair is a hypothesis, which the sweep of the body confirms by induction.
"""

import sys
from collections import Counter
from collections.abc import Hashable
from functools import cached_property, partial
from typing import NamedTuple

import coalgebra
from covan_jax.engine.graph.actions import Kind, number_type
from covan_jax.engine.graph.loops import induction_step
from covan_jax.engine.graph.nodes import Class, Loop
from covan_jax.engine.graph.systems import State, state_of, system_from
from covan_jax.engine.match.proposals import NEARBY
from covan_jax.engine.match.relation import Relation, whole_of

_MOST_CANDIDATES = 8
_STEPS = 8  # after which two carries that have not parted count as alike
_PAIRED, _SAME_START, _BISIMILAR = 100, 20, 140  # what a pair is worth, beside its steps

Pairs = dict[Class, Class]
"""By new carry, the old one."""


class _Match(NamedTuple):
    loop: Loop
    pairs: Pairs
    worth: int
    exact: bool  # the carries and the conditions are all bisimilar


class LoopPairing:
    """Unless `sized`, carries need only have one rank, as a shard and its whole do."""

    def __init__(self, relation: Relation, sized: bool = True) -> None:
        self.relation, self.sized = relation, sized
        self._taken: set[Loop] = set()
        self._tests: dict[object, object] = {None: None}  # by new loop's test, the old one's

    def pair(self, loop: Loop) -> tuple[Loop, Pairs] | None:
        """The old loop that is most like a new one, and their carries."""
        news = self._new_carries(loop)
        ranks = {old: rank for old in self._old_carries if (rank := self._rank(old, loop, news))}
        best: _Match | None = None
        for old in sorted(ranks, key=ranks.__getitem__, reverse=True)[:_MOST_CANDIDATES]:
            match = self._match(old, loop, news)
            if match is None:
                continue
            if best is None or match.worth > best.worth:
                best = match
            if match.exact:
                break
        if best is None:
            return None
        self._taken.add(best.loop)
        self._tests[loop.test] = best.loop.test
        return best.loop, best.pairs

    def old_carries(self, loop: Loop) -> list[Class]:
        return self._old_carries[loop]

    @cached_property
    def _old_carries(self) -> dict[Loop, list[Class]]:
        change = self.relation.change
        carries = {
            loop: [n.cls for n in loop.cycle() if change.was_live(n) and not n.live]
            for loop in change.old.loops
        }
        return {loop: classes for loop, classes in carries.items() if classes}

    def _new_carries(self, loop: Loop) -> list[Class]:
        return [n.cls for n in loop.cycle() if n.live and n.cls in self.relation.fresh]

    def _type(self, carry: Class) -> Hashable:
        shape = carry.action.shape
        return number_type(shape.dtype), shape.dims if self.sized else len(shape.dims)

    def _rank(self, old: Loop, new: Loop, news: list[Class]) -> tuple[int, ...] | None:
        """Whether it carries such tensors, in the same place, and is given the same ones."""
        types = Counter(map(self._type, news))
        shared = (types & Counter(map(self._type, self._old_carries[old]))).total()
        if 2 * shared <= len(news):
            return None
        same_parent = self._tests.get(new.parent, new.parent) is old.parent
        was_live = self.relation.change.was_live
        starts = {self.relation.representative(n.cls)[0] for n in old.starts if was_live(n)}
        given = len(starts & self._given(new))
        return not other_length(old, new), old not in self._taken, same_parent, given, shared

    def _given(self, loop: Loop) -> set[Class]:
        given: set[Class] = set()
        for start in (node.cls for node in loop.starts if node.live):
            if counterpart := self._counterpart(start):
                given.add(counterpart)
            elif under := self.relation.region_under(start, NEARBY):
                given |= under[1]
        return {cls for cls in given if not cls.literal}

    def _counterpart(self, cls: Class) -> Class | None:
        if self.relation.is_related(cls):
            return whole_of(self.relation.representative(cls)[0])
        return self.relation.guesses.get(cls, None if cls in self.relation.fresh else cls)

    def _match(self, loop: Loop, new_loop: Loop, news: list[Class]) -> _Match | None:
        olds, conditions = self._old_carries[loop], (loop.condition.cls, new_loop.condition.cls)
        system, states = system_from(
            [*olds, *news, *conditions], partial(self._describe, olds[0].loop)
        )
        blocks = coalgebra.bisimulation(system)
        by_block = {blocks[states[old]]: old for old in reversed(olds)}
        pairs = {n: by_block[blocks[states[n]]] for n in news if blocks[states[n]] in by_block}
        if len(pairs) == len(news) and len({blocks[states[cls]] for cls in conditions}) == 1:
            return _Match(loop, pairs, sys.maxsize, exact=True)
        if other_length(loop, new_loop):  # it is that loop only if nothing else has changed
            return _Match(loop, pairs, 0, exact=False) if len(pairs) == len(news) else None
        partitions, taken = coalgebra.approximants(system, _STEPS), set(pairs.values())

        def steps_alike(old: Class, new: Class) -> int:
            return sum(blocks[states[old]] == blocks[states[new]] for blocks in partitions)

        def worth(old: Class, new: Class) -> int:
            if new in pairs or old in taken:
                return _BISIMILAR if pairs.get(new) is old else 0
            if any(map(int.__lt__, old.view.dims, new.view.dims)):
                return 0
            if self._type(old) != self._type(new) or _count_differently(old, new):
                return 0
            same_start = self._counterpart(old.operands[0]) is self._counterpart(new.operands[0])
            return _PAIRED + steps_alike(old, new) + _SAME_START * same_start

        total, in_order = _best_in_order([[worth(old, new) for new in news] for old in olds])
        pairs = {news[j]: olds[i] for i, j in in_order} | pairs
        left_over = len(set(olds) - set(pairs.values()))
        total += _SAME_START * (steps_alike(*conditions) - left_over)
        return _Match(loop, pairs, total, exact=False)

    def _describe(self, old_loop: Loop | None, cls: Class) -> State:
        # Twin loops share their classes, which are related once the first has been paired.
        in_twin = cls in self.relation.images and old_loop is not None and old_loop.holds(cls.node)
        if self.relation.is_related(cls) and not in_twin:
            return State(self.relation.representative(cls)[0], [])
        if cls.action.kind is Kind.CARRY:  # through the condition, one rewrite would part them all
            return State(self._type(cls), list(enumerate(cls.operands[:2])))
        return state_of(cls)


def other_length(old: Loop, new: Loop) -> bool:
    return None not in (old.trip_count, new.trip_count) and old.trip_count != new.trip_count


def _count_differently(old: Class, new: Class) -> bool:
    """XLA replaces induction variables by one that counts from 0."""
    steps = induction_step(old), induction_step(new)
    if None in steps:
        return False
    starts = old.operands[0], new.operands[0]
    other_constants = all(start.action.fill for start in starts) and starts[0] is not starts[1]
    return (
        steps[0] != steps[1]
        or other_constants
        or bool(starts[0].literal) != bool(starts[1].literal)
    )


def _best_in_order(worth: list[list[int]]) -> tuple[int, list[tuple[int, int]]]:
    """The heaviest common subsequence: XLA adds and removes carries, but keeps their order."""
    rows, columns = len(worth), len(worth[0])
    best = [[0] * (columns + 1) for _ in range(rows + 1)]
    for i in reversed(range(rows)):
        for j in reversed(range(columns)):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], worth[i][j] + best[i + 1][j + 1])
    i = j = 0
    pairs = []
    while i < rows and j < columns:
        if worth[i][j] and best[i][j] == worth[i][j] + best[i + 1][j + 1]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
    return best[0][0], pairs
