"""The equal nodes that nothing keeps XLA from merging."""

from collections import defaultdict

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.quotient import Quotient
from hlo import Instruction


def mergeable_twins(stage: Quotient) -> dict[int, list[int]]:
    """Those of one class in one loop body or branch, behind the same barriers."""
    graph = stage.graph
    scopes = [0] * len(graph)
    for number, scope in enumerate(sorted(graph.scopes, key=len, reverse=True), 1):
        scopes[scope.start : scope.stop] = [number] * len(scope)
    barriers: list[frozenset[Instruction]] = []
    alike = defaultdict(list)
    for node, (action, operands) in enumerate(zip(graph.actions, graph.operands)):
        crossed: frozenset[Instruction] = frozenset()
        for more in (barriers[operand] for operand in operands if operand < node):
            crossed = more if crossed <= more else crossed | more
        if graph.instructions[node].opcode == "opt-barrier":
            crossed |= {graph.instructions[node]}
        barriers.append(crossed)
        if action.kind is Kind.WORK:
            alike[stage.classes[node], scopes[node], crossed].append(node)
    used = graph.used()
    twins = ([node for node in nodes if node in used] for nodes in alike.values())
    return {node: nodes for nodes in twins if len(nodes) > 1 for node in nodes}
