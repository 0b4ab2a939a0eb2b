"""Two records in common terms, so that what one does can be looked up in the other.

A *site* is one number for an instruction of the first stage and its partner on the other side. A
*place* is a line of the new code, which an old equation reaches through its partner.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import hlo
from covan_jax.record.record import Line, Record
from covan_jax.record.tables import Instruction
from covan_jax.regression.correspondence import correspond
from hlo import opcodes


class Place(NamedTuple):
    file: str
    line: int
    source: str
    gone: bool = False  # a line of the old code that has no counterpart

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + " (old)" * self.gone


class Side:
    def __init__(self, record: Record, parser: hlo.Parser, *, from_first: bool) -> None:
        """Without a first stage, the final instructions are their own sites."""
        self.record, self.tables = record, record.tables
        self.instructions = self.tables.instructions
        self.final = parser.parse(self.tables.final_text)
        self.first = parser.parse(self.tables.first_text) if from_first else None
        self.equation_of = (  # by origin
            [it.equation for it in self.tables.origins]
            if from_first
            else [next(iter(it.equations), None) for it in self.instructions]
        )
        self.site_of = list(range(len(self.equation_of)))  # by origin
        lines = [record.line_of(number) for number in range(len(self.tables.equations))]
        places = {line: Place(*line, record.source(line)) for line in set(lines) if line}
        self.places = [line and places[line] for line in lines]  # by equation

    def sites(self, instruction: int) -> frozenset[int]:
        origins = self.instructions[instruction].origins if self.first else (instruction,)
        return frozenset(map(self.site_of.__getitem__, origins))

    def equations(self, origins: Iterable[int]) -> list[int]:
        return sorted({it for it in map(self.equation_of.__getitem__, origins) if it is not None})

    def place(self, equations: Sequence[int]) -> Place | None:
        """That of the last equation: the earlier ones lead up to it."""
        return next(filter(None, map(self.places.__getitem__, reversed(equations))), None)

    def served(self, instruction: int) -> int:
        """Itself, or if it comes from no equation, as a copy of an argument, what it is for."""
        while not self.instructions[instruction].equations and instruction in self._first_user:
            instruction = self._first_user[instruction]
        return instruction

    @cached_property
    def _first_user(self) -> dict[int, int]:
        numbered = reversed(list(enumerate(self.instructions)))
        return {operand: n for n, it in numbered for operand in it.operands if operand < n}

    def charged(self, instruction: int) -> tuple[int, ...]:
        """The equations that are answerable for it."""
        causes = self.instructions[instruction].caused_by
        return causes or self.instructions[self.served(instruction)].equations

    def parsed(self, instruction: int) -> hlo.Instruction:
        return self._by_name[self.instructions[instruction].id.rpartition("/")[2]]

    @cached_property
    def _by_name(self) -> dict[str, hlo.Instruction]:
        return {it.name: it for part in self.final.computations for it in part.instructions}

    @cached_property
    def computing(self) -> list[int]:
        return [number for number, it in enumerate(self.instructions) if it.role == "compute"]

    @cached_property
    def computing_at(self) -> dict[int, list[int]]:
        """By site: the instructions that do its arithmetic."""
        found = defaultdict(list)
        for number in self.computing:
            for site in self.sites(number):
                found[site].append(number)
        return dict(found)

    def results(self, kernel: int) -> list[int]:
        """The instructions whose tensors a kernel writes."""
        if self.instructions[kernel].opcode != "fusion":
            return [kernel]
        name = self.final[self.parsed(kernel).called[0]].root.name
        prefix = self.instructions[kernel].id.removesuffix(self.parsed(kernel).name)
        root = self.record.instruction_numbers[prefix + name]
        several = self.instructions[root].opcode == "tuple"
        return list(self.instructions[root].operands) if several else [root]

    def producer(self, instruction: int) -> int:
        """The nearest instruction in its kernel that does more than rearrange one tensor."""
        it = self.instructions[instruction]
        while (
            it.opcode in opcodes.REARRANGING
            and self.instructions[it.operands[0]].kernel == it.kernel
        ):
            if self.instructions[it.operands[0]].opcode == "parameter":
                break
            instruction = it.operands[0]
            it = self.instructions[instruction]
        return instruction

    def in_loop(self, instruction: int) -> bool:
        parent = self.instructions[instruction].parent
        while parent is not None and self.instructions[parent].opcode != "while":
            parent = self.instructions[parent].parent
        return parent is not None


def runs(instruction: Instruction) -> int:
    """A loop of unknown length counts once."""
    return instruction.executions or 1


class Pair:
    def __init__(self, old: Record, new: Record) -> None:
        parser = hlo.Parser()
        from_first = bool(old.tables.first_text and new.tables.first_text)
        self.old = Side(old, parser, from_first=from_first)
        self.new = Side(new, parser, from_first=from_first)
        self.relation = correspond(
            self.old.first or self.old.final, self.new.first or self.new.final
        )
        self.new.site_of = [len(self.old.site_of) + origin for origin in self.new.site_of]
        for origin, partners in self.relation.partners.items():
            site = self.new.site_of[origin] = self.old.site_of[partners[0]]
            for partner in partners[1:]:
                self.old.site_of[partner] = site
        self.shared = set(self.old.site_of) & set(self.new.site_of)
        self.equations = self._pair_equations()
        self._move_places()

    def _pair_equations(self) -> list[tuple[int, int]]:
        """Constants are left out: equal ones pair up whichever line wrote them."""
        origins = self.new.tables.origins if self.new.first else self.new.instructions
        pairs = {
            (self.old.equation_of[partners[0]], self.new.equation_of[origin])
            for origin, partners in self.relation.partners.items()
            if origins[origin].opcode not in opcodes.FILLS
        }
        return sorted((old, new) for old, new in pairs if old is not None and new is not None)

    def _move_places(self) -> None:
        """An old equation with no partner goes where most of its line went."""
        old, new = self.old, self.new
        moved = {before: new.places[after] for before, after in self.equations}
        votes: dict[Place | None, Counter[Place]] = defaultdict(Counter)
        for equation, place in moved.items():
            if place:
                votes[old.places[equation]][place] += 1

        def follow(place: Place) -> Place:
            if votes[place]:
                return votes[place].most_common(1)[0][0]
            stays = new.record.source(Line(place.file, place.line)) == place.source
            return place._replace(gone=not stays)

        lines = {place: follow(place) for place in set(old.places) if place}
        old.places = [
            moved.get(equation) or (place and lines[place])
            for equation, place in enumerate(old.places)
        ]
