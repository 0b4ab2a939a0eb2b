"""From a whole tensor to the shards that devices hold, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo.semantics.values import Array
from hlo.sharding import Sharding


def block(position: Sequence[int], dims: Sequence[int]) -> Any:
    """The index of one tile of these dimensions."""
    return (*(slice(at * size, (at + 1) * size) for at, size in zip(position, dims)), ...)


def split(array: Any, sharding: Sharding, devices: int, padding: Any = 0) -> list[Array]:
    """Lay a tensor out on devices.

    Args:
        array: The whole tensor.
        sharding: Its sharding. Along an unreduced axis the first device gets all, the others zeros.
        devices: How many there are.
        padding: Fills up the last tiles of a dimension that does not divide evenly.

    Returns:
        Each device's shard. Devices with the same tile get the same object.

    Example:
        >>> split(np.arange(3), hlo.sharding("{devices=[2]<=[2]}"), 2, padding=-1)
        [array([0, 1]), array([ 2, -1])]
    """
    whole = np.asarray(array)
    dims = sharding.shard_dims(whole.shape)
    padded = tuple(size * count for size, count in zip(dims, sharding.tiles(whole.ndim)))
    if padded != whole.shape:
        whole, inner = np.full(padded, padding, whole.dtype), whole
        whole[block([0] * inner.ndim, inner.shape)] = inner
    positions = list(map(tuple, sharding.positions(whole.ndim, devices).tolist()))
    tiles = {position: whole[block(position, dims)] for position in set(positions)}
    nothing = np.broadcast_to(np.zeros((), whole.dtype), dims)
    return [nothing if k else tiles[at] for at, k in zip(positions, sharding.unreduced(devices))]


def assemble(shards: Sequence[Any], sharding: Sharding, dims: Sequence[int]) -> Array:
    """Put a tensor together from its shards.

    Args:
        shards: Each device's. Of those with the same tile, the first is read.
        sharding: The tensor's sharding. Shards along an unreduced axis are added up.
        dims: The whole tensor's dimensions.

    Returns:
        The whole tensor, without padding.

    Example:
        >>> assemble([[0, 1], [2, -1]], hlo.sharding("{devices=[2]<=[2]}"), [3])
        array([0, 1, 2])
    """
    if sharding.kind == "maximal":
        return np.asarray(shards[sharding.devices[0]])
    tile, count = sharding.shard_dims(dims), len(shards)
    padded = [size * tiles for size, tiles in zip(tile, sharding.tiles(len(dims)))]
    whole = np.zeros(padded, np.asarray(shards[0]).dtype)
    holders: dict[tuple[int, tuple[int, ...]], Any] = {}
    positions = map(tuple, sharding.positions(len(dims), count).tolist())
    for summand, position, shard in zip(sharding.unreduced(count).tolist(), positions, shards):
        holders.setdefault((summand, position), shard)
    for summand, position in sorted(holders):
        at, shard = block(position, tile), holders[summand, position]
        whole[at] = whole[at] + shard if summand else shard
    return np.asarray(whole[block([0] * len(dims), dims)])
