"""The instructions of a stage with their nodes. Only the first and the last stage are listed."""

from collections.abc import Iterator

from msgspec import Struct

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.nodes import Context, Node, Value
from hlo import Computation, Instruction, leaves, split_operand


class Row(Struct, eq=False, gc=False):
    """An instruction at one call site."""

    id: str
    number: int  # rows with one id have one number
    instruction: Instruction
    parent: "Row | None"
    fusion: "Row | None"  # the outermost
    operands: tuple[int, ...]  # the numbers of rows
    value: Value
    nodes: tuple[Node, ...]  # that it makes itself
    applied: bool  # part of a scalar function
    guarded: bool  # in a branch in a loop


class Listing:
    """A reducer that several instructions apply has one id, and is listed once.

    It classifies the dead nodes too, since their instructions are listed with the rest.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.rows: list[Row] = []  # by number
        self.all_rows: list[Row] = []
        self.owners: dict[Node, int] = {}  # the row that a node is part of; operands come first
        self._numbers: dict[str, int] = {}
        self._list(graph.module.entry, graph.unfolding.entry, None, "")
        self._numbers.clear()
        for node in self.owners:
            if not node.live:
                graph.quotient.classify(node)

    def _list(
        self, computation: Computation, context: Context | None, around: Row | None, prefix: str
    ) -> None:
        """A scalar function has no context."""
        numbers: dict[str, int] = {}  # by name
        fusion, guarded = None, False
        if around:
            fused = around.instruction.opcode in ("fusion", "fusion-start")
            fusion = around.fusion or (around if fused else None)
            in_branch = around.guarded or around.instruction.opcode == "conditional"
            guarded = around.guarded or bool(in_branch and context and context.loop)
        for line in computation.instructions:
            try:
                operands = tuple(map(numbers.__getitem__, line.operands))
            except KeyError:
                operands = tuple([numbers[split_operand(name)[0]] for name in line.operands])
            value: Value = ()
            nodes: tuple[Node, ...] = ()
            if context:
                value, nodes = context.values[line.name], context.made.get(line, ())
            if line.operation.opcode == "parameter":
                if around is None:
                    nodes = tuple(leaves(value))
                elif fusion:
                    position = int(line.operation.literal)
                    operands = around.operands[position : position + 1]
            id = prefix + line.name
            number = numbers[line.name] = self._numbers.setdefault(id, len(self.rows))
            row = Row(
                id, number, line, around, fusion, operands, value, nodes, not context, guarded
            )
            self.all_rows.append(row)
            if number == len(self.rows):
                self.rows.append(row)
            if line.called:
                self._list_callees(row, context, prefix)
            for node in nodes:
                self.owners[node] = number

    def _list_callees(self, row: Row, context: Context | None, prefix: str) -> None:
        line = row.instruction
        callees = context.callees.get(line.name) if context else None
        if callees and (loop := self.graph.unfolding.loops.get(callees[0])):
            row.nodes = (*loop.carries, *row.nodes)
            self.owners.update(dict.fromkeys(loop.carries, row.number))
        if row.nodes and row.nodes[0].context.library_call:
            return
        inner = f"{row.id}/" if line.opcode == "call" else prefix
        for k, name in enumerate(line.called):
            self._list(self.graph.module[name], callees[k] if callees else None, row, inner)

    def tensors(self) -> Iterator[tuple[Row, int, Node]]:
        """(row, result, node) for each tensor that an instruction makes or names first."""
        for row in self.all_rows:
            picked = row.instruction.opcode == "get-tuple-element"
            if row.applied or (picked and isinstance(row.value, tuple)):
                continue
            for result, node in enumerate(leaves(row.value)):
                owner = self.rows[self.owners[node]].instruction
                if picked:
                    named = owner.shape.is_tuple
                else:
                    named = owner is row.instruction and node.action.kind not in _HANDED_ON
                if named:
                    yield row, result, node


_HANDED_ON = Kind.PASS, Kind.EXIT
