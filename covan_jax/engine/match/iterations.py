"""Relates two stages iteration by iteration, where their loops do not run in step.

XLA peels a loop, doubles its body, or moves a collective into the iteration before or after. No
carry is then another's. So such loops are written out in a graph of their own, and related there.
"""

import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from covan_jax import log
from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.nodes import Context, Loop, Node
from covan_jax.engine.graph.placement import Placement
from covan_jax.engine.graph.unrolling import (
    ITERATION,
    FoldingQuotient,
    count_trips,
    size_of,
    unrolled,
)
from covan_jax.engine.match.matching import relate
from covan_jax.engine.match.relation import Relation
from covan_jax.engine.match.steps import settle
from hlo import Instruction, Module

MOST_INSTRUCTIONS = 200_000  # of a stage with its loops written out


@dataclass
class Iterations:
    relation: Relation  # between the stages that are written out
    loops: list[Loop]  # those of both stages that were
    # By node of the stages as they are: its instances there. A loop's own nodes have none.
    instances: dict[Node, list[Node]]


def step_through_loops(
    graph: Graph, module: Module, checker: Checker, reuse: bool
) -> tuple[Change, Relation | Iterations]:
    """A step of the graph, in which loops are written out if that relates more."""
    modules, placement = (graph.module, module), graph.quotient.actions.placement.copy()
    change, found = graph.advance(module, reuse), None
    if _of_other_lengths(change):
        change = change if change.complete else graph.redo(change)
        found = _relate(change, _of_other_lengths(change), modules, placement, checker)
        # Of one pass it is more to the point to say that a loop's length has changed.
        if found and not (reuse and found.relation.tainted):
            return change, found
    relation = settle(graph, change, checker)
    if found or not _out_of_step(relation):
        return relation.change, relation
    if not relation.change.complete:
        relation = relate(graph.redo(relation.change), graph.quotient, checker)
    found = _relate(relation.change, _out_of_step(relation), modules, placement, checker)
    return relation.change, found if found and not found.relation.tainted else relation


def _replaced(change: Change) -> tuple[list[Loop], list[Loop]]:
    """The old loops whose carries have all died, and the new ones whose carries are all born."""

    def carries(loop: Loop) -> set[tuple[bool, bool]]:
        return {(change.was_live(node), node.live) for node in loop.cycle()} - {(False, False)}

    olds = [loop for loop in change.old.loops if carries(loop) == {(True, False)}]
    return olds, [loop for loop in change.new.loops if carries(loop) == {(False, True)}]


def _of_other_lengths(change: Change) -> list[Loop]:
    """If an old loop is short, and no new one is as long: all that have no such counterpart."""
    olds, news = _replaced(change)
    lengths = {loop.trip_count for loop in news}
    olds = [
        old for old in olds if old.trip_count not in lengths and count_trips(old) not in lengths
    ]
    if not any(map(count_trips, olds)):
        return []
    lengths = {loop.trip_count for loop in change.old.loops}
    return olds + [new for new in news if new.trip_count not in lengths]


def _out_of_step(relation: Relation) -> list[Loop]:
    """The loops of both stages that were not shown to have a counterpart, if anything is amiss."""
    if not any(relation.doubts()):
        return []
    amiss = [
        cls.node
        for cls, outcome in relation.outcomes.items()
        if outcome.different or (not outcome.equal and cls.action.kind is Kind.CARRY)
    ]
    olds, news = _replaced(relation.change)
    settled = {new: old for new, old in relation.loops.items() if not any(map(new.holds, amiss))}
    return [loop for loop in olds + news if loop not in settled and loop not in settled.values()]


def _relate(
    change: Change,
    wanted: list[Loop],
    modules: tuple[Module, Module],
    placement: Placement,
    checker: Checker,
) -> Iterations | None:
    """`placement` is that of the old stage. None if no loop can be written out."""
    loops, flat = [], []
    for module, outline in zip(modules, (change.old, change.new)):
        own = [loop for loop in wanted if loop in outline.loops]
        trips = _trips(own, outline.loops)
        loops += [loop for loop in own if loop.whole.instruction in trips]
        flat.append(unrolled(module, trips))
    if not loops or max(map(size_of, flat)) > MOST_INSTRUCTIONS:
        return None
    log.info("loops do not run in step, so %d are written out", len(loops))
    graph = Graph()
    graph.quotient = FoldingQuotient(graph.quotient.actions)
    graph.quotient.actions.placement = placement.copy()
    try:
        graph.commit(graph.advance(flat[0]), ())
        found = relate(graph.advance(flat[1], reuse=False), graph.quotient, checker)
    except Exception:  # as a fault in a check, it costs those loops their evidence and no more
        log.info("writing them out failed: %s", traceback.format_exc())
        return None
    instances = _instances(change.died, found.change.died)
    return Iterations(found, loops, instances | _instances(change.born, found.change.born))


def _trips(wanted: list[Loop], every: list[Loop]) -> dict[Instruction, int]:
    """A line that is reached from several places must run as often in each."""
    counts = defaultdict(set)
    lines = {loop.whole.instruction for loop in wanted}
    for loop in every:
        if loop.whole.instruction in lines:
            counts[loop.whole.instruction].add(count_trips(loop) if loop in wanted else None)
    return {line: trips for line, (trips, *others) in counts.items() if trips and not others}


def _instances(nodes: Iterable[Node], flat: Iterable[Node]) -> dict[Node, list[Node]]:
    paths: dict[Context, tuple[str, ...]] = {}

    def path(context: Context) -> tuple[str, ...]:
        if context not in paths and context.parent and context.caller:
            paths[context] = *path(context.parent), context.caller.name.partition(ITERATION)[0]
        return paths.get(context, ())

    def place(node: Node) -> Hashable:
        action = node.action
        return path(node.context), node.instruction.name, action.opcode, action.result, node.shape

    by_place = defaultdict(list)
    for node in flat:
        by_place[place(node)].append(node)
    return {node: by_place[place(node)] for node in nodes}
