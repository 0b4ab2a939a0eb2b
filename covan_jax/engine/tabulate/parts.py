"""The tensors of a final collective: what each is, and how it is split before and after."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from math import prod

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.listing import Listing, Row
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.lineage.lineage import NOTHING, Cause, Lineage, Numbers, union
from covan_jax.record.tables import Instruction, Part, Shard
from hlo import Shape, opcodes

_WHOLE = Shard(1, (), ())
_MOST_STEPS = 32  # among the slices and concatenations around a collective
_SLICES = "dynamic-slice", "slice"


class Parts:
    """The instructions have their links already, unless there is only the last stage."""

    def __init__(
        self,
        listing: Listing,
        instructions: Sequence[Instruction],
        lineages: Mapping[Node, Lineage],
    ) -> None:
        self.listing, self.instructions, self.lineages = listing, instructions, lineages

    def of(self, row: Row) -> tuple[Part, ...]:
        """The results of an all-to-all, one for each peer, are of one tensor."""
        if row.nodes[0].siblings:
            return (self._moved(row.nodes),)
        return tuple(part for node in row.nodes for part in self._of_node(node))

    def _of_node(self, node: Node) -> list[Part]:
        pieces = self.lineages.get(node, NOTHING).pieces
        if not pieces:
            return [self._moved([node])]
        width = node.shape.bytes / node.shape.size
        return [
            _part(round(it.shape.size * width), it.shape, it.origins, [it.cause]) for it in pieces
        ]

    def _moved(self, nodes: Sequence[Node]) -> Part:
        node, lineages = nodes[0], [self.lineages.get(node, NOTHING) for node in nodes]
        size, origins = sum(it.shape.bytes for it in nodes), union(it.work for it in lineages)
        part = _part(size, node.shape, origins, [lineage.cause for lineage in lineages])
        if node.operands:
            part.argument, part.sliced = _argument_under(node.operands[0])
            part.sliced &= not node.siblings
        if node.operands and part.added:
            part.before, part.after = self._shards(node, part)
            part.sliced |= _is_halo(node, part)
        return part

    def _shards(self, node: Node, part: Part) -> tuple[Shard | None, Shard | None]:
        """Of one origin that both sides hold, and if possible of the tensor that was asked for."""
        before = self._nearest(node.operands[0], lambda it: it.operands[:1] if _moves(it) else ())
        after = self._nearest(node, lambda it: filter(_moves, it.users))
        both = [origin for origin in before if origin in after]
        asked = [origin for origin in part.tensor if origin in (both or before)]
        if both:
            return before[(asked or both)[0]], after[(asked or both)[0]]
        if part.argument is not None:  # it is told as the argument, whichever origin that is
            asked += before
        return before[asked[0]] if asked else None, None

    def _nearest(self, start: Node, onward: Callable[[Node], Iterable[Node]]) -> dict[int, Shard]:
        """By origin: its shard, in the first node on the way that holds any."""
        reached = [start]
        for node in reached:
            number, result = self._holders.get(node, (None, 0))
            links = () if number is None else self.instructions[number].same_value
            if shards := {it.origin: it.shard or _WHOLE for it in links if it.result == result}:
                return shards
            if len(reached) < _MOST_STEPS:
                reached += onward(node)
        return {}

    @cached_property
    def _holders(self) -> dict[Node, tuple[int, int]]:
        """The instruction that has each node's links, and which of its results the node is."""
        return {node: (row.number, result) for row, result, node in self.listing.tensors()}


def _part(size: int, shape: Shape, origins: Numbers, causes: Sequence[Cause | None]) -> Part:
    known = [cause for cause in causes if cause]
    return Part(
        size,
        shape.array_type,
        added=bool(known),
        tensor=union(cause.tensor for cause in known) if known else origins,
        readers=union(cause.origins for cause in known),
        constraints=union(cause.constraints for cause in known),
        arguments=union(cause.arguments for cause in known),
    )


def _moves(node: Node) -> bool:
    return node.action.silent or node.action.opcode in opcodes.MOVEMENT


def _is_halo(node: Node, part: Part) -> bool:
    """Whether it sends less than the block that a device has."""
    block = prod(part.before.dims) if part.before else 0
    return node.action.opcode == "collective-permute" and node.shape.size < block


def _argument_under(node: Node) -> tuple[int | None, bool]:
    """The parameter whose elements it has, and whether it has only a slice of them."""
    sliced, node = False, node.base
    while node.action.opcode in (*_SLICES, "all-gather", "collective-permute"):
        # A device takes its own block by a literal index, which depends on its number alone.
        sliced |= node.action.opcode == "slice" or not all(i.cls.literal for i in node.operands[1:])
        node = node.operands[0].base
    if node.action.kind is not Kind.PARAMETER or node.instruction.shape.is_tuple:
        return None, False
    return int(node.instruction.operation.literal), sliced
