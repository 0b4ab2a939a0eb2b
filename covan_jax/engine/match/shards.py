"""Proposes the tilings under which a new tensor may be a shard of an old one."""

from collections.abc import Iterator
from itertools import islice, permutations
from math import prod

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.devices import runs
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.placement import Placement
from covan_jax.engine.graph.tilings import Tiling
from covan_jax.engine.graph.views import Dims, View
from covan_jax.modes import extent, joined, split

_MOST_TILINGS = 8

_Axes = tuple[int, ...]  # runs of the device's digits, by their places


class Shards:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._by_shape: dict[tuple[View, View], list[Tiling]] = {}

    def tilings(self, old: Class, whole: View, new: Class, shard: View) -> list[Tiling]:
        """First those that the instructions declare, and then any that give this shape."""
        if len(whole.dims) != len(shard.dims):
            return []
        pairs = (old, whole), (new, shard)
        declared = [self._declared(cls, shard.dims) for cls, shown in pairs if shown is cls.view]
        fitting = [tiling for tiling in declared if tiling and _covers(tiling, whole.dims)]
        return list(dict.fromkeys([*fitting, *self.by_shape(whole, shard)]))

    def by_shape(self, whole: View, shard: View) -> list[Tiling]:
        if (whole, shard) not in self._by_shape:
            fits = len(whole.dims) == len(shard.dims) and all(
                map(int.__ge__, whole.dims, shard.dims)
            )
            self._by_shape[whole, shard] = self._enumerate(whole, shard) if fits else []
        return self._by_shape[whole, shard]

    def _declared(self, cls: Class, block: Dims) -> Tiling | None:
        leaf = cls.action.result or 0
        if cls.action.kind in (Kind.CARRY, Kind.EXIT) and cls.loop:
            nodes = cls.loop.carries if cls.action.kind is Kind.CARRY else cls.loop.exits
            leaf = nodes.index(cls.node)
        return self.placement.declared(cls.node.instruction, leaf, block)

    def _enumerate(self, whole: View, shard: View) -> list[Tiling]:
        """Best are those that use just the digits on which the shard differs, and the whole not."""
        devices = self.placement.devices
        sizes = runs([whole.spread, shard.spread, *self.placement.meshes], devices)
        old, new = (split(shown.spread or ((devices, 0),), sizes) for shown in (whole, shard))
        if old is None or new is None:
            return []
        free = tuple(k for k, digit in enumerate(old) if extent(digit) == 1)
        wanted = {k for k in free if extent(new[k]) > 1}
        choices = list(islice(_assignments(whole.dims, shard.dims, sizes, free), 200))
        choices.sort(key=lambda choice: len(wanted ^ {k for axes in choice for k in axes}))
        tilings = []
        for choice in choices[:_MOST_TILINGS]:
            tiles = []
            for axes in choice:
                strides = {k: prod(sizes[j] for j in axes[n + 1 :]) for n, k in enumerate(axes)}
                tiles.append(joined((size, strides.get(k, 0)) for k, size in enumerate(sizes)))
            tilings.append(Tiling(devices, shard.dims, tuple(tiles)))
        return tilings


def _covers(tiling: Tiling, whole: Dims) -> bool:
    return tuple(-(-size // count) for size, count in zip(whole, tiling.counts)) == tiling.block


def _assignments(
    whole: Dims, block: Dims, sizes: list[int], free: _Axes
) -> Iterator[tuple[_Axes, ...]]:
    """For each dimension, the axes that split it."""
    if not whole:
        yield ()
        return
    for count in range(1 if whole[0] == block[0] else len(free) + 1):
        for axes in permutations(free, count):
            if -(-whole[0] // prod(sizes[k] for k in axes)) == block[0]:
                rest = tuple(k for k in free if k not in axes)
                for others in _assignments(whole[1:], block[1:], sizes, rest):
                    yield axes, *others
