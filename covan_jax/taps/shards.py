"""The blocks that devices hold of a tensor: put together, and in the terms of a mesh."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np

from covan_jax.record.meshes import Mesh, declared_meshes, unnamed_mesh
from covan_jax.record.tables import Shard, Tables

Block = tuple[tuple[int, int], ...]
"""Where it starts and stops along each dimension."""


def blocks(shard: Shard | None, dims: tuple[int, ...], devices: int) -> list[Block]:
    """For each device, without its padding."""
    if shard is None:
        return [tuple((0, length) for length in dims)] * devices
    return [
        tuple(
            (min(start, length), min(start + size, length))
            for start, size, length in zip(starts, shard.dims, dims)
        )
        for starts in shard.starts
    ]


class Assembly:
    """Which devices to ask for a tensor.

    `places` has each device's coordinates along the manual axes. There is a tensor for each place.
    """

    def __init__(
        self, shard: Shard | None, dims: tuple[int, ...], places: Sequence[tuple[int, ...]]
    ) -> None:
        self.dims, self.places = dims, places
        self.block_dims = shard.dims if shard else dims
        summands = {device: group for group in (shard.summed if shard else ()) for device in group}
        # The devices whose arrays add up to each block. Of replicas, the first will do.
        self.sources: defaultdict[tuple[int, ...], dict[Block, list[int]]] = defaultdict(dict)
        for device, block in enumerate(blocks(shard, dims, len(places))):
            self.sources[places[device]].setdefault(block, summands.get(device, [device]))

    @property
    def is_complete(self) -> bool:
        """Whether the devices of each place hold all of its tensor between them."""
        return all(
            sum(prod(stop - start for start, stop in block) for block in held) == prod(self.dims)
            for held in self.sources.values()
        )

    def whole(self, place: tuple[int, ...], held: Sequence[np.ndarray]) -> np.ndarray:
        """`held` has each device's block, with its padding."""
        parts = {
            block: _total([held[device] for device in devices])
            for block, devices in self.sources[place].items()
        }
        first = next(iter(parts.values()))
        if len(parts) == 1 and first.shape == self.dims:
            return first
        whole = np.empty(self.dims, first.dtype)
        for block, part in parts.items():
            own = tuple(slice(stop - start) for start, stop in block)
            whole[tuple(slice(*ends) for ends in block)] = part[own]
        return whole


def _total(summands: list[np.ndarray]) -> np.ndarray:
    first = summands[0]
    if len(summands) == 1:
        return first
    wide = np.float32 if np.can_cast(first.dtype, np.float32) else first.dtype
    with np.errstate(all="ignore"):  # padding may hold anything
        return np.asarray(np.sum(summands, 0, wide)).astype(first.dtype)


class Meshes:
    """Those of one program."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def describe(self, shard: Shard) -> tuple[str, tuple[str, ...]]:
        """Its partition spec, and the axes over which it is a partial sum."""
        groups = tuple(map(tuple, shard.summed))
        meshes = self._named or [
            unnamed_mesh(shard.devices, [groups] if groups else [], shard.tiles)
        ]
        mesh = min(meshes, key=lambda mesh: len(mesh.spec(shard)))  # with the fewest parts of axes
        return mesh.spec(shard), mesh.axes(groups)

    @cached_property
    def _named(self) -> list[Mesh]:
        program = self._tables.program
        meshes = [*declared_meshes(self._tables.first_text), *map(Mesh, program.meshes)]
        return [mesh for mesh in meshes if mesh.devices == program.devices]
