"""The rows of the first and the last stage, one for each instruction id."""

from collections.abc import Iterator

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph, Row
from hlo import leaves


class Listing:
    """A reducer that several instructions apply has one id, and is listed once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rows: list[Row] = []
        self.numbers: dict[str, int] = {}
        self.owners = [0] * len(graph)  # by node: the instruction that it is, or is part of
        for row in graph.rows:
            number = self.numbers.setdefault(row.id, len(self.rows))
            if number == len(self.rows):
                self.rows.append(row)
            if row.parent is None and row.instruction.opcode == "parameter":
                for node in leaves(row.value):
                    self.owners[node] = number
            # An instruction is listed before those that it calls, so the innermost wins.
            self.owners[row.nodes.start : row.nodes.stop] = [number] * len(row.nodes)

    def tensors(self) -> Iterator[tuple[int, int, int]]:
        """(instruction, result, node) for each tensor that an instruction makes or names first."""
        for row in self.graph.rows:
            number, instruction = self.numbers[row.id], row.instruction
            picked = instruction.opcode == "get-tuple-element"
            if row.applied or (picked and isinstance(row.value, tuple)):
                continue
            for result, node in enumerate(leaves(row.value)):
                owner = self.rows[self.owners[node]].instruction
                if (picked and owner.shape.is_tuple) or (
                    owner is instruction
                    and not picked
                    and self.graph.actions[node].kind not in (Kind.PASS, Kind.EXIT)
                ):
                    yield number, result, node
