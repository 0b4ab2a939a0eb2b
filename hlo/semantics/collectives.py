"""Instructions whose result on one device depends on which it is, or on the others."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from hlo import attributes
from hlo.groups import device_groups
from hlo.semantics.control import zeros
from hlo.semantics.interpreter import Bound
from hlo.semantics.values import Array, Unsupported, Value

Inputs: TypeAlias = Sequence[Sequence[Any]]
"""The operands of each of a device's sources."""


class Exchange(ABC):
    """The meaning of such an instruction. Equal `part`s and inputs give equal results."""

    def __init__(self, bound: Bound) -> None:
        self.bound, self.shape = bound, bound.instruction.shape

    @abstractmethod
    def sources(self, device: int) -> Sequence[int]:
        """The devices whose operands this one reads."""

    def part(self, device: int) -> Hashable:
        """What else its result depends on, such as its place in its group."""
        return None

    @abstractmethod
    def compute(self, part: Any, inputs: Inputs) -> Value: ...

    def packed(self, results: Sequence[Array]) -> Value:
        return tuple(results) if self.shape.is_tuple else results[0]


class DeviceId(Exchange):
    def __init__(self, bound: Bound, partitions: int, replicas: int) -> None:
        super().__init__(bound)
        self.partitions = partitions

    def sources(self, device: int) -> Sequence[int]:
        return ()

    def part(self, device: int) -> int:
        replica, partition = divmod(device, self.partitions)
        return replica if self.bound.instruction.opcode == "replica-id" else partition

    def compute(self, part: int, inputs: Inputs) -> Value:
        return np.array(part, np.uint32)


class Collective(Exchange):
    def __init__(self, bound: Bound, partitions: int, replicas: int) -> None:
        super().__init__(bound)
        self.groups = device_groups(bound.instruction, partitions, replicas)
        self.group_of = {device: group for group in self.groups for device in group}
        self.axes = attributes.ints(bound.instruction.attributes.get("dimensions", ""))

    def sources(self, device: int) -> Sequence[int]:
        if device not in self.group_of:
            raise Unsupported(f"device {device} is in no group of {self.bound.instruction.name}")
        return self.group_of[device]

    def combined(self, xs: Sequence[Array]) -> Array:
        return np.asarray(reduce(lambda x, y: self.bound.called[0].map([x, y]), xs))


class AllReduce(Collective):
    def compute(self, part: None, inputs: Inputs) -> Value:
        return self.packed([self.combined(xs) for xs in zip(*inputs)])


class AllGather(Collective):
    def compute(self, part: None, inputs: Inputs) -> Value:
        return self.packed([np.concatenate(xs, self.axes[0]) for xs in zip(*inputs)])


class Scattering(Collective):
    """Gives each device of a group something else."""

    def part(self, device: int) -> int:
        return self.sources(device).index(device)

    def pieces(self, xs: Sequence[Array], place: int) -> list[Array]:
        return [np.split(x, len(xs), self.axes[0])[place] for x in xs]


class ReduceScatter(Scattering):
    def compute(self, part: int, inputs: Inputs) -> Value:
        return self.packed([self.combined(self.pieces(xs, part)) for xs in zip(*inputs)])


class AllToAll(Scattering):
    def compute(self, part: int, inputs: Inputs) -> Value:
        if not self.axes:
            return self.packed([operands[part] for operands in inputs])
        return self.packed(
            [np.concatenate(self.pieces(xs, part), self.axes[0]) for xs in zip(*inputs)]
        )


class RaggedAllToAll(Scattering):
    def compute(self, part: int, inputs: Inputs) -> Value:
        result = np.array(inputs[part][1])
        for rows, _, *tables, _ in inputs:
            mine = (table.reshape(len(inputs), -1)[part].tolist() for table in tables)
            for start, size, target in zip(*mine):
                result[target : target + size] = rows[start : start + size]
        return result


class Broadcast(Collective):
    def sources(self, device: int) -> Sequence[int]:
        return self.group_of.get(device, ())[:1]

    def compute(self, part: None, inputs: Inputs) -> Value:
        return self.packed(inputs[0]) if inputs else zeros(self.shape)


class Permute(Collective):
    def __init__(self, bound: Bound, partitions: int, replicas: int) -> None:
        super().__init__(bound, partitions, replicas)
        self.source_of = {target: (source,) for source, target in self.groups}
        sizes = bound.instruction.attributes.get("slice_sizes")
        self.sizes = None if sizes is None else attributes.ints(sizes)
        if self.sizes is not None and (
            self.shape.is_tuple or len(self.sizes) != len(self.shape.dims)
        ):
            raise Unsupported("a collective-permute of several slices cannot be evaluated")
        if len(self.source_of) != len(self.groups):
            raise ValueError("a target has two sources")

    def sources(self, device: int) -> Sequence[int]:
        source = self.source_of.get(device, ())
        return source if self.sizes is None else (device, *source)

    def compute(self, part: None, inputs: Inputs) -> Value:
        if self.sizes is None:
            return self.packed(inputs[0]) if inputs else zeros(self.shape)
        # In place: a slice of the source's first operand is written into the target's second.
        (_, buffer, _, target), *sent = inputs
        result = np.array(buffer)
        for x, _, start, _ in sent:
            result[_window(target, self.sizes, result)] = x[_window(start, self.sizes, x)]
        return result


def _window(starts: Any, sizes: Sequence[int], x: Array) -> tuple[slice, ...]:
    clamped = np.clip(np.ravel(starts), 0, np.subtract(x.shape, sizes))
    return tuple(slice(start, start + size) for start, size in zip(clamped, sizes))


EXCHANGES: dict[str, type[Collective | DeviceId]] = {
    "all-gather": AllGather,
    "all-reduce": AllReduce,
    "all-to-all": AllToAll,
    "collective-broadcast": Broadcast,
    "collective-permute": Permute,
    "partition-id": DeviceId,
    "ragged-all-to-all": RaggedAllToAll,
    "reduce-scatter": ReduceScatter,
    "replica-id": DeviceId,
}
