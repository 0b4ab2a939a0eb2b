"""Elements of an action that every device runs. The device is the leading digit of a position."""

from functools import partial

import numpy as np

from covan_jax.engine.graph.actions import Action
from covan_jax.engine.graph.exchanges import Array, Read, sample_collective
from covan_jax.modes import Positions
from hlo import semantics


def sample_on_devices(action: Action, at: Positions, read: Read) -> Array:
    bound, shape = action.bound, action.shape
    assert bound is not None
    if at.ndim != 1 or not at.size:
        flat = sample_on_devices(action, at.reshape(-1), read) if at.size else at
        return flat.reshape(at.shape).astype(semantics.working_dtype(shape.dtype))
    device, local = np.divmod(at, shape.size)
    if action.opcode == "partition-id":
        return device.astype(np.uint32)
    if action.exchange:
        result = action.result or 0, shape
        return sample_collective(action.exchange, bound, result, action.combiner, at, read)
    if action.opcode == "dynamic-slice":
        return _dynamic_slice(bound, device, local, read)
    sizes = [operand.size for operand in bound.operand_shapes]
    if action.elementwise and all(size == shape.size for size in sizes):
        return bound.sample(at, read)

    def read_on(number: int, k: int, positions: Positions) -> Array:
        return read(k, number * sizes[k] + positions)

    values = np.empty(at.shape, semantics.working_dtype(shape.dtype))
    for number in np.unique(device).tolist():
        own = device == number
        values[own] = bound.sample(local[own], partial(read_on, number))
    return values


def _dynamic_slice(
    bound: semantics.Bound, device: Positions, local: Positions, read: Read
) -> Array:
    """It is how a device finds its own part of anything, so all devices are taken at once."""
    whole, piece = bound.operand_shapes[0], bound.instruction.shape
    numbers, back = np.unique(device, return_inverse=True)
    positions = device
    for d, coordinate in enumerate(np.unravel_index(local, piece.dims) if piece.dims else ()):
        last = whole.dims[d] - piece.dims[d]
        start = np.clip(read(1 + d, numbers).astype(float), 0, last)
        positions = positions * whole.dims[d] + start.astype(np.int64)[back] + coordinate
    return read(0, positions)
