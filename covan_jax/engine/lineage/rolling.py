"""From a step between stages that are written out, back to the stages with their loops."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from msgspec.structs import astuple, replace

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.classes import Transfer
from covan_jax.engine.graph.nodes import Loop, Node
from covan_jax.engine.lineage.collectives import joined_cause
from covan_jax.engine.lineage.events import EventLog
from covan_jax.engine.lineage.lineage import CHECKED, Lineage, union
from covan_jax.engine.match.iterations import Iterations
from covan_jax.engine.match.pairing import Pairing
from covan_jax.engine.match.relation import through
from covan_jax.modes import extent, inverse


def written_out(
    change: Change, iterations: Iterations, lineages: Mapping[Node, Lineage]
) -> dict[Node, Lineage]:
    """Each instance of an old node has that node's lineage."""
    inherited = dict.fromkeys(iterations.relation.change.died, Lineage())
    for node in change.died:
        inherited.update(dict.fromkeys(iterations.instances[node], lineages[node]))
    return inherited


def rolled_up(
    change: Change,
    iterations: Iterations,
    pairing: Pairing,
    inherited: Mapping[Node, Lineage],
    composed: Mapping[Node, Lineage],
) -> dict[Node, Lineage]:
    """A new node has what all its instances have. A loop carries on the one whose work it does."""
    instances = iterations.instances
    lineages = {node: _joined([composed[n] for n in instances[node]]) for node in change.born}
    olds = {instance: node for node in change.died for instance in instances[node]}
    for loop in set(iterations.loops).intersection(change.new.loops):
        inside = [node for node in change.born if loop.holds(node) or node in loop.exits]
        partners = (
            p for node in inside for n in instances[node] for p in pairing.partners.get(n, ())
        )
        tests = Counter(olds[partner].context.loop for partner in partners if partner in olds)
        old = max(change.old.loops, key=lambda other: tests[other.test], default=None)
        if old and tests[old.test]:
            lineages |= _bookkeeping(change, old, inside, iterations, inherited)
    return lineages


def _bookkeeping(
    change: Change,
    old: Loop,
    inside: list[Node],
    iterations: Iterations,
    inherited: Mapping[Node, Lineage],
) -> dict[Node, Lineage]:
    """Carries, counters and the condition, which written out are nothing or constants."""

    def keeps_books(node: Node) -> bool:
        return not node.cls.literal and all(n.cls.literal for n in iterations.instances[node])

    before = [n for n in change.died if (old.holds(n) or n in old.exits) and keeps_books(n)]
    whole = next(inherited[node] for node in before if node in old.carries)
    by_opcode = {node.action.opcode: inherited[node] for node in reversed(before)}
    helper = Lineage(helps=whole.own)
    found = {
        node: by_opcode.get(node.action.opcode, helper) for node in filter(keeps_books, inside)
    }
    return {node: replace(it, support=min(it.support, CHECKED)) for node, it in found.items()}


def _joined(parts: list[Lineage]) -> Lineage:
    if len(parts) < 2:
        return parts[0] if parts else Lineage()
    return replace(
        max(parts, key=lambda part: bool(part.own)),
        own=union(part.own for part in parts),
        origins=union(part.origins for part in parts),
        helps=union(part.helps for part in parts),
        history=union(part.history for part in parts),
        support=min(part.support for part in parts),
        cause=joined_cause(part.cause for part in parts),
    )


def tell_once(log: EventLog, lineages: dict[Node, Lineage]) -> None:
    """Keep one of the stage's events for all the iterations that had it."""
    events = log.events
    first = bisect_left(events, log.stage, key=lambda event: event.stage)
    kept: dict[Hashable, int] = {}
    numbers = list(range(first))
    for event in events[first:]:
        numbers.append(kept.setdefault(astuple(event), first + len(kept)))
        events[numbers[-1]] = event
    del events[first + len(kept) :]
    for node, lineage in lineages.items():
        history = tuple(sorted({numbers[event] for event in lineage.history}))
        lineages[node] = replace(lineage, history=history)


def transfers(change: Change, iterations: Iterations) -> Iterator[Transfer]:
    """Outside those loops a node has one instance, and so holds what that one does."""

    def alone(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
        for node in nodes:
            found = iterations.instances[node]
            if node.action.kind is Kind.WORK and len(found) == 1 and not node.cls.literal:
                outside = not any(loop.holds(node) for loop in iterations.loops)
                if outside and node.view.size == found[0].view.size:
                    yield node, found[0]

    olds = {instance.cls: (node, instance) for node, instance in alone(change.died)}
    for new, made in alone(change.born):
        source = iterations.relation.source(made.cls)
        if made.cls in iterations.relation.tainted:
            continue
        if source and source[0] in olds and source[0].size == made.cls.size:
            old, was = olds[source[0]]
            between = was.view.modes, source[1] and inverse(source[1]), inverse(made.view.modes)
            modes = through(inverse(old.view.modes), *between, new.view.modes)
            if modes is not None and extent(modes) == new.cls.size:
                yield Transfer(old.cls, new.cls, modes)
