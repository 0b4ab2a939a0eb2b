"""Groups of devices and shards in the terms of a mesh: its axes, and partition specs."""

import re
from collections.abc import Iterable, Sequence
from math import prod

import numpy as np

from covan_jax.modes import Modes, Positions, fit, locate
from covan_jax.record.tables import Shard
from hlo import meshes

Groups = tuple[tuple[int, ...], ...]

# The meshes in `replica_groups` are XLA's own, with names such as 'axis_0'.
_DECLARED = re.compile(rf"(?:#sdy\.|sharding=\{{+){meshes.MESH}")


class Mesh:
    """The axes that have more than one device. Unnamed ones go by their place and their size."""

    def __init__(self, sizes: dict[str, int], order: Positions | None = None) -> None:
        self.sizes = {name: size for name, size in sizes.items() if size > 1}
        self.devices = prod(self.sizes.values())
        places = np.arange(self.devices) if order is None else np.argsort(order)
        columns = np.unravel_index(places, tuple(self.sizes.values())) if self.sizes else ()
        self._coordinates = dict(zip(self.sizes, columns))  # of each device

    def axes(self, groups: Groups) -> tuple[str, ...]:
        """Those along which the devices of a group differ."""
        pairs = np.array([(group[0], device) for group in groups for device in group], int)
        firsts, others = pairs.reshape(-1, 2).T % self.devices
        return tuple(n for n, at in self._coordinates.items() if (at[firsts] != at[others]).any())

    def spec(self, shard: Shard, gathered: Sequence[str] = ()) -> str:
        """As in `P('data',None)`. A part of an axis is written as Shardy does: `'data':(1)2`.

        Axes over which it has since been `gathered` are left out.
        """
        gone = {f"'{name}'" for name in gathered}
        dimensions = [
            [it for it in self._splitting(modes) if it not in gone] for modes in shard.tiles
        ]
        if not any(dimensions):
            return "P()"
        entries = [f"({','.join(axes)})" if len(axes) > 1 else "".join(axes) for axes in dimensions]
        return f"P({','.join(entry or 'None' for entry in entries)})"

    def _splitting(self, tiles: Modes) -> list[str]:
        """The axes that give a device's tile, the most significant first."""
        tile, found = locate(tiles, np.arange(self.devices)), []
        for name, size in self.sizes.items():
            others = [at for other, at in self._coordinates.items() if other != name]
            line = np.flatnonzero(sum(others, np.zeros_like(tile)) == 0)
            along = tile[line[np.argsort(self._coordinates[name][line])]]
            before = 1
            for count, stride in fit(along - along[0]) or ((size, 1),):
                if stride:
                    found.append((stride, f"'{name}'" + (f":({before}){count}" * (count < size))))
                before *= count
        return [text for _, text in sorted(found, reverse=True)]


def declared_meshes(text: str) -> list[Mesh]:
    """Those that a module names, for Shardy or in its shardings."""
    matches = {match[0].partition("mesh")[2]: match for match in _DECLARED.finditer(text)}
    read = map(meshes.Mesh.read, matches.values())
    return [Mesh({n.strip("'\""): size for n, size in it.sizes.items()}, it.devices) for it in read]


def unnamed_mesh(devices: int, groups: Iterable[Groups], tiles: Iterable[Modes]) -> Mesh:
    """The coarsest that has an axis for each way in which the devices are grouped or split."""
    ends = {prod(size for size, _ in modes[k:]) for modes in tiles for k in range(len(modes))}
    for first, *_ in groups:
        for size, stride in fit(np.sort(first) - min(first)) or ():
            ends |= {stride, size * stride}
    sizes, weight = [], 1
    for end in sorted(ends | {devices}):
        if end > weight and end % weight == 0 and devices % end == 0:
            sizes.append(end // weight)
            weight = end
    return Mesh({f"axis{place}[{size}]": size for place, size in enumerate(reversed(sizes))})


def best_mesh(candidates: Sequence[Mesh], groups: Groups) -> Mesh:
    """The first of those whose axes span the fewest devices beyond a group."""
    return min(candidates, key=lambda mesh: prod(mesh.sizes[name] for name in mesh.axes(groups)))
