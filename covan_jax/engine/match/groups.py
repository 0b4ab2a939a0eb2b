"""The nodes of two stages, in groups of those whose classes are related."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class, Node
from covan_jax.engine.match.relation import Relation, whole_of

_THROUGH_SURVIVORS = 4

Edge = tuple[Node, Node]
"""An operand, and its user."""


class Groups:
    """A group is named by a new class. A class that is related to none is a group of its own."""

    def __init__(self, relation: Relation) -> None:
        self.relation, self.change = relation, relation.change
        self.collapsed: set[Class] = set()  # the groups with several old classes
        self._names: dict[Class, Class] = {}
        names = self._names
        for new, (held, _) in relation.sources.items():
            old = whole_of(held)
            image = relation.image(old)
            names[new] = names[old] = image[0] if image else new
        for old, (new, _) in relation.images.items():
            source = relation.source(new)
            names[old] = names.setdefault(new, new)
            if source and whole_of(source[0]) is not old:
                self.collapsed.add(names[old])
        for new, part in relation.parts.items() if relation.partitioned else ():
            names[new] = names.setdefault(part.old, part.old)
        for new, old in relation.guesses.items():
            names[new] = names[old] = new

    def of(self, node: Node) -> Class:
        cls = node.base.cls
        return self._names.get(cls, cls)

    def is_shared(self, node: Node) -> bool:
        """Whether its group has nodes in both stages."""
        cls = node.base.cls
        return cls in self._names or not (cls in self.relation.fresh or cls in self.relation.gone)

    def first_old_member(self, group: Class) -> Node | None:
        return self._first_dead.get(group) or self._first_of_all.get(group)

    @cached_property
    def _first_dead(self) -> dict[Class, Node]:
        return {self.of(node): node for node in self.change.died[::-1] if node.base is node}

    @cached_property
    def _first_of_all(self) -> dict[Class, Node]:
        return {self.of(node): node for node in self.change.old_nodes()[::-1] if node.base is node}

    def over(self, tops: Sequence[Node], user: Node | None) -> tuple[set[Node], list[Edge]]:
        """The new nodes from these down to the shared groups, and the edges into those."""
        edges = [(top, user) for top in tops if user and self.is_shared(top)]
        nodes, pending = set(), list(tops)
        while pending:
            node = pending.pop()
            if node not in nodes and not self.is_shared(node):
                nodes.add(node)
                pending += node.operands
                edges += [(operand, node) for operand in node.operands if self.is_shared(operand)]
        return nodes, edges

    def under(self, root: Node, wanted: set[Class]) -> tuple[list[Node], dict[Class, list[Node]]]:
        """The vanished nodes between an old one and the wanted groups, and those groups' nodes."""
        operands = self.change.old_operands
        inputs: dict[Class, list[Node]] = defaultdict(list)
        users: dict[Node, list[Node]] = defaultdict(list)
        pending = [(operand, root) for operand in operands(root)]
        for _ in range(_THROUGH_SURVIVORS):
            survivors = []
            while pending:
                node, user = pending.pop()
                users[node].append(user)
                if len(users[node]) > 1:
                    continue
                if self.of(node) in wanted:
                    inputs[self.of(node)].append(node)
                elif node.action.silent or not self.is_shared(node):
                    pending += [(operand, node) for operand in operands(node)]
                elif node.action.kind is not Kind.CARRY:
                    survivors += [(operand, node) for operand in operands(node)]
            if len(inputs) == len(wanted):
                break
            pending = survivors
        # What leads to no input of the new side, and is no literal, was not needed.
        needed = {node for node in users if self.of(node) not in wanted and node.cls.literal}
        reaching = [node for nodes in inputs.values() for node in nodes]
        while reaching:
            for user in users.get(reaching.pop(), ()):
                if user not in needed and user is not root:
                    needed.add(user)
                    reaching.append(user)
        return [node for node in _users_first(root, users) if node in needed], inputs


def _users_first(root: Node, users: dict[Node, list[Node]]) -> list[Node]:
    """What lies under the root, in reverse postorder."""
    operands = defaultdict(list)
    for node, readers in users.items():
        for reader in readers:
            operands[reader].append(node)
    order, seen, path = [], {root}, [(root, iter(operands[root][::-1]))]
    while path:
        unseen = next((node for node in path[-1][1] if node not in seen), None)
        if unseen:
            seen.add(unseen)
            path.append((unseen, iter(operands[unseen][::-1])))
        else:
            order.append(path.pop()[0])
    return order[-2::-1]
