"""Values inside a `shard_map`: every device's own, stacked along one axis for each manual axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covan_jax.errors import CovanError

Axes = dict[str, int]
"""The sizes of the manual axes, in the order in which they lead a stack."""


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def gathered(x: Any) -> Any:
    """A NumPy array. Random keys cannot be one, and are only freed from their devices."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:  # other processes have the rest
        return x
    if not is_key(x):
        return np.asarray(x)
    words = jnp.asarray(np.asarray(jax.random.key_data(x)))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))


def library(x: Any) -> Any:
    """The module whose functions take what `gathered` gives."""
    return jnp if isinstance(x, jax.Array) else np


def repeated(x: Any, axes: Axes) -> Any:
    """What every device has alike."""
    if not axes:
        return x
    x = gathered(x)
    return library(x).broadcast_to(x, (*axes.values(), *x.shape))


def where(mask: np.ndarray, new: Any, old: Any) -> Any:
    """Chooses along the leading axes."""
    mask = mask.reshape(mask.shape + (1,) * (np.ndim(new) - mask.ndim))
    new, old = gathered(new), gathered(old)
    return library(new).where(mask, new, old)


def entered(x: Any, spec: Any, outer: Axes, inner: Axes) -> Any:
    """An operand of a `shard_map`, as its body gets it."""
    if spec.unreduced:
        raise CovanError(
            "an unreduced operand of a shard_map is needed, and only its total is known: "
            "tap a tensor that a kernel computes from it"
        )
    x = gathered(x)
    splits = _splits(spec, x.ndim - len(outer), inner)
    block = [
        length // int(np.prod([inner[axis] for axis in axes]))
        for length, axes in zip(x.shape[len(outer) :], splits)
    ]
    sizes: dict[Any, int] = {**inner, **dict(enumerate(block))}
    unused, used = _labels(splits, outer, inner)
    x = x.reshape([1] * len(unused) + [sizes[label] for label in used])
    x = x.transpose([[*unused, *used].index(label) for label in sizes])
    return library(x).broadcast_to(x, tuple(sizes.values()))


def left(x: Any, spec: Any, outer: Axes, inner: Axes, shape: tuple[int, ...]) -> Any:
    """A result of its body, as the `shard_map` gives it. Along other axes the first has it."""
    x, splits = gathered(x), _splits(spec, len(shape), inner)
    stacked = [*inner, *range(len(shape))]
    unused, used = _labels(splits, outer, inner)
    if spec.unreduced:
        x = x.sum(tuple(map(stacked.index, spec.unreduced)), x.dtype, keepdims=True)
    x = x.transpose([stacked.index(label) for label in (*unused, *used)])
    return x[(0,) * len(unused)].reshape((*outer.values(), *shape))


def _splits(spec: Any, rank: int, manual: Axes) -> list[list[str]]:
    """For each dimension, the manual axes that split it."""
    entries = [*spec.partitions, *[None] * rank][:rank]
    lists = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return [[axis for axis in axes if axis in manual] for axes in lists]


def _labels(splits: Sequence[list[str]], outer: Axes, inner: Axes) -> tuple[list[Any], list[Any]]:
    """The axes that split nothing, and the digits of the whole: axes, and dimensions by number."""
    used = [*outer, *(label for k, axes in enumerate(splits) for label in (*axes, k))]
    return [axis for axis in inner if axis not in used], used
