"""Why a buffer exists, and the line that it is charged to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Literal, NamedTuple

import hlo
from covan_jax.record.instructions import without_workspace
from covan_jax.record.liveness import LiveRange, Span
from covan_jax.record.record import Record, Site
from covan_jax.record.tables import Direction

Reason = Literal[
    "argument", "output", "saved for backward", "copy", "temporary", "workspace", "constant"
]

_SLICING = "broadcast_in_dim", "dynamic_slice", "dynamic_update_slice", "squeeze"
_LONGEST_PATH = 32  # of reshapes and the like, from a slice to what computed it
_ELEMENT = re.compile(r"\), index=(\d{1,9})")
_OP_NAME = re.compile(r'op_name=("(?:\\.|[^"\\])*")')


class LiveBuffer(NamedTuple):
    """A buffer at one step of the schedule, with why it exists and the line that pays."""

    bytes: int
    shape: str
    reason: Reason
    name: str  # of the argument, or the id of the instruction that writes it
    instruction: int | None
    site: Site | None
    lifetime: tuple[int, int] | None  # steps of the schedule
    last_use: Site | None
    alive: bool  # else its space is only set aside at the peak
    donated: bool
    space: int


class Explainer:
    def __init__(self, record: Record) -> None:
        self.record, self.tables = record, record.tables
        self._elements = cache(self._find_elements)
        self._directions = cache(self._find_directions)

    def explain(self, span: Span) -> LiveBuffer:
        buffer, lifetime = span.tensor
        allocation, number = self.tables.allocations[buffer.allocation], buffer.instruction
        name, site = "", None
        if number is not None:
            name = self.tables.instructions[number].id
            if allocation.kind == "argument":
                name, site = self._argument_name(number) or name, self._first_read(number)
            else:
                root = self.record.root(number, buffer.index)
                site = self._maker(root, buffer.index) or self._maker(number)
        reader = self._last_reader(span.tensor)
        return LiveBuffer(
            span.bytes,
            buffer.shape.partition("{")[0],
            self._reason(span.tensor, site),
            name,
            number,
            site,
            lifetime,
            None if reader is None else self._reading(reader, number),
            span.alive,
            allocation.kind == "argument" and allocation.output,
            allocation.space,
        )

    def _reason(self, tensor: LiveRange, site: Site | None) -> Reason:
        buffer, lifetime = tensor
        kind = self.tables.allocations[buffer.allocation].kind
        if kind == "argument" or kind == "constant":
            return kind
        if kind == "output" and (not lifetime or lifetime[1] >= len(self.tables.schedule)):
            return "output"
        if buffer.instruction is None:
            return "temporary"
        writer = self.tables.instructions[buffer.instruction]
        results = len(without_workspace(writer.opcode, hlo.parse_shape(writer.shape)))
        is_scratch = writer.opcode == "custom-call" and buffer.index == (results,)
        if kind == "thread-local" or buffer.shape == "tuple" or is_scratch:
            return "workspace"
        if writer.role != "collective" and self.record.payers(buffer.instruction).overhead:
            return "copy"
        reader = self._last_reader(tensor)
        saved = (
            site is not None
            and site.direction == "forward"
            and reader is not None
            and "backward" not in self._directions(buffer.instruction)
            and self._directions(reader) - {"forward"}
        )
        return "saved for backward" if saved else "temporary"

    def _last_reader(self, tensor: LiveRange) -> int | None:
        if not tensor.lifetime or tensor.lifetime[1] >= len(self.tables.schedule):
            return None
        return self.tables.schedule[tensor.lifetime[1]]

    def _find_directions(self, number: int) -> set[Direction]:
        """Of an instruction's work. What only passes values on in a loop goes the loop's way."""
        instruction = self.tables.instructions[number]
        if instruction.role == "plumbing" and instruction.parent is not None:
            return self._directions(instruction.parent)
        parts = map(self.tables.instructions.__getitem__, self.record.beneath(number))
        working = (part for part in parts if part.role in ("compute", "move", "collective"))
        return {
            self.tables.equations[equation].direction
            for part in working
            for equation in part.equations
        }

    def _maker(self, number: int, index: tuple[int, ...] = ()) -> Site | None:
        """Of the equations whose work an instruction does, the last makes its tensor."""
        equations = self.record.payers_of_result(number, index).equations
        inner = self._inner(equations) or self._stacked(number) or equations
        made = [self.record.site(equation) for equation in sorted(inner, reverse=True)]
        # A forward tensor that the backward pass only transposes is still the forward line's.
        return min(made, key=lambda site: site.direction != "forward", default=None)

    def _reading(self, reader: int, writer: int | None) -> Site | None:
        """A combined collective reads each operand for the line of that part."""
        operands = self.tables.instructions[reader].operands
        index = (operands.index(writer),) if writer in operands else ()
        return self._maker(self.record.root(reader), index)

    def _inner(self, equations: tuple[int, ...]) -> list[int]:
        """Without loops and calls, and without the slicing and stacking that `scan` does itself."""
        inner = []
        for number in equations:
            equation = self.tables.equations[number]
            slicing = equation.primitive in _SLICING and self._at_its_loop(number)
            if number not in self.record.containers and not slicing:
                inner.append(number)
        return inner

    def _at_its_loop(self, number: int) -> bool:
        record, loop = self.record, self.tables.equations[number].parent
        while loop is not None and self.tables.equations[loop].primitive not in ("scan", "while"):
            loop = self.tables.equations[loop].parent
        return loop is not None and record.line_of(loop) == record.line_of(number)

    def _stacked(self, number: int) -> list[int]:
        """What `scan` stacks belongs to the line that computed each slice."""
        update = self.tables.instructions[number]
        if update.opcode != "dynamic-update-slice":
            return []
        sources = update.operands[1:2]
        for _ in range(_LONGEST_PATH):
            if not sources:
                break
            instruction = self.tables.instructions[self.record.root(sources[0])]
            if instruction.role == "control":
                break
            if instruction.role == "compute" and (computed := self._inner(instruction.equations)):
                return computed
            sources = instruction.operands[:1]
        return []

    def _first_read(self, argument: int) -> Site | None:
        readers, reached, seen = set[int](), [argument], {argument}
        for value in reached:
            for user in self._uses(value):
                instruction, payers = self.tables.instructions[user], self.record.payers(user)
                if instruction.role == "fusion" or user in seen:
                    continue  # a fusion's parameter is a user too, and leads to the exact reader
                seen.add(user)
                inner = self._inner(payers.equations)
                if (
                    instruction.role == "plumbing"
                    or payers.overhead
                    or payers.borrowed
                    or not inner
                ):
                    reached += [user, *self._returned_by(user)]
                else:
                    readers.update(inner)
        return self.record.site(min(readers)) if readers else None

    def _returned_by(self, number: int) -> list[int]:
        around = self.tables.instructions[number].parent
        if around is None or self.tables.instructions[around].role != "fusion":
            return []
        return [around] if self.record.children[around][-1] == number else []

    def _uses(self, value: int) -> Iterator[int]:
        """Its users, with a tuple that goes into a loop replaced by the loop's element of it."""
        instructions, users = self.tables.instructions, self.record.users
        for user in users.get(value, ()):
            if instructions[user].opcode != "tuple":
                yield user
                continue
            index = instructions[user].operands.index(value)
            for loop in users.get(user, ()):
                for inner in self.record.children.get(loop, ()):
                    if instructions[inner].opcode == "parameter":
                        yield from self._elements(inner).get(index, ())

    def _find_elements(self, carry: int) -> dict[int, list[int]]:
        elements = defaultdict(list)
        for user in self.record.users.get(carry, ()):
            if match := _ELEMENT.search(self.record.text_of(user)):
                elements[int(match[1])].append(user)
        return elements

    def _argument_name(self, number: int) -> str:
        match = _OP_NAME.search(self.record.text_of(number))
        return hlo.string(match[1]) if match else ""
