"""Opcodes that make, move or select elements and do no arithmetic."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hlo import attributes
from hlo.semantics import values
from hlo.semantics.rule import (
    Affine,
    Read,
    Rule,
    Rules,
    Site,
    as_index,
    pick,
    read_scalar,
    read_where,
    row_major,
)
from hlo.semantics.values import Array, Unsupported


class Constant(Rule):
    reads = ()

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if site.shape.is_tuple or "..." in site.instruction.operation.literal:
            self.reads = None  # type: ignore[assignment]

    @cached_property
    def value(self) -> Array:
        value = values.constant(self.site.instruction.operation)
        value.flags.writeable = False  # Every run shares it.
        return value

    def compute(self) -> Array:
        return self.value

    def sample(self, index: Array, read: Read) -> Array:
        return self.value.take(index)


class Iota(Rule):
    reads = ()

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.axis, dims = site.number("iota_dimension"), site.shape.dims
        self.coordinate = Affine(dims, [axis == self.axis for axis in range(len(dims))])

    def compute(self) -> Array:
        shape = self.site.shape
        coordinate = np.indices(shape.dims, sparse=True)[self.axis]
        return np.broadcast_to(values.convert(coordinate, shape.dtype), shape.dims)

    def sample(self, index: Array, read: Read) -> Array:
        return values.convert(self.coordinate(index), self.site.shape.dtype)


class Reshape(Rule):
    reads = (1,)

    def compute(self, x: Array) -> Array:
        return x.reshape(self.site.shape.dims)

    def sample(self, index: Array, read: Read) -> Array:
        return read(0, index)


class Strided(Rule):
    """A result that is a strided view of the operand."""

    reads = (1,)

    def view(self, strides: list[int]) -> tuple[Sequence[int], int]:
        """The strides and the start of the view, given the operand's strides."""
        raise NotImplementedError

    @cached_property
    def source(self) -> Affine:
        return Affine(self.site.shape.dims, *self.view(row_major(self.site.operands[0].dims)))

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return self.site.ints("dimensions")

    def sample(self, index: Array, read: Read) -> Array:
        return read(0, self.source(index))


class Transpose(Strided):
    def view(self, strides: list[int]) -> tuple[Sequence[int], int]:
        return pick(strides, self.axes), 0

    def compute(self, x: Array) -> Array:
        return x.transpose(self.axes)


class Broadcast(Strided):
    def view(self, strides: list[int]) -> tuple[Sequence[int], int]:
        sizes = self.site.operands[0].dims
        kept = {axis: stride for axis, stride, size in zip(self.axes, strides, sizes) if size > 1}
        return [kept.get(axis, 0) for axis in range(len(self.site.shape.dims))], 0

    def compute(self, x: Array) -> Array:
        dims, kept = self.site.shape.dims, dict(zip(self.axes, x.shape))
        x = x.transpose(sorted(range(x.ndim), key=self.axes.__getitem__))
        return np.broadcast_to(x.reshape([kept.get(axis, 1) for axis in range(len(dims))]), dims)


class Reverse(Strided):
    def view(self, strides: list[int]) -> tuple[Sequence[int], int]:
        start = sum((self.site.shape.dims[axis] - 1) * strides[axis] for axis in self.axes)
        return [-s if axis in self.axes else s for axis, s in enumerate(strides)], start

    def compute(self, x: Array) -> Array:
        return np.flip(x, self.axes)


class Slice(Strided):
    @cached_property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*each) for each in attributes.slices(self.site.attributes["slice"]))

    def view(self, strides: list[int]) -> tuple[Sequence[int], int]:
        pairs = list(zip(self.slices, strides))
        return [s.step * n for s, n in pairs], sum(s.start * n for s, n in pairs)

    def compute(self, x: Array) -> Array:
        return x[self.slices]


class Concatenate(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.reads = (1,) * len(site.operands)
        self.pieces = tuple(range(len(site.operands)))
        (self.axis,) = site.ints("dimensions")
        inner = row_major(site.shape.dims)[self.axis]
        self.bounds = np.cumsum([0, *(shape.dims[self.axis] * inner for shape in site.operands)])

    def compute(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def sample(self, index: Array, read: Read) -> Array:
        row, column = np.divmod(index, self.bounds[-1])
        source = self.bounds.searchsorted(column, "right") - 1
        start = self.bounds[source]
        positions = row * (self.bounds[source + 1] - start) + column - start
        result = np.empty(index.shape, values.working_dtype(self.site.shape.dtype))
        for k in np.bincount(source).nonzero()[0].tolist():
            read_where(read, k, positions, source == k, result)
        return result

    def land(self, operand: int, index: Array, read: Read) -> Array:
        start, end = self.bounds[operand : operand + 2]
        row, column = np.divmod(index, end - start)
        return np.asarray(row * self.bounds[-1] + start + column)


def locate(
    index: Array, dims: Sequence[int], block: Sequence[int], places: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """Positions in a block laid into `dims` at a (start, step) per axis, and which hit it."""
    positions, inside = np.zeros(index.shape, np.int64), np.ones(index.shape, bool)
    for size, stride, extent, (start, step) in zip(dims, row_major(dims), block, places):
        coordinate = index // stride % size
        if (start, step, extent) != (0, 1, size):
            coordinate, gap = np.divmod(coordinate - start, step)
            inside &= (gap == 0) & (coordinate >= 0) & (coordinate < extent)
        positions = positions * extent + coordinate
    return positions, inside


def place(
    index: Array, dims: Sequence[int], block: Sequence[int], places: Sequence[tuple[int, int]]
) -> Array:
    """The inverse of `locate`, without the positions of the block that stick out."""
    positions, inside = np.zeros(index.shape, np.int64), np.ones(index.shape, bool)
    for size, stride, extent, (start, step) in zip(dims, row_major(block), block, places):
        coordinate = start + index // stride % extent * step
        inside &= (coordinate >= 0) & (coordinate < size)
        positions = positions * size + coordinate
    return np.asarray(positions[inside])


def embed(x: Array, fill: Array, dims: Sequence[int], places: Sequence[tuple[int, int]]) -> Array:
    """`x` laid into `dims` at a (start, step) per axis, cut off where it sticks out."""
    result = np.full(dims, fill, x.dtype)
    sources, targets = [], []
    for size, extent, (start, step) in zip(dims, x.shape, places):
        first, end = max(0, -(start // step)), min(extent, -((start - size) // step))
        if end <= first:
            return result
        sources.append(slice(first, end))
        targets.append(slice(start + first * step, start + (end - 1) * step + 1, step))
    result[tuple(targets)] = x[tuple(sources)]
    return result


class Pad(Rule):
    reads = (1, 1)
    pieces = (0,)

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        padding = attributes.padding(site.attributes["padding"]) if site.shape.dims else ()
        self.places = [(low, interior + 1) for low, _, interior in padding]

    def compute(self, x: Array, fill: Array) -> Array:
        return embed(x, fill, self.site.shape.dims, self.places)

    def sample(self, index: Array, read: Read) -> Array:
        site = self.site
        positions, inside = locate(index, site.shape.dims, site.operands[0].dims, self.places)
        if inside.all():
            return read(0, positions)
        return read_where(read, 0, positions, inside, np.full(index.shape, read_scalar(read, 1)))

    def land(self, operand: int, index: Array, read: Read) -> Array:
        return place(index, self.site.shape.dims, self.site.operands[0].dims, self.places)


class Dynamic(Rule):
    """A block of `sizes` in operand 0, at starts that are operands from `first_start` on."""

    def __init__(self, site: Site, first_start: int, sizes: Sequence[int]) -> None:
        super().__init__(site)
        if any(shape.dims for shape in site.operands[first_start:]):
            raise Unsupported(f"{site.opcode} with starts that are not scalars")
        self.reads = (1,) * len(site.operands)
        self.first_start, self.sizes, self.dims = first_start, sizes, site.operands[0].dims

    def clamped(self, starts: Sequence[Array]) -> list[int]:
        limits = (dim - size for dim, size in zip(self.dims, self.sizes))
        return [max(0, min(int(as_index(start)), last)) for start, last in zip(starts, limits)]

    def block(self, starts: Sequence[Array]) -> tuple[slice, ...]:
        return tuple(slice(s, s + size) for s, size in zip(self.clamped(starts), self.sizes))

    def read_starts(self, read: Read) -> list[int]:
        axes = range(len(self.dims))
        return self.clamped([read_scalar(read, self.first_start + axis) for axis in axes])


class DynamicSlice(Dynamic):
    def __init__(self, site: Site) -> None:
        super().__init__(site, 1, site.shape.dims)
        self.strides = row_major(self.dims)
        self.unshifted = Affine(self.sizes, self.strides)

    def compute(self, x: Array, *starts: Array) -> Array:
        return x[self.block(starts)]

    def sample(self, index: Array, read: Read) -> Array:
        shift = sum(start * n for start, n in zip(self.read_starts(read), self.strides))
        return read(0, self.unshifted(index) + shift)


class DynamicUpdateSlice(Dynamic):
    pieces = (0, 1)

    def __init__(self, site: Site) -> None:
        super().__init__(site, 2, site.operands[1].dims)

    def compute(self, x: Array, update: Array, *starts: Array) -> Array:
        result = x.copy()
        result[self.block(starts)] = update
        return result

    def sample(self, index: Array, read: Read) -> Array:
        places = [(start, 1) for start in self.read_starts(read)]
        positions, inside = locate(index, self.dims, self.sizes, places)
        result = np.empty(index.shape, values.working_dtype(self.site.shape.dtype))
        read_where(read, 0, index, ~inside, result)
        return read_where(read, 1, positions, inside, result)

    def land(self, operand: int, index: Array, read: Read) -> Array:
        if operand == 0:
            return index
        places = [(start, 1) for start in self.read_starts(read)]
        return place(index, self.dims, self.sizes, places)


RULES: Rules = {
    "broadcast": Broadcast,
    "concatenate": Concatenate,
    "constant": Constant,
    "dynamic-slice": DynamicSlice,
    "dynamic-update-slice": DynamicUpdateSlice,
    "iota": Iota,
    "pad": Pad,
    "reshape": Reshape,
    "reverse": Reverse,
    "slice": Slice,
    "transpose": Transpose,
}
