"""Why XLA added a copy."""

from collections.abc import Sequence
from functools import cached_property

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph

_IN_PLACE = frozenset({"dynamic-update-slice", "scatter"})


class CopyCauses:
    """Reads the reason for a copy off the final graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def _users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.graph.actions]
        for node, operands in enumerate(self.graph.operands):
            for operand in operands:
                users[operand].append(node)
        return users

    def of(self, copy: int) -> list[int]:
        """A change of layout serves what reads it. Any other copy keeps a write from a read."""
        graph = self.graph
        source = graph.operands[copy][0]
        if (
            graph.shapes[copy].minor_to_major != graph.shapes[source].minor_to_major
            or graph.actions[copy].kind is not Kind.COPY
        ):
            return self._readers([copy]) or [self._maker(source)]
        buffer = self._buffer(copy)
        writers = [node for node in buffer if graph.actions[node].opcode in _IN_PLACE]
        updates = [
            self._maker(graph.operands[n][1]) for n in buffer if graph.actions[n].kind is Kind.CARRY
        ]
        found = [
            *writers,
            *self._readers(buffer),
            *(n for n in updates if graph.actions[n].kind is Kind.WORK),
        ]
        return found or [self._maker(source)]

    def _maker(self, node: int) -> int:
        while self.graph.actions[node].moves is not None:
            node = self.graph.operands[node][0]
        return node

    def _readers(self, nodes: Sequence[int]) -> list[int]:
        """The work that reads these, through silent steps."""
        readers, todo = [], list(nodes)
        while todo:
            for user in self._users[todo.pop()]:
                if self.graph.actions[user].moves is not None:
                    todo.append(user)
                elif self.graph.actions[user].kind is Kind.WORK:
                    readers.append(user)
        return readers

    def _buffer(self, copy: int) -> list[int]:
        """The nodes that could all live in one buffer but for the copies among them.

        It ends at a write in place, except where a loop brings that write round to its readers.
        """
        graph, seen, todo = self.graph, set(), [copy]
        while todo:
            if (node := todo.pop()) in seen:
                continue
            seen.add(node)
            action, operands = graph.actions[node], graph.operands[node]
            if action.kind is Kind.CARRY:
                todo += operands[1:2]
            elif action.moves == () and graph.actions[operands[0]].kind is not Kind.CONSTANT:
                todo += operands
            if action.opcode in _IN_PLACE:
                continue
            for user in self._users[node]:
                used = graph.actions[user]
                shares = used.moves == () or used.kind is Kind.CARRY or used.opcode in _IN_PLACE
                if shares and node in graph.operands[user][: 2 if used.kind is Kind.CARRY else 1]:
                    todo.append(user)
        return sorted(seen)
