"""Gather and scatter, which are mirror images of each other."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np

from hlo.semantics.reductions import accumulate
from hlo.semantics.rule import (
    Affine,
    Read,
    Rule,
    Rules,
    Site,
    as_index,
    from_list,
    offsets,
    others,
    pick,
    row_major,
)
from hlo.semantics.values import Array, Value

_GATHER = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


class Slices:
    """Where the elements of a tensor of slices (`dims`) lie in the operand that is indexed."""

    def __init__(
        self, site: Site, names: Sequence[str], indices: Sequence[int], dims: Sequence[int]
    ) -> None:
        window, collapsed, indexed, batching, indices_batching = map(site.ints, names)
        operand = site.operands[0].dims
        strides, batch = row_major(operand), others(len(dims), window)
        self.vector_axis = site.number("index_vector_dim")
        self.order = [*batch, *window]

        # By axis of the operand, the axis of the slices that runs along it.
        self.windows = sizes = dict(zip(others(len(operand), collapsed, batching), window))
        steps = [0] * len(dims)
        for axis, position in sizes.items():
            steps[position] = strides[axis]
        batch_of = dict(zip(others(len(indices), [self.vector_axis]), batch))
        for axis, indices_axis in zip(batching, indices_batching):
            steps[batch_of[indices_axis]] = strides[axis]
        self.dims, self.steps = dims, steps
        self.batch_size, self.window_size = prod(pick(dims, batch)), prod(pick(dims, window))
        self.unshifted = Affine(dims, steps)
        self.strides = np.array(pick(strides, indexed), np.int64)
        extents = [dims[sizes[axis]] if axis in sizes else 1 for axis in indexed]
        self.last_start = np.array(pick(operand, indexed), np.int64) - np.array(extents, np.int64)

        fixed = [0 if axis in sizes else stride for axis, stride in enumerate(strides)]
        self._without_windows = Affine(operand, fixed)
        self._fixed = [(column, fixed[axis]) for column, axis in enumerate(indexed) if fixed[axis]]

        indices_strides = [*row_major(indices), 1]
        to_indices = {position: indices_strides[axis] for axis, position in batch_of.items()}
        self.first_component = Affine(dims, [to_indices.get(p, 0) for p in range(len(dims))])
        self.components = np.arange(len(indexed)) * indices_strides[self.vector_axis]

    @cached_property
    def firsts(self) -> Array:
        """Where each slice starts in the tensor of slices."""
        batch = self.order[: len(self.dims) - len(self.windows)]
        return offsets(pick(self.dims, batch), pick(row_major(self.dims), batch))

    @cached_property
    def _batch_offsets(self) -> Array:
        return self.unshifted(self.firsts)

    def in_line_with(self, index: Array, starts: Array) -> Array:
        """The slices that agree with any of some elements on all the axes that are no window's."""
        lines = np.unique(self._without_windows(index))
        corners = self._batch_offsets
        for column, stride in self._fixed:
            corners = corners + starts[:, column] * stride
        return np.flatnonzero(lines[np.searchsorted(lines[:-1], corners)] == corners)

    def starts(self, indices: Array) -> Array:
        """One row of start coordinates for each slice."""
        if self.vector_axis < indices.ndim:
            indices = np.moveaxis(indices, self.vector_axis, -1)
        return as_index(indices).reshape(self.batch_size, len(self.strides))

    def shift(self, starts: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(starts, 0), self.last_start) @ self.strides)

    def positions(self, starts: Array) -> Array:
        """One row of flat positions in the operand for each slice."""
        block = offsets(pick(self.dims, self.order), pick(self.steps, self.order))
        block = block.reshape(self.batch_size, self.window_size)
        block += self.shift(starts)[:, None]
        return block


class Gather(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.slices = Slices(site, _GATHER, site.operands[1].dims, site.shape.dims)
        self.reads = (1, len(self.slices.components))

    def compute(self, operand: Array, indices: Array) -> Array:
        slices = self.slices
        rows = operand.reshape(-1)[slices.positions(slices.starts(indices))]
        return np.asarray(
            rows.reshape(pick(slices.dims, slices.order)).transpose(np.argsort(slices.order))
        )

    def sample(self, index: Array, read: Read) -> Array:
        slices = self.slices
        positions = slices.unshifted(index)
        if slices.components.size:
            starts = read(1, slices.first_component(index)[:, None] + slices.components)
            positions += slices.shift(as_index(starts))
        return read(0, positions)


class Scatter(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.count = len(site.operands) // 2
        indices, updates = site.operands[self.count : self.count + 2]
        self.slices = Slices(site, _SCATTER, indices.dims, updates.dims)
        if self.count == 1:
            self.reads = 1, indices.size, self.slices.batch_size
            self.pieces = 0, 2

    def compute(self, *operands: Array) -> Value:
        slices = self.slices
        starts = slices.starts(operands[self.count])
        inside = ((starts >= 0) & (starts <= slices.last_start)).all(1)
        positions = slices.positions(starts)
        targets = positions[inside].reshape(-1)
        updates = [
            x.transpose(slices.order).reshape(positions.shape)[inside].reshape(-1)
            for x in operands[self.count + 1 :]
        ]
        results = [x.flatten() for x in operands[: self.count]]
        accumulate(self.site.called[0], results, targets, updates)
        return from_list([x.reshape(operands[0].shape) for x in results])

    def sample(self, index: Array, read: Read) -> Array:
        """Each element is held against the slices, so the cost does not grow with the operand."""
        slices, (operand, indices, _) = self.slices, self.site.operands
        starts = slices.starts(read(1, np.arange(indices.size)).reshape(indices.dims))
        near = slices.in_line_with(index, starts)
        inside = near[((starts[near] >= 0) & (starts[near] <= slices.last_start)).all(1)]
        firsts = slices.firsts[inside]
        corners = slices.unshifted(firsts) + slices.shift(starts[inside])
        covers = np.ones((len(inside), len(index)), bool)
        steps = []  # for each window axis, how far into the slice each element lies
        for axis, (size, stride) in enumerate(zip(operand.dims, row_major(operand.dims))):
            offset = index // stride % size - (corners // stride % size)[:, None]
            window = slices.windows.get(axis)
            covers &= (offset >= 0) & (offset < (1 if window is None else slices.dims[window]))
            if window is not None:
                steps.append((offset, row_major(slices.dims)[window]))
        slice_of, element = np.nonzero(covers)
        updates = firsts[slice_of] + sum(offset[covers] * stride for offset, stride in steps)
        result = np.array(read(0, index))
        if len(element):
            accumulate(self.site.called[0], [result], element, [read(2, updates)])
        return result

    def land(self, operand: int, index: Array, read: Read) -> Array:
        if operand == 0:
            return index
        slices = self.slices
        starts = as_index(read(1, slices.first_component(index)[:, None] + slices.components))
        return np.asarray(slices.unshifted(index) + slices.shift(starts))


RULES: Rules = {"gather": Gather, "scatter": Scatter}
