"""From the folder that a script left to saved records, and a summary of them."""

import shlex
import shutil
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Group, RenderableType

from covan_jax import log
from covan_jax.engine import Progress, follow
from covan_jax.errors import CovanError
from covan_jax.record.record import Record
from covan_jax.running.folder import RecordFolder
from covan_jax.running.notes import NOTE, Note
from covan_jax.terminal import counted, heading, size, table, text


@dataclass(frozen=True)
class Saved:
    function: str
    arguments: str
    transformed: bool
    record: str
    equations: int
    kernels: int
    added: int  # kernels that move data, and that no line asks for
    inferred: int
    peak_bytes: int | None


@dataclass
class RunResult:
    """How a script ended. Each distinct compilation is in `saved` or in `missing`."""

    script: str
    exit_status: int
    saved: list[Saved] = field(default_factory=list)
    missing: list[Note] = field(default_factory=list)

    def collect(self, folder: Path, records: RecordFolder, progress: Progress | None) -> None:
        """In the order of compilation. After Ctrl-C the rest are listed as missing."""
        programs: set[bytes] = set()
        interrupted = False
        for file in sorted(folder.glob(f"*/{NOTE}")):
            note, dump = msgspec.json.decode(file.read_bytes(), type=Note), file.with_name("dump")
            problem = note.problem
            if interrupted and not problem:
                problem = "interrupted"
            try:
                program = None if problem else (dump / "capture.json").read_bytes()
                if program is not None and program not in programs:
                    programs.add(program)
                    log.info("analysing the compilation of %s(%s)", note.function, note.arguments)
                    record = follow(dump, progress=progress)
                    self.saved.append(_saved(note, record, records.save(note.function, record)))
            except KeyboardInterrupt:
                problem, interrupted = "interrupted", True
            except Exception as error:  # the other records, and the exit status, are still due
                problem = str(error) if isinstance(error, CovanError | OSError) else repr(error)
            if problem:
                self.missing.append(replace(note, problem=problem))
            shutil.rmtree(dump, ignore_errors=True)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __rich__(self) -> RenderableType:
        return Group(*self._parts())

    def _parts(self) -> Iterator[RenderableType]:
        ending = _ending(self.exit_status)
        yield heading(f"covan: {self.script} {ending}, with {counted(len(self.saved), 'record')}")
        ranked = sorted(self.saved, key=lambda saved: -saved.kernels)
        if ranked:
            columns = "function", "arguments", ">kernels", ">added", ">inferred", ">peak", "record"
            yield table(columns, map(_row, ranked))
        if any(saved.transformed for saved in ranked):
            yield text("  * It ran under a transformation. The record is of it alone.", "dim")
        if self.missing:
            yield heading("No record of")
            rows = [(note.function, note.arguments, note.problem) for note in self.missing]
            yield table(["function", "arguments", "because"], rows)
        if ranked:
            largest = shlex.quote(ranked[0].record)
            yield text(f"\nExplore one: covan report {largest} -o report.html", "dim")
            yield text(f"Or ask:      covan why {largest} KERNEL|FILE.py:LINE", "dim")
        elif not self.missing:
            yield text("  It called no jitted function in its own process.")


def _saved(note: Note, record: Record, path: Path) -> Saved:
    kernels = [record.tables.instructions[kernel] for kernel in record.kernels]
    return Saved(
        note.function,
        note.arguments,
        note.transformed,
        record=str(path),
        equations=len(record.tables.equations),
        kernels=len(kernels),
        added=sum(instruction.added for instruction in kernels),
        inferred=sum(instruction.evidence == "inferred" for instruction in kernels),
        peak_bytes=record.allocated.total() if record.allocated else None,
    )


def _row(saved: Saved) -> tuple[object, ...]:
    name = text(f"{saved.function} *" if saved.transformed else saved.function, "bold")
    peak = "" if saved.peak_bytes is None else size(saved.peak_bytes)
    return (
        name,
        saved.arguments,
        saved.kernels,
        saved.added,
        saved.inferred,
        peak,
        text(saved.record, "cyan"),
    )


def _ending(status: int) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else "finished"
