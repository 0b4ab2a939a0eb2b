"""Compares two tensors element by element, where one may be cut into shards."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from covan_jax.verification.against.tensors import Tensor
from hlo.semantics.comparison import distance, magnitude
from hlo.semantics.shards import block
from hlo.semantics.values import Array

_MOST_BLOCKS = 64
_MOST_AXES = 5  # whose orders are all tried

Tolerance = tuple[float, float]


def tolerance_of(a: Tensor, b: Tensor) -> Tolerance:
    return a.tolerance[0] + b.tolerance[0], a.tolerance[1] + b.tolerance[1]


def is_close(a: Array, b: Array, tolerance: Tolerance) -> bool:
    if a.shape != b.shape:
        return False
    a, b = (x.astype(np.result_type(x.dtype, float), copy=False) for x in (a, b))
    return bool((distance(a, b) <= tolerance[0] * magnitude(a) + tolerance[1]).all())


def agree(a: Tensor, b: Tensor) -> bool | None:
    """Whether the pieces of one are the blocks of the other. None if their shapes cannot tell."""
    small, large = sorted((a, b), key=lambda tensor: tensor.pieces[0].size)
    tolerance, dims = tolerance_of(a, b), small.pieces[0].shape
    if dims == large.pieces[0].shape and small.held.keys() == large.held.keys():
        return all(is_close(x, large.held[device], tolerance) for device, x in small.held.items())
    blocks = list(_blocks(large.pieces[0], dims))
    if len(large.pieces) > 1 or not 0 < len(blocks) <= len(small.held):
        return None
    found = np.array([[is_close(x, block, tolerance) for block in blocks] for x in small.pieces])
    return bool(found.any(0).all() and found.any(1).all())


def _blocks(x: Array, dims: tuple[int, ...]) -> Iterator[Array]:
    if len(dims) == x.ndim and all(part and not n % part for n, part in zip(x.shape, dims)):
        for position in np.ndindex(*(n // part for n, part in zip(x.shape, dims))):
            yield x[block(position, dims)]


def reordering(a: Tensor, b: Tensor) -> str:
    """How two tensors with the same elements differ."""
    small, large = sorted((a, b), key=lambda tensor: tensor.pieces[0].size)
    tolerance, how = tolerance_of(a, b), set()
    for x in small.pieces:
        blocks = list(_blocks(large.pieces[0], x.shape)) or large.pieces[:1]
        how.add(next(filter(None, (_reordering(x, y, tolerance) for y in blocks)), None))
    return (len(how) == 1 and how.pop()) or "with its elements in another order"


def _reordering(a: Array, b: Array, tolerance: Tolerance) -> str | None:
    if is_close(a, b, tolerance):
        return None
    for order in permutations(range(b.ndim)) if b.ndim <= _MOST_AXES else ():
        if is_close(a, b.transpose(order), tolerance):
            return "transposed"
    for axis in range(b.ndim if a.shape == b.shape else 0):
        if is_close(a, np.flip(b, axis), tolerance):
            return f"reversed along axis {axis}"
    for axis in range(b.ndim if a.shape == b.shape else 0):
        for count in range(2, min(b.shape[axis], _MOST_BLOCKS) + 1):
            if not b.shape[axis] % count and _has_blocks_of(a, b, axis, count, tolerance):
                return f"with its {count} blocks along axis {axis} in another order"
    return None


def _has_blocks_of(a: Array, b: Array, axis: int, count: int, tolerance: Tolerance) -> bool:
    theirs = np.split(b, count, axis)
    return all(any(is_close(x, y, tolerance) for y in theirs) for x in np.split(a, count, axis))
