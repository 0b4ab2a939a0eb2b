"""Why XLA added a collective."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.lineage.lineage import Cause, Lineage, Numbers, union
from covan_jax.engine.lineage.splits import Need, Splits, declared_block, is_annotation
from covan_jax.engine.match.pairing import Delivery, Pairing, Rewrite
from hlo.opcodes import COLLECTIVES, MOVEMENT, SUMMING_COLLECTIVES

_Causes = Iterator[tuple[Node, Cause | None]]


def new_causes(
    change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]
) -> dict[Node, Cause]:
    """For each collective that a step made: what asked for it, or for those that it replaces."""
    causes = defaultdict(list)
    for find in _added, _remade:
        for node, cause in find(change, pairing, lineages):
            causes[node].append(cause)
    return {node: cause for node, parts in causes.items() if (cause := joined_cause(parts))}


def joined_cause(parts: Iterable[Cause | None]) -> Cause | None:
    causes = [part for part in parts if part]
    if len(causes) < 2:
        return causes[0] if causes else None
    return Cause(
        union(cause.origins for cause in causes),
        union(cause.tensor for cause in causes),
        frozenset().union(*(cause.regions for cause in causes)),
        stage=causes[0].stage,
    )


def _collectives(nodes: Iterable[Node | None]) -> list[Node]:
    return [node for node in nodes if node and node.action.opcode in COLLECTIVES]


def _remade(change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]) -> _Causes:
    """A pass after the partitioner hands the causes on."""
    made = [
        (node, rewrite)
        for rewrite in pairing.rewrites
        if not rewrite.partitioned
        for node in _collectives([*rewrite.helpers, rewrite.result])
    ]
    if not made:
        return
    partners = pairing.partners
    kept = {old for new in _collectives(partners) for old in partners[new]}
    vanished = [old for old in _collectives(change.died) if lineages[old].cause and old not in kept]
    in_rewrites = {old for _, rewrite in made for old in rewrite.old}
    elsewhere = [node for node in vanished if node not in in_rewrites]
    for node, rewrite in made:
        replaced = [old for old in rewrite.old if old in vanished or old is rewrite.old[0]]
        # It may have come from afar, out of a loop, or have swallowed others.
        if all(old.shape.size < node.shape.size for old in partners.get(node, ())):
            replaced += elsewhere
        yield from ((node, lineages[old].cause) for old in replaced)


def _added(change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]) -> _Causes:
    """Those of the partitioner."""
    if not pairing.deliveries and not any(rewrite.partitioned for rewrite in pairing.rewrites):
        return
    heirs = {old: new for new, olds in pairing.partners.items() for old in olds}
    needs = [
        (node, _of_delivery(node, delivery, heirs))
        for delivery in pairing.deliveries
        for node in _collectives(delivery.nodes)
    ]
    needs += [
        (node, _of_rewrite(node, rewrite, pairing.partners))
        for rewrite in pairing.rewrites
        if rewrite.partitioned and rewrite.old[0].action.opcode not in COLLECTIVES
        for node in _collectives([*rewrite.helpers, rewrite.result])
    ]
    if not needs:
        return
    splits = Splits(change, heirs, lineages, [need for _, need in needs])

    def origins(old: Node) -> Numbers:
        return lineages[old].own or lineages[old].work

    for node, need in needs:
        reader, tensor = need.reader, need.tensor
        # Propagation adds copies of its own, where a tensor has to change its sharding.
        while reader and reader.action.silent and not origins(reader):
            reader = next(iter(splits.users[reader]), None)
        while tensor.action.silent and (is_annotation(tensor) or not origins(tensor)):
            (tensor,) = tensor.operands
        regions = frozenset(splits.regions(need))
        yield node, Cause(origins(reader) if reader else (), origins(tensor), regions)


def _of_delivery(node: Node, delivery: Delivery, heirs: Mapping[Node, Node]) -> Need:
    """A sum completes the operation before it. Any other serves the operation after it."""
    exchange, tensor, reader = node.action.exchange, delivery.tensor, delivery.reader
    # An all-reduce of blocks that are padded with zeros only gathers them.
    if node.action.opcode in SUMMING_COLLECTIVES and node.operands[0].base not in delivery.nodes:
        return Need(exchange, tensor.base, tensor.base, sums=True)
    if _is_misplaced(node.operands[0], tensor.base, heirs):
        return Need(exchange, tensor.base, tensor.base)
    if constraint := _vanished_constraint(tensor, heirs):
        return Need(exchange, constraint.operands[0], constraint)
    return Need(exchange, tensor, reader)


def _is_misplaced(sent: Node, maker: Node, heirs: Mapping[Node, Node]) -> bool:
    """Whether it was computed in other blocks than it declares, and has yet to be put right."""
    block = declared_block(maker) if maker.action.kind is Kind.WORK else None
    source: Node | None = sent
    while source and block and source.shape.dims != block:
        if source is heirs.get(maker):
            return True
        source = _moved_by(source)
    return False


def _vanished_constraint(tensor: Node, heirs: Mapping[Node, Node]) -> Node | None:
    """One that asks for other blocks than it is given, and has left no instruction to read them."""
    constraint = None
    while tensor not in heirs and tensor.action.silent:
        if is_annotation(tensor) and "sharding" in tensor.instruction.attributes:
            constraint = tensor
        (tensor,) = tensor.operands
    if constraint is None or tensor not in heirs:
        return None
    return constraint if declared_block(constraint) != heirs[tensor].shape.dims else None


def _of_rewrite(node: Node, rewrite: Rewrite, partners: Mapping[Node, list[Node]]) -> Need:
    """A halo, or a step of an operation that the partitioner has written out in several."""
    exchange, root = node.action.exchange, rewrite.old[0]
    source = node.operands[0]
    while source not in partners and (moved := _moved_by(source)):
        source = moved
    olds = [old for old in partners.get(source, ()) if old is not root]
    sums = node.action.opcode in SUMMING_COLLECTIVES
    if sums or not olds:
        return Need(exchange, root, root, sums)
    return Need(exchange, olds[0], root, halo=node.action.opcode == "collective-permute")


def _moved_by(node: Node) -> Node | None:
    """The operand whose elements it has. A `select` masks the padding of a block."""
    opcode = node.action.opcode
    if opcode != "select" and opcode not in MOVEMENT and opcode not in COLLECTIVES:
        return None
    return next((operand for operand in node.operands if not operand.cls.literal), None)
