"""The nodes of two stages, in groups of those whose classes are related."""

from collections import defaultdict
from functools import cached_property

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.match.relation import Relation

_THROUGH_SURVIVORS = 4


class Groups:
    """A group is named by a new class. A node in none has -1 if it is old, and -2 if it is new."""

    def __init__(self, relation: Relation) -> None:
        self.stage, new = relation.old, relation.new
        old_groups, new_groups, self.crowded = _of_classes(relation)
        self.old = [old_groups[self.stage.classes[base]] for base in self.stage.bases]
        self.new = [new_groups[new.classes[base]] for base in new.bases]

    @cached_property
    def members(self) -> dict[int, list[int]]:
        members = defaultdict(list)
        for node, group in enumerate(self.old):
            if group >= 0 and self.stage.graph.actions[node].moves is None:
                members[group].append(node)
        return members

    def under(self, roots: list[int], wanted: set[int]) -> tuple[list[int], dict[int, list[int]]]:
        """The vanished nodes between `roots` and the wanted groups, and those groups' nodes."""
        before, groups, literal = self.stage.graph, self.old, self.stage.literal
        inputs: dict[int, list[int]] = defaultdict(list)
        users: dict[int, list[int]] = defaultdict(list)
        todo = [(o, root) for root in roots for o in before.operands[root]]
        reaching = []
        for _ in range(_THROUGH_SURVIVORS):
            survivors = []
            while todo:
                node, user = todo.pop()
                users[node].append(user)
                if len(users[node]) > 1:
                    continue
                if groups[node] in wanted:
                    inputs[groups[node]].append(node)
                    reaching.append(node)
                elif groups[node] < 0 or before.actions[node].moves is not None:
                    todo += [(operand, node) for operand in before.operands[node]]
                elif before.actions[node].kind is not Kind.CARRY:
                    survivors += [(operand, node) for operand in before.operands[node]]
            if len(inputs) == len(wanted):
                break
            todo = survivors
        # What leads to no input of the new side, and is no literal, was not needed.
        gone = {n for n in users if groups[n] not in wanted and literal[self.stage.classes[n]]}
        while reaching:
            for user in users.get(reaching.pop(), ()):
                if user not in gone and user not in roots:
                    gone.add(user)
                    reaching.append(user)
        return sorted(gone, reverse=True), inputs


def _of_classes(relation: Relation) -> tuple[list[int], list[int], set[int]]:
    """For each old and each new class its group, and the groups with several old classes."""
    old_groups, new_groups = [-1] * len(relation.old), [-2] * len(relation.new)
    for new, source in enumerate(relation.source):
        if source is not None:
            image = relation.image[source[0]]
            new_groups[new] = old_groups[source[0]] = image[0] if image else new
    crowded = set()
    for old, image in enumerate(relation.image):
        if image is not None:
            source = relation.source[image[0]]
            if source is None:
                new_groups[image[0]] = image[0]
            elif source[0] != old:
                crowded.add(new_groups[image[0]])
            old_groups[old] = new_groups[image[0]]
    for new, old in relation.likeness.items():
        new_groups[new] = old_groups[old] = new
    return old_groups, new_groups, crowded
