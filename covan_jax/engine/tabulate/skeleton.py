"""The final instructions, with what the last stage alone tells of them."""

from collections.abc import Sequence
from functools import cache

import hlo
from covan_jax.engine.graph.actions import COLLECTIVES, result_shape
from covan_jax.engine.graph.graph import Row
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.lineage.collectives import joined_cause
from covan_jax.engine.lineage.lineage import Lineage
from covan_jax.engine.lineage.listing import Listing
from covan_jax.engine.tabulate.attribution import MOVEMENT
from covan_jax.record.tables import Collective, Instruction, Role

_PLUMBING = "add-dependency after-all bitcast get-tuple-element opt-barrier parameter tuple"
_ROLES: dict[str, Role] = {
    **dict.fromkeys(MOVEMENT, "move"),
    **dict.fromkeys(COLLECTIVES | {"recv", "send"}, "collective"),
    **dict.fromkeys(("async", "call", "conditional", "while"), "control"),
    **dict.fromkeys(_PLUMBING.split(), "plumbing"),
    "constant": "literal",
    "fusion": "fusion",
}


def skeleton(stage: Quotient, listing: Listing, text: str) -> list[Instruction]:
    numbers, lines = listing.numbers, hlo.instruction_lines(text)
    trips = {loop.instruction: loop.trip_count for loop in stage.graph.loops}
    instructions: list[Instruction] = []
    for number, row in enumerate(listing.rows):
        parent = numbers[row.parent.id] if row.parent else None
        instructions.append(
            Instruction(
                id=row.id,
                opcode=row.instruction.operation.opcode,
                shape=str(row.instruction.operation.shape),
                role=_role(stage, row),
                kernel=numbers[row.fusion.id] if row.fusion else number,
                parent=parent,
                operands=tuple([numbers[operand.id] for operand in row.operands]),
                line=lines.get(row.instruction.name, 0),
                origins=(),
                same_value=(),
                equations=(),
                caused_by=(),
                created_by=None,
                evidence="inferred",
                history=(),
                added=False,
                trip_count=trips.get(row.instruction),
                executions=1 if parent is None else _executions_inside(instructions[parent]),
            )
        )
    return instructions


def _executions_inside(around: Instruction) -> int | None:
    times = around.trip_count if around.opcode == "while" else 1
    return None if times is None or around.executions is None else times * around.executions


@cache
def _role_of(opcode: str) -> Role:
    for phase in ("-start", "-update", "-done"):
        opcode = opcode.removesuffix(phase)
    return _ROLES.get(opcode, "compute")


def _role(stage: Quotient, row: Row) -> Role:
    role = "applied" if row.applied else _role_of(row.instruction.operation.opcode)
    single = role in ("compute", "move") and len(row.nodes) == 1
    return "literal" if single and stage.literal[stage.classes[row.nodes[0]]] else role


def list_collectives(
    listing: Listing, instructions: Sequence[Instruction], lineages: Sequence[Lineage]
) -> list[Collective]:
    found = []
    for number, (row, instruction) in enumerate(zip(listing.rows, instructions)):
        if instruction.role == "collective" and row.nodes:
            cause = joined_cause(lineages[node].cause for node in row.nodes)
            size = result_shape(row.instruction).bytes
            found.append(Collective(number, size, cause.shardings if cause else ()))
    return found
