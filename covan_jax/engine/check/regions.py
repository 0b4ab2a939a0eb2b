"""Cuts two tensors out of their stages, as functions of the same inputs.

Any cut is sound: what is equal for all values of the inputs is equal for the real ones. A cut too
near the top can only miss an equality.
"""

from dataclasses import dataclass
from typing import NamedTuple

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.quotient import Definition, Quotient
from covan_jax.engine.match.relation import Relation
from covan_jax.modes import Modes
from hlo import semantics

_SHORT_LITERAL = 3  # a literal that both sides share is an input if it takes more steps
_REACH = 4  # how far one side's input is searched for one of the other's
_MAX_LOOP_STEPS = 50_000

Operand = tuple[int, tuple[Modes, ...]]
"""A term, and the maps that lead from a position of its user to one in its array."""


class Term(NamedTuple):
    action: Action | None  # none for an input
    operands: tuple[Operand, ...]
    modes: Modes  # from the positions of the action's result to those of the array
    size: int
    dtype: str
    rounding: float  # how far XLA may have rounded it, if it is a literal of one side only


class Region(NamedTuple):
    """It holds no class numbers, so a rewrite that every layer repeats is one region."""

    terms: tuple[Term, ...]  # operands first
    old: Operand
    new: Operand
    complete: bool  # no input stands for something that could not be looked into


@dataclass
class Cut:
    region: Region
    old_inputs: set[int]
    new_inputs: set[int]
    expanded: set[int]


def cut(relation: Relation, old: int, new: int, limit: int, depth: int = 0) -> Cut | None:
    """Down to the related classes, and `depth` steps further. None past `limit` terms."""
    return _Cutter(relation, limit).cut(old, new, depth)


class _Cutter:
    """A key is an old class `c`, or an unrelated new class as `~c`."""

    def __init__(self, relation: Relation, limit: int) -> None:
        self.relation, self.limit = relation, limit
        self.expanded: dict[int, tuple[Definition, list[Operand]]] = {}
        self.complete = True

    def cut(self, old: int, new: int, depth: int) -> Cut | None:
        roots = self._old(old, ()), self._new(new, ())
        sides = self._sides(roots)
        while sides is not None:
            inputs = [side - self.expanded.keys() for side in sides]
            wanted = self._dependent(inputs[0], inputs[1]) + self._dependent(inputs[1], inputs[0])
            if not wanted and depth:
                wanted, depth = sorted(inputs[0] | inputs[1]), depth - 1
            if not [key for key in wanted if self._expand(key)]:
                region = self._region(roots, sides)
                return Cut(region, inputs[0], inputs[1], set(self.expanded))
            sides = self._sides(roots)
        return None

    def _old(self, found: int, path: tuple[Modes, ...]) -> Operand:
        found, more = self.relation.representative(found)
        return found, path + more

    def _new(self, found: int, path: tuple[Modes, ...]) -> Operand:
        source = self.relation.source[found]
        if source is None:
            return ~found, path
        return self._old(source[0], path if source[1] is None else (*path, source[1]))

    def _stage(self, key: int) -> tuple[Quotient, int]:
        return (self.relation.old, key) if key >= 0 else (self.relation.new, ~key)

    def _sides(self, roots: tuple[Operand, Operand]) -> list[set[int]] | None:
        """The keys that each root reaches, expanding whatever has no counterpart."""
        sides, image, literal = [], self.relation.image, self.relation.old.literal
        for root, _ in roots:
            seen, todo = set(), [root]
            while todo:
                if (key := todo.pop()) in seen:
                    continue
                seen.add(key)
                unrelated = key < 0 or image[key] is None
                if unrelated or 0 < literal[key] <= _SHORT_LITERAL:
                    self._expand(key)
                if key in self.expanded:
                    todo += [operand for operand, _ in self.expanded[key][1]]
                if len(self.expanded) > self.limit:
                    return None
            sides.append(seen)
        return sides

    def _dependent(self, inputs: set[int], others: set[int]) -> list[int]:
        """One side's own inputs that are literals, or are computed from the other side's."""
        old, dependent = self.relation.old, []
        lowest = min(others, default=len(old))
        for key in inputs - others:
            if key < 0:
                continue
            level = {key}
            for _ in range(0 if old.literal[key] else _REACH):
                level = {
                    self.relation.representative(operand)[0]
                    for found in level
                    if found > lowest and old.definitions[found].action.kind is not Kind.CARRY
                    for operand in old.definitions[found].classes
                }
                if not level or not level.isdisjoint(others):
                    break
            if old.literal[key] or not level.isdisjoint(others):
                dependent.append(key)
        return sorted(dependent)

    def _expand(self, key: int) -> bool:
        if key in self.expanded:
            return False
        stage, found = self._stage(key)
        definition: Definition | None = stage.definitions[found]
        assert definition is not None
        action, related = definition.action, key >= 0 and self.relation.image[key] is not None
        if action.kind is Kind.EXIT:
            definition = None if related else _whole_loop(stage, found)
        elif (
            action.kind in (Kind.PARAMETER, Kind.CARRY, Kind.ELIDED)
            or action.effect
            or action.per_device
            or (related and action.opcode == "custom-call")
        ):
            definition = None
        if definition is None:
            self.complete &= related or action.kind is Kind.PARAMETER
            return False
        resolve = self._old if key >= 0 else self._new
        reads = zip(definition.classes, definition.views)
        self.expanded[key] = definition, [resolve(c, (view.modes,)) for c, view in reads]
        return True

    def _region(self, roots: tuple[Operand, Operand], sides: list[set[int]]) -> Region:
        numbers: dict[int, int] = {}
        terms: list[Term] = []
        todo = [(key, False) for key, _ in reversed(roots)]
        while todo:
            key, ready = todo.pop()
            if ready:
                numbers[key] = len(terms)
                terms.append(self._term(key, numbers, key in sides[0], key in sides[1]))
            elif key not in numbers:
                numbers[key] = -1
                todo.append((key, True))
                todo += [(k, False) for k, _ in reversed(self.expanded.get(key, (0, ()))[1])]
        old, new = ((numbers[key], path) for key, path in roots)
        return Region(tuple(terms), old, new, self.complete)

    def _term(self, key: int, numbers: dict[int, int], in_old: bool, in_new: bool) -> Term:
        stage, found = self._stage(key)
        size, dtype = stage.size(found), stage.definitions[found].action.shape.dtype
        definition, operands = self.expanded.get(key, (None, []))
        operands = [(numbers[operand], path) for operand, path in operands]
        # An operand still in the making is a class that a link has tied to one of its own users.
        if definition is None or any(number < 0 for number, _ in operands):
            return Term(None, (), (), size, dtype, 0.0)
        rounding = 0.0
        if in_old != in_new and stage.literal[found]:
            # An old constant is exact. A new one is rounded once, and a function a little more.
            steps = 1.0 if operands else 0.5 * in_new
            rounding = max(steps * semantics.epsilon(dtype), 0.5 * stage.rounding.get(found, 0.0))
        return Term(
            definition.action, tuple(operands), definition.view.modes, size, dtype, rounding
        )


def _whole_loop(stage: Quotient, found: int) -> Definition | None:
    """An exit as a function of all that its loop is given, if the loop is short enough to run."""
    loop, definition = stage.loop_of[found], stage.definitions[found]
    body = loop.module[loop.instruction.called[1]]
    if loop.trip_count is None or loop.trip_count * len(body.instructions) > _MAX_LOOP_STEPS:
        return None
    shape = loop.instruction.shape
    result = loop.exits.index(definition.node) if shape.is_tuple else None
    return definition._replace(
        action=stage.actions.of(loop.instruction, (shape,), loop.module, result),
        classes=tuple(stage.classes[node] for node in loop.inputs),
        views=tuple(stage.views[node] for node in loop.inputs),
    )
