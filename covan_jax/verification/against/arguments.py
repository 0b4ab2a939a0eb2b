"""Gives two programs the same inputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import product
from operator import attrgetter
from typing import Any

import jax.numpy as jnp
import numpy as np

import hlo
from covan_jax.errors import CovanError
from covan_jax.terminal import listed
from covan_jax.verification.against.leaves import (
    Leaf,
    Pair,
    Part,
    Rows,
    batch_axis,
    by_path,
    stacked_layers,
)
from covan_jax.verification.evaluation import invent
from hlo.semantics.values import Array

DType = np.dtype[Any]

_PATHS: tuple[Callable[[Leaf], str], ...] = attrgetter("name"), attrgetter("path")
_FEWEST_TO_RECOGNISE = 3  # distinct values
_VARIATION = 0.1


class Arguments:
    """Pairs the leaves of two programs, and changes their values until each pair is equal.

    What the user has already made equal is left as it is, in whatever order or layout. The rest is
    paired by name, by position, or as the only leaf of its shape. `unpaired` has what remains on
    each side, and `replaced` those of OTHER's that had other values.
    """

    def __init__(self, ours: Sequence[Leaf], theirs: Sequence[Leaf]) -> None:
        self.unpaired, self.pairs = (list(ours), list(theirs)), list[Pair]()
        self.batches: set[Rows] = set()
        self._pair_by_values()
        for path in _PATHS:
            self._take(self._alike(by_path(*self.unpaired, path)))
            self._take(stacked_layers(*self.unpaired, path))
        self._take(self._alike(self._only_of_their_shapes()))
        self.is_invented = any(a.leaf.is_abstract and b.leaf.is_abstract for a, b in self.pairs)
        self._refuse_abstract()
        self.replaced = self._share()

    def _take(self, pairs: Iterable[Pair]) -> None:
        self.pairs += list(pairs)
        self._settle(part.leaf for pair in self.pairs for part in pair)

    def _settle(self, leaves: Iterable[Leaf]) -> None:
        settled = set(leaves)
        for side in self.unpaired:
            side[:] = [leaf for leaf in side if leaf not in settled]

    def _pair_by_values(self) -> None:
        ours, theirs = ([x for x in side if _is_recognisable(x)] for side in self.unpaired)
        for a, b in (pair for path in _PATHS for pair in by_path(ours, theirs, path)):
            if a in self.unpaired[0] and b in self.unpaired[1]:
                self._take(pair for pair in self._alike([(a, b)]) if _is_equal(pair))
        ours, theirs = ([x for x in side if _is_recognisable(x)] for side in self.unpaired)
        in_order = cache(_in_order)
        for a, b in product(ours, theirs):
            if a.values.size == b.values.size and _is_equal((Part(a), Part(b))):
                self._take([(Part(a), Part(b))])
            elif _is_rearranged(a, b, in_order):
                self._settle([a, b])

    def _alike(self, candidates: Iterable[tuple[Leaf, Leaf]]) -> Iterator[Pair]:
        """Those of one shape, or with batches of different sizes."""
        for a, b in candidates:
            if _is_float(a.values) != _is_float(b.values):
                continue
            if a.values.shape == b.values.shape:
                yield Part(a), Part(b)
            elif (axis := batch_axis(a, b)) is not None:
                sizes = a.values.shape[axis], b.values.shape[axis]
                starts = range(max(sizes) - min(sizes) + 1) if _is_recognisable(a) else ()
                choices = (Rows(sizes, start) for start in starts)
                rows = next((r for r in choices if _is_equal(r.pair(a, b, axis))), Rows(sizes, 0))
                self.batches.add(rows)
                yield rows.pair(a, b, axis)

    def _only_of_their_shapes(self) -> list[tuple[Leaf, Leaf]]:
        def kind(leaf: Leaf) -> tuple[tuple[int, ...], bool]:
            return leaf.values.shape, _is_float(leaf.values)

        counts = Counter(kind(leaf) for side in self.unpaired for leaf in side)
        pairs = product(*self.unpaired)
        return [(a, b) for a, b in pairs if kind(a) == kind(b) and counts[kind(a)] == 2]

    def _refuse_abstract(self) -> None:
        for name, side in zip(("PROGRAM", "OTHER"), self.unpaired):
            if abstract := [leaf.name for leaf in side if leaf.is_abstract]:
                raise CovanError(
                    f"{name} has no values for {listed(abstract)}, and the other program has no "
                    "argument of that path and shape: give both arrays, made from the same values"
                )

    def _share(self) -> list[Leaf]:
        rng, replaced = np.random.default_rng(0), dict[Leaf, None]()
        for leaf in dict.fromkeys(part.leaf for pair in self.pairs for part in pair):
            if leaf.is_abstract:
                leaf.values = _invented(rng, leaf.values)
        for ours, theirs in self.pairs:
            source = theirs if ours.leaf.is_abstract and not theirs.leaf.is_abstract else ours
            if not (ours.leaf.is_abstract or theirs.leaf.is_abstract or _is_equal((ours, theirs))):
                replaced[theirs.leaf] = None
            _assign((ours, theirs), source.values)
        return list(replaced)

    def vary_uniform(self) -> list[Leaf]:
        """Give other values to the arrays that hold one number, as a new bias does."""
        rng = np.random.default_rng(0)
        uniform = [
            pair
            for pair in self.pairs
            if _is_float(x := pair[0].leaf.values) and x.size > 1 and (x == x.flat[0]).all()
        ]
        for pair in uniform:
            x = pair[0].values
            _assign(pair, x + rng.uniform(0, _VARIATION, x.shape))
        return list(dict.fromkeys(ours.leaf for ours, _ in uniform))


def _invented(rng: np.random.Generator, like: Array) -> Array:
    shape = hlo.parse_shape(hlo.array_type("f32" if _is_float(like) else "s32", like.shape))
    x = invent(rng, shape)
    return np.asarray(x % 2 if like.dtype == bool else x, like.dtype)


def _assign(pair: Pair, x: Array) -> None:
    x = _through(x, *(part.values for part in pair))
    for leaf, at in pair:
        if not np.array_equal(leaf.values[at], x):
            leaf.values = leaf.values.copy()
            leaf.values[at] = x


def _through(x: Array, a: Array, b: Array) -> Array:
    """As both of their types can hold it."""
    return x.astype(a.dtype, copy=False).astype(b.dtype, copy=False).astype(a.dtype, copy=False)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _is_recognisable(leaf: Leaf) -> bool:
    """Whether it would be no chance to find its values on the other side."""
    some = leaf.values.flat[:: (leaf.values.size // 64) | 1]
    return len(np.unique(some)) >= _FEWEST_TO_RECOGNISE


def _is_equal(pair: Pair) -> bool:
    a, b = (part.values for part in pair)
    if a.shape != b.shape:
        return False
    parts = (a.flat[:1], b.flat[:1]), (a, b)
    return all(_through(x, a, b).tobytes() == _through(y, a, b).tobytes() for x, y in parts)


def _in_order(leaf: Leaf, first: DType, second: DType) -> Array:
    """Its elements, as both types can hold them."""
    x = _through(leaf.values, np.empty(0, first), np.empty(0, second))
    return np.sort(x.astype(np.promote_types(x.dtype, "f4")) if _is_float(x) else x, None)


def _is_rearranged(a: Leaf, b: Leaf, in_order: Callable[[Leaf, DType, DType], Array]) -> bool:
    """Whether the larger has the smaller's elements: transposed, stacked or joined with others."""
    x, y = a.values, b.values
    if _is_float(x) != _is_float(y):
        return False
    small, large = sorted((in_order(leaf, x.dtype, y.dtype) for leaf in (a, b)), key=np.size)
    if small.size == large.size:
        is_equal = np.array_equal(small[:8], large[:8]) and np.array_equal(small, large)
        return is_equal and (_is_float(x) or x.shape != y.shape)  # indices are alike by chance
    if not _is_float(x) or not _has(large, small[[0, -1]]):
        return False
    if min(x.itemsize, y.itemsize) > 2:
        return _has(large, small)
    # A large array of a narrow type has nearly every number, so the order has to tell.
    small, large = sorted((_through(x, x, y), _through(y, x, y)), key=np.size)
    return small.tobytes() in large.tobytes() or small.T.tobytes() in large.T.tobytes()


def _has(in_order: Array, x: Array) -> bool:
    return np.array_equal(in_order[np.searchsorted(in_order, x).clip(max=in_order.size - 1)], x)
