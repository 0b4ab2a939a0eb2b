"""Compares the silent steps that lead to a tensor in the old stage and in the new."""

from collections.abc import Hashable

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Node, by_number
from covan_jax.engine.match.groups import Edge, Groups

Delivered = tuple[list[Node], list[Edge]]
"""The nodes that help to move a tensor between devices, and the edges by which they read."""


class Steps:
    def alike(self, old: Node, new: Node) -> bool:
        return old.action is new.action

    def delivered(self, node: Node) -> Delivered | None:
        return None

    def lies_under(self, short: Node, long: Node) -> bool:
        """Whether all the silent steps of one node are the first of the other's."""
        first, second = self._steps(short), self._steps(long)
        return len(first) < len(second) and first == second[: len(first)]

    def comes_later(self, top: Node, other: Node) -> bool:
        """Whether there is a step like the other under the top."""
        return any(self.alike(node, other) for node in self._chain(top)[1:])

    def _steps(self, top: Node) -> list[Hashable]:
        return [self._name(node) for node in self._chain(top)[-2::-1]]

    def _name(self, node: Node) -> Hashable:
        return node.action

    def _chain(self, top: Node) -> list[Node]:
        """Down to the first node that is not silent."""
        chain = [top]
        while chain[-1].action.silent:
            chain.append(chain[-1].operands[0])
        return chain


class ShardSteps(Steps):
    """Across the partitioner shapes change, and collectives come between the steps."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self._delivered: dict[Node, Delivered | None] = {}

    def alike(self, old: Node, new: Node) -> bool:
        return self._name(old) == self._name(new)

    def delivered(self, node: Node) -> Delivered | None:
        """If the node is new work that gives the tensor that it reads, or the sum of its parts."""
        if node not in self._delivered:
            relation, group = self.groups.relation, self.groups.of
            self._delivered[node] = None
            if node.base is node and (node.cls in relation.outcomes or node.action.exchange):
                nodes, edges = self.groups.over(node.operands, node)
                given = any(group(operand) is group(node) for operand, _ in edges)
                if given and node.cls in relation.fresh and node.action.kind is Kind.WORK:
                    self._delivered[node] = sorted(nodes, key=by_number), edges
        return self._delivered[node]

    def _name(self, node: Node) -> Hashable:
        """A constraint and the end of a `shard_map` both become a copy."""
        opcode = node.action.opcode
        return "copy" if opcode in ("pass", "shard_map") else opcode

    def _chain(self, top: Node) -> list[Node]:
        chain = super()._chain(top)
        while delivered := self.delivered(chain[-1]):
            group = self.groups.of(chain.pop())
            below = next(node for node, _ in delivered[1] if self.groups.of(node) is group)
            chain += super()._chain(below)
        return chain
