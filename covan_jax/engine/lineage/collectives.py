"""Why XLA added a collective."""

from collections.abc import Iterable, Sequence
from itertools import compress

from covan_jax.engine.graph.actions import COLLECTIVES
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.lineage.lineage import Cause, Lineage, union
from covan_jax.engine.match.likeness import op_name
from covan_jax.engine.match.pairing import Pairing, Rewrite

SUMS = frozenset({"all-reduce", "reduce-scatter"})


def new_causes(
    old: Quotient, new: Quotient, pairing: Pairing, lineages: Sequence[Lineage]
) -> dict[int, Cause]:
    """For each collective that a step made: what asked for it, or for those that it replaces."""
    made = [
        (node, rewrite)
        for rewrite in pairing.rewrites
        for node in (*rewrite.helpers, rewrite.result)
        if node is not None and new.graph.actions[node].opcode in COLLECTIVES
    ]
    if not made:
        return {}
    collective = [action.opcode in COLLECTIVES for action in new.graph.actions]
    kept = {it for found in compress(pairing.partners, collective) for it in found or ()}
    vanished = {
        node
        for node, it in enumerate(lineages)
        if it.cause and node not in kept and old.graph.actions[node].opcode in COLLECTIVES
    }
    elsewhere = vanished.difference(*(rewrite.old for _, rewrite in made))
    causes: dict[int, list[Cause | None]] = {}
    for node, rewrite in made:
        if not rewrite.partitioned:
            replaced = [it for it in rewrite.old if it in vanished or it == rewrite.old[0]]
            size = new.graph.shapes[node].size
            # It may have come from afar, out of a loop, or have swallowed others.
            if all(old.graph.shapes[it].size < size for it in pairing.partners[node] or ()):
                replaced += sorted(elsewhere)
            causes.setdefault(node, []).extend(lineages[it].cause for it in replaced)
        elif not pairing.partners[node]:
            named, cause = _partitioning_cause(old, new.graph, pairing, lineages, rewrite, node)
            if named or node not in causes:
                causes[node] = [cause]
    return {node: cause for node, parts in causes.items() if (cause := joined_cause(parts))}


def joined_cause(parts: Iterable[Cause | None]) -> Cause | None:
    causes = [part for part in parts if part]
    shardings = tuple(dict.fromkeys(it for cause in causes for it in cause.shardings))
    return Cause(union(it.origins for it in causes), shardings, causes[0].stage) if causes else None


def _partitioning_cause(
    old: Quotient,
    after: Graph,
    pairing: Pairing,
    lineages: Sequence[Lineage],
    rewrite: Rewrite,
    node: int,
) -> tuple[bool, Cause | None]:
    """A sum completes the operation before it; any other serves the operation after it.

    The partitioner copies that operation's name onto the collective. Where there is one it settles
    the choice, and this says so: the whole step is inferred.
    """
    before, sums = old.graph, after.actions[node].opcode in SUMS
    producer = [old.bases[it] for it in _paired_below(after, pairing, node)]
    between = [
        it
        for top in rewrite.inputs
        if old.bases[top] in producer
        for it in _silent_steps(before, top)
    ]
    ranked = [*producer, *between, *rewrite.old] if sums else [*rewrite.old, *between, *producer]
    ranked = [it for it in ranked if lineages[it].origins]
    name = op_name(after.instructions[node])
    named = [it for it in ranked if name and op_name(before.instructions[it]) == name]
    if not ranked:
        return False, None
    cause = (named or ranked)[0]
    operands = before.operands[cause] if cause in producer else producer
    shardings = [f"from {_sharding(before, it)}" for it in operands if not old.is_fill(it)]
    shardings.append(f"{before.instructions[cause].opcode} to {_sharding(before, cause)}")
    return bool(named), Cause(lineages[cause].own or lineages[cause].origins, tuple(shardings))


def _silent_steps(graph: Graph, node: int) -> Iterable[int]:
    while graph.actions[node].moves is not None:
        yield node
        node = graph.operands[node][0]


def _paired_below(graph: Graph, pairing: Pairing, node: int) -> list[int]:
    """The old node that the data of a new one comes from, if there is one."""
    while graph.operands[node]:
        node = graph.operands[node][0]
        if found := pairing.partners[node]:
            return found[:1]
    return []


def _sharding(graph: Graph, node: int) -> str:
    shape = graph.shapes[node]
    sharding = graph.instructions[node].attributes.get("sharding", "{replicated}")
    return f"{shape.dtype}[{','.join(map(str, shape.dims))}] {sharding}"
