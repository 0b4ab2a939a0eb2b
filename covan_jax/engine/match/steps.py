"""One step of the graph: on to the next module, and its relation to the one before."""

from covan_jax import log
from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.match.matching import relate
from covan_jax.engine.match.relation import Relation
from hlo import Module


def step(graph: Graph, module: Module, checker: Checker, reuse: bool = True) -> Relation:
    return settle(graph, graph.advance(module, reuse), checker)


def settle(graph: Graph, change: Change, checker: Checker) -> Relation:
    """An unchanged line is a cache hit and no evidence.

    It supposes that what the line reads has kept its value. Where that is refuted, the step is
    taken again with every node new.
    """
    relation = relate(change, graph.quotient, checker)
    if change.complete or not any(outcome.different for outcome in relation.doubts()):
        return relation
    log.info("a value changed, so the whole stage is related")
    return relate(graph.redo(change), graph.quotient, checker, refuted=True)


def superseded(relation: Relation) -> list[Class]:
    """The old classes whose values new ones now stand for."""
    return [old for old in relation.images if old.action.kind is not Kind.ARRANGE]
