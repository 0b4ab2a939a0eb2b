"""The observation map: one label for an operation, however its operands are laid out.

`x.T + y.T` and `x + y` get the same label, and differ in the view of the result. `x + x.T` gets
another, because the label holds the strides with which the operands are read together.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from covan_jax.engine.graph.axes import FREE, SUMMED, Axis
from covan_jax.engine.graph.views import Dims, View, view
from covan_jax.modes import Modes, joined, split

Loops = tuple[tuple[str, int, tuple[Modes, ...]], ...]
"""A loop nest: for each loop its role, its length in the result, and how it reads each operand."""


class _Loop(NamedTuple):
    role: str
    size: int
    reads: tuple[Modes, ...]
    place: tuple[int, int] | None  # (dimension, digit) in the result


def loop_nest(
    axes: Sequence[Axis] | None, operands: Sequence[View], result: Dims
) -> tuple[Loops, View] | None:
    """The operation's loops in a fixed order, and the result as a view of what they produce.

    With no axes the operation is elementwise. None if the operands' digits do not line up.
    """
    loops = _elementwise(operands, prod(result)) if axes is None else _loops(axes, operands, result)
    if loops is None:
        return None
    # An operation on broadcasts is a broadcast of a smaller one.
    needed = [loop for loop in loops if loop.role != FREE or any(map(_stride, loop.reads))]
    needed.sort(key=lambda loop: ([-_stride(modes) for modes in loop.reads], loop.role))
    strides, stride = {}, 1
    for loop in reversed(needed):
        if loop.place is not None:
            strides[loop.place] = stride
            stride *= loop.size
    shown = sorted((loop.place, loop.size) for loop in loops if loop.place is not None)
    return _merged(needed), view(result, joined((n, strides.get(place, 0)) for place, n in shown))


def _stride(modes: Modes) -> int:
    return max((stride for _, stride in modes), default=0)


def _elementwise(operands: Sequence[View], size: int) -> list[_Loop] | None:
    return _digits(FREE, [operand.modes for operand in operands], size, 0)


def _loops(axes: Sequence[Axis], operands: Sequence[View], result: Dims) -> list[_Loop] | None:
    parts = [split(operand.modes, operand.dims) for operand in operands]
    loops = []
    for role, dims, out in axes:
        reads = []
        for k, part in enumerate(parts):
            if part is None:
                return None
            reads.append(part[dims[k]] if k in dims else ())
        if role not in (FREE, SUMMED):
            size = 1 if out is None else result[out]
            loops.append(_Loop(role, size, tuple(reads), None if out is None else (out, 0)))
            continue
        size = max(operands[k].dims[d] for k, d in dims.items()) if out is None else result[out]
        digits = _digits(role, reads, size, out)
        if digits is None:
            return None
        loops += digits
    return loops


def _digits(role: str, reads: Sequence[Modes], size: int, out: int | None) -> list[_Loop] | None:
    """One axis, cut wherever some operand's digits are."""
    ends = sorted({size} | {prod(n for n, _ in m[: d + 1]) for m in reads for d in range(len(m))})
    if ends[-1] > size or any(end % start for start, end in pairwise(ends)):
        return None
    sizes = [end // start for start, end in zip([1, *ends], ends) if end > start]
    columns = [split(modes or joined([(size, 0)]), sizes) or [] for modes in reads]
    if any(len(column) < len(sizes) for column in columns):
        return None
    return [
        _Loop(role, n, tuple(column[d] for column in columns), None if out is None else (out, d))
        for d, n in enumerate(sizes)
    ]


def _merged(loops: Sequence[_Loop]) -> Loops:
    """Join neighbouring loops that every operand reads as one."""
    nest: list[tuple[str, int, tuple[Modes, ...]]] = []
    for role, size, reads, _ in loops:
        if nest and nest[-1][0] == role and role in (FREE, SUMMED):
            both = tuple(joined(outer + inner) for outer, inner in zip(nest[-1][2], reads))
            if all(len(modes) == 1 for modes in both):
                nest[-1] = role, nest[-1][1] * size, both
                continue
        nest.append((role, size, reads))
    return tuple(nest)
