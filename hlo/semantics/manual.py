"""What the borders of a `shard_map` compute, before the partitioner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo import borders
from hlo.errors import HloError
from hlo.ir import Instruction
from hlo.semantics.collectives import Exchange, Inputs
from hlo.semantics.interpreter import Bound
from hlo.semantics.shards import block
from hlo.semantics.values import Array, Unsupported, Value


class Entrance(Exchange):
    def __init__(self, bound: Bound, cuts: Sequence[borders.Cut]) -> None:
        super().__init__(bound)
        self.cuts = cuts

    def sources(self, device: int) -> Sequence[int]:
        return (device,)

    def part(self, device: int) -> Any:
        return tuple(cut.places[device] for cut in self.cuts)

    def compute(self, part: Any, inputs: Inputs) -> Value:
        pieces = []
        for x, cut, (position, summand) in zip(inputs[0], self.cuts, part):
            piece = x[block(position, cut.dims)]
            # Any summands with the right total will do, as only linear functions may read them.
            pieces.append(np.zeros_like(piece) if summand else piece)
        return self.packed(pieces)


class Exit(Entrance):
    def sources(self, device: int) -> Sequence[int]:
        return [peer for cut in self.cuts for peer in cut.peers[device]]

    def part(self, device: int) -> Any:
        return tuple(tuple(cut.places[peer] for peer in cut.peers[device]) for cut in self.cuts)

    def compute(self, part: Any, inputs: Inputs) -> Value:
        sources = iter(inputs)
        wholes: list[Array] = []
        for number, (cut, places) in enumerate(zip(self.cuts, part)):
            pieces = [next(sources)[number] for _ in places]
            whole = np.empty(cut.whole, pieces[0].dtype)
            for piece, (position, summand) in zip(pieces, places):
                at = block(position, cut.dims)
                whole[at] = whole[at] + piece if summand else piece
            wholes.append(whole)
        return self.packed(wholes)


def border(
    bound: Bound, around: Sequence[Instruction], module: Mapping[str, str], devices: int
) -> Exchange:
    """The meaning of one that `is_border`, given its computation and its module's attributes."""
    try:
        cuts = borders.cuts(bound.instruction, bound.operand_shapes, around, module, devices)
    except HloError as error:
        raise Unsupported(str(error)) from error
    return (Entrance if borders.is_entrance(bound.instruction) else Exit)(bound, cuts)
