"""Why XLA added a collective."""

from collections.abc import Iterable, Mapping

from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.nodes import Node, is_fill
from covan_jax.engine.lineage.lineage import Cause, Lineage, union
from covan_jax.engine.match.guesses import op_name
from covan_jax.engine.match.pairing import Pairing, Rewrite
from hlo import array_type
from hlo.opcodes import COLLECTIVES, SUMMING_COLLECTIVES


def new_causes(
    change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]
) -> dict[Node, Cause]:
    """For each collective that a step made: what asked for it, or for those that it replaces."""
    made = [
        (node, rewrite)
        for rewrite in pairing.rewrites
        for node in (*rewrite.helpers, rewrite.result)
        if node is not None and node.action.opcode in COLLECTIVES
    ]
    if not made:
        return {}
    partners = pairing.partners
    kept = {
        old for new, olds in partners.items() if new.action.opcode in COLLECTIVES for old in olds
    }
    vanished = [
        node
        for node in change.died
        if node.action.opcode in COLLECTIVES and lineages[node].cause and node not in kept
    ]
    in_rewrites = {old for _, rewrite in made for old in rewrite.old}
    elsewhere = [node for node in vanished if node not in in_rewrites]
    causes: dict[Node, list[Cause | None]] = {}
    for node, rewrite in made:
        if not rewrite.partitioned:
            replaced = [old for old in rewrite.old if old in vanished or old is rewrite.old[0]]
            # It may have come from afar, out of a loop, or have swallowed others.
            if all(old.shape.size < node.shape.size for old in partners.get(node, ())):
                replaced += elsewhere
            causes.setdefault(node, []).extend(lineages[old].cause for old in replaced)
        elif node not in partners:
            named, cause = _partitioning_cause(pairing, lineages, rewrite, node)
            if named or node not in causes:
                causes[node] = [cause]
    return {node: cause for node, parts in causes.items() if (cause := joined_cause(parts))}


def joined_cause(parts: Iterable[Cause | None]) -> Cause | None:
    causes = [part for part in parts if part]
    if not causes:
        return None
    shardings = tuple(dict.fromkeys(text for cause in causes for text in cause.shardings))
    return Cause(union(cause.origins for cause in causes), shardings, causes[0].stage)


def _partitioning_cause(
    pairing: Pairing, lineages: Mapping[Node, Lineage], rewrite: Rewrite, node: Node
) -> tuple[bool, Cause | None]:
    """A sum completes the operation before it; any other serves the operation after it.

    The partitioner copies that operation's name onto the collective. Where there is one it settles
    the choice, and this says so: the whole step is inferred.
    """
    producer = [old.base for old in _paired_below(pairing, node)]
    between = [
        step for top in rewrite.inputs if top.base in producer for step in _silent_steps(top)
    ]
    ranked = [*rewrite.old, *between, *producer]
    if node.action.opcode in SUMMING_COLLECTIVES:
        ranked = [*producer, *between, *rewrite.old]
    ranked = [old for old in ranked if lineages[old].origins]
    if not ranked:
        return False, None
    name = op_name(node.instruction)
    named = [old for old in ranked if name and op_name(old.instruction) == name]
    cause = (named or ranked)[0]
    operands = cause.operands if cause in producer else producer
    shardings = [f"from {_sharding(operand)}" for operand in operands if not is_fill(operand)]
    shardings.append(f"{cause.instruction.opcode} to {_sharding(cause)}")
    return bool(named), Cause(lineages[cause].own or lineages[cause].origins, tuple(shardings))


def _silent_steps(node: Node) -> Iterable[Node]:
    while node.action.silent:
        yield node
        (node,) = node.operands


def _paired_below(pairing: Pairing, node: Node) -> list[Node]:
    """The old node that the data of a new one comes from, if there is one."""
    while node.operands:
        node = node.operands[0]
        if node in pairing.partners:
            return pairing.partners[node][:1]
    return []


def _sharding(node: Node) -> str:
    sharding = node.instruction.attributes.get("sharding", "{replicated}")
    return f"{array_type(node.shape.dtype, node.shape.dims)} {sharding}"
