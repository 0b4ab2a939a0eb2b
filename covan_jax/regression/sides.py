"""Two records in common terms, so that what one does can be looked up in the other.

A *site* is one number for an instruction of the first stage and its partner on the other side. A
*place* is a line of the new code, which an old equation reaches through its partner.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from covan_jax import log
from covan_jax.findings import Place
from covan_jax.record.record import Line, Record
from covan_jax.regression.correspondence import correspond
from hlo import opcodes


class Side:
    def __init__(self, record: Record, *, from_first: bool) -> None:
        """Without a first stage, the final instructions are their own sites."""
        self.record, self.tables = record, record.tables
        self.instructions = self.tables.instructions
        self.final = record.final_module
        self.first = record.first_module if from_first else None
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


class Pair:
    def __init__(self, old: Record, new: Record) -> None:
        log.info("aligning %s with %s", old.tables.program.name, new.tables.program.name)
        from_first = bool(old.tables.first_text and new.tables.first_text)
        self.old = Side(old, from_first=from_first)
        self.new = Side(new, from_first=from_first)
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
