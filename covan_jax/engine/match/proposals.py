"""Proposes the old classes that a new one may be. Nothing here decides."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from covan_jax.engine.graph.actions import number_type
from covan_jax.engine.graph.nodes import Class, Node, by_number
from covan_jax.engine.match.relation import Relation

NEARBY = 24  # the most classes that one rewrite is expected to replace
FAR = 3000  # the same for an expansion, such as that of a scatter or a random generator
LOOKAHEAD = 4
_BUSY = 48  # a class with more users says little about where to look
_SEARCHED = 96
_STEPS = 8
_RESHARDING = "all-gather", "all-to-all", "collective-permute", "concatenate", "dynamic-slice"


def type_of(cls: Class) -> tuple[int, str]:
    return cls.size, number_type(cls.action.shape.dtype)


class Proposal(NamedTuple):
    old: Class
    steps: int  # for which it is used as the new class is
    mismatch: int  # how many inputs only one of the two has
    rivals: bool = False  # whether another old class fits as well


class Proposals:
    """`anchors` are the old and new nodes that stand in one place."""

    def __init__(
        self,
        relation: Relation,
        anchors: list[tuple[Node, Node]],
        may_be: Callable[[Class, Class], bool],
    ) -> None:
        self.relation, self.anchors, self.may_be = relation, anchors, may_be

    def by_inputs(self, new: Class, frontier: set[Class]) -> Iterator[Class]:
        """Old classes of the same size that are computed from the same inputs, nearest first."""
        relation, users, wanted = self.relation, self.relation.change.old_users, type_of(new)
        inputs = sorted(frontier, key=by_number)
        given_back = [cls for cls in inputs if type_of(cls) == wanted]
        if relation.partitioned and new.action.opcode in _RESHARDING:
            yield from given_back
        level = [cls for cls in inputs if len(users[cls]) <= _BUSY][::-1] or inputs[::-1]
        level += [alias for cls in level for alias in relation.aliases.get(cls, ())]
        seen, budget = {*frontier, *level}, _SEARCHED
        later: list[tuple[bool, int, int, Class]] = []
        for step in range(_STEPS):
            following = []
            for user in (user for cls in level for user in users[cls]):
                related = relation.is_related(user)
                if user in seen or (related and step > 1) or user.loop:
                    continue
                seen.add(user)
                under = relation.region_under(user, NEARBY)
                if under is None:
                    continue
                following.append(user)
                if type_of(user)[1] == wanted[1] and self.may_be(user, new):
                    if under[1] == frontier and not related:
                        yield user
                    else:
                        later.append((related, len(under[1] ^ frontier), len(later), user))
                budget -= not related
                if budget <= 0:
                    break
            level = following if budget > 0 else []
        yield from (user for *_, user in sorted(later)[:NEARBY])
        yield from given_back

    def but_for_constants(self, new: Class) -> Class | None:
        """The one old class that is this operation on the same tensors, with other constants."""
        relation = self.relation

        def reads(cls: Class) -> list[Class | None]:
            return [None if c.literal else relation.representative(c)[0] for c in cls.operands]

        wanted = reads(new)
        users = next((relation.change.old_users[cls] for cls in wanted if cls), [])
        alike = [
            u
            for u in users
            if u.action is new.action and not relation.image(u) and reads(u) == wanted
        ]
        return alike[0] if len(alike) == 1 and None in wanted else None

    def by_users(self, new: Class, least: int) -> Proposal | None:
        """An unrelated old class that is used as this one is."""
        relation = self.relation
        for steps in range(LOOKAHEAD, least - 1, -1):
            alike = self._old_by_uses[steps].get(self._new_uses[steps].get(new, 0), ())
            candidates = [old for old in alike if not relation.image(old)]
            under = relation.region_under(new, FAR) if candidates else None
            if under is None:
                continue
            frontier, scored = under[1], []
            for rank, old in enumerate(candidates[:NEARBY]):
                gone = relation.region_under(old, FAR if len(candidates) == 1 else 10 * NEARBY)
                if gone and (gone[1] & frontier or not (gone[1] or frontier)):
                    scored.append((len(gone[1] ^ frontier), len(gone[0]), rank))
            if scored:
                mismatch, size, rank = min(scored)
                rivals = sum(score[:2] == (mismatch, size) for score in scored) > 1
                return Proposal(candidates[rank], steps, mismatch, rivals)
        return None

    @cached_property
    def _new_uses(self) -> list[dict[Class, int]]:
        change = self.relation.change
        return _uses(change.fresh, change.new_users, [new for _, new in self.anchors])

    @cached_property
    def _old_by_uses(self) -> list[dict[int, list[Class]]]:
        change, tables = self.relation.change, []
        for level in _uses(change.gone, change.old_users, [old for old, _ in self.anchors]):
            table = defaultdict(list)
            for old, uses in level.items():
                if not old.literal:
                    table[uses].append(old)
            tables.append(dict(table))
        return tables


def _uses(
    classes: dict[Class, None], users: dict[Class, list[Class]], anchored: list[Node]
) -> list[dict[Class, int]]:
    """For 0 steps and more: a hash of the actions that follow each class. It only proposes."""
    places = defaultdict(list)
    for place, node in enumerate(anchored):
        places[node.cls].append(place)
    own = {cls: hash((type_of(cls), *places[cls])) for cls in classes}
    names = {cls: hash(cls.action.name) for cls in classes}
    levels = [own]
    for _ in range(LOOKAHEAD):
        ahead = levels[-1]
        levels.append(
            {
                cls: hash((own[cls], *sorted((names[u], ahead[u]) for u in users[cls] if u in own)))
                for cls in classes
            }
        )
    return levels
