"""What rounding explains: the values of one evaluation, and how far noisy ones stray from them."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlo.semantics.comparison import distance, magnitude
from hlo.semantics.values import Array, epsilon, hold, limits

MARGIN = 4  # times the furthest that a trial strayed
MOST_TRIALS = 16
_MEDIAN_OF = 256  # elements


class Observation(NamedTuple):
    values: Array
    dtype: str


Observed = Mapping[Hashable, Observation]


@dataclass(frozen=True)
class Difference:
    count: int  # of the elements that rounding does not explain
    size: int
    index: tuple[int, ...]  # of the worst
    expected: complex
    found: complex

    def __str__(self) -> str:
        return (
            f"{self.count:,} of {self.size:,} elements differ by more than rounding explains, "
            f"such as {self.found:.7g} in place of {self.expected:.7g}"
        )


class Reference:
    """`evaluate(None)` gives the values, and `evaluate(k)` those of noisy trial k.

    Trials are run only as long as something is unexplained. `_spread` has the furthest that any of
    them strayed, so a tolerance only ever grows.
    """

    def __init__(self, evaluate: Callable[[int | None], Observed]) -> None:
        self._evaluate = evaluate
        self.tensors = evaluate(None)
        self._spread: dict[Hashable, Array] = {}
        self._trials = 0

    def difference(self, key: Hashable, actual: Array, gap: float = 0) -> Difference | None:
        """`gap` is the epsilon of a coarser type that `actual` went through."""
        expected, dtype = self.tensors[key]
        actual = hold(actual, dtype).reshape(expected.shape)
        if np.array_equal(actual, expected):
            return None
        apart = distance(actual, expected)
        while (beyond := apart > self.tolerance(key, gap)).any():
            if self._trials == MOST_TRIALS:
                at = np.unravel_index(np.argmax(np.where(beyond, apart, -1)), beyond.shape)
                worst = tuple(map(int, at)), expected[at].item(), actual[at].item()
                return Difference(int(beyond.sum()), beyond.size, *worst)
            self._try_once_more()
        return None

    def tolerance(self, key: Hashable, gap: float = 0) -> Array:
        (expected, dtype), spread = self.tensors[key], self._spread.get(key, np.zeros(()))
        if not epsilon(dtype):
            return MARGIN * spread
        size = magnitude(expected)
        # An element may have been spared by chance, so it gets the tensor's typical noise too.
        some = np.sort(spread.reshape(-1)[:: spread.size // _MEDIAN_OF + 1])
        typical = some[(some.size - 1) // 2]
        least = max(typical if typical < np.inf else 0, float(limits(dtype).tiny))
        return np.asarray(MARGIN * (spread + least + max(epsilon(dtype), gap) * size))

    def resolution(self, keys: Iterable[Hashable]) -> float | None:
        """The tolerance of a typical element of these tensors, relative to its size."""
        while self._trials < 2:
            self._try_once_more()
        floats = [
            key
            for key in keys
            if epsilon(self.tensors[key].dtype) and self.tensors[key].values.size
        ]
        with np.errstate(all="ignore"):
            shares = [
                np.median(self.tolerance(k)) / np.median(abs(self.tensors[k].values))
                for k in floats
            ]
        finite = [share for share in shares if 0 < share < np.inf]
        return float(np.median(finite)) if finite else None

    def _try_once_more(self) -> None:
        for key, (values, _) in self._evaluate(self._trials).items():
            if key in self.tensors and values.shape == self.tensors[key].values.shape:
                strayed = distance(values, self.tensors[key].values)
                self._spread[key] = np.maximum(self._spread.get(key, 0), strayed)
        self._trials += 1
