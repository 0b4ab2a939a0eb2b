"""Which constraints and arguments a split of the partitioner's input comes from.

Sharding propagation hands a split on from tensor to tensor, in both directions. Where it did, the
partitioner needs no collective. So the collectives cut the program into regions, and the split of
a region comes from the annotations and the arguments in it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.axes import FREE, SUMMED
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.devices import Mask, common, mask_of, varying
from covan_jax.engine.graph.exchanges import Exchange
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.graph.tilings import Untile
from covan_jax.engine.lineage.lineage import Lineage, Numbers, Region, union
from covan_jax.modes import Modes, extent

_MOST_ARGUMENTS = 8  # where more agree on a split, to name some would mislead
_MOST_STEPS = 64  # from a reader to the constraints that decide its sharding


class Need(NamedTuple):
    """What one collective is for, in the nodes of the stage before the partitioner."""

    exchange: Exchange | None
    tensor: Node
    reader: Node | None  # none for an output; the tensor itself if it is not complete without it
    sums: bool = False  # it adds up the parts of the tensor
    misplaced: bool = False  # the tensor was computed in other blocks than it is to have
    halo: bool = False  # it sends the edges of blocks, which stay as they are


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
            if not need.halo:
                self._needs[need.reader].append(need)
        self._regions: dict[Mask, dict[Node, Region]] = {}

    def regions(self, need: Need) -> list[Region]:
        """The collective would go if any one of these were not split as it is."""
        exchange, tensor, reader = need[:3]
        if exchange is None:
            return []
        if exchange.involved not in self._regions:
            self._regions[exchange.involved] = self._partition(exchange)
        of, pins = self._regions[exchange.involved], frozenset[int]()
        if need.sums:
            sides = list(self.operands(tensor))
        elif reader is tensor:
            sides = [tensor, *self.operands(tensor)]
        elif reader is None or need.halo or self._needs_whole(reader, tensor, exchange):
            sides = [tensor]
        else:
            rivals = [o for o in self._joined(reader, exchange) if o in of]
            sides = [tensor, reader, *rivals]
            free = self._roles(reader, tensor, exchange) == {FREE}
            if free and self._outweighs(reader, tensor, rivals):
                pins = self._annotations_after(reader, exchange)
        return [*(of[node] for node in sides if node in of), Region(pins, frozenset())]

    def overruling(self, need: Need) -> frozenset[int]:
        """The annotations that ask for other blocks of a result than its operands give it."""
        if need.exchange and _is_overruled(need):
            return self._annotations_after(need.tensor, need.exchange)
        return frozenset()

    def asking(self, reader: Node) -> Numbers:
        """Its origins. The annotation that a `shard_map` begins with may have no line."""
        users = self.users[reader] if is_annotation(reader) else ()
        nodes = reader, *(user for user in users if user.action.opcode == "shard_map")
        return union(self.lineages[node].own or self.lineages[node].work for node in nodes)

    def _partition(self, exchange: Exchange) -> dict[Node, Region]:
        """A constraint that only repeats a given split is no cause: all stays without it.

        Of the others only the nearest count, since each hides those behind it.
        """
        split = {node for node in self.nodes if self._is_split(node, exchange)}
        neighbours = defaultdict(list)
        for node in self.nodes:
            apart = any(it.sums or _is_overruled(it) for it in self._needs_of(node, exchange))
            ends = self._joined(node, exchange) if apart else [node, *self._joined(node, exchange)]
            for first, second in pairwise(end for end in ends if end in split):
                neighbours[first].append(second)
                neighbours[second].append(first)
        regions: dict[Node, Region] = {}
        for members in _components(split, neighbours):
            arguments = [node for node in members if node.action.kind is Kind.PARAMETER]
            if arguments or any(map(_leaves_shard_map, members)):
                named = arguments if len(arguments) <= _MOST_ARGUMENTS else []
                numbers = frozenset(int(it.instruction.operation.literal) for it in named)
                regions.update(dict.fromkeys(members, Region(frozenset(), numbers)))
                continue
            borders = {node for node in members if self._annotations([node])}
            regions.update({it: Region(self._annotations([it]), frozenset()) for it in borders})
            for inner in _components(set(members) - borders, neighbours):
                around = self._annotations(it for node in inner for it in neighbours[node])
                regions.update(dict.fromkeys(inner, Region(around, frozenset())))
        return regions

    def _annotations(self, nodes: Iterable[Node]) -> frozenset[int]:
        """The origins of those that the nodes are, or have taken their shardings from."""
        found: set[int] = set()
        for node in nodes:
            found.update(self.lineages[node].pins, self.asking(node) if is_annotation(node) else ())
        return frozenset(found)

    def _needs_of(self, reader: Node, exchange: Exchange) -> list[Need]:
        return [
            need
            for need in self._needs.get(reader, ())
            if need.exchange and _overlap(need.exchange.involved, exchange)
        ]

    def _joined(self, reader: Node, exchange: Exchange) -> list[Node]:
        """The operands whose split it shares. Propagation passes a sort, which gathers anyway."""
        moved = {
            need.tensor.base
            for need in self._needs_of(reader, exchange)
            if need.tensor is not reader and not self._needs_whole(reader, need.tensor, exchange)
        }
        return [operand for operand in self.operands(reader) if operand.base not in moved]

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
            if not self._annotations([node]) and len(reached) < _MOST_STEPS:
                reached += [
                    user
                    for user in self.users[node]
                    if (user.action.silent or user.action.elementwise)
                    and node in self._joined(user, exchange)
                    and user not in reached
                ]
        return self._annotations(reached)


def _components(nodes: set[Node], neighbours: Mapping[Node, list[Node]]) -> Iterator[list[Node]]:
    left = set(nodes)
    while left:
        members = [left.pop()]
        for member in members:
            reached = left.intersection(neighbours[member])
            left -= reached
            members += reached
        yield members


def _is_overruled(need: Need) -> bool:
    """A sort, say, is computed in blocks of its own choice, whatever its result is to have."""
    action = need.tensor.action
    roles = {axis.role for axis in action.axes} if action.axes is not None else {action.opcode}
    return need.misplaced and (action.elementwise or roles <= {FREE, SUMMED})


def _leaves_shard_map(node: Node) -> bool:
    return any(isinstance(move, Untile) for move in node.action.moves or ())


def is_annotation(node: Node) -> bool:
    """A constraint, which propagation turns into a copy, or an end of a `shard_map`."""
    return node.action.silent and node.instruction.opcode in ("copy", "custom-call")


def declared_block(node: Node) -> tuple[int, ...] | None:
    try:
        sharding = hlo.sharding(node.instruction.attributes["sharding"])
        leaf = sharding.elements[node.action.result or 0] if sharding.elements else sharding
        return leaf.shard_dims(node.shape.dims)
    except (hlo.HloError, LookupError):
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
