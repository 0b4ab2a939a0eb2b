"""The copies that XLA added and the collectives, with the lines that they are there for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rich.console import RenderableType

from covan_jax import terminal
from covan_jax.profiling.figures import more_rows
from covan_jax.record.record import Line, Record
from covan_jax.terminal import duration
from hlo import opcodes

MovementKind = Literal["copy", "collective"]


class Movement(NamedTuple):
    """One instruction of a program."""

    kind: MovementKind
    program: str
    instruction: int
    id: str
    opcode: str
    bytes: int  # on one device, each time it runs
    executions: int | None  # per step; none inside a loop of unknown length
    lines: tuple[Line, ...]
    added: bool
    seconds: float | None = None  # in a whole trace

    @property
    def step_bytes(self) -> int:
        return self.bytes * (1 if self.executions is None else self.executions)


def movements(record: Record, counts: Mapping[int, int] | None = None) -> list[Movement]:
    """`counts` has the executions per step that a trace showed, for loops of unknown length."""
    tables = record.tables
    copies: dict[int, MovementKind] = dict.fromkeys(_added_copies(record), "copy")
    collectives: dict[int, MovementKind] = {
        collective.instruction: "collective" for collective in tables.collectives
    }
    listed = []
    for number, kind in (collectives | copies).items():
        instruction, payers = tables.instructions[number], record.payers(number)
        executions = instruction.executions
        if executions is None and counts:
            executions = counts.get(number)
        listed.append(
            Movement(
                kind,
                tables.program.name,
                number,
                instruction.id,
                opcodes.without_phase(tables.instructions[record.root(number)].opcode),
                record.bytes_of(number),
                executions,
                tuple(record.lines_of(payers.equations)),
                payers.overhead,
            )
        )
    return sorted(listed, key=lambda movement: -movement.step_bytes)


def _added_copies(record: Record) -> Iterator[int]:
    """Without those of scalars: every loop copies its counter."""
    for kernel in record.kernels:
        root = record.tables.instructions[record.root(kernel)]
        is_added_copy = root.opcode in opcodes.COPIES and record.payers(kernel).overhead
        if is_added_copy and sum(array.size for array in record.written(kernel)) > 1:
            yield kernel


def movement_dicts(everything: Sequence[Movement]) -> dict[str, list[dict[str, Any]]]:
    """A row for each line. A copy that several lines force is in the row of each."""
    rows: dict[str, list[dict[str, Any]]] = {"copies": [], "collectives": []}
    groups = defaultdict(list)
    for movement in everything:
        for line in movement.lines or (None,):
            groups["copies" if movement.kind == "copy" else "collectives", line].append(movement)
    for (table, line), group in groups.items():
        rows[table].append(
            {
                "file": line and line.file,
                "line": line and line.line,
                "bytes": sum(movement.step_bytes for movement in group),
                "count": _count(group),
                "seconds": _seconds(group),
                "instructions": [
                    movement._asdict() | {"lines": [*map(str, movement.lines)]}
                    for movement in group
                ],
            }
        )
    return {
        table: sorted(unsorted, key=lambda row: -row["bytes"]) for table, unsorted in rows.items()
    }


def movement_tables(everything: Sequence[Movement], top: int) -> Iterator[RenderableType]:
    for kind, title in ("copy", "Copies that XLA added"), ("collective", "Collectives"):
        groups = defaultdict(list)
        for movement in everything:
            if movement.kind == kind:
                groups[movement.lines, movement.opcode, movement.bytes, movement.added].append(
                    movement
                )
        ranked = sorted(
            groups.values(), key=lambda group: -sum(movement.step_bytes for movement in group)
        )
        if not ranked:
            continue
        timed = _seconds(ranked[0]) is not None
        figures = [">bytes", ">count", ">each"]
        if timed:
            figures.append(">time in all")
        columns = [*figures, "what", "because of"]
        yield terminal.heading(f"{title}, per step and device")
        yield terminal.table(columns, [_row(group, timed) for group in ranked[:top]])
        yield from more_rows(len(ranked) - top)


def _row(group: list[Movement], timed: bool) -> list[str]:
    first, count = group[0], _count(group)
    added = " (added by XLA)" if first.added and first.kind == "collective" else ""
    total = terminal.size(sum(movement.step_bytes for movement in group))
    figures = [f"≥ {total}", "unknown"] if count is None else [total, f"{count:,}"]
    figures.append(terminal.size(first.bytes))
    if timed:
        figures.append(duration(_seconds(group) or 0))
    lines = terminal.listed([str(line) for line in first.lines])
    return [*figures, first.opcode + added, lines or "(unknown)"]


def _count(group: list[Movement]) -> int | None:
    known = [movement.executions for movement in group if movement.executions is not None]
    return sum(known) if len(known) == len(group) else None


def _seconds(group: list[Movement]) -> float | None:
    known = [movement.seconds for movement in group if movement.seconds is not None]
    return sum(known) if known else None
