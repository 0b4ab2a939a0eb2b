"""The digits of a device's number. A mesh axis is a run of them."""

from collections.abc import Iterable
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covan_jax.modes import Modes, Positions, joined, locate

Mask = Modes
"""Keeps some digits of a device's number and clears the others."""


@cache
def table(modes: Modes, devices: int) -> Positions:
    """What a map gives for each device. It is shared, and may not be written to."""
    return locate(modes, np.arange(devices))


def mask_of(digits: Iterable[tuple[int, int]]) -> Mask:
    """Keeps the digits that have a stride."""
    kept, weight = [], 1
    for size, stride in reversed(list(digits)):
        kept.append((size, weight if stride else 0))
        weight *= size
    return joined(reversed(kept))


def complement(mask: Mask) -> Mask:
    return mask_of((size, not stride) for size, stride in mask)


def packed(mask: Mask, stride: int) -> Modes:
    """Numbers the devices that differ in the kept digits, in steps of `stride`."""
    digits = []
    for size, kept in reversed(mask):
        digits.append((size, stride if kept else 0))
        stride *= size if kept else 1
    return joined(reversed(digits))


def varying(keys: NDArray[Any]) -> Mask:
    """The digits on which a row for each device depends."""
    rows = np.ascontiguousarray(keys).reshape(len(keys), -1).view(np.uint8)

    def above(weight: int) -> list[tuple[int, int]]:
        choices = []
        for size in _primes(len(rows) // weight):
            grid = rows.reshape(-1, size, weight, rows.shape[1])
            varies = bool((grid != grid[:, :1]).any())
            choices.append([*above(weight * size), (size, int(varies))])
        return min(choices, key=lambda digits: prod(n for n, kept in digits if kept), default=[])

    return mask_of(above(1))


@cache
def either(spreads: tuple[Modes, ...], devices: int) -> Mask:
    """The digits on which any of some maps depends."""
    return varying(np.stack([table(spread, devices) for spread in spreads], axis=1))


def common(first: Mask, second: Mask, devices: int) -> Mask:
    """The digits that both keep."""
    masks = tuple(complement(mask or ((devices, 0),)) for mask in (first, second))
    return complement(either(masks, devices))


def runs(maps: Iterable[Modes], devices: int) -> list[int]:
    """The sizes of the digits that the maps have between them, most significant first."""
    ends = {prod(size for size, _ in modes[k:]) for modes in maps for k in range(len(modes))}
    sizes, weight = [], 1
    for end in sorted(ends | {devices}):
        if end > weight and end % weight == 0 and devices % end == 0:
            sizes.append(end // weight)
            weight = end
    return sizes[::-1]


def _primes(number: int) -> list[int]:
    factors: list[int] = []
    for n in range(2, number + 1):
        if number % n == 0 and all(n % factor for factor in factors):
            factors.append(n)
    return factors
