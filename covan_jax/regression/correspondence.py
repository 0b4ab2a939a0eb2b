"""Which instruction of one module is which of another, by bisimulation up to checked rewrites."""

from typing import Any, NamedTuple

import hlo
from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.graph.unfolding import unfold
from covan_jax.engine.lineage.listing import Listing
from covan_jax.engine.match.likeness import partitions
from covan_jax.engine.match.matching import relate
from covan_jax.engine.match.pairing import pair_nodes
from covan_jax.engine.match.relation import Verdict
from covan_jax.regression.alignment import align
from covan_jax.regression.constants import changed_constants, constant_under, pair_up_to_constants

# A pass keeps values, so most checks succeed. After an edit most fail, and the search goes on.
_MOST_FAILED_CHECKS = 100

Nodes = tuple[dict[int, list[int]], set[int]]
"""By new node the old ones in its place, and the new nodes that compute something else."""


class Correspondence(NamedTuple):
    """Instructions are numbered as a record's `origins` are, or its final `instructions`."""

    partners: dict[int, list[int]]  # by new instruction: the old ones in its place
    other_values: dict[int, list[str]]  # new ones that compute something else, and their constants
    used: tuple[set[int], set[int]]  # the old and the new ones that an output depends on
    outputs: list[int]  # the new one that makes each output
    inferred: bool  # from how the graphs look


def correspond(old: hlo.Module, new: hlo.Module) -> Correspondence:
    actions = Actions()
    before, after = unfold(old, actions, listed=True), unfold(new, actions, listed=True)
    related = _by_constants(before, after) or _by_bisimulation(before, after, actions)
    nodes, different = related or _by_looks(before, after)
    olds, news = Listing(before).owners, Listing(after).owners
    partners: dict[int, list[int]] = {}
    for node, found in sorted(nodes.items()):
        partners.setdefault(news[node], [olds[other] for other in found])
    other_values: dict[int, list[str]] = {}
    for node in sorted(different):
        changes = other_values.setdefault(news[node], [])
        for other in nodes.get(node, [])[:1]:
            changes += changed_constants(before, other, after, node)
    return Correspondence(
        partners,
        other_values,
        ({olds[node] for node in before.used()}, {news[node] for node in after.used()}),
        [news[node] for node in after.outputs],
        inferred=related is None,
    )


def _by_constants(before: Graph, after: Graph) -> Nodes | None:
    """None unless some constants have changed, and nothing else."""
    partners = pair_up_to_constants(before, after) or {}
    different = {b for b, a in partners.items() if changed_constants(before, a, after, b)}
    return ({node: [other] for node, other in partners.items()}, different) if different else None


def _by_bisimulation(before: Graph, after: Graph, actions: Actions) -> Nodes | None:
    """None if the programs have other arguments, or differ in too many places."""
    first = Quotient(before, actions)
    if first.carried_over(after):
        return {node: [node] for node in range(len(after))}, set()
    second = Quotient(after, actions)
    if partitions(first, second):
        return None
    try:
        relation = relate(first, second, _ImpatientChecker())
    except _TooDifferent:
        return None
    different = [it for it, verdict in relation.verdicts.items() if verdict is Verdict.DIFFERENT]
    different += [it for _, it in relation.misplaced]
    partners = {node: found for node, found in enumerate(pair_nodes(relation).partners) if found}
    return partners, {second.definitions[it].node for it in different}


def _by_looks(before: Graph, after: Graph) -> Nodes:
    partners = align(before, after)
    different = {
        node
        for node, other in partners.items()
        if _constants(after, node) != _constants(before, other)
        and after.actions[node].kind is Kind.WORK
    }
    return {node: [other] for node, other in partners.items()}, different


def _constants(graph: Graph, node: int) -> set[object]:
    """The values of those among its operands."""
    found = (constant_under(graph, operand) for operand in graph.operands[node])
    return {graph.actions[it].name for it in found if it is not None}


class _TooDifferent(Exception):
    pass


class _ImpatientChecker(Checker):
    _failed = 0

    def equal(self, *arguments: Any, **options: Any) -> Verdict:
        return self._noted(super().equal(*arguments, **options))

    def order(self, *arguments: Any, **options: Any) -> Any:
        verdict, modes = super().order(*arguments, **options)
        return self._noted(verdict), modes

    def _noted(self, verdict: Verdict) -> Verdict:
        self._failed += verdict is not Verdict.EQUAL
        if self._failed > _MOST_FAILED_CHECKS:
            raise _TooDifferent
        return verdict
