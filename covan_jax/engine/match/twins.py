"""The equal nodes that nothing keeps XLA from merging."""

from collections import defaultdict

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Context, Node
from hlo import Instruction, opcodes


def mergeable_twins(nodes: list[Node]) -> dict[Node, list[Node]]:
    """Those of one class in one loop body or branch, behind the same barriers.

    `nodes` are a whole stage's, operands first.
    """
    barriers: dict[Node, frozenset[Instruction]] = {}
    alike = defaultdict(list)
    for node in nodes:
        crossed: frozenset[Instruction] = frozenset()
        for operand in node.operands:
            more = barriers.get(operand, frozenset())
            crossed = more if crossed <= more else crossed | more
        if node.instruction.opcode == "opt-barrier":
            crossed |= {node.instruction}
        barriers[node] = crossed
        if node.action.kind is Kind.WORK:
            alike[node.cls, _scope(node.context), crossed].append(node)
    return {node: twins for twins in alike.values() if len(twins) > 1 for node in twins}


def _scope(context: Context) -> Context:
    while context.parent and context.caller and context.caller.opcode not in opcodes.CONTROL_FLOW:
        context = context.parent
    return context
