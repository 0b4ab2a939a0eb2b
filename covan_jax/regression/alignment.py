"""Pairs the nodes of two programs that differ in too many places to check each. It is inferred.

Pairs spread from the parameters and the outputs to neighbours that look alike, first by several
steps of their past, and at last by their opcode alone.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator

from covan_jax.engine.graph.graph import Graph

_DEEPEST = 4  # steps


def align(old: Graph, new: Graph) -> dict[int, int]:
    """By new node: the old one in its place."""
    return _Aligner(old, new).run()


class _Aligner:
    def __init__(self, old: Graph, new: Graph) -> None:
        self.graphs = old, new
        self.users = _users(old), _users(new)
        self.partners: tuple[dict[int, int], dict[int, int]] = {}, {}

    def run(self) -> dict[int, int]:
        old, new = self.graphs
        for colours in _colourings(old, new):
            todo = deque(self.partners[0].items())
            for ends in (old.parameters, new.parameters), (old.outputs, new.outputs):
                todo += self._pair(colours, *([(0, node) for node in end] for end in ends))
            while todo:
                a, b = todo.popleft()
                todo += self._pair(colours, enumerate(old.operands[a]), enumerate(new.operands[b]))
                todo += self._pair(colours, self.users[0][a], self.users[1][b])
        return self.partners[1]

    def _pair(
        self,
        colours: list[list[int]],
        olds: Iterable[tuple[int, int]],
        news: Iterable[tuple[int, int]],
    ) -> list[tuple[int, int]]:
        """Free nodes of one colour, at one position, in their order."""
        free: dict[tuple[int, int], deque[int]] = defaultdict(deque)
        for position, node in olds:
            if node not in self.partners[0]:
                free[position, colours[0][node]].append(node)
        made = []
        for position, node in news if free else ():
            alike = free.get((position, colours[1][node]))
            other = alike.popleft() if alike and node not in self.partners[1] else None
            if other is not None and other not in self.partners[0]:
                self.partners[0][other], self.partners[1][node] = node, other
                made.append((other, node))
        return made


def _users(graph: Graph) -> list[list[tuple[int, int]]]:
    """By node: each user, and which of its operands the node is.

    What reads no argument is shared by all the layers, and so tells nothing about its users.
    """
    users: list[list[tuple[int, int]]] = [[] for _ in graph.actions]
    varying = set(graph.parameters)
    for node, operands in enumerate(graph.operands):
        for position, operand in enumerate(operands):
            if operand in varying or operand > node:
                varying.add(node)
                users[operand].append((position, node))
    return users


def _colourings(*graphs: Graph) -> Iterator[list[list[int]]]:
    """From the finest to the coarsest; in each, a colour for every node of every graph."""
    numbers: dict[Hashable, int] = {}

    def colour(description: Hashable) -> int:
        return numbers.setdefault(description, len(numbers))

    levels = [[[colour(action.opcode) for action in it.actions] for it in graphs]]
    levels.append([list(map(colour, it.actions)) for it in graphs])
    for _ in range(_DEEPEST):
        levels.append(
            [
                [
                    colour((own, *map(past.__getitem__, read)))
                    for own, read in zip(past, it.operands)
                ]
                for it, past in zip(graphs, levels[-1])
            ]
        )
    return reversed(levels)
