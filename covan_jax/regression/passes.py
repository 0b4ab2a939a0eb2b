"""Where two compilations part: the first pass that does something else, and those that stopped."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from functools import cached_property
from itertools import zip_longest
from typing import Literal, NamedTuple

from covan_jax.findings import Finding, Involved, Place
from covan_jax.record.tables import Event
from covan_jax.regression.result import PassChange
from covan_jax.regression.sides import Pair, Side
from covan_jax.terminal import listed
from hlo import opcodes

_INSTRUCTION = re.compile(r" = (.*?) ([\w-]+)\(")
_LAYOUT = re.compile(r"\{[^}]*\}")
# Passes that deal with what others leave, and so fire or not as a consequence.
_TIDYING = re.compile(r"dce|decomposer|tuple-simplifier|wrapper")
_VERBS = {
    "created": "makes",
    "duplicated": "duplicates",
    "folded": "folds",
    "fused": "fuses",
    "merged": "merges",
    "removed": "removes",
    "rewritten": "rewrites",
}


class Deed(NamedTuple):
    """An event, without the names and layouts in it."""

    kind: str
    sites: frozenset[int]
    made: tuple[tuple[str, str], ...]  # types and opcodes


Deeds = dict[Deed, list[Event]]


class Step(NamedTuple):
    stage: int
    name: str
    deeds: Deeds


class _History:
    """What the passes of one side did to the part of the program that both sides have."""

    def __init__(self, side: Side, shared: set[int]) -> None:
        self.side, self.shared, self.stages = side, shared, side.tables.stages
        self.events: dict[int, list[Event]] = defaultdict(list)
        for event in side.tables.events:
            self.events[event.stage].append(event)
        self.fired = {stage.pass_name for stage in self.stages[1:-1] if stage.changed}

    def deeds(self, stage: int) -> Deeds:
        deeds = defaultdict(list)
        for event in self.events.get(stage, ()):
            sites = frozenset(map(self.side.site_of.__getitem__, event.origins))
            if sites <= self.shared:
                made = tuple(sorted(_outline(event.after)))
                deeds[Deed(event.kind, sites, made)].append(event)
        return deeds

    def steps(self, *, idle: bool) -> Iterator[Step]:
        """An `idle` stage changes the module, but does nothing to a tensor."""
        for number, stage in enumerate(self.stages[1:-1], 1):
            if stage.changed and ((deeds := self.deeds(number)) or idle):
                yield Step(number, stage.pass_name, deeds)

    def unanswered(self, step: Step, other: "_History") -> list[Event]:
        """The events of a step that the other side lacks, and of its pass if that never fires."""
        if step.name in other.fired:
            return _surplus(step.deeds, {})
        return self.events_of(step.name)

    def missed_by(self, other: "_History", stage: int) -> tuple[bool, bool, int]:
        name = self.stages[stage].pass_name
        return name not in other.fired, not _TIDYING.search(name), len(self.events_of(name))

    def events_of(self, name: str) -> list[Event]:
        return [it for it in self.side.tables.events if self.stages[it.stage].pass_name == name]

    def origins(self, event: Event) -> Iterable[int]:
        return event.origins or self._served.get(id(event), ())

    @cached_property
    def _served(self) -> dict[int, tuple[int, ...]]:
        """What XLA creates has no origin yet. It gets that of what it ends up serving."""
        side, events = self.side, self.side.tables.events
        return {
            id(events[event]): side.instructions[self._first_served(number)].origins
            for number, it in enumerate(side.instructions)
            for event in it.history
            if not events[event].origins
        }

    def _first_served(self, number: int) -> int:
        """Itself, or if it comes from no equation, as a copy of an argument, what it is for."""
        while not self.side.instructions[number].equations:
            later = [user for user in self.side.record.users.get(number, ()) if user > number]
            if not later:
                break
            number = later[0]
        return number

    def touched_by(self, events: Iterable[Event]) -> set[int]:
        return {origin for event in events for origin in self.origins(event)}


class Parting(NamedTuple):
    name: str
    only_old: list[Event]
    only_new: list[Event]


class Passes:
    def __init__(self, pair: Pair) -> None:
        self._histories = old, new = [_History(it, pair.shared) for it in (pair.old, pair.new)]
        self.observed = all(it.tables.basis == "passes" for it in (pair.old, pair.new))
        self.parting = self._find_parting() if self.observed else None
        self.changes: list[PassChange] = []
        self._culprits: dict[int, tuple[int, str]] = {}  # by site: how early, and the pass
        if self.parting:
            for history, events in zip(self._histories, self.parting[1:]):
                self._accuse(self.parting.name, 0, history, history.touched_by(events))
        if self.observed:
            self._note_missing(old, new, "stopped")
            self._note_missing(new, old, "started")
            self.changes.sort(key=lambda it: not self.parting or it.name != self.parting.name)

    def blame(self, sites: Iterable[int], maker: str | None) -> str | None:
        """The first pass that differs, if it acts on these sites; else the maker of what changed.

        Where that is unknown or only tidies up, a pass that stopped or started acting on them.
        """
        stage, name = min(filter(None, map(self._culprits.get, sites)), default=(1, maker))
        direct = maker and stage and not _TIDYING.search(maker)
        return (maker if direct else name) if self.observed else None

    def both_run(self, word: str) -> str | None:
        """The first pass with this word in its name that changes both modules."""
        old, new = self._histories
        names = (stage.pass_name for stage in new.stages)
        return next((it for it in names if word in it and it in old.fired & new.fired), None)

    def _accuse(self, name: str, stage: int, history: _History, origins: set[int]) -> None:
        for origin in origins:
            self._culprits.setdefault(history.side.site_of[origin], (stage, name))

    def _note_missing(
        self, history: _History, other: _History, change: Literal["stopped", "started"]
    ) -> None:
        missing = history.fired - other.fired
        for number, stage in enumerate(history.stages):
            if stage.pass_name in missing:
                missing.remove(stage.pass_name)
                origins = history.touched_by(history.events_of(stage.pass_name))
                if any(history.side.site_of[origin] in history.shared for origin in origins):
                    self._accuse(stage.pass_name, number, history, origins)
                    places = {history.side.places[it] for it in history.side.equations(origins)}
                    lines = tuple(sorted(filter(None, places)))
                    self.changes.append(PassChange(stage.pass_name, change, lines))

    def _find_parting(self) -> Parting | None:
        """Walk both compilations in step.

        Another compiler may rename a pass, or tidy up elsewhere, so then only the deeds count.
        """
        old, new = self._histories
        programs = old.side.tables.program, new.side.tables.program
        compilers = {(it.versions.get("jaxlib"), it.platform) for it in programs}
        strict = len(compilers) == 1 and "jaxlib" in programs[0].versions
        for before, after in zip_longest(old.steps(idle=strict), new.steps(idle=strict)):
            if before and after:
                alike = _tally(before.deeds) == _tally(after.deeds)
                if alike and (before.name == after.name or not strict):
                    continue
                if before.name == after.name:
                    only_old = _surplus(before.deeds, after.deeds)
                    return Parting(before.name, only_old, _surplus(after.deeds, before.deeds))
            if before and (not after or self._comes_first(before.stage, after.stage)):
                return Parting(before.name, old.unanswered(before, new), [])
            return Parting(after.name, [], new.unanswered(after, old))
        return None

    def _comes_first(self, a: int, b: int) -> bool:
        """Whether the old stage `a` is before the new stage `b` in the order of XLA's passes."""
        old, new = self._histories
        olds, news = ([(it.pipeline, it.pass_name) for it in side.stages] for side in (old, new))
        blocks = SequenceMatcher(None, olds, news, autojunk=False).get_opcodes()
        first = next(n for n, (_, start, end, _, _) in enumerate(blocks) if start <= a < end)
        second = next(n for n, (*_, start, end) in enumerate(blocks) if start <= b < end)
        if first != second:
            return first < second
        kind, old_start, _, new_start, _ = blocks[first]
        if kind == "equal":
            return a - old_start < b - new_start
        # No dump has the two together. The cause is the one that the other side misses more.
        return old.missed_by(new, a) >= new.missed_by(old, b)

    def findings(self) -> Iterator[Finding]:
        """What the first pass that differs does differently, line by line."""
        if self.parting is None:
            return
        name, (old, new) = self.parting.name, self._histories
        before, after = map(_by_place, self._histories, self.parting[1:])
        for place in (before.keys() | after.keys()) - {None} or {None}:
            (was, old_rows), (now, new_rows) = before[place], after[place]
            if name not in new.fired:
                message = f"{name} stopped firing: it no longer {_phrases(was)}"
            elif name not in old.fired:
                message = f"{name} started firing: it {_phrases(now)}"
            else:
                parts = [f"no longer {_phrases(was - now)}"] * bool(was - now)
                parts += [f"now {_phrases(now - was)}"] * bool(now - was)
                message = f"{name} {'; '.join(parts) or f'{_phrases(now)} in another way'}"
            yield Finding(
                "pass",
                "change",
                message,
                place,
                name,
                weight=was.total() + now.total(),
                old=Involved(equations=tuple(sorted(old_rows))),
                new=Involved(equations=tuple(sorted(new_rows))),
            )


def _outline(instructions: Iterable[str]) -> Iterator[tuple[str, str]]:
    for found in filter(None, map(_INSTRUCTION.search, instructions)):
        yield _LAYOUT.sub("", found[1]), found[2]


def _tally(deeds: Deeds) -> dict[Deed, int]:
    return {deed: len(events) for deed, events in deeds.items()}


def _surplus(deeds: Deeds, others: Deeds) -> list[Event]:
    return [it for deed, events in deeds.items() for it in events[len(others.get(deed, ())) :]]


def _by_place(
    history: _History, events: list[Event]
) -> dict[Place | None, tuple[Counter[tuple[str, str]], set[int]]]:
    """What was done on each line, as a verb and its object, and to which equations."""
    side = history.side
    found: dict[Place | None, tuple[Counter[tuple[str, str]], set[int]]]
    found = defaultdict(lambda: (Counter(), set()))
    for event in events:
        equations = side.equations(history.origins(event))
        for place in {side.places[it] for it in equations} or {None}:
            deeds, rows = found[place]
            here = [it for it in equations if side.places[it] == place]
            rows.update(here)
            verb = _VERBS[event.kind]
            if event.kind == "created" or not here:
                deeds.update((verb, f"{op} {shape}") for shape, op in _outline(event.after))
            else:
                deeds.update({(verb, side.tables.equations[it].primitive) for it in here})
            if event.kind == "rewritten" and here:
                had = {op for _, op in _outline(event.before)} | opcodes.INCIDENTAL
                made = _outline(event.after)
                deeds.update(("makes", f"{op} {shape}") for shape, op in made if op not in had)
    return found


def _phrases(deeds: Counter[tuple[str, str]]) -> str:
    objects = defaultdict(list)
    for (verb, noun), _ in sorted(deeds.items(), key=lambda it: (-it[1], it[0])):
        objects[verb].append(noun)
    return (
        ", ".join(f"{verb} {listed(nouns, 3)}" for verb, nouns in objects.items())
        or "changes the module"
    )
