"""Index maps: where each element of a reshaped, transposed or broadcast tensor lies.

A map reads a row-major position as a mixed-radix number and weighs each digit by a stride. It is
written as (size, stride) pairs, most significant first. A transposed 2 by 3 matrix is
`((3, 1), (2, 3))`, and a broadcast has a stride of 0. Reshaping leaves the map as it is.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray

Modes = tuple[tuple[int, int], ...]
"""An index map as (size, stride) digits of a row-major position, most significant first."""

Positions = NDArray[np.int64]


def plain(size: int) -> Modes:
    """The identity on `size` elements."""
    return ((size, 1),) if size > 1 else ()


def joined(digits: Iterable[tuple[int, int]]) -> Modes:
    """The shortest way to write a map, so that equal maps are equal tuples."""
    modes: list[tuple[int, int]] = []
    for size, stride in digits:
        if modes and modes[-1][1] == size * stride:
            modes[-1] = modes[-1][0] * size, stride
        elif size > 1:
            modes.append((size, stride))
    return tuple(modes)


def split(modes: Modes, sizes: Sequence[int]) -> list[Modes] | None:
    """The map of each dimension; None if a dimension would end in the middle of a digit."""
    left, parts = list(reversed(modes)), []
    for wanted in sizes:
        part = []
        while wanted > 1:
            if not left:
                return None
            size, stride = left.pop()
            if wanted % size and size % wanted:
                return None
            taken = min(size, wanted)
            part.append((taken, stride * (size // taken)))
            if taken < size:
                left.append((size // taken, stride))
            wanted //= taken
        parts.append(tuple(part))
    return None if left else parts


@cache
def compose(first: Modes, then: Modes) -> Modes | None:
    """The map `then(first(i))`, if it can be written with strides."""
    sizes, place, end = [], {}, prod(size for size, _ in then)
    for size, stride in sorted((mode for mode in first if mode[1]), key=lambda mode: -mode[1]):
        if end % (size * stride):
            return None
        sizes += [end // (size * stride), size]
        place[stride], end = len(sizes) - 1, stride
    parts = split(then, [*sizes, end])
    if parts is None:
        return None
    return joined(
        digit
        for size, stride in first
        for digit in (parts[place[stride]] if stride else [(size, 0)])
    )


@cache
def inverse(modes: Modes) -> Modes:
    """For each element of the underlying array, the first position that shows it."""
    digits, weight = [], 1
    for size, stride in reversed(modes):
        if stride:
            digits.append((stride, size, weight))
        weight *= size
    return joined((size, weight) for _, size, weight in sorted(digits, reverse=True))


def extent(modes: Modes) -> int:
    """How many different elements the map shows."""
    return prod(size for size, stride in modes if stride)


def fit(targets: Positions) -> Modes | None:
    """The map that sends each position to its target, if strides can."""
    digits, rest = [], targets
    while len(rest) > 1:
        stride = int(rest[1])
        straight = np.append(rest == stride * np.arange(len(rest)), False).argmin()
        size = next((n for n in range(straight, 1, -1) if len(rest) % n == 0), None)
        if size is None or stride < 0:
            return None
        digits.append((size, stride))
        rest = rest[::size]
    modes = joined(reversed(digits))
    return modes if np.array_equal(locate(modes, np.arange(len(targets))), targets) else None


def locate(modes: Modes, positions: Positions) -> Positions:
    """Apply an index map.

    Args:
        modes: The map, such as the `index_map` that `covan.locate` gives.
        positions: Row-major positions in the tensor that it maps from.

    Returns:
        For each, the position that it maps to.

    Example:
        >>> locate(((3, 1), (2, 3)), np.arange(6)).tolist()
        [0, 3, 1, 4, 2, 5]
    """
    if len(modes) < 2:
        return positions * (modes[0][1] if modes else 0)
    located = np.zeros_like(positions)
    for size, stride in modes[:0:-1]:
        positions, digit = np.divmod(positions, size)
        if stride:
            located += digit * stride
    return located + positions * modes[0][1]
