"""Arrangements of devices, as shardings and replica groups write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]

MAX_DEVICES = 1 << 20

# XLA quotes an axis's name with ' and Shardy with ".
_NAME = r"""(?:'[^']*+'|"[^"]*+"|\w++)"""
_AXIS = re.compile(rf"({_NAME})(?::\((\d{{1,7}})\)(\d{{1,7}}))?")
_SIZED_AXIS = re.compile(rf"({_NAME})=(\d{{1,7}})")
_IOTA = re.compile(r"(?:<=)?\[([\d,]+)\](?:T\(([\d,]+)\))?")

AXES = r"""\{(?:'[^']*+'|"[^"]*+"|[^{}'"])*+\}"""
MESH = (
    rf"mesh<?\[(?P<sizes>(?:{_NAME}=\d++,? ?)*+)\]"
    r"(?:, ?device_ids=(?:\((?P<ids>(?:[^()]|\([\d,]*+\))*+)\)|\[(?P<listed>[\d, ]*+)\]))?>?"
)


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", text)))


def device_order(text: str, count: int) -> Integers:
    """Read `0,2,1,3` or `[2,2]T(1,0)`. Raises ValueError unless it has `count` devices."""
    if not 0 < count <= MAX_DEVICES:
        raise ValueError(f"{count} devices")
    if iota := _IOTA.fullmatch(text):
        order = numbers(iota[2]) if iota[2] else None
        return np.arange(count).reshape(numbers(iota[1])).transpose(order).reshape(-1)
    return np.array(numbers(text), np.int64).reshape(count)


@dataclass(frozen=True, eq=False)
class Mesh:
    """Devices along named axes. An axis is written `'x'`, and a part of one `'x':(2)4`."""

    sizes: dict[str, int]
    devices: Integers  # in row-major order

    @classmethod
    def read(cls, match: re.Match[str]) -> "Mesh":
        """From a match of `MESH`."""
        sizes = {name: int(size) for name, size in _SIZED_AXIS.findall(match["sizes"])}
        count = prod(sizes.values())
        return cls(sizes, device_order(match["ids"] or match["listed"] or f"[{count}]", count))

    def digits(self, axes: str) -> list[tuple[int, int]]:
        """The size and the stride of each axis in a list such as `{'x', 'y':(2)2}`."""
        digits = []
        for name, before, part in _AXIS.findall(axes):
            lengths = list(self.sizes.values())[list(self.sizes).index(name) :]
            size = int(part or lengths[0])
            outer = int(before or 1) * size
            if not outer or lengths[0] % outer:
                raise ValueError(f"no part of the axis {name}")
            digits.append((size, prod(lengths) // outer))
        return digits

    def arranged(self, lists: Sequence[str]) -> Integers:
        """The devices, with a dimension for each list of axes, and a last for the other axes."""
        rest = np.arange(self.devices.size)
        place, dims = np.zeros_like(rest), []
        for digits in map(self.digits, lists):
            dims.append(prod(size for size, _ in digits))
            for size, stride in digits:
                digit = rest // stride % size
                place, rest = place * size + digit, rest - digit * stride
        if len(np.unique(place)) != prod(dims):
            raise ValueError("the axes overlap")
        return self.devices[np.lexsort((rest, place))].reshape(*dims, -1)
