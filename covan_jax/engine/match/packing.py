"""XLA may sum several tensors in one all-reduce, by joining them first and slicing the result."""

from itertools import accumulate
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.devices import Mask
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.views import View
from covan_jax.modes import plain


class Packed(NamedTuple):
    """A slice is the sum of this tensor along these digits."""

    summand: Class
    view: View
    summed: Mask


def packed(cls: Class) -> Packed | None:
    if cls.action.opcode != "slice" or len(cls.view.dims) != 1 or not cls.action.bound:
        return None
    total = cls.operands[0]
    exchange = total.action.exchange
    if total.action.opcode != "all-reduce" or total.action.combiner != "add" or not exchange:
        return None
    joined, whole = total.operands[0], cls.views[0].dims
    if joined.action.opcode != "concatenate" or not exchange.uniform:
        return None
    shown = cls.views[0], total.view, total.views[0], joined.view
    if any(each.dims != whole or each.local != plain(whole[0]) for each in shown):
        return None
    ((start, limit, step),) = hlo.slices(cls.action.bound.instruction.attributes["slice"])
    ends = accumulate(piece.dims[0] for piece in joined.views)
    for summand, piece, end in zip(joined.operands, joined.views, ends):
        if (start, limit, step) == (end - piece.dims[0], end, 1):
            return Packed(summand, piece, exchange.involved)
    return None


def read_by(cls: Class) -> tuple[Class, ...]:
    """Its operands, but of such a slice its own summand alone."""
    found = packed(cls)
    return (found.summand,) if found else cls.operands
