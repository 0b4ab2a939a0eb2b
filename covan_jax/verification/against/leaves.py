"""The arrays among a program's arguments or outputs, and how two trees of them correspond."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlo.semantics.comparison import Index
from hlo.semantics.values import Array

Keys = tuple[str, ...]


@dataclass(eq=False)
class Leaf:
    """`values` may be replaced, by others of their shape and type."""

    name: str  # such as "params['layers'][0]"
    path: str  # the same, with a position in place of "params"
    values: Array
    is_abstract: bool = False


class Part(NamedTuple):
    """All of a leaf, one layer of a stack, or some rows of a batch."""

    leaf: Leaf
    at: Index = (...,)

    @property
    def values(self) -> Array:
        return self.leaf.values[self.at]


Pair = tuple[Part, Part]
"""PROGRAM's, then OTHER's."""


def keys(path: str) -> Keys:
    """Whatever holds them: `.layers[0]` and `['layers_0']` are both ("layers", "0")."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", path))


def by_path(
    ours: Sequence[Leaf], theirs: Sequence[Leaf], path: Callable[[Leaf], str]
) -> list[tuple[Leaf, Leaf]]:
    """Each leaf of ours with the one of theirs that has its path."""
    known: defaultdict[Keys, list[Leaf]] = defaultdict(list)
    for leaf in theirs:
        known[keys(path(leaf))].append(leaf)
    return [(leaf, known[key].pop(0)) for leaf in ours if known[key := keys(path(leaf))]]


def stacked_layers(
    ours: Sequence[Leaf], theirs: Sequence[Leaf], path: Callable[[Leaf], str]
) -> Iterator[Pair]:
    """`layers['w']` against `layers[0]['w']`, `layers[1]['w']` and so on, on either side."""
    yield from _layers(ours, theirs, path)
    yield from ((layer, part) for part, layer in _layers(theirs, ours, path))


def _layers(
    stacks: Sequence[Leaf], listed: Sequence[Leaf], path: Callable[[Leaf], str]
) -> Iterator[Pair]:
    series: defaultdict[tuple[Keys, int], dict[int, Leaf]] = defaultdict(dict)
    for leaf in listed:
        own = keys(path(leaf))
        for k, key in enumerate(own):
            if k and key.isdigit():
                series[own[:k] + own[k + 1 :], k][int(key)] = leaf
    fitting = defaultdict(list)
    for (rest, _), layers in series.items():
        shapes = {leaf.values.shape for leaf in layers.values()}
        if set(layers) == set(range(len(layers))) and len(shapes) == 1:
            fitting[rest, (len(layers), *shapes.pop())].append(layers)
    for stack in stacks:
        found = fitting[keys(path(stack)), stack.values.shape]
        if len(found) == 1:
            yield from ((Part(stack, (n, ...)), Part(leaf)) for n, leaf in found[0].items())


class Rows(NamedTuple):
    """A smaller batch, as a part of a larger one."""

    sizes: tuple[int, int]  # PROGRAM's and OTHER's
    start: int

    def pair(self, ours: Leaf, theirs: Leaf, axis: int) -> Pair:
        rows = (*[slice(None)] * axis, slice(self.start, self.start + min(self.sizes)))
        if self.sizes[0] > self.sizes[1]:
            return Part(ours, rows), Part(theirs)
        return Part(ours), Part(theirs, rows)


def batch_axis(ours: Leaf, theirs: Leaf) -> int | None:
    """The only axis in which their shapes differ."""
    a, b = ours.values.shape, theirs.values.shape
    differing = [axis for axis, (m, n) in enumerate(zip(a, b)) if m != n]
    return differing[0] if len(a) == len(b) and len(differing) == 1 else None
