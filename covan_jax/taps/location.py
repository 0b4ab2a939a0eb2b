"""Where a source tensor lives in the final program, or what became of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from math import prod
from typing import Any

from rich.console import Group, RenderableType

import hlo
from covan_jax import modes
from covan_jax.display import Displayed
from covan_jax.errors import CovanError
from covan_jax.explain.phrases import caveats, cut_table
from covan_jax.record.record import Record
from covan_jax.record.tables import Direction, Equation
from covan_jax.taps.holders import Holder, Holders
from covan_jax.taps.selection import (
    IDENTITIES,
    Selector,
    SourceTensor,
    around,
    controls_around,
    describe,
    is_call,
    leaving,
    select,
)
from covan_jax.taps.shards import Block, Meshes, blocks
from covan_jax.terminal import counted, listed, text

_MOST_SURVIVORS = 8  # on each side


@dataclass(frozen=True)
class Placement:
    """A final instruction that holds a tensor."""

    instruction: int
    id: str
    kernel: str
    stored: bool  # false for a value that exists only while its kernel runs
    dtype: str
    dims: tuple[int, ...]  # on one device
    layout: str
    sharding: str
    index_map: modes.Modes | None  # from a position in a device's block of the source to one here
    arrangement: str  # the index map, in a word
    evidence: str
    blocks: tuple[Block, ...]  # by device: its part of the source, without padding
    summed_over: tuple[str, ...]  # the mesh axes along which it is only a partial sum


@dataclass(frozen=True)
class Survivor:
    """The nearest tensor on one side that the final program does hold."""

    equation: int
    primitive: str
    line: str
    instruction: int
    id: str


@dataclass(frozen=True)
class Tensor(SourceTensor):
    """A tensor of the source, with the instructions that hold it or what became of it."""

    fate: str | None
    decided_by: str | None
    places: tuple[Placement, ...]  # the best first; none if it is gone
    before: tuple[Survivor, ...] = ()
    after: tuple[Survivor, ...] = ()


@dataclass(frozen=True)
class Location(Displayed):
    """What `locate` found: an entry for each tensor of the selector. It prints as a table."""

    record: Record
    selector: Selector
    tensors: tuple[Tensor, ...]

    def to_dict(self) -> dict[str, Any]:
        """The answer as plain data."""
        program = self.record.tables.program
        return {
            "selector": self.selector,
            "target": program.target or program.platform,
            "tensors": [asdict(tensor) for tensor in self.tensors],
        }

    def __rich__(self) -> RenderableType:
        program = self.record.tables.program
        where = program.target or program.platform or program.name
        title = f"{self.selector} on {where}: {counted(len(self.tensors), 'tensor')}"
        held = [_held_row(tensor, program.devices) for tensor in self.tensors if tensor.places]
        gone = [_gone_row(tensor) for tensor in self.tensors if not tensor.places]
        parts = [text(title, "bold"), *caveats(self.record)]
        columns = [">equation", "tensor", "direction"]
        if held:
            parts.append(cut_table([*columns, "instruction", "kernel", "held as", "map"], held))
        if gone:
            parts.append(cut_table([*columns, "gone", "survives before", "survives after"], gone))
        return Group(*parts)


def _held_row(tensor: Tensor, devices: int) -> tuple[object, ...]:
    best, *others = tensor.places
    held_as = hlo.array_type(best.dtype, best.dims) + best.layout
    if devices > 1:
        held_as += f" {best.sharding}"
    if any(prod(b - a for a, b in block) < prod(best.dims) for block in best.blocks):
        held_as += ", padded"
    if best.summed_over:
        held_as += f", partial sum over {', '.join(best.summed_over)}"
    splits = {place.sharding for place in others if not place.summed_over} - {best.sharding}
    if splits:
        held_as += f"; also {' and '.join(sorted(splits))}"
    return (
        tensor.equation,
        f"{tensor.primitive} {tensor.type}",
        tensor.direction,
        f"{best.id} and {len(others)} more" if others else best.id,
        best.kernel if best.stored else f"inside {best.kernel}",
        held_as,
        best.arrangement,
    )


def _gone_row(tensor: Tensor) -> tuple[object, ...]:
    sides = (
        listed([f"{survivor.id} ({survivor.line})" for survivor in side], 3)
        for side in (tensor.before, tensor.after)
    )
    fate = f"{tensor.fate} by {tensor.decided_by}" if tensor.decided_by else "not linked"
    return tensor.equation, f"{tensor.primitive} {tensor.type}", tensor.direction, fate, *sides


def _sharding(spec: str, is_manual: bool) -> str:
    if spec == "P()":
        return "per device" if is_manual else "replicated"
    return f"per device, {spec}" if is_manual else spec


def locate(record: Record, selector: Selector, direction: Direction | None = None) -> Location:
    """Where some tensors of the source are in the optimised program. It does not import JAX.

    Args:
        record: The program.
        selector: A line such as "model.py:42", the number of an equation, or a `checkpoint_name`.
        direction: Keeps only the "forward", "backward" or "recompute" tensors.

    Returns:
        For each tensor the instructions that hold it, or else its fate and its surviving
        neighbours.

    Raises:
        CovanError: The selector names nothing, or only the last stage was dumped.

    Example:
        >>> [tensor.primitive for tensor in covan.locate(record, "model.py:5").tensors]
        ['dot_general', 'tanh']
    """
    if not record.tables.first_text:
        raise CovanError("the dump has no before_optimizations stage, so no tensor can be followed")
    finder = _Finder(record)
    equations = [n for chosen in select(record, selector, direction) for n in finder.makers(chosen)]
    tensors = (
        finder.tensor(number, result)
        for number in equations
        for result in range(max(1, len(record.tables.equations[number].results)))
    )
    return Location(record, selector, tuple(tensors))


class _Finder:
    def __init__(self, record: Record) -> None:
        self.record, self.tables, self.holders = record, record.tables, Holders(record)
        self.meshes = Meshes(record.tables)

    def makers(self, equation: int) -> list[int]:
        """A call makes no tensor itself."""
        if not is_call(self.record, equation):
            return [equation]
        later = range(equation + 1, len(self.tables.equations))
        inside = [n for n in later if equation in around(self.record, n)]
        return leaving(self.record, inside) or [equation]

    def tensor(self, number: int, result: int) -> Tensor:
        places, decided = self._places(number, result), self._named_by(number)
        return Tensor(
            *describe(self.record, number, result),
            self.tables.equations[decided].fate,
            self.tables.equations[decided].decided_by,
            places,
            () if places else self._survivors(decided, lambda n: self.tables.equations[n].inputs),
            () if places else self._survivors(number, self._users.__getitem__),
        )

    def _named_by(self, number: int) -> int:
        """A name is always a no-op. The fate that matters is that of what it names."""
        equation = self.tables.equations[number]
        twin = self._twin(number, equation) if equation.primitive in IDENTITIES else None
        return number if twin is None else self._named_by(twin)

    def _places(self, number: int, result: int) -> tuple[Placement, ...]:
        equation = self.tables.equations[number]
        origins = self.holders.result_origins(number, result)
        if not origins and (twin := self._twin(number, equation)) is not None:
            return self._places(twin, result)
        outer = (self.tables.equations[n].primitive for n in around(self.record, number))
        is_manual = "shard_map" in outer
        return tuple(
            self._held(holder, is_manual)
            for origin in origins
            for holder in self.holders.ranked(origin, result)
            if not self._repeats(holder.instruction)
        )

    def _twin(self, number: int, equation: Equation) -> int | None:
        """The equation that gives the same tensor, for one that the export left out."""
        if equation.fate == "merged":
            return equation.same_as
        if equation.primitive not in IDENTITIES or len(equation.inputs) != 1:
            return None
        (maker,) = equation.inputs
        if maker in around(self.record, number):  # it is one of that equation's operands
            return None
        same_loop = controls_around(self.record, maker) == controls_around(self.record, number)
        same_type = self.tables.equations[maker].results == equation.results
        return maker if same_loop and same_type else None

    def _repeats(self, instruction: int) -> bool:
        """Whether it only names again what an instruction outside its kernel holds."""
        row = self.tables.instructions[instruction]
        if row.parent is None or self.tables.instructions[row.parent].opcode != "fusion":
            return False
        return row.opcode == "parameter" or self.record.members[row.kernel][-1] == instruction

    def _held(self, holder: Holder, is_manual: bool) -> Placement:
        instruction, shard = self.tables.instructions[holder.instruction], holder.link.shard
        source = hlo.parse_shape(self.tables.origins[holder.link.origin].shape)
        dims = source.leaves()[holder.link.origin_result].dims
        devices = self.tables.program.devices
        arrangement = "same" if (shard.dims if shard else dims) == holder.shape.dims else "reshaped"
        if holder.link.modes != holder.link.origin_modes:
            arrangement = f"transposed {holder.index_map or ''}".strip()
        spec, summed_over = self.meshes.describe(shard) if shard else ("P()", ())
        return Placement(
            holder.instruction,
            instruction.id,
            self.tables.instructions[instruction.kernel].id,
            instruction.kernel == holder.instruction,
            holder.shape.dtype,
            holder.shape.dims,
            holder.shape.layout,
            _sharding(spec, is_manual) if devices > 1 else "one device",
            holder.index_map,
            arrangement,
            instruction.evidence,
            tuple(blocks(shard, dims, devices)),
            summed_over,
        )

    def _survivors(
        self, start: int, neighbours: Callable[[int], Iterable[int]]
    ) -> tuple[Survivor, ...]:
        survivors: list[Survivor] = []
        seen, pending = {start}, [start]
        for number in pending:
            for other in neighbours(number):
                if other in seen or len(survivors) == _MOST_SURVIVORS:
                    continue
                seen.add(other)
                if places := self._places(other, 0):
                    primitive = self.tables.equations[other].primitive
                    line = str(self.record.line_of(other) or "")
                    survivors.append(
                        Survivor(other, primitive, line, places[0].instruction, places[0].id)
                    )
                else:
                    pending.append(other)
        return tuple(survivors)

    @cached_property
    def _users(self) -> defaultdict[int, list[int]]:
        users = defaultdict(list)
        for number, equation in enumerate(self.tables.equations):
            if is_call(self.record, number):
                continue
            for maker in equation.inputs:
                users[maker].append(number)
        return users
