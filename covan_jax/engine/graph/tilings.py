"""Tilings: which block of a whole tensor each device holds."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covan_jax.engine.graph.devices import table
from covan_jax.engine.graph.views import Dims, View, on_devices
from covan_jax.modes import Modes, Positions, fit, joined, split


class Tiling(NamedTuple):
    """Blocks may reach past the end of the tensor, where they hold padding."""

    devices: int
    block: Dims
    tiles: tuple[Modes, ...]  # for each dimension, the map from a device to its tile

    @staticmethod
    def of(block: Dims, positions: Positions) -> "Tiling | None":
        """From each device's tile along each dimension. None if strides cannot say that."""
        tiles = tuple(modes for column in positions.T if (modes := fit(column)) is not None)
        return Tiling(len(positions), block, tiles) if len(tiles) == len(block) else None

    @property
    def counts(self) -> Dims:
        return tuple(int(table(modes, self.devices).max()) + 1 for modes in self.tiles)

    @property
    def padded(self) -> Dims:
        """The dimensions of all the blocks together."""
        return tuple(count * size for count, size in zip(self.counts, self.block))


class Shard(NamedTuple):
    """A tiling of a tensor with these dimensions."""

    whole: Dims
    tiling: Tiling

    def locate(self, at: Positions) -> tuple[Positions, NDArray[np.bool_]]:
        """From positions in the blocks to those in the whole, and which of them are no padding.

        In both the device is the leading digit.
        """
        devices, block, tiles = self.tiling
        device, local = np.divmod(at, prod(block))
        positions, inside = device, np.ones(at.shape, bool)
        for d, coordinate in enumerate(np.unravel_index(local, block) if block else ()):
            coordinate = coordinate + block[d] * table(tiles[d], devices)[device]
            inside &= coordinate < self.whole[d]
            positions = positions * self.whole[d] + coordinate
        return positions, inside


@dataclass(frozen=True, slots=True)
class Tile:
    """The move from a whole tensor to each device's block."""

    tiling: Tiling

    @property
    def source(self) -> Dims:
        return self.tiling.padded

    def apply(self, whole: View) -> View | None:
        devices, block, tiles = self.tiling
        if block == self.source:
            return whole.reshaped(block)
        sizes = [size for pair in zip(self.tiling.counts, block) for size in pair]
        parts = split(whole.local, sizes)
        if parts is None:
            return None
        offsets = table(whole.spread, devices)
        for modes, across, count in zip(tiles, parts[::2], sizes[::2]):
            offsets = offsets + table(across, count)[table(modes, devices)]
        spread = fit(offsets)
        if spread is None:
            return None
        local = [digit for within in parts[1::2] for digit in within]
        return on_devices(block, joined([*spread, *local]), devices)


@dataclass(frozen=True, slots=True)
class Untile:
    """The move from blocks to their whole. Devices that hold one tile each keep their own copy."""

    tiling: Tiling

    @property
    def source(self) -> Dims:
        return self.tiling.block

    def apply(self, shard: View) -> View | None:
        devices, block, tiles = self.tiling
        if block == self.tiling.padded:
            return shard.reshaped(block)
        parts = split(shard.local, block)
        if parts is None:
            return None
        offsets = rest = table(shard.spread, devices)
        local: list[tuple[int, int]] = []
        for modes, within in zip(tiles, parts):
            positions = table(modes, devices)
            _, firsts = np.unique(positions, return_index=True)
            across = fit(offsets[firsts])
            if across is None:
                return None
            local += [*across, *within]
            rest = rest - offsets[firsts][positions]
        spread, whole = fit(rest), self.tiling.padded
        if spread is None or prod(size for size, _ in local) != prod(whole):
            return None
        return on_devices(whole, joined([*spread, *local]), devices)


def tile(whole: View, tiling: Tiling) -> View | None:
    """None if the blocks have padding, or strides cannot say where they are."""
    return Tile(tiling).apply(whole) if tiling.padded == whole.dims else None
