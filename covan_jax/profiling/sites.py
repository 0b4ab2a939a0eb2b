"""Who pays for an instruction."""

import re
from collections import defaultdict
from functools import cache, cached_property
from typing import NamedTuple

from covan_jax.record.record import Line, Record
from covan_jax.record.tables import Direction, Frame
from hlo import opcodes

_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)")
_STRUCTURE = re.compile(
    r"p?jit\(.*|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation|"
)


class Site(NamedTuple):
    """A place in the user's program: an equation, or what a trace's metadata says of one."""

    stack: tuple[Frame, ...]  # innermost first
    primitive: str
    scope: str
    direction: Direction
    equation: int | None
    source: str

    @property
    def frame(self) -> Frame:
        """Library frames fold into the user's frame that called them."""
        return next((frame for frame in self.stack if frame.user), self.stack[-1])

    @property
    def line(self) -> Line:
        frame = self.frame
        return Line(frame.file, frame.line)


@cache
def named_scope(name_stack: str) -> str:
    """The names that the user gave, without those of JAX's transformations and control flow."""
    changed = 1
    while changed:
        name_stack, changed = _TRANSFORM.subn(r"\1", name_stack)
    return "/".join(part for part in name_stack.split("/") if not _STRUCTURE.fullmatch(part))


class Payers(NamedTuple):
    equations: tuple[int, ...]
    overhead: bool  # the instruction is data movement that XLA added
    borrowed: bool  # it has no equation of its own, and these are a neighbour's


class Sites:
    """The sites of one record."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.instructions = record.tables.instructions
        self.site = cache(self._site)

    @cached_property
    def inside(self) -> dict[int, list[int]]:
        """By fusion, loop, branch or call: the instructions directly in it."""
        inside = defaultdict(list)
        for number, instruction in enumerate(self.instructions):
            if instruction.parent is not None:
                inside[instruction.parent].append(number)
        return dict(inside)

    @cached_property
    def users(self) -> dict[int, list[int]]:
        users = defaultdict(list)
        for number, instruction in enumerate(self.instructions):
            for operand in instruction.operands:
                users[operand].append(number)
        return dict(users)

    def beneath(self, number: int) -> list[int]:
        """An instruction and all that is inside it."""
        found = [number]
        for outer in found:
            found += self.inside.get(outer, ())
        return found

    def root(self, number: int, index: tuple[int, ...] = ()) -> int:
        """The instruction that computes a result of a fusion or a call."""
        while self.instructions[number].opcode in opcodes.CALLS and number in self.inside:
            number = self.inside[number][-1]
            while True:
                last = self.instructions[number]
                if last.opcode == "tuple" and index and index[0] < len(last.operands):
                    number, index = last.operands[index[0]], index[1:]
                elif last.opcode == "bitcast" and last.operands:
                    number = last.operands[0]
                else:
                    break
        return number

    def payers(self, number: int) -> Payers:
        instruction = self.instructions[number]
        own = self._own(number)
        # Without the passes, a copy is known for XLA's by its lack of an equation.
        borrowed = () if own else self._borrowed[number]
        unexplained = bool(borrowed) and (
            instruction.role == "collective"
            or opcodes.without_phase(self.instructions[self.root(number)].opcode) in opcodes.COPIES
        )
        return Payers(own or borrowed, instruction.added or unexplained, not own)

    def _own(self, number: int) -> tuple[int, ...]:
        instruction, equations = self.instructions[number], self.record.tables.equations
        for candidates in instruction.caused_by if instruction.added else (), instruction.equations:
            if placed := tuple(it for it in candidates if equations[it].frame is not None):
                return placed
        return ()

    @cached_property
    def _borrowed(self) -> list[tuple[int, ...]]:
        """The equations of the first user, else of an operand, else of what is around."""
        found = [self._own(number) for number in range(len(self.instructions))]
        for number in reversed(range(len(found))):
            if not found[number]:
                users = self.users.get(number, ())
                readers = (it for it in users if self.instructions[it].opcode != "tuple")
                found[number] = next(filter(None, map(found.__getitem__, readers)), ())
        for number, instruction in enumerate(self.instructions):
            if not found[number]:
                around = () if instruction.parent is None else (instruction.parent,)
                neighbours = map(found.__getitem__, instruction.operands + around)
                found[number] = next(filter(None, neighbours), ())
        return found

    def _site(self, number: int) -> Site:
        equation, line = self.record.tables.equations[number], self.record.line_of(number)
        return Site(
            tuple(self.record.stack(number)),
            equation.primitive,
            equation.scope,
            equation.direction,
            number,
            self.record.source(line) if line else "",
        )
