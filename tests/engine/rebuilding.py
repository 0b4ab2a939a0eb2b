"""The oracle of the persistent graph: a stage rebuilt from nothing, by plain recursion."""

from collections import defaultdict

import coalgebra
import hlo
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.nodes import reachable


def named_nodes(graph):
    """The live nodes, by their call sites, their instructions and their places in those."""
    names = {node: (number,) for number, node in enumerate(graph.outline.parameters)}

    def visit(context, path):
        for line, nodes in context.made.items():
            names.update({node: (*path, line.name, k) for k, node in enumerate(nodes)})
        for name, callees in context.callees.items():
            if loop := graph.unfolding.loops.get(callees[0]):
                names.update(
                    {node: (*path, name, "carry", k) for k, node in enumerate(loop.carries)}
                )
            for k, callee in enumerate(callees):
                visit(callee, (*path, name, k))

    visit(graph.unfolding.entry, ())
    return {node: names[node] for node in reachable(graph.outline.roots())}


def structure(graph):
    """For each live node: what it does, what it reads, and what reads it."""
    names = named_nodes(graph)
    assert all(node.live and not node.removed for node in names)
    return {
        name: (
            node.action.kind,
            node.action.opcode,
            node.shape,
            [names[operand] for operand in node.operands],
            sorted(map(str, map(names.__getitem__, node.users))),
        )
        for node, name in names.items()
    }


def classes(graph):
    """The names of the nodes that compute, in sets of those that are in one class."""
    members = defaultdict(set)
    for node, name in named_nodes(graph).items():
        if not node.action.silent:
            members[node.cls].add(name)
    assert all(cls.members == len(names) for cls, names in members.items())
    return set(map(frozenset, members.values()))


def rebuilt(text):
    return Graph.of(hlo.parse(text))


def literally_equal(graph):
    """Sets of nodes with equal actions all the way down, by the solver on the plain graph."""
    names = named_nodes(graph)
    states = {node: number for number, node in enumerate(names)}
    # Carries of one shape are apart unless their loops are equal too, which this does not ask.
    seen = [n if n.action.kind is Kind.CARRY or n.action.effect else n.action for n in names]
    edges = [(states[n], k, states[o]) for n in names for k, o in enumerate(n.operands)]
    blocks, members = coalgebra.bisimulation(coalgebra.System(seen, edges)), defaultdict(set)
    for node, name in names.items():
        if not node.action.silent and node.action.kind is not Kind.ELIDED:
            members[blocks[states[node]]].add(name)
    return list(members.values())
