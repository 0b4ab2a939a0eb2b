"""From an equation's result to the final instructions that hold its elements."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

import hlo
from covan_jax import modes
from covan_jax.modes import Modes, Positions
from covan_jax.record.record import Record
from covan_jax.record.tables import Link
from covan_jax.taps.selection import controls_around
from hlo import opcodes
from hlo.semantics import epsilon
from hlo.semantics.library import is_annotation

_PICK = "get-tuple-element"
_SILENT = opcodes.REARRANGING | {"parameter"}
_NO_RESULT_OF_AN_EQUATION = opcodes.CONTROL_FLOW | {"call", "constant", "parameter", "tuple"}
# The export merges equal ones, so one of these can outlive its equation and look like its result.
_PREPARED_BY = {
    "broadcast": {"broadcast_in_dim", "iota"},
    "convert": {"axis_index", "convert_element_type"},
    "iota": {"iota"},
    "reshape": {"all_to_all", "broadcast_in_dim", "reduce_scatter", "reshape", "squeeze"},
}
_INEXACT = "fbc"  # how the names of such types begin
_EXITS = frozenset({'"SPMDShardToFullShape"', '"xla.sdy.LocalToGlobalShape"'})
_JAX_TYPE = re.compile(r"([a-z]+)(\w*)\[([\d,]*)\].*")
_HLO_FAMILIES = {"bool": "pred", "i": "s"}


@dataclass(frozen=True)
class Holder:
    """A final instruction, and how it shows the tensor of an origin."""

    instruction: int
    link: Link
    shape: hlo.Shape  # of the instruction's result that holds it

    @property
    def is_partial_sum(self) -> bool:
        return bool(self.link.shard and self.link.shard.partial)

    @property
    def index_map(self) -> Modes | None:
        """From a row-major position in the origin's block to one in the instruction, as strides."""
        own, shown = self._maps
        return modes.compose(own, modes.inverse(shown))

    def positions(self, wanted: Positions) -> Positions:
        """The same map, applied. This works where no strides can write it."""
        own, shown = self._maps
        return modes.locate(modes.inverse(shown), modes.locate(own, wanted))

    def arranged(self, held: np.ndarray, dims: tuple[int, ...]) -> np.ndarray:
        """The instruction's array, in the shape and axis order of the origin's block."""
        if self.link.modes == self.link.origin_modes:
            return held.reshape(dims)
        return held.reshape(-1)[self.positions(np.arange(held.size))].reshape(dims)

    @property
    def _maps(self) -> tuple[Modes, Modes]:
        assert self.link.origin_modes is not None and self.link.modes is not None
        return self.link.origin_modes, self.link.modes


class Holders:
    """Which final instructions of one record hold which origins."""

    def __init__(self, record: Record) -> None:
        self.record, self.tables = record, record.tables

    def result_origins(self, equation: int, result: int) -> list[int]:
        """The origins that are one result of an equation: one at most, but in an unrolled loop."""
        row, origins = self.tables.equations[equation], self.tables.origins
        wanted = _hlo_type(row.results[result]) if row.results else None  # a dump has no types
        if row.primitive == "shard_map":
            return self._map_results(equation, result, wanted)
        if sum(_hlo_type(other) == wanted for other in row.results) > 1:
            return []  # nothing observed says which is which
        parts = self._parts.get(equation, [])
        consumed = {operand for part in parts for operand in origins[part].operands}
        outer = {None, *controls_around(self.record, equation)}
        found = [
            part
            for part in parts
            if part not in consumed
            and (equation not in self.record.containers or origins[part].opcode == _PICK)
            and wanted in (None, _result_type(origins[part].shape, result, len(row.results)))
            and row.primitive in _PREPARED_BY.get(origins[part].opcode, (row.primitive,))
            and self._innermost_control[origins[part].id] in outer
        ]
        return [part for part in found if not origins[part].shape.startswith("(")] or found

    def _map_results(self, equation: int, result: int, wanted: str | None) -> list[int]:
        """JAX may have dropped some results of a `shard_map`, and then only types tell."""
        origins, types = self.tables.origins, self.tables.equations[equation].results
        exits = {
            part: index
            for part in self._parts.get(equation, [])
            if (index := self._exit_index(part)) is not None
            and wanted in (None, hlo.parse_shape(origins[part].shape).array_type)
        }
        if sum(_hlo_type(other) == wanted for other in types) <= 1:
            return list(exits)
        return [part for part, index in exits.items() if index == (result, len(types))]

    def _exit_index(self, origin: int) -> tuple[int, int] | None:
        """Which of how many tensors it is that leave a `shard_map` together."""
        site, instruction = self._instances[self.tables.origins[origin].id]
        index = int(instruction.attributes.get("index", 0))
        if instruction.opcode == _PICK:
            instruction = site.by_name[instruction.operands[0]]
        elif instruction.shape.is_tuple:
            return None
        is_exit = instruction.attributes.get("custom_call_target") in _EXITS
        return (index, len(instruction.shape.leaves())) if is_exit else None

    def of(self, origin: int) -> list[Holder]:
        """Those of `ranked` with which each device holds all of it."""
        return [holder for holder in self.ranked(origin) if not holder.link.shard]

    def ranked(self, origin: int, result: int = 0) -> list[Holder]:
        """Those that hold it, or its shards, as finely as the source does. The best are first.

        `result` chooses among those of an origin that has several, such as `topk`.
        """
        shape = hlo.parse_shape(self.tables.origins[origin].shape)
        leaf = result if shape.is_tuple else 0
        gap = self.origin_gap(origin)
        dtype = shape.leaves()[leaf].dtype
        candidates = [
            holder
            for holder in self.links.get(origin, ())
            if holder.link.origin_result == leaf
            and (self.gap(holder.instruction) <= gap or holder.shape.dtype[0] not in _INEXACT)
        ]
        as_made = next((it.link.shard for it in candidates if not it.is_partial_sum), None)

        def rank(holder: Holder) -> tuple[bool, ...]:
            instruction = self.tables.instructions[holder.instruction]
            return (
                holder.is_partial_sum,
                self.gap(holder.instruction) != gap,
                origin not in instruction.origins,
                instruction.kernel != holder.instruction,
                holder.link.shard != as_made,
                holder.shape.dtype != dtype,
                instruction.role == "plumbing",
            )

        return sorted(candidates, key=rank)

    @cached_property
    def links(self) -> dict[int, list[Holder]]:
        """By origin: every link whose order of elements is known."""
        links = defaultdict(list)
        for number, instruction in enumerate(self.tables.instructions):
            for link in dict.fromkeys(instruction.same_value):
                if link.modes is not None and link.origin_modes is not None:
                    shape = hlo.parse_shape(instruction.shape)
                    made = opcodes.result_shape(instruction.opcode, shape)
                    links[link.origin].append(Holder(number, link, made.leaves()[link.result]))
        return dict(links)

    def continues(self, control: int, equation: int) -> bool:
        """Whether a final loop or branch is the one that an equation was lowered to."""
        origins = map(self.tables.origins.__getitem__, self.tables.instructions[control].origins)
        return any(
            origin.opcode in opcodes.CONTROL_FLOW and origin.equation == equation
            for origin in origins
        )

    def gap(self, instruction: int) -> float:
        """The epsilon of the coarsest type that its elements went through since they were made."""
        return self._gaps[instruction]

    def origin_gap(self, origin: int) -> float:
        row = self.tables.origins[origin]
        own = _gap(row.shape)
        silent = row.opcode in _SILENT and len(row.operands) == 1
        return own and max(own, self.origin_gap(row.operands[0])) if silent else own

    @cached_property
    def _gaps(self) -> list[float]:
        instructions = self.tables.instructions
        roots = {instruction.parent: number for number, instruction in enumerate(instructions)}
        coarsest = max(_gap(origin.shape) for origin in self.tables.origins)
        gaps: list[float] = []
        for number, instruction in enumerate(instructions):
            gap = _gap(instruction.shape)
            is_carried = (
                instruction.opcode == _PICK and not instructions[instruction.operands[0]].operands
            )
            if gap and instruction.added and instruction.operands:  # such as a gather of shards
                gap = max(gap, *(gaps[operand] for operand in instruction.operands))
            elif gap and instruction.opcode in _SILENT and instruction.operands:
                gap = max(gap, gaps[instruction.operands[0]])
            elif gap and instruction.opcode == "constant" and instruction.evidence != "bisimilar":
                gap = coarsest  # it may have been folded through any type
            elif gap and is_carried:  # it may be any of those that it holds
                gap = max([gap, *(self.origin_gap(link.origin) for link in instruction.same_value)])
            gaps.append(gap)
            parent = instruction.parent
            if (
                parent is not None
                and roots[parent] == number
                and instructions[parent].role == "fusion"
            ):
                gaps[parent] = max(gaps[parent], gap)
        return gaps

    @cached_property
    def _parts(self) -> dict[int | None, list[int]]:
        parts = defaultdict(list)
        for number, origin in enumerate(self.tables.origins):
            passed_on = origin.opcode == _PICK and origin.fate is None
            if is_annotation(self._instances[origin.id].instruction):
                continue
            if origin.opcode not in _NO_RESULT_OF_AN_EQUATION and (
                number in self.links or not passed_on
            ):
                parts[origin.equation].append(number)
        return dict(parts)

    @cached_property
    def _innermost_control(self) -> dict[str, int | None]:
        """By origin: the equation of the loop, branch or reduction that it is directly in."""
        equations = {origin.id: origin.equation for origin in self.tables.origins}
        controls: dict[hlo.CallSite, int | None] = {}
        by_origin = {}
        for site in self._sites:
            if site.caller is None:
                controls[site] = None
            elif site.caller.instruction.opcode == "call":
                controls[site] = controls[site.caller.site]
            else:
                controls[site] = equations.get(site.caller.id)
            by_origin.update({instance.id: controls[site] for instance in site.instances()})
        return by_origin

    @cached_property
    def _sites(self) -> list[hlo.CallSite]:
        first = self.record.first_module()
        assert first, "there are origins"
        return list(hlo.unfold(first).walk())

    @cached_property
    def _instances(self) -> dict[str, hlo.Instance]:
        """By origin."""
        return {instance.id: instance for site in self._sites for instance in site.instances()}


@cache
def _gap(shape: str) -> float:
    dtypes = (leaf.dtype for leaf in hlo.parse_shape(shape).leaves())
    return max((epsilon(dtype) for dtype in dtypes if dtype[0] in _INEXACT), default=0.0)


def _result_type(written: str, result: int, results: int) -> str:
    """In new releases nothing picks from a tuple, which then has all of an equation's results."""
    shape = hlo.parse_shape(written)
    if not shape.is_tuple:
        return shape.array_type
    leaves = shape.leaves()
    return leaves[result].array_type if len(leaves) == results > 1 else ""


def _hlo_type(written: str) -> str:
    """`s32[3]` for JAX's `i32[3]`."""
    match = _JAX_TYPE.fullmatch(written)
    return f"{_HLO_FAMILIES.get(match[1], match[1])}{match[2]}[{match[3]}]" if match else written
