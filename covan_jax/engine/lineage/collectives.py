"""Why XLA added a collective."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import prod

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.nodes import Node, by_number
from covan_jax.engine.lineage.lineage import Cause, Lineage, Numbers, Piece, union
from covan_jax.engine.lineage.splits import Need, Splits, declared_block, is_annotation
from covan_jax.engine.match.pairing import Delivery, Pairing, Rewrite
from hlo.opcodes import COLLECTIVES, MOVEMENT, SUMMING_COLLECTIVES

_PADDING = "dynamic-update-slice", "pad", "select"

_Served = Iterator[tuple[Node, Piece]]


def new_collectives(
    change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]
) -> dict[Node, list[Piece]]:
    """For each collective that a step made: what asked for it, or for those that it replaces."""
    served = defaultdict(list)
    for find in _added, _remade:
        for node, piece in find(change, pairing, lineages):
            served[node].append(piece)
    return served


def pieces_of(node: Node, served: list[Piece]) -> tuple[Piece, ...]:
    """Those of an all-reduce of several tensors that are joined, if they make up all of it."""
    if node.action.opcode != "all-reduce" or node.operands[0].base.action.opcode != "concatenate":
        return ()
    whole = sum(piece.shape.size for piece in served) == node.shape.size
    return tuple(served) if whole and len(served) > 1 else ()


def dropped_constraints(
    change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]
) -> Iterator[tuple[Node, Numbers]]:
    """Shardy may give a tensor the sharding of its constraint, and remove the constraint."""
    removed = [
        old
        for old in (*pairing.no_ops, *pairing.absorbed)
        if old.instruction.opcode == "custom-call" and is_annotation(old)
    ]
    heirs = _heirs(pairing) if removed else {}
    for constraint in removed:
        tensor = constraint
        while tensor.action.silent and not tensor.live and tensor not in heirs:
            (tensor,) = change.old_operands(tensor)
        if constraint not in heirs and (heir := heirs.get(tensor, tensor)).live:
            yield heir, lineages[constraint].own


def _heirs(pairing: Pairing) -> dict[Node, Node]:
    """By old node: the new one that carries it on."""
    return {old: new for new, olds in pairing.partners.items() for old in olds}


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


def _remade(change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]) -> _Served:
    """A pass after the partitioner hands the causes on."""
    made = defaultdict(list)
    for rewrite in pairing.rewrites:
        if not rewrite.partitioned:
            for node in _collectives([*rewrite.helpers, rewrite.result]):
                made[node].append(rewrite)
    if not made:
        return
    partners = pairing.partners
    kept = {old for new in _collectives(partners) for old in partners[new]}
    vanished = {old for old in _collectives(change.died) if lineages[old].cause and old not in kept}
    in_rewrites = {old for rewrites in made.values() for it in rewrites for old in it.old}
    elsewhere = sorted(vanished - in_rewrites, key=by_number)
    for node, rewrites in made.items():
        replaced = [old for it in rewrites for old in it.old if old in vanished or old is it.old[0]]
        # It may have come from afar, out of a loop, or have swallowed others.
        if all(old.shape.size < node.shape.size for old in partners.get(node, ())):
            replaced += elsewhere
        for old in dict.fromkeys(replaced):
            lineage = lineages[old]
            for piece in lineage.pieces or [Piece(old.shape, lineage.own, lineage.cause)]:
                yield node, piece


def _added(change: Change, pairing: Pairing, lineages: Mapping[Node, Lineage]) -> _Served:
    """Those of the partitioner."""
    rewrites = [rewrite for rewrite in pairing.rewrites if rewrite.partitioned]
    if not pairing.deliveries and not rewrites:
        return
    heirs = _heirs(pairing)
    # For each collective and need: the new tensor that meets it.
    needs = {
        (node, _of_delivery(node, delivery, change, heirs)): delivery.nodes[-1]
        for delivery in pairing.deliveries
        for node in _collectives(delivery.nodes)
    }
    needs |= {
        (node, _of_rewrite(node, rewrite, pairing.partners, heirs)): rewrite.result or node
        for rewrite in rewrites
        if rewrite.old[0].action.opcode not in COLLECTIVES
        for node in _collectives([*rewrite.helpers, rewrite.result])
    }
    splits = Splits(change, heirs, lineages, [need for _, need in needs])

    def origins(old: Node) -> Numbers:
        return lineages[old].own or lineages[old].work

    causes = defaultdict(list)
    for (node, need), result in needs.items():
        reader, tensor = need.reader, need.tensor
        # Propagation adds copies of its own, where a tensor has to change its sharding.
        while reader and reader.action.silent and not splits.asking(reader):
            reader = next(iter(splits.users[reader]), None)
        while tensor.action.silent and (is_annotation(tensor) or not origins(tensor)):
            (tensor,) = tensor.operands
        regions = frozenset(splits.regions(need))
        readers = tuple(sorted(splits.overruling(need))) or (
            splits.asking(reader) if reader else ()
        )
        causes[node, result].append(Cause(readers, origins(tensor), regions))
    for (node, result), parts in causes.items():
        yield node, Piece(result.shape, (), joined_cause(parts))


def _of_delivery(
    node: Node, delivery: Delivery, change: Change, heirs: Mapping[Node, Node]
) -> Need:
    """A sum completes the operation before it. Any other serves the operation after it."""
    maker, summand = delivery.tensor.base, node.operands[0].base
    # An all-reduce of blocks that are padded with zeros only gathers them.
    padded = summand in delivery.nodes and summand.action.opcode in _PADDING
    if node.action.opcode in SUMMING_COLLECTIVES and not padded:
        return Need(node.action.exchange, maker, maker, sums=True)
    # The pairing may have passed over the silent steps that the tensor is read through.
    read = change.old_operands(delivery.reader) if delivery.reader else change.old.outputs
    alike = [old for old in read if old.base is maker]
    return _of_move(node, alike[0] if len(alike) == 1 else delivery.tensor, delivery.reader, heirs)


def _of_rewrite(
    node: Node, rewrite: Rewrite, partners: Mapping[Node, list[Node]], heirs: Mapping[Node, Node]
) -> Need:
    """A halo, or a step of an operation that the partitioner has written out in several."""
    root, source = rewrite.old[0], node.operands[0]
    while source not in partners and (moved := _moved_by(source)):
        source = moved
    olds = [old for old in partners.get(source, ()) if old is not root]
    sums = node.action.opcode in SUMMING_COLLECTIVES
    if sums or not olds:
        return Need(node.action.exchange, root, root, sums)
    read = (operand for operand in rewrite.inputs if operand.base is olds[0].base)
    need = _of_move(node, next(read, olds[0]), root, heirs)
    return need._replace(halo=need.reader is root and node.action.opcode == "collective-permute")


def _of_move(node: Node, tensor: Node, reader: Node | None, heirs: Mapping[Node, Node]) -> Need:
    if _is_misplaced(node.operands[0], tensor.base, heirs):
        return Need(node.action.exchange, tensor.base, tensor.base, misplaced=True)
    if constraint := _vanished_constraint(node, tensor, heirs):
        tensor, reader = constraint.operands[0], constraint
    return Need(node.action.exchange, tensor, reader)


def _is_misplaced(sent: Node, maker: Node, heirs: Mapping[Node, Node]) -> bool:
    """Whether it was computed in other blocks than it declares, and has yet to be put right."""
    block = declared_block(maker) if maker.action.kind is Kind.WORK else None
    source: Node | None = sent
    while source and block and source.shape.dims != block:
        if source is heirs.get(maker):
            return True
        source = _moved_by(source)
    return False


def _vanished_constraint(node: Node, tensor: Node, heirs: Mapping[Node, Node]) -> Node | None:
    """The first that asks for other blocks than it is given, if it has left no instruction."""
    annotations = []
    while tensor not in heirs and tensor.action.silent:
        if is_annotation(tensor):
            annotations.append(tensor)
        (tensor,) = tensor.operands
    for annotation in reversed(annotations if tensor in heirs else []):
        block, given = declared_block(annotation), heirs[tensor].shape
        # Later passes may have reshaped what it is given, so its size is the better evidence.
        exchanged = node.action.opcode == "all-to-all" and block != given.dims
        if block is not None and (prod(block) != given.size or exchanged):
            return annotation
    return None


def _moved_by(node: Node) -> Node | None:
    """The operand whose elements it has. A `select` masks the padding of a block."""
    opcode = node.action.opcode
    if opcode != "select" and opcode not in MOVEMENT and opcode not in COLLECTIVES:
        return None
    return next((operand for operand in node.operands if not operand.cls.literal), None)
