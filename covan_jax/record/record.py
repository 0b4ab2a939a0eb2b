"""Look-ups on the tables, which every feature shares."""

import difflib
import re
from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

from covan_jax.errors import CovanError
from covan_jax.record.tables import Frame, Instruction, Tables
from hlo import opcodes

_LINE = re.compile(r"(.+):(\d{1,9})")


class Line(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Record:
    """Equations, origins and instructions are named by their positions in `tables`."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    def stack(self, equation: int) -> list[Frame]:
        """Innermost first."""
        frames, frame = [], self.tables.equations[equation].frame
        while frame is not None:
            frames.append(self.tables.frames[frame])
            frame = frames[-1].caller
        return frames

    @cached_property
    def _user_frames(self) -> list[Frame | None]:
        """By frame: the innermost in the user's code, or else the outermost in any."""
        found: list[Frame | None] = []
        for frame in self.tables.frames:
            found.append(frame if frame.user or frame.caller is None else found[frame.caller])
        return found

    def user_frame(self, equation: int) -> Frame | None:
        frame = self.tables.equations[equation].frame
        return None if frame is None else self._user_frames[frame]

    def line_of(self, equation: int) -> Line | None:
        """The user's line: library frames fold into the line that called them."""
        frame = self.user_frame(equation)
        return Line(frame.file, frame.line) if frame else None

    def source(self, line: Line) -> str:
        """The text of a line, or "" if the record does not hold its file."""
        lines = self._source_lines.get(line.file, ())
        return lines[line.line - 1].strip() if 0 < line.line <= len(lines) else ""

    @cached_property
    def _source_lines(self) -> dict[str, list[str]]:
        return {file: text.split("\n") for file, text in self.tables.program.sources.items()}

    @cached_property
    def containers(self) -> set[int]:
        """The equations with others inside them: jits, loops and branches."""
        return {it.parent for it in self.tables.equations if it.parent is not None}

    @cached_property
    def members(self) -> dict[int, list[int]]:
        """By kernel: the instructions in it, itself among them."""
        members = defaultdict(list)
        for number, instruction in enumerate(self.tables.instructions):
            members[instruction.kernel].append(number)
        return dict(members)

    @cached_property
    def kernels(self) -> list[int]:
        """The instructions that take time when the program runs."""
        return [n for n in self.members if _runs(self.tables.instructions[n])]

    @cached_property
    def instruction_numbers(self) -> dict[str, int]:
        return {it.id: number for number, it in enumerate(self.tables.instructions)}

    def find_instruction(self, name: str) -> int:
        """By its id, or by its name alone where that is in one call only."""
        numbers, name = self.instruction_numbers, name.removeprefix("%")
        found = [name] if name in numbers else [id for id in numbers if id.endswith(f"/{name}")]
        if len(found) == 1:
            return numbers[found[0]]
        if found:
            raise CovanError(f"{name} is in several calls. Choose one of {', '.join(found[:10])}")
        similar = [id for id in numbers if id[:3] == name[:3]][:5000]
        close = difflib.get_close_matches(name, similar, 3)
        hint = (
            f" Did you mean {' or '.join(close)}?" if close else " A line is written as file.py:42."
        )
        raise CovanError(f"the optimised program has no instruction named '{name}'.{hint}")

    def find_line(self, text: str) -> Line | None:
        """`model.py:42`, with as much of the path as tells the file. None if it names no line."""
        written = _LINE.fullmatch(text)
        if written is None:
            return None
        name = written[1].replace("\\", "/").removeprefix("./")
        files = sorted({frame.file for frame in self.tables.frames})
        found = [f for f in files if f == name] or [
            f for f in files if f.endswith(f"/{name}") or name.endswith(f"/{f}")
        ]
        if len(found) > 1:
            raise CovanError(f"{name} could be {' or '.join(found)}: give more of its path")
        if not found:
            own = sorted({frame.file for frame in self.tables.frames if frame.user})
            known = f"Its files are {', '.join(own[:10])}" if own else "It has no source positions"
            raise CovanError(f"no equation of the program comes from a file {name}. {known}")
        return Line(found[0], int(written[2]))

    def equations_at(self, line: Line) -> tuple[list[int], list[int]]:
        """Those written on a line, and those in the functions that it calls."""
        beneath: list[bool] = []
        for frame in self.tables.frames:
            here = (frame.file, frame.line) == line
            beneath.append(here or (frame.caller is not None and beneath[frame.caller]))
        own: list[int] = []
        called: list[int] = []
        for number, equation in enumerate(self.tables.equations):
            if equation.frame is not None and beneath[equation.frame]:
                (own if self.line_of(number) == line else called).append(number)
        if not own and not called:
            near = {frame.line for frame in self.tables.frames if frame.file == line.file}
            nearest = sorted(sorted(near, key=lambda n: abs(n - line.line))[:4])
            raise CovanError(
                f"{line} staged no equation. "
                f"The nearest lines that did: {', '.join(map(str, nearest))}"
            )
        return own, called

    def to_dict(self) -> dict[str, Any]:
        """The answer as plain data, which is what `--json` writes."""
        tables = self.tables
        return {
            "name": tables.program.name,
            "basis": tables.basis,
            "instructions": self.instruction_dicts(range(len(tables.instructions))),
            "equations": self.equation_dicts(range(len(tables.equations))),
            "collectives": [
                {
                    "id": tables.instructions[it.instruction].id,
                    "bytes": it.bytes,
                    "shardings": list(it.shardings),
                }
                for it in tables.collectives
            ],
        }

    def instruction_dicts(self, numbers: range | list[int]) -> list[dict[str, Any]]:
        instructions, names = self.tables.instructions, [it.id for it in self.tables.origins]
        return [
            {
                "id": it.id,
                "opcode": it.opcode,
                "kernel": instructions[it.kernel].id,
                "origins": [names[origin] for origin in it.origins],
                # An instruction with several results stands here for its first.
                "same_value": [
                    names[k.origin] for k in it.same_value if not k.result + k.origin_result
                ],
                "equations": list(it.equations),
                "caused_by": list(it.caused_by),
                "created_by": it.created_by,
                "evidence": it.evidence,
            }
            for it in map(instructions.__getitem__, numbers)
        ]

    def equation_dicts(self, numbers: range | list[int]) -> list[dict[str, Any]]:
        rows = []
        for number in numbers:
            equation, frame = self.tables.equations[number], self.user_frame(number)
            rows.append(
                {
                    "id": number,
                    "primitive": equation.primitive,
                    "file": frame and frame.file,
                    "line": frame and frame.line,
                    "direction": equation.direction,
                    "fate": equation.fate,
                    "pass": equation.decided_by,
                    "kernels": [self.tables.instructions[kernel].id for kernel in equation.kernels],
                }
            )
        return rows


def _runs(instruction: Instruction) -> bool:
    if instruction.role in ("plumbing", "applied", "control"):
        return False
    return instruction.opcode != "constant" and not opcodes.is_continuation(instruction.opcode)
