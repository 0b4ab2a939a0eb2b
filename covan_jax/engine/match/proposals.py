"""Proposes the old classes that a new one may be. Nothing here decides."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from covan_jax.engine.graph.actions import number_type
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.match.relation import Relation

NEARBY = 24  # the most classes that one rewrite is expected to replace
FAR = 3000  # the same for an expansion, such as that of a scatter or a random generator
_BUSY = 48  # a class with more users says little about where to look
_SEARCHED = 96
_STEPS = 8
LOOKAHEAD = 4


def kind_of(stage: Quotient, found: int) -> tuple[int, str]:
    return stage.size(found), number_type(stage.definitions[found].action.shape.dtype)


class Proposals:
    def __init__(self, relation: Relation) -> None:
        self.relation = relation

    def by_inputs(self, new: int, frontier: set[int]) -> Iterator[int]:
        """Old classes of the same size that are computed from the same inputs, nearest first."""
        old, image = self.relation.old, self.relation.image
        wanted, shape = (
            kind_of(self.relation.new, new),
            self.relation.new.definitions[new].view.dims,
        )
        quiet = [found for found in frontier if len(old.users[found]) <= _BUSY]
        level, seen = sorted(quiet or frontier, reverse=True), set(frontier)
        later: list[tuple[bool, int, int, int]] = []
        budget = _SEARCHED
        for step in range(_STEPS):
            following = []
            for user in (user for found in level for user in old.users[found]):
                related = image[user] is not None
                if user in seen or (related and step > 1) or user in old.loop_of:
                    continue
                seen.add(user)
                gone = self.relation.gone_region(user, NEARBY)
                if gone is None:
                    continue
                following.append(user)
                kind = kind_of(old, user)
                if kind == wanted or (
                    kind[1] == wanted[1] and old.definitions[user].view.dims == shape
                ):
                    if gone[1] == frontier and not related:
                        yield user
                    else:
                        later.append((related, len(gone[1] ^ frontier), len(later), user))
                budget -= not related
                if budget <= 0:
                    break
            level = following if budget > 0 else []
        yield from (user for *_, user in sorted(later)[:NEARBY])
        yield from (found for found in sorted(frontier) if kind_of(old, found) == wanted)

    def by_future(self, new: int, least: int) -> tuple[int, int] | None:
        """An unrelated old class that is used as this one is, and for how many steps."""
        relation = self.relation
        for steps in range(LOOKAHEAD, least - 1, -1):
            alike = self._old_by_future[steps].get(self._new_futures[steps][new], ())
            candidates = [old for old in alike if relation.image[old] is None]
            opened = relation.open_region(new, FAR) if candidates else None
            if opened is None:
                continue
            frontier, scored = opened[1], []
            for old in [c for c in candidates if c > min(frontier, default=-1)][:NEARBY]:
                gone = relation.gone_region(old, FAR if len(candidates) == 1 else 10 * NEARBY)
                if gone and (gone[1] & frontier or not (gone[1] or frontier)):
                    scored.append((len(gone[1] ^ frontier), len(gone[0]), old))
            if scored:
                return min(scored)[2], steps
        return None

    @cached_property
    def _new_futures(self) -> list[list[int]]:
        return futures(self.relation.new)

    @cached_property
    def _old_by_future(self) -> list[dict[int, list[int]]]:
        tables = []
        for level in futures(self.relation.old):
            table = defaultdict(list)
            for old, future in enumerate(level):
                if self.relation.old.live[old] and not self.relation.old.literal[old]:
                    table[future].append(old)
            tables.append(dict(table))
        return tables


def futures(stage: Quotient) -> list[list[int]]:
    """For 0 steps and more: a hash of the actions that follow each class. It only proposes."""
    outputs = defaultdict(list)
    for position, node in enumerate(stage.graph.outputs):
        outputs[stage.classes[node]].append(position)
    own = [hash((kind_of(stage, found), *outputs.get(found, ()))) for found in range(len(stage))]
    names = [hash(definition.action.name) for definition in stage.definitions]
    levels = [own]
    for _ in range(LOOKAHEAD):
        ahead = levels[-1]
        levels.append(
            [
                hash((own[found], *sorted((names[user], ahead[user]) for user in users)))
                for found, users in enumerate(stage.users)
            ]
        )
    return levels
