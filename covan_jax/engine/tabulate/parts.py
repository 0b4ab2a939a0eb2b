"""The tensors of a final collective: what each is, and how it is split before and after."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from math import prod

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.listing import Listing, Row
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.lineage.collectives import joined_cause
from covan_jax.engine.lineage.lineage import NOTHING, Lineage, Numbers, union
from covan_jax.record.tables import Instruction, Part, Shard
from hlo import opcodes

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
        """The results of an all-to-all, one for each peer, are pieces of one tensor."""
        if row.nodes[0].siblings:
            return (self._part(row.nodes),)
        return tuple(self._part([node]) for node in row.nodes)

    def _part(self, nodes: Sequence[Node]) -> Part:
        node, lineages = nodes[0], [self.lineages.get(node, NOTHING) for node in nodes]
        size = sum(node.shape.bytes for node in nodes)
        part = Part(size, node.shape.array_type, tensor=union(it.own or it.work for it in lineages))
        causes = [lineage.cause for lineage in lineages if lineage.cause]
        if cause := joined_cause(causes):
            part.added, part.tensor, part.readers = True, cause.tensor, cause.origins
            part.constraints = union(cause.constraints for cause in causes)
            part.arguments = union(cause.arguments for cause in causes)
        if node.operands:
            part.argument, part.sliced = _argument_under(node.operands[0])
            part.sliced &= not node.siblings
        if node.operands and part.added:
            part.before, part.after = self._shards(node, part.tensor)
            part.sliced |= _is_halo(node, part)
        return part

    def _shards(self, node: Node, tensor: Numbers) -> tuple[Shard | None, Shard | None]:
        """Of one origin that both sides hold, and if possible of the tensor that was asked for."""
        before = self._nearest(node.operands[0], lambda it: it.operands[:1] if _moves(it) else ())
        after = self._nearest(node, lambda it: filter(_moves, it.users))
        both = [origin for origin in before if origin in after]
        if not both:
            return next((before[origin] for origin in tensor if origin in before), None), None
        origin = next((origin for origin in tensor if origin in both), both[0])
        return before[origin], after[origin]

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


def _moves(node: Node) -> bool:
    return node.action.silent or node.action.opcode in opcodes.MOVEMENT


def _is_halo(node: Node, part: Part) -> bool:
    """Whether it sends less than the block that a device has."""
    block = prod(part.before.dims) if part.before else 0
    return sum(operand.shape.size for operand in node.operands) < block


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
