"""The copies that XLA added and the collectives, with the lines that they are there for."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rich.console import RenderableType

import hlo
from covan_jax import terminal
from covan_jax.profiling.figures import more_rows
from covan_jax.profiling.sites import Sites
from covan_jax.record.record import Line
from covan_jax.terminal import duration
from hlo import opcodes


class Movement(NamedTuple):
    """One instruction of a program."""

    kind: Literal["copy", "collective"]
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


def movements(sites: Sites, counts: Mapping[int, int] | None = None) -> list[Movement]:
    """`counts` has the executions per step that a trace showed, for loops of unknown length."""
    tables, found = sites.record.tables, []
    collectives = {it.instruction: it.bytes for it in tables.collectives}
    for number, size in (collectives | dict(_copies(sites))).items():
        instruction, payers = tables.instructions[number], sites.payers(number)
        executions = instruction.executions
        found.append(
            Movement(
                "collective" if number in collectives else "copy",
                tables.program.name,
                number,
                instruction.id,
                opcodes.without_phase(tables.instructions[sites.root(number)].opcode),
                size,
                (counts or {}).get(number) if executions is None else executions,
                tuple(sorted({sites.site(equation).line for equation in payers.equations})),
                payers.overhead,
            )
        )
    return sorted(found, key=lambda it: -it.step_bytes)


def _copies(sites: Sites) -> Iterator[tuple[int, int]]:
    for number in sites.record.kernels:
        kernel, root = sites.instructions[number], sites.instructions[sites.root(number)]
        if root.opcode in opcodes.COPIES and sites.payers(number).overhead:
            shape = hlo.parse_shape(kernel.shape)
            result = shape.leaves()[0] if kernel.opcode == "copy-start" else shape
            if result.size > 1:  # every loop copies its counter
                yield number, result.bytes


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
                "bytes": sum(it.step_bytes for it in group),
                "count": _count(group),
                "seconds": _seconds(group),
                "instructions": [it._asdict() | {"lines": [*map(str, it.lines)]} for it in group],
            }
        )
    return {table: sorted(found, key=lambda row: -row["bytes"]) for table, found in rows.items()}


def movement_tables(everything: Sequence[Movement], top: int) -> Iterator[RenderableType]:
    for kind, title in ("copy", "Copies that XLA added"), ("collective", "Collectives"):
        groups = defaultdict(list)
        for it in everything:
            if it.kind == kind:
                groups[it.lines, it.opcode, it.bytes, it.added].append(it)
        ranked = sorted(groups.values(), key=lambda group: -sum(it.step_bytes for it in group))
        if not ranked:
            continue
        timed = _seconds(ranked[0]) is not None
        columns = [">bytes", ">count", ">each", *[">time in all"] * timed, "what", "because of"]
        yield terminal.heading(f"{title}, per step and device")
        yield terminal.table(columns, [_row(group, timed) for group in ranked[:top]])
        yield from more_rows(len(ranked) - top)


def _row(group: list[Movement], timed: bool) -> list[str]:
    first, count = group[0], _count(group)
    added = " (added by XLA)" if first.added and first.kind == "collective" else ""
    return [
        "≥ " * (count is None) + terminal.size(sum(it.step_bytes for it in group)),
        "unknown" if count is None else f"{count:,}",
        terminal.size(first.bytes),
        *[duration(_seconds(group) or 0)] * timed,
        first.opcode + added,
        terminal.listed([str(line) for line in first.lines]) or "(unknown)",
    ]


def _count(group: list[Movement]) -> int | None:
    known = [it.executions for it in group if it.executions is not None]
    return sum(known) if len(known) == len(group) else None


def _seconds(group: list[Movement]) -> float | None:
    known = [it.seconds for it in group if it.seconds is not None]
    return sum(known) if known else None
