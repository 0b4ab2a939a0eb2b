"""Why XLA added a collective."""

from collections.abc import Iterable, Mapping

from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.nodes import Node, is_fill
from covan_jax.engine.lineage.lineage import Cause, Lineage, union
from covan_jax.engine.match.pairing import Delivery, Pairing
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
    causes: dict[Node, list[Cause | None]] = {}
    for delivery in pairing.deliveries:
        for node in delivery.nodes:
            if node.action.opcode in COLLECTIVES:
                causes.setdefault(node, []).append(_of_delivery(delivery, node, lineages))
    if not made and not causes:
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
    for node, rewrite in made:
        if not rewrite.partitioned:
            replaced = [old for old in rewrite.old if old in vanished or old is rewrite.old[0]]
            # It may have come from afar, out of a loop, or have swallowed others.
            if all(old.shape.size < node.shape.size for old in partners.get(node, ())):
                replaced += elsewhere
            causes.setdefault(node, []).extend(lineages[old].cause for old in replaced)
        elif rewrite.old[0].action.opcode not in COLLECTIVES:
            root = rewrite.old[0]
            causes.setdefault(node, []).append(_cause(root, root.operands, lineages))
    return {node: cause for node, parts in causes.items() if (cause := joined_cause(parts))}


def joined_cause(parts: Iterable[Cause | None]) -> Cause | None:
    causes = [part for part in parts if part]
    if not causes:
        return None
    shardings = tuple(dict.fromkeys(text for cause in causes for text in cause.shardings))
    return Cause(union(cause.origins for cause in causes), shardings, causes[0].stage)


def _of_delivery(delivery: Delivery, node: Node, lineages: Mapping[Node, Lineage]) -> Cause | None:
    """A sum completes the operation before it. Any other serves the operation after it."""
    tensor = delivery.tensor
    if node.action.opcode in SUMMING_COLLECTIVES:
        return _cause(tensor.base, tensor.base.operands, lineages)
    return _cause(delivery.reader or tensor, [tensor], lineages)


def _cause(old: Node, operands: Iterable[Node], lineages: Mapping[Node, Lineage]) -> Cause | None:
    shardings = [f"from {_sharding(operand)}" for operand in operands if not is_fill(operand)]
    shardings.append(f"{old.instruction.opcode} to {_sharding(old)}")
    return Cause(lineages[old].own or lineages[old].origins, tuple(shardings))


def _sharding(node: Node) -> str:
    sharding = node.instruction.attributes.get("sharding", "{replicated}")
    return f"{array_type(node.shape.dtype, node.shape.dims)} {sharding}"
