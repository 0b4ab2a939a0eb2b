"""Reduce, reduce-window and select-and-scatter."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from hlo.semantics.rule import (
    Affine,
    Callee,
    Read,
    Rule,
    Rules,
    Site,
    as_list,
    coordinates,
    from_list,
    offsets,
    others,
    pick,
    read_scalar,
    read_where,
    row_major,
)
from hlo.semantics.values import Array, Value
from hlo.semantics.windows import Window

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "and": np.bitwise_and,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _ufunc(combine: Callee, x: Array) -> np.ufunc | None:
    is_plain = x.dtype.kind != "V" or x.dtype.name == "bfloat16"  # `Rounding` sums in that type
    return UFUNCS.get(combine.combiner or "") if is_plain else None


def _fold(combine: Callee, xs: Sequence[Array], inits: Sequence[Array], kept: int) -> Any:
    """Reduce all but the first `kept` axes."""
    first = xs[0]
    if (ufunc := _ufunc(combine, first)) is not None:
        return ufunc.reduce(
            first, tuple(range(kept, first.ndim)), first.dtype, initial=inits[0][()]
        )
    dims, count = first.shape[:kept], prod(first.shape[kept:])
    xs = [
        np.concatenate([np.broadcast_to(init, (*dims, 1)), x.reshape(*dims, count)], -1)
        for x, init in zip(xs, inits)
    ]
    # Neighbours are paired, so a combiner that favours its left side sees the true order.
    while (count := xs[0].shape[-1]) > 1:
        pairs = combine.map([x[..., : count - 1 : 2] for x in xs] + [x[..., 1::2] for x in xs])
        xs = [
            np.concatenate([paired, x[..., count - count % 2 :]], -1)
            for paired, x in zip(as_list(pairs), xs)
        ]
    return from_list([x[..., 0] for x in xs])


def accumulate(
    combine: Callee, results: Sequence[Array], targets: Array, updates: Sequence[Array]
) -> None:
    """Combine each update into the flat results at its target, in order."""
    if (ufunc := _ufunc(combine, results[0])) is not None:
        ufunc.at(results[0], targets, updates[0])
        return
    # Work in rounds that name no target twice.
    order = np.argsort(targets, kind="stable")
    turn = np.arange(targets.size) - np.searchsorted(targets[order], targets[order])
    for now in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
        combined = combine.map([x[targets[now]] for x in results] + [x[now] for x in updates])
        for result, new in zip(results, as_list(combined)):
            result[targets[now]] = new


class Reduce(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.dims, self.count = site.operands[0].dims, len(site.operands) // 2
        self.reduced = sorted(site.ints("dimensions"))
        self.kept = others(len(self.dims), self.reduced)
        self.start = Affine(pick(self.dims, self.kept), pick(row_major(self.dims), self.kept))
        if not site.shape.is_tuple:
            self.reads = (prod(pick(self.dims, self.reduced)), 1)

    def compute(self, *operands: Array) -> Any:
        xs = [x.transpose(self.kept + self.reduced) for x in operands[: self.count]]
        return _fold(self.site.called[0], xs, operands[self.count :], len(self.kept))

    def sample(self, index: Array, read: Read) -> Any:
        block = offsets(pick(self.dims, self.reduced), pick(row_major(self.dims), self.reduced))
        init = read_scalar(read, 1)
        if not block.size:
            return np.full(index.shape, init)
        return _fold(self.site.called[0], [read(0, self.start(index)[:, None] + block)], [init], 1)


class ReduceWindow(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.count = len(site.operands) // 2
        result = site.shape.elements[0] if site.shape.is_tuple else site.shape
        self.window = Window(site, site.operands[0].dims, result.dims)
        if not site.shape.is_tuple:
            self.reads = (self.window.size, 1)

    @cached_property
    def strides(self) -> list[int]:
        return row_major(self.window.dims)

    def compute(self, *operands: Array) -> Any:
        inits = operands[self.count :]
        xs = [self.window.slide(x, init) for x, init in zip(operands, inits)]
        return _fold(self.site.called[0], xs, inits, len(self.window.dims))

    def sample(self, index: Array, read: Read) -> Any:
        places = coordinates(index, self.window.places)
        positions, inside = self.window.taps(np.zeros_like(index), places, self.strides)
        init = read_scalar(read, 1)
        taps = read_where(read, 0, positions, inside, np.full(inside.shape, init))
        return _fold(self.site.called[0], [taps], [init], 1)


class SelectAndScatter(Rule):
    def compute(self, x: Array, source: Array, init: Array) -> Value:
        keep, combine = self.site.called
        window, flat = Window(self.site, x.shape, source.shape), x.reshape(-1)
        taps = window.slide(np.arange(x.size).reshape(x.shape), np.array(-1))
        chosen = np.full(source.shape, -1)
        for tap in np.ndindex(window.sizes):
            other = taps[(..., *tap)]
            better = (chosen < 0) | ~keep.map([flat[chosen], flat[other]])
            chosen = np.where((other >= 0) & better, other, chosen)
        result = np.full(x.size, init)
        accumulate(combine, [result], chosen[chosen >= 0], [source[chosen >= 0]])
        return result.reshape(x.shape)


RULES: Rules = {
    "reduce": Reduce,
    "reduce-window": ReduceWindow,
    "select-and-scatter": SelectAndScatter,
}
