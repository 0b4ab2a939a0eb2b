"""Tells rounding from a wrong value.

There are three questions, from the coarsest to the finest:

- `one_sided`: has only one of two tensors a NaN or an infinity somewhere?
- `far_apart`: do they differ in the first half of their digits?
- `Reference.difference`: do they differ by more than one moves when its rounding is disturbed?

Large tensors are compared in `blocks`, so no question needs memory in proportion to them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from hlo.semantics.values import Array, epsilon, hold, limits

BLOCK = 1 << 16  # elements
MARGIN = 4  # times the furthest that a trial strayed
MOST_TRIALS = 16
_MEDIAN_OF = 256  # elements

Index = tuple[Any, ...]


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


def blocks(dims: tuple[int, ...]) -> Iterator[Index]:
    """Indices that cut an array of this shape into views of at most `BLOCK` elements."""
    if prod(dims) <= BLOCK:
        yield (...,)
        return
    axis = next(axis for axis in range(len(dims)) if prod(dims[axis + 1 :]) <= BLOCK)
    rows = BLOCK // prod(dims[axis + 1 :])
    for outer in np.ndindex(dims[:axis]):
        for start in range(0, dims[axis], rows):
            yield *(slice(k, k + 1) for k in outer), slice(start, start + rows)


class Observation(NamedTuple):
    """A tensor, in any NumPy type that holds its values."""

    values: Array
    dtype: str  # an HLO type

    def block(self, at: Index) -> Array:
        """Some of it, as held for evaluation."""
        return hold(self.values[at], self.dtype)

    @property
    def typical(self) -> float:
        """The median size of the elements that are finite and not 0; 0 if there is none."""
        sizes = magnitude(hold(_some(self.values), self.dtype))
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 0


Observed = Mapping[Hashable, Observation]


@dataclass(frozen=True)
class Difference:
    """The elements in which two tensors differ, by one of the three questions."""

    how: str  # such as "by more than rounding explains"
    count: int
    size: int
    index: tuple[int, ...]  # of the worst
    expected: complex
    found: complex

    def is_shown_by(self, other: Observation) -> bool:
        """Whether a third tensor's worst element is much nearer to `found` than `expected` is."""
        expected, found = hold([self.expected, self.found], other.dtype)
        return bool(distance(other.block(self.index), found) < distance(expected, found) / 2)

    def __str__(self) -> str:
        return (
            f"{self.count:,} of {self.size:,} elements differ {self.how}, "
            f"such as {self.found:.7g} in place of {self.expected:.7g}"
        )


Question = Callable[[Observation, Array], Difference | None]


def one_sided(expected: Observation, found: Array) -> Difference | None:
    """The elements that are NaN, or the same infinity, on one side only."""

    def is_finite_or_alike(a: Array, b: Array) -> Array:
        return np.asarray((np.isfinite(a) & np.isfinite(b)) | identical(a, b))

    def allowed(at: Index) -> Array:
        return np.where(is_finite_or_alike(expected.block(at), actual.block(at)), np.inf, 0)

    if not epsilon(expected.dtype):
        return None
    actual = Observation(found.reshape(expected.values.shape), expected.dtype)
    return _beyond("by a NaN or an infinity", expected, found, allowed)


def far_apart(expected: Observation, found: Array, coarsest: float = 0) -> Difference | None:
    """The elements that differ by more than the square root of epsilon, relative to their size.

    An element near zero is a difference of larger terms and has their rounding errors, so the
    tensor's typical size is added to its own. `coarsest` is the epsilon of a coarser type that the
    values went through. Integers are far apart if they differ.
    """
    own = epsilon(expected.dtype)

    def allowed(at: Index) -> Array:
        size = magnitude(expected.block(at)) + typical
        return np.asarray(sqrt(max(own, coarsest)) * size + float(limits(expected.dtype).tiny))

    typical = expected.typical if own else 0
    return _beyond("widely", expected, found, allowed if own else lambda _: np.zeros(()))


def _beyond(
    how: str, expected: Observation, found: Array, allowed: Callable[[Index], Array]
) -> Difference | None:
    shape = expected.values.shape
    actual = Observation(found.reshape(shape), expected.dtype)
    count, start, furthest, worst = 0, 0, 0.0, 0
    for at in blocks(shape):
        a, b = expected.block(at), actual.block(at)
        if not np.array_equal(a, b):
            apart = distance(b, a)
            excess = np.where(apart > allowed(at), apart, 0)
            count += int(np.count_nonzero(excess))
            if excess.max() > furthest:
                furthest, worst = excess.max(), start + int(excess.argmax())
        start += a.size
    if not count:
        return None
    index = tuple(map(int, np.unravel_index(worst, shape)))
    values = expected.block(index).item(), actual.block(index).item()
    return Difference(how, count, prod(shape), index, *values)


def _some(x: Array) -> Array:
    """Elements from all over it. The step is odd, so that they are not all of one column."""
    return np.asarray(x.flat[:: (x.size // _MEDIAN_OF) | 1])


class Reference:
    """Tensors by key, and how far each element strays when their rounding is disturbed.

    `evaluate(None)` gives the tensors, and `evaluate(k)` those of disturbed trial k: an evaluation
    with `Rounding(k)`, or a real run on inputs with other last bits. Trials are run only as long as
    something is unexplained. `_spread` has the furthest that any of them strayed, so a tolerance
    only ever grows.
    """

    def __init__(
        self, evaluate: Callable[[int | None], Observed], most_trials: int = MOST_TRIALS
    ) -> None:
        self._evaluate, self._most_trials = evaluate, most_trials
        self.tensors = evaluate(None)
        self._spread: dict[Hashable, Array] = {}
        self._trials = 0

    def difference(
        self, key: Hashable, found: Array, coarsest: float = 0, question: Question | None = None
    ) -> Difference | None:
        """The elements of `found` that rounding does not explain, or that fail another `question`.

        `coarsest` is the epsilon of a coarser type that they went through.
        """
        if question:
            return question(self.tensors[key], found)
        how = "by more than rounding explains"
        while difference := _beyond(how, self.tensors[key], found, self._tolerance(key, coarsest)):
            if self._trials == self._most_trials:
                return difference
            self._try_once_more()
        return None

    def _tolerance(self, key: Hashable, coarsest: float = 0) -> Callable[[Index], Array]:
        expected, spread = self.tensors[key], self._spread.get(key)
        own = epsilon(expected.dtype)

        def tolerance(at: Index) -> Array:
            strayed = np.zeros(()) if spread is None else spread[at].astype(float)
            if not own:
                return MARGIN * strayed
            # An element may have been spared by chance, so it gets the tensor's typical noise too.
            some = np.sort(_some(strayed))
            typical = some[(some.size - 1) // 2]
            least = max(typical if typical < np.inf else 0, float(limits(expected.dtype).tiny))
            size = magnitude(expected.block(at))
            return np.asarray(MARGIN * (strayed + least + max(own, coarsest) * size))

        return tolerance

    def resolution(self, keys: Iterable[Hashable]) -> float | None:
        """The tolerance of a typical element of these tensors, relative to its size."""
        while self._trials < 2:
            self._try_once_more()
        shares = []
        for key in keys:
            tensor = self.tensors[key]
            if epsilon(tensor.dtype) and (typical := tensor.typical):
                tolerance = self._tolerance(key)(next(blocks(tensor.values.shape)))
                shares.append(np.median(tolerance) / typical)
        finite = [share for share in shares if share < np.inf]
        return float(np.median(finite)) if finite else None

    def _try_once_more(self) -> None:
        for key, tried in self._evaluate(self._trials).items():
            expected = self.tensors.get(key)
            if expected is None or tried.values.shape != expected.values.shape:
                continue
            if key not in self._spread:
                wide = expected.values.dtype in (np.float64, np.complex128)
                self._spread[key] = np.zeros(expected.values.shape, "f8" if wide else "f4")
            for at in blocks(expected.values.shape):
                spread = self._spread[key][at]
                with np.errstate(over="ignore"):
                    np.maximum(spread, distance(tried.block(at), expected.block(at)), out=spread)
        self._trials += 1
