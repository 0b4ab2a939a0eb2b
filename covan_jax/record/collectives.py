"""Queries on communication: what each collective sends, over which axes, and who pays for it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from covan_jax.record.instructions import InstructionQueries, Payers
from covan_jax.record.meshes import Groups, Mesh, best_mesh, declared_meshes, unnamed_mesh
from covan_jax.record.tables import Collective, Part
from hlo import opcodes

_PAIRWISE = "collective-permute", "recv", "send"


class Transfer(NamedTuple):
    """One tensor that a collective moves, in the user's terms. Bytes are of one device and run."""

    instruction: int
    opcode: str  # without its phase
    type: str  # of its result
    bytes: int  # likewise
    wire_bytes: int | None  # sent, if the devices form a ring; none if their groups are not known
    axes: tuple[str, ...]  # of the mesh
    group: int | None  # how many devices take part together
    payers: Payers
    tensor: tuple[int, ...] = ()  # the equations that make it, or that ask for it in a `shard_map`
    argument: str | None = None  # its path, if it is one
    sliced: bool = False  # it moves only a slice of that, or of the tensor
    before: str | None = None  # a partition spec, if it was observed
    after: str | None = None
    added: bool = False  # the partitioner was seen to add it, and the rest says what for
    readers: tuple[int, ...] = ()  # equations; none if it is for an output
    constraints: tuple[int, ...] = ()  # equations
    arguments: tuple[str, ...] = ()  # the paths of those whose shardings lead to it


class CollectiveQueries(InstructionQueries):
    """The part of `Record` that is about communication between devices."""

    @cached_property
    def transfers(self) -> dict[int, list[Transfer]]:
        """By collective: a transfer for each tensor, of which one that XLA combined has several."""
        return {it.instruction: self._transfers(it) for it in self.tables.collectives}

    def shares(self, number: int) -> list[tuple[Payers, float]]:
        """Who pays which fraction of an instruction. A collective's parts pay by their bytes."""
        sizes: dict[Payers, int] = defaultdict(int)
        for transfer in self.transfers.get(number, ()):
            sizes[transfer.payers] += transfer.bytes
        if not (total := sum(sizes.values())):
            return [(self.payers(number), 1.0)]
        return [(payers, size / total) for payers, size in sizes.items()]

    def payers_of_result(self, number: int, index: tuple[int, ...]) -> Payers:
        """As `payers`, for one array in its tuple: that of a combined collective has its own."""
        transfers, instruction = self.transfers.get(number, ()), self.tables.instructions[number]
        if index and index[-1] < len(transfers) == len(instruction.operands):
            return transfers[index[-1]].payers
        return self.payers(number)

    def _transfers(self, collective: Collective) -> list[Transfer]:
        number, groups = collective.instruction, collective.groups
        opcode = opcodes.without_phase(self.tables.instructions[number].opcode)
        mesh, axes = self._placed(groups)
        group = max(map(len, groups), default=None)
        transfers = []
        for part in collective.parts or [Part(collective.bytes, "")]:
            tensor = self._equations_of(part.tensor if part.added else self._written(part.tensor))
            readers, constraints = map(self._equations_of, (part.readers, part.constraints))
            payers = self.payers(number)
            own = self._located(tuple(sorted({*readers, *constraints})) or tensor)
            if own and len(collective.parts) > 1:
                payers = Payers(own, part.added, borrowed=False)
            before, after = _specs(part, opcode, mesh, axes) if mesh else (None, None)
            transfers.append(
                Transfer(
                    number,
                    opcode,
                    part.type,
                    part.bytes,
                    wire_bytes(opcode, part.bytes, group) if group else None,
                    axes,
                    group,
                    payers,
                    tensor,
                    None if part.argument is None else self._argument_name(part.argument),
                    part.sliced,
                    before,
                    after,
                    part.added,
                    readers,
                    constraints,
                    tuple(map(self._argument_name, part.arguments)),
                )
            )
        return transfers

    def _written(self, origins: Iterable[int]) -> list[int]:
        """The collectives among them, which the program had before the partitioner."""
        opcode = {origin: self.tables.origins[origin].opcode for origin in origins}
        return [it for it in opcode if opcodes.without_phase(opcode[it]) in opcodes.COMMUNICATION]

    def _equations_of(self, origins: Iterable[int]) -> tuple[int, ...]:
        equations = {self.tables.origins[origin].equation for origin in origins}
        return tuple(sorted(number for number in equations if number is not None))

    def _argument_name(self, parameter: int) -> str:
        return self._argument_names.get(parameter) or f"parameter {parameter}"

    @cached_property
    def _argument_names(self) -> dict[int, str]:
        """By the number of a parameter. Without a capture, JAX has left them in the metadata."""
        if signature := self.tables.program.signature:
            read = enumerate(signature.read, len(signature.hoisted))
            return {number: signature.names[k] for number, k in read if k < len(signature.names)}
        module = self.final_module()
        return {n: module.source(it).op_name for n, it in enumerate(module.entry.parameters)}

    def _placed(self, groups: Groups) -> tuple[Mesh | None, tuple[str, ...]]:
        """The mesh in whose terms a collective is told, and its axes there."""
        if groups not in self._placements:
            mesh = best_mesh(self._meshes, groups)
            self._placements[groups] = mesh, mesh.axes(groups)
        return self._placements[groups]

    @cached_property
    def _placements(self) -> dict[Groups, tuple[Mesh | None, tuple[str, ...]]]:
        return {(): (None, ())}

    @cached_property
    def _meshes(self) -> list[Mesh]:
        tables = self.tables
        groups = {it.groups for it in tables.collectives if it.groups}
        devices = max(tables.program.devices, 1 + max(max(map(max, each)) for each in groups))
        named = declared_meshes(tables.first_text or tables.final_text)
        named += map(Mesh, tables.program.meshes)
        if fitting := [mesh for mesh in named if mesh.devices == devices]:
            return fitting
        shards = {
            shard for it in tables.collectives for p in it.parts for shard in (p.before, p.after)
        }
        rings = {
            it.groups
            for it in tables.collectives
            if opcodes.without_phase(tables.instructions[it.instruction].opcode) not in _PAIRWISE
        }
        tiles = [modes for shard in shards if shard for modes in shard.tiles]
        return [unnamed_mesh(devices, rings & groups, tiles)]


def _specs(
    part: Part, opcode: str, mesh: Mesh, axes: tuple[str, ...]
) -> tuple[str | None, str | None]:
    """What a gather gives follows from what it is given, also where no origin holds the result."""
    before, after = (mesh.spec(shard) if shard else None for shard in (part.before, part.after))
    if part.before and not after and opcode == "all-gather":
        gathered = mesh.spec(part.before, axes)
        after = None if gathered == before else gathered
    return before, after


def total_wire_bytes(transfers: Iterable[Transfer]) -> int | None:
    known = [transfer.wire_bytes for transfer in transfers if transfer.wire_bytes is not None]
    return sum(known) if known else None


def wire_bytes(opcode: str, result: int, group: int) -> int:
    """What one device sends for a result of this size, if the devices of a group form a ring."""
    if opcode == "recv":
        return 0  # its `send` has them
    if opcode in _PAIRWISE or opcode == "collective-broadcast":
        return result
    if opcode == "reduce-scatter":
        return result * (group - 1)
    laps = 2 if opcode == "all-reduce" else 1
    return laps * result * (group - 1) // group
