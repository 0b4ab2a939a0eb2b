"""A tensor as a set of numbers, which no layout changes."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from covan_jax.verification.against.tensors import elements
from hlo.semantics.values import Array

_PROBES = 64
_MISSED_DECOYS = 0.25
_COARSEST = 0.1  # of the largest element, since tiny numbers are all near to zero
_TINY = 1e-300


class Values:
    """A set of numbers, each known to within a relative and an absolute tolerance."""

    def __init__(self, arrays: Iterable[Array], tolerance: tuple[float, float] = (0, 0)) -> None:
        flat = [elements(x) for x in {id(x): x for x in arrays}.values()]
        every = np.unique(np.concatenate([np.zeros(0), *flat]))
        self.sorted, self.tolerance = every[np.isfinite(every)], tolerance
        self.specials = {str(x) for x in every[~np.isfinite(every)]}

    def divided(self, factor: float) -> "Values":
        """By a positive number."""
        part = copy(self)
        part.sorted = self.sorted / factor
        part.tolerance = self.tolerance[0], self.tolerance[1] / factor
        return part

    def near(self, x: Array, relative: float | Array, absolute: float | Array) -> Array:
        """Which of some numbers, with their own tolerance, are among these."""
        if not self.sorted.size:
            return np.zeros(x.shape, bool)
        return np.asarray(self._gap(x) <= self._reach(x, relative, absolute))

    def __contains__(self, other: "Values") -> bool:
        is_near = self.near(other.sorted, *other.tolerance)
        return other.specials <= self.specials and bool(is_near.all())

    def equals(self, other: "Values") -> bool:
        """In a way that is no chance."""
        a, b = self.sorted, other.sorted
        if a.size != b.size or self.specials != other.specials:
            return self.has_part(other) and self in other
        relative, absolute = map(sum, zip(self.tolerance, other.tolerance))
        return bool((np.abs(a - b) <= relative * np.abs(a) + absolute).all())

    def has_part(self, other: "Values") -> bool:
        """Any number is near to one of a large set, so decoys beside these must be missed."""
        some = other.sorted[:: other.sorted.size // _PROBES + 1]
        if not (some.size and self.sorted.size):
            return other in self
        reach = self._reach(some, *other.tolerance)
        closeness = (self._gap(some) / reach).max()
        if closeness > 1 or reach.max() > _COARSEST * np.abs(some).max():
            return False
        missed = self._gap(some + 3 * reach) > closeness * reach
        return bool(missed.mean() >= _MISSED_DECOYS) and other in self

    def _gap(self, x: Array) -> Array:
        """To the nearest element."""
        above = np.searchsorted(self.sorted, x).clip(max=self.sorted.size - 1)
        return np.asarray(np.abs(self.sorted[np.stack([above, above - 1])] - x).min(0))

    def _reach(self, x: Array, relative: float | Array, absolute: float | Array) -> Array:
        reach = (relative + self.tolerance[0]) * np.abs(x) + absolute + self.tolerance[1]
        return np.asarray(np.maximum(reach, _TINY))
