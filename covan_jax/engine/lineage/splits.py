"""Which constraints and arguments a split of the partitioner's input comes from.

Sharding propagation hands a split on from tensor to tensor, in both directions. Where it did, the
partitioner needs no collective. So the collectives cut the program into regions, and the split of
a region comes from the annotations and the arguments in it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.axes import FREE, SUMMED
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.devices import Mask, common, mask_of, varying
from covan_jax.engine.graph.exchanges import Exchange
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.graph.tilings import Untile
from covan_jax.engine.lineage.lineage import Lineage, Region
from covan_jax.modes import Modes, extent

_MOST_STEPS = 64  # from a reader to the constraints that decide its sharding


class Need(NamedTuple):
    """What one collective is for, in the nodes of the stage before the partitioner."""

    exchange: Exchange | None
    tensor: Node
    reader: Node | None  # none for an output; the tensor itself if its parts are added up
    keeps_split: bool = False  # only the edges of the blocks are sent

    @property
    def sums(self) -> bool:
        return self.reader is self.tensor


class Splits:
    """`heirs` has the new node that carries on each old one."""

    def __init__(
        self,
        change: Change,
        heirs: Mapping[Node, Node],
        lineages: Mapping[Node, Lineage],
        needs: Iterable[Need],
    ) -> None:
        self.operands, self.lineages = change.old_operands, lineages
        self.nodes = [node for node in change.old_nodes() if not node.cls.literal]
        self.heirs = heirs
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for operand in self.operands(node):
                self.users[operand].append(node)
        self._needs: dict[Node | None, list[Need]] = defaultdict(list)  # by reader
        for need in needs:
            if not need.keeps_split:
                self._needs[need.reader].append(need)
        self._regions: dict[Mask, dict[Node, Region]] = {}

    def regions(self, need: Need) -> list[Region]:
        """The collective would go if any one of these were not split as it is."""
        exchange, tensor, reader = need[:3]
        if exchange is None:
            return []
        if exchange.involved not in self._regions:
            self._regions[exchange.involved] = self._partition(exchange)
        of, pinned = self._regions[exchange.involved], []
        if need.sums:
            sides = list(self.operands(tensor))
        elif reader is None or need.keeps_split or self._needs_whole(reader, tensor, exchange):
            sides = [tensor]
        else:
            rivals = [o for o in self.operands(reader) if not self._is_cut(reader, o, exchange)]
            sides = [tensor, reader, *rivals]
            free = self._roles(reader, tensor, exchange) == {FREE}
            if free and self._outweighs(reader, tensor, [o for o in rivals if o in of]):
                pinned = [Region(self._annotations_after(reader, exchange), frozenset())]
        return [*dict.fromkeys(of[node] for node in sides if node in of), *pinned]

    def _partition(self, exchange: Exchange) -> dict[Node, Region]:
        split = {node for node in self.nodes if self._is_split(node, exchange)}
        neighbours = defaultdict(list)
        for node in self.nodes:
            ends = [o for o in self.operands(node) if not self._is_cut(node, o, exchange)]
            if not any(need.sums for need in self._needs_of(node, exchange)):
                ends.append(node)
            ends = [end for end in ends if end in split]
            for end in ends[1:]:
                neighbours[end].append(ends[0])
                neighbours[ends[0]].append(end)
        regions: dict[Node, Region] = {}
        while split:
            members = [split.pop()]
            for member in members:
                reached = split.intersection(neighbours[member])
                split -= reached
                members += reached
            regions.update(dict.fromkeys(members, self._region(members)))
        return regions

    def _region(self, members: list[Node]) -> Region:
        """A constraint that only repeats a given split is no cause: all stays without it."""
        arguments = [node for node in members if node.action.kind is Kind.PARAMETER]
        numbers = frozenset(int(node.instruction.operation.literal) for node in arguments)
        given = arguments or any(map(_leaves_shard_map, members))
        return Region(self._annotations(() if given else members), numbers)

    def _annotations(self, nodes: Iterable[Node]) -> frozenset[int]:
        return frozenset(
            o for node in nodes if is_annotation(node) for o in self.lineages[node].own
        )

    def _needs_of(self, reader: Node, exchange: Exchange) -> list[Need]:
        return [
            need
            for need in self._needs.get(reader, ())
            if need.exchange and _overlap(need.exchange.involved, exchange)
        ]

    def _is_cut(self, reader: Node, operand: Node, exchange: Exchange) -> bool:
        return any(need.tensor.base is operand.base for need in self._needs_of(reader, exchange))

    def _is_split(self, node: Node, exchange: Exchange) -> bool:
        """As it is declared, or else as the partitioner is seen to have made it."""
        if _overlap(node.view.spread, exchange):  # by hand, in a `shard_map`
            return False
        if (dimensions := split_dimensions(node, exchange)) is not None:
            return bool(dimensions)
        if heir := self.heirs.get(node):
            return _overlap(heir.view.spread, exchange)
        return node.action.silent and self._is_split(node.operands[0], exchange)

    def _roles(self, reader: Node, tensor: Node, exchange: Exchange) -> set[str]:
        """What the reader does along the dimensions that are split."""
        action = reader.action
        if action.kind is not Kind.WORK or action.elementwise:
            return {FREE}
        if action.axes is None:
            return {action.opcode}
        roles = set()
        for k, operand in enumerate(self.operands(reader)):
            if operand.base is tensor.base:
                split = split_dimensions(operand, exchange) or range(len(operand.shape.dims))
                roles |= {axis.role for axis in action.axes if axis.operands.get(k) in split}
        return roles

    def _needs_whole(self, reader: Node, tensor: Node, exchange: Exchange) -> bool:
        """As a sort or an FFT does, however its result is to be split."""
        return not self._roles(reader, tensor, exchange) <= {FREE, SUMMED}

    def _outweighs(self, reader: Node, tensor: Node, rivals: list[Node]) -> bool:
        """Whether the reader, left alone, takes the tensor's split: that of its largest operand."""
        operands = [o for o in self.operands(reader) if o in rivals or o.base is tensor.base]
        return not rivals or max(operands, key=lambda node: node.shape.size) not in rivals

    def _annotations_after(self, reader: Node, exchange: Exchange) -> frozenset[int]:
        """The first on each way along which a sharding is handed back unchanged."""
        reached = [reader]
        for node in reached:
            if not is_annotation(node) and len(reached) < _MOST_STEPS:
                reached += [
                    user
                    for user in self.users[node]
                    if (user.action.silent or user.action.elementwise)
                    and not self._is_cut(user, node, exchange)
                    and user not in reached
                ]
        return self._annotations(reached)


def _leaves_shard_map(node: Node) -> bool:
    return any(isinstance(move, Untile) for move in node.action.moves or ())


def is_annotation(node: Node) -> bool:
    """A constraint, which propagation turns into a copy, or an end of a `shard_map`."""
    return node.action.silent and node.instruction.opcode in ("copy", "custom-call")


def declared_block(node: Node) -> tuple[int, ...] | None:
    try:
        return hlo.sharding(node.instruction.attributes["sharding"]).shard_dims(node.shape.dims)
    except hlo.HloError:
        return None


def split_dimensions(node: Node, exchange: Exchange) -> tuple[int, ...] | None:
    """Those that are declared split among the devices that take part. None if nothing is said."""
    text = node.instruction.attributes.get("sharding")
    if text is None or node.instruction.shape.is_tuple:
        return None
    return _split_dimensions(text, len(node.shape.dims), exchange)


@cache
def _split_dimensions(text: str, rank: int, exchange: Exchange) -> tuple[int, ...] | None:
    try:
        positions = hlo.sharding(text).positions(rank, exchange.devices)
    except hlo.HloError:
        return None
    return tuple(d for d in range(rank) if _overlap(varying(positions[:, d]), exchange))


@cache
def _overlap(spread: Modes, exchange: Exchange) -> bool:
    return extent(common(mask_of(spread), exchange.involved, exchange.devices)) > 1
