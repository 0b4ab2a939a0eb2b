"""Makes, rewires and removes nodes, and keeps account of it. `unfolding.py` decides which."""

from collections.abc import Iterable

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.nodes import Context, Loop, Node, Value
from hlo import Instruction, Shape


class Ledger:
    """`effects` and `loops` always hold those of the nodes that are not removed.

    `added` and `rewired` tell what the latest update did.
    """

    def __init__(self) -> None:
        self.effects: dict[Node, None] = {}
        self.loops: dict[Context, Loop] = {}  # by their tests
        self.added: list[Node] = []
        self.rewired: dict[Node, tuple[Node, ...]] = {}  # with the operands that each had
        self._removed: list[Node] = []  # and not yet released
        self._made: list[Node] = []  # by the line that is being unfolded

    def release_removed(self) -> None:
        """Call this once the stage before is no longer needed."""
        for node in self._removed:
            node.release()
        self._removed = []

    def _rewire(self, earlier: tuple[Node, ...], operands: tuple[Value, ...]) -> bool:
        """Give a line's one node other operands. False if it has to be made again."""
        node = earlier[0]
        if len(earlier) > 1 or node.action.kind is not Kind.WORK or not node.live:
            return False
        if node.context.library_call or len(operands) != len(node.operands):
            return False
        for operand, former in zip(operands, node.operands):
            if type(operand) is not Node or operand.shape is not former.shape:
                return False
        self.rewired.setdefault(node, node.operands)
        node.operands = operands
        return True

    def _remove(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.removed = True
            self._removed.append(node)
            if node.action.effect:
                self.effects.pop(node, None)

    def _remove_callees(self, context: Context, name: str) -> None:
        for callee in context.callees.pop(name, ()):
            self._remove_context(callee)

    def _remove_context(self, context: Context) -> None:
        if loop := self.loops.pop(context, None):
            self._remove(loop.carries)
        for nodes in context.made.values():
            self._remove(nodes)
        for name in list(context.callees):
            self._remove_callees(context, name)

    def _node(
        self,
        action: Action,
        operands: tuple[Node, ...],
        shape: Shape,
        line: Instruction,
        context: Context,
    ) -> Node:
        node = Node(action, operands, shape, context.library_call or line, context)
        self._made.append(node)
        self.added.append(node)
        if action.effect:
            self.effects[node] = None
        return node

    def _callees(self, line: Instruction, context: Context) -> list[Context]:
        """Those of the line that had this name, if there was one."""
        callees = context.callees.get(line.name)
        if callees is None or len(callees) != len(line.called):
            self._remove_callees(context, line.name)
            callees = context.callees[line.name] = [Context(line, context) for _ in line.called]
        for callee in callees:
            callee.caller = line
        return callees

    def _tie(self, loop: Loop) -> None:
        """Close the cycles."""
        for start, carry, update in zip(loop.starts, loop.carries, loop.updates):
            operands = start, update, loop.condition
            if not carry.action.silent and operands != carry.operands:
                if carry.live:
                    self.rewired.setdefault(carry, carry.operands)
                carry.operands = operands
