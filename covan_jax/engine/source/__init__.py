"""The program above the first HLO stage: frames, equations, and each instruction's equation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import hlo
from covan_jax.capture.files import project_root
from covan_jax.engine.source import captured, metadata
from covan_jax.engine.source.frames import FrameTable
from covan_jax.record.paths import Paths
from covan_jax.record.tables import Equation, Frame, Program

__all__ = ["Source", "read_source"]


@dataclass
class Source:
    frames: list[Frame]
    equations: list[Equation]  # only those without an instruction have a fate yet
    equation_of: dict[str, int]  # by the id of a first-stage instruction
    program: Program
    scrub: Callable[[str], str]  # takes the machine's paths out of a text


def read_source(folder: Path, first: hlo.Module) -> Source:
    """From the folder's `capture.json` if it has one, else from the metadata in `first`."""
    file = folder / "capture.json"
    if file.is_file():
        capture = captured.load(file)
        paths = Paths(Path(capture.root))
        frames = FrameTable(paths)
        equations, equation_of = captured.read_equations(capture, first, frames)
        program = captured.header(capture, paths)
    else:
        paths = Paths(project_root(None))
        frames = FrameTable(paths)
        equations, equation_of = metadata.read_equations(first, frames)
        program = metadata.header(first, paths)
    return Source(frames.rows, equations, equation_of, program, paths.scrub)
