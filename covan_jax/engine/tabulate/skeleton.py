"""The final instructions, with what the last stage alone tells of them."""

from collections.abc import Mapping, Sequence
from functools import cache

import hlo
from covan_jax.engine.graph.listing import Listing, Row
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.lineage.lineage import Lineage
from covan_jax.engine.tabulate.parts import Parts
from covan_jax.record.tables import Collective, Instruction, Role
from hlo import opcodes

_ROLES: dict[str, Role] = {
    **dict.fromkeys(opcodes.MOVEMENT, "move"),
    **dict.fromkeys(opcodes.COMMUNICATION, "collective"),
    **dict.fromkeys(opcodes.CONTROL_FLOW | {"async", "call"}, "control"),
    **dict.fromkeys(opcodes.PLUMBING, "plumbing"),
    "constant": "literal",
    "fusion": "fusion",
}


def skeleton(listing: Listing, text: str) -> list[Instruction]:
    trips = {loop.whole.instruction: loop.trip_count for loop in listing.graph.outline.loops}
    instructions: list[Instruction] = []
    for row, line_number in zip(listing.rows, _line_numbers(listing, text)):
        line, parent = row.instruction, row.parent.number if row.parent else None
        instructions.append(
            Instruction(
                id=row.id,
                opcode=line.operation.opcode,
                shape=str(line.operation.shape),
                role=_role(row),
                kernel=(row.fusion or row).number,
                parent=parent,
                operands=row.operands,
                line=line_number,
                origins=(),
                same_value=(),
                equations=(),
                caused_by=(),
                created_by=None,
                evidence="inferred",
                history=(),
                added=False,
                trip_count=trips.get(line),
                executions=1 if parent is None else _executions_inside(instructions[parent]),
            )
        )
    return instructions


def _line_numbers(listing: Listing, text: str) -> list[int]:
    lines = hlo.instruction_lines(text)
    return [lines.get(row.instruction.name, 0) for row in listing.rows]


def _executions_inside(around: Instruction) -> int | None:
    times = around.trip_count if around.opcode == "while" else 1
    return None if times is None or around.executions is None else times * around.executions


@cache
def _role_of(opcode: str) -> Role:
    return _ROLES.get(opcodes.without_phase(opcode), "compute")


def _role(row: Row) -> Role:
    role = "applied" if row.applied else _role_of(row.instruction.operation.opcode)
    if role in ("compute", "move") and len(row.nodes) == 1 and row.nodes[0].cls.literal:
        return "literal"
    return role


def list_collectives(
    listing: Listing, instructions: Sequence[Instruction], lineages: Mapping[Node, Lineage]
) -> list[Collective]:
    parts, counts = Parts(listing, instructions, lineages), hlo.device_counts(listing.graph.module)
    collectives = []
    for row, instruction in zip(listing.rows, instructions):
        if instruction.role == "collective" and row.nodes:
            size = opcodes.result_shape(instruction.opcode, row.instruction.shape).bytes
            groups = _groups(row.instruction, *counts)
            collectives.append(Collective(row.number, size, (), groups, parts.of(row)))
    return collectives


def _groups(line: hlo.Instruction, partitions: int, replicas: int) -> tuple[tuple[int, ...], ...]:
    try:
        return hlo.device_groups(line, partitions, replicas)
    except hlo.HloError:  # a transfer to the host names no devices
        return ()
