"""Measures for telling rounding from a wrong value.

Whoever compares two evaluations disturbs one of them by about its rounding error, and allows a
difference of a few times the `distance` that it moves. What is disturbed, and the margin, differ.
"""

import numpy as np

from hlo.semantics.values import Array


def is_inexact(x: Array) -> bool:
    """Whether it holds floats or complex numbers, as they are held for evaluation."""
    return x.dtype.kind in "fc"


def identical(a: Array, b: Array) -> Array:
    """Elementwise `==`, by which NaN equals NaN."""
    return np.asarray((a == b) | ((a != a) & (b != b)))


def distance(a: Array, b: Array, undefined: float = np.inf) -> Array:
    """Elementwise `abs(a - b)`: 0 where they are `identical`, and `undefined` where one is NaN."""
    with np.errstate(all="ignore"):
        if not is_inexact(a):  # large integers that differ can be one float
            return np.asarray(np.maximum(np.abs(a.astype(float) - b.astype(float)), a != b))
        apart = np.asarray(np.abs(a - b))
    if np.isnan(apart).any():
        return np.where(np.isnan(apart), np.where(identical(a, b), 0, undefined), apart)
    return apart


def magnitude(x: Array) -> Array:
    """What a relative error is relative to: `abs(x)`, and 0 for a NaN or an infinity."""
    return np.where(np.isfinite(x), np.abs(x), 0)
