"""The nodes of a fusion's body, kept so that a later stage need not unfold it again."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hlo import Instruction, Shape

if TYPE_CHECKING:
    from covan_jax.engine.graph.actions import Action
    from covan_jax.engine.graph.graph import Graph


class Template(NamedTuple):
    """Its arguments are numbered from 0, and its own nodes after them."""

    actions: list["Action"]
    operands: list[tuple[int, ...]]
    shapes: list[Shape]
    instructions: list[Instruction]
    result: Any

    def add_to(self, graph: "Graph", arguments: Sequence[int], fusion: Instruction) -> Any:
        first, count = len(graph.actions), len(self.actions)
        nodes = [*arguments, *range(first, first + count)]
        node = nodes.__getitem__
        graph.actions += self.actions
        graph.operands += [
            (nodes[it[0]], nodes[it[1]]) if len(it) == 2 else it and tuple(map(node, it))
            for it in self.operands
        ]
        graph.shapes += self.shapes
        graph.instructions += self.instructions
        graph.fusions += [fusion] * count
        return tuple(map(node, self.result)) if type(self.result) is tuple else node(self.result)


def template_of(
    graph: "Graph", first: int, arguments: Sequence[int], result: Any
) -> Template | None:
    """Of the nodes from `first` on. None if more than nodes would have to be repeated."""
    numbers = {node: n for n, node in enumerate([*arguments, *range(first, len(graph))])}
    parts = result if isinstance(result, tuple) else (result,)
    flat = all(part in numbers for part in parts) and len(set(arguments)) == len(arguments)
    latest = max([*graph.effects[-1:], *(scope.stop for scope in graph.scopes[-1:])], default=-1)
    if not flat or latest >= first:
        return None
    number = numbers.__getitem__
    return Template(
        graph.actions[first:],
        [tuple(map(number, operands)) for operands in graph.operands[first:]],
        graph.shapes[first:],
        graph.instructions[first:],
        tuple(map(number, result)) if isinstance(result, tuple) else number(result),
    )


Templates = dict[Hashable, Template | None]
