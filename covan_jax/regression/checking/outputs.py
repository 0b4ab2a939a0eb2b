"""Tells rounding apart from wrong values, and from NaNs and infinities that come or go."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import hlo
from hlo.semantics.comparison import distance, identical, magnitude

Array = NDArray[Any]

_REACH = 32  # how many times further than a nudge of the inputs rounding may move an output


class OutputDifference(NamedTuple):
    wrong: bool
    what: str
    size: float  # relative


def compare_arrays(old: Array, new: Array, nudged: Iterable[Array]) -> OutputDifference | None:
    """`nudged` has the old side's outputs for inputs with other last bits, and is read on need."""
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return OutputDifference(True, f"is {_type(new)}, before {_type(old)}", math.inf)
    if old.tobytes() == new.tobytes():
        return None
    before, after = _widened(old), _widened(new)
    finite = np.isfinite(before) & np.isfinite(after)
    unequal = ~identical(before, after)
    if (special := unequal & ~finite).any():
        what = f"has another pattern of NaN and infinity: {_example(old, new, special, special)}"
        return OutputDifference(True, what, math.inf)
    epsilon = _epsilon(old)
    if not epsilon:  # large integers do not survive widening
        unequal = old != new
    if not unequal.any():  # only the signs of zeros, or the payloads of NaNs
        return None

    before, after = np.where(finite, before, 0), np.where(finite, after, 0)
    errors, magnitudes = distance(after, before), magnitude(before)
    # An element near zero is a difference of larger terms, and has their rounding errors.
    scale = np.maximum(magnitudes + np.median(magnitudes), np.finfo(np.float64).tiny)
    with np.errstate(over="ignore"):
        relative = errors / scale
    beyond = relative > math.sqrt(epsilon) if epsilon else unequal
    largest = float(relative.max())
    if not beyond.any():
        count = f"{np.count_nonzero(unequal):,} of {old.size:,}"
        return OutputDifference(
            False, f"differs by rounding in {count} values, by {largest:.1e}", largest
        )
    example = _example(old, new, beyond, np.where(beyond, relative, -1))
    if any(_moves_as_far(before, errors, beyond, other) for other in nudged):
        what = f"differs no more than it does when the inputs' last bits change: {example}"
        return OutputDifference(False, what, largest)
    return OutputDifference(True, f"has wrong values: {example}", largest)


def _moves_as_far(before: Array, errors: Array, beyond: Array, nudged: Array) -> bool:
    moved = magnitude(distance(_widened(nudged), before))
    if not _epsilon(nudged):  # such as an argmax among near ties
        return bool(np.count_nonzero(beyond) <= 4 * np.count_nonzero(moved))
    # Rank by rank, so that the wide rounding of one large element excuses no other element.
    within = np.sort(errors[beyond]) <= _REACH * np.sort(moved[beyond])
    return bool(within[-1] and within.mean() > 0.9)


def _epsilon(array: Array) -> float:
    """0 for exact types."""
    inexact = "float" in array.dtype.name or "complex" in array.dtype.name
    return float(ml_dtypes.finfo(array.dtype).eps) if inexact else 0  # type: ignore[no-untyped-call]


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _type(array: Array) -> str:
    return hlo.array_type(array.dtype.name, array.shape)


def _example(old: Array, new: Array, differing: Array, badness: Array) -> str:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), old.shape)))
    change = f"{old[index]!s} became {new[index]!s}"
    if not index:
        return change
    return f"{np.count_nonzero(differing):,} of {old.size:,}, and at {list(index)} {change}"
