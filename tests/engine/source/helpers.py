import tempfile
from pathlib import Path
from typing import NamedTuple

import hlo
from covan_jax.capture import capture
from covan_jax.engine.source import Source, read_source
from tests.capture.helpers import stage


class Read(NamedTuple):
    source: Source
    first: hlo.Module

    def stack(self, equation):
        frames, number = [], equation.frame
        while number is not None:
            frames.append(self.source.frames[number])
            number = frames[-1].caller
        return frames

    def code(self, equation):
        """The user's lines on the equation's stack, innermost first."""
        sources = self.source.program.sources
        users = [frame for frame in self.stack(equation) if frame.user]
        return [sources[frame.file].split("\n")[frame.line - 1].strip() for frame in users]

    def named(self, primitive):
        return [each for each in self.source.equations if each.primitive == primitive]

    def instructions(self):
        """Each instruction by its id, found without the code under test."""
        found, pending = {}, [("", self.first.entry)]
        for prefix, computation in pending:
            for instruction in computation.instructions:
                found[prefix + instruction.name] = instruction
                step = f"{instruction.name}/" if instruction.opcode == "call" else ""
                pending += [(prefix + step, self.first[name]) for name in instruction.called]
        return found


def read(fn, *args, target=None, captured=True, edit=lambda text: text):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        capture(fn, args, {}, folder, target=target)
        if not captured:
            (folder / "capture.json").unlink()
        first = hlo.parse(edit(stage(folder, "before")))
        return Read(read_source(folder, first), first)
