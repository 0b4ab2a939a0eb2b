"""The first-stage tensors that a final node holds: all of one, a shard, or a part of a sum."""

from collections.abc import Iterable, Iterator
from functools import cache
from math import prod

import numpy as np

from covan_jax.engine.graph.devices import Mask, table
from covan_jax.engine.graph.lifting import whole_sum
from covan_jax.engine.graph.nodes import Class, Node
from covan_jax.engine.graph.tilings import Tiling, tile
from covan_jax.engine.graph.views import Dims, View, on_devices
from covan_jax.engine.lineage.values import Held, Holdings
from covan_jax.modes import Modes, compose, inverse, joined, locate
from covan_jax.record.tables import Link, Shard


class Links:
    """`nodes` are those of the last stage."""

    def __init__(self, holdings: Holdings, nodes: Iterable[Node], devices: int) -> None:
        self.holdings, self.devices = holdings, devices
        self._sums: dict[Class, list[tuple[Class, Modes, Mask]]] = {}  # by what they add up
        for node in nodes if devices > 1 else ():
            if node.live and node.action.combiner == "add" and node.action.exchange:
                self._note_sum(node, node.action.exchange.involved)

    def of(
        self, node: Node, result: int, among: Iterable[int] | None
    ) -> Iterator[tuple[Held, Link]]:
        """Only of the origins `among`, if given."""
        shown = node.view
        for held in self.holdings.of(node.cls, among):
            if link := self._link(held, shown, result, ()):
                yield held, link
        for total, modes, summed in self._sums.get(node.cls, ()):
            if (in_total := compose(shown.modes, modes)) is None:
                continue
            view = on_devices(shown.dims, in_total, shown.devices)
            for held in self.holdings.of(total, among):
                if link := self._link(held, view, result, summed):
                    yield held, link

    def _note_sum(self, node: Node, summed: Mask) -> None:
        (part,), total = (
            node.operands,
            whole_sum(node.action, node.operands[0].view.dims, node.view),
        )
        if total is None or not part.view.spread:
            return
        modes = compose(inverse(part.view.modes), total.over(self.devices))
        if modes is not None and (node.cls, modes, summed) not in self._sums.get(part.cls, ()):
            self._sums.setdefault(part.cls, []).append((node.cls, modes, summed))

    def _link(self, held: Held, shown: View, result: int, summed: Mask) -> Link | None:
        if held.devices == shown.devices == 1 and not summed and not held.padded:
            if prod(held.dims) != shown.size:
                return None
            return Link(held.origin, held.modes, shown.modes, result, held.result)
        if held.modes is None:
            return None
        whole = on_devices(held.dims, held.modes, held.devices)
        found = _block(whole, shown, self.devices)
        if found is None:
            return None
        tiling, origin_modes, modes = found
        shard = None
        if summed or held.padded or tiling.block != held.dims:
            shard = Shard(self.devices, tiling.block, tiling.tiles, summed)
        return Link(held.origin, origin_modes, modes, result, held.result, shard)


@cache
def _block(whole: View, shown: View, devices: int) -> tuple[Tiling, Modes, Modes] | None:
    """The tiling under which each device's block of one view has the elements of the other."""
    offsets = table(shown.spread, devices) - table(whole.spread, devices)
    firsts = locate(inverse(whole.modes), offsets)
    if (offsets < 0).any() or (firsts >= prod(whole.dims)).any():
        return None
    starts = np.reshape(np.unravel_index(firsts, whole.dims) if whole.dims else (), (-1, devices)).T
    block: Dims = tuple(
        int(column[column > 0].min(initial=size)) for column, size in zip(starts.T, whole.dims)
    )
    tiling = Tiling.of(block, starts // np.array(block, int))
    tiled = tile(whole, tiling) if tiling else None
    if not tiling or not tiled or tiled.spread != shown.spread or prod(block) != prod(shown.dims):
        return None
    return tiling, _on_one_device(tiled), _on_one_device(shown)


def _on_one_device(shown: View) -> Modes:
    """Its map into an array that has no other device's elements."""
    return joined(
        (size, stride // prod(n for n, other in shown.spread if 0 < other < stride))
        for size, stride in shown.local
    )
