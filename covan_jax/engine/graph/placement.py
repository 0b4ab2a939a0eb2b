"""Where a program meets its devices: its arguments, and the ends of each `shard_map`."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.engine.graph.devices import Mask, varying
from covan_jax.engine.graph.tilings import Tiling
from covan_jax.engine.graph.views import Dims
from covan_jax.modes import Modes
from hlo import Computation, Instruction, Module, Shape, borders, opcodes


class Crossing(NamedTuple):
    """How a tensor enters or leaves a `shard_map`."""

    entering: bool
    tiling: Tiling
    summed: Mask  # inside, the devices along these digits hold summands of one block


class Placement:
    """Before the partitioner a module speaks of whole tensors, and after it of one device's."""

    def __init__(self) -> None:
        self.devices = 1
        self.partitioned = False
        self.meshes: set[Modes | Mask] = set()  # their digits are where mesh axes begin and end
        self._module: Module
        self._borders: dict[Instruction, Computation] = {}
        self._interface: list[Dims] = []  # of the latest stage's arguments and results
        self._arguments: dict[int, Instruction] = {}  # the latest of each that had a sharding

    def copy(self) -> "Placement":
        other = copy(self)
        other.meshes, other._arguments = set(self.meshes), dict(self._arguments)
        return other

    def advance(self, module: Module) -> bool:
        """Whether this is the stage at which the partitioner has run."""
        self._module, devices = module, _devices(module)
        if devices < self.devices and "num_partitions" not in module.attributes:
            devices = self.devices if _asks_devices(module) else devices
        entry = module.entry
        ends = *entry.parameters, entry.root
        before = self._interface
        self._interface = [leaf.dims for line in ends for leaf in line.shape.leaves()]
        if devices != self.devices or len(before) != len(self._interface):  # another program
            self.devices, self.partitioned, before = devices, False, []
            self._arguments, self._borders = {}, {}
        for number, parameter in enumerate(entry.parameters):
            if "sharding" in parameter.attributes:
                self._arguments[number] = parameter
        if self.partitioned or devices == 1:
            return False
        lines = ((line, home) for home in module.computations for line in home.instructions)
        self._borders = {line: home for line, home in lines if borders.is_border(line)}
        if before and before != self._interface:
            self.partitioned = True
        elif not self._borders:
            self.partitioned = _asks_devices(module)
        return self.partitioned and bool(before)

    def tiling(self, number: int, leaf: int, shape: Shape) -> Tiling | None:
        """Of an argument, which is how the caller has to pass it."""
        if not self.partitioned or number not in self._arguments or not shape.size:
            return None
        tiling = self.declared(self._arguments[number], leaf, shape.dims)
        self.meshes.update(tiling.tiles if tiling else ())
        return tiling

    def summed(self, number: int, leaf: int) -> Mask:
        """The digits along which an argument is unreduced: each device is given a summand."""
        known = self.partitioned and number in self._arguments
        return self.unreduced(self._arguments[number], leaf) if known else ()

    def declared(self, line: Instruction, leaf: int, block: Dims) -> Tiling | None:
        try:
            return Tiling.of(block, _sharding(line, leaf).positions(len(block), self.devices))
        except (hlo.HloError, LookupError):
            return None

    def unreduced(self, line: Instruction, leaf: int) -> Mask:
        try:
            summands = _sharding(line, leaf).unreduced(self.devices)
        except (hlo.HloError, LookupError):
            return ()
        return varying(summands) if summands.any() else ()

    def crossings(self, line: Instruction, operands: Sequence[Shape]) -> list[Crossing]:
        """The move of each tensor, if the line is the border of a `shard_map` that has them."""
        if line not in self._borders:
            return []
        around, attributes = self._borders[line].instructions, self._module.attributes
        try:
            cuts = borders.cuts(line, operands, around, attributes, self.devices)
        except (ValueError, hlo.HloError):
            return []
        entering = borders.is_entrance(line)
        crossings = []
        for cut in cuts:
            positions = np.array([place for place, _ in cut.places], int).reshape(self.devices, -1)
            summands = np.array([summand for _, summand in cut.places])
            if (tiling := Tiling.of(cut.dims, positions)) is None:
                return []
            self.meshes.update(tiling.tiles)
            crossings.append(
                Crossing(entering, tiling, varying(summands) if summands.any() else ())
            )
        return crossings


def _sharding(line: Instruction, leaf: int) -> hlo.Sharding:
    sharding = hlo.sharding(line.attributes["sharding"])
    return sharding.elements[leaf] if sharding.elements else sharding


def _asks_devices(module: Module) -> bool:
    lines = (line for computation in module.computations for line in computation.instructions)
    return any(opcodes.without_phase(line.opcode) in opcodes.PER_DEVICE for line in lines)


def _devices(module: Module) -> int:
    """Replicas, as of `pmap`, are left as they are: each is the whole program."""
    partitions, replicas = hlo.device_counts(module)
    return partitions if replicas == 1 else 1
