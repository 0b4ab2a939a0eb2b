"""Pairs classes that cannot be shown equal, such as a shard and its whole, by how they look.

Every such pair is shown as inferred, and claims no value.
"""

from collections.abc import Iterable

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.loops import Loop
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.match import cycles
from covan_jax.engine.match.relation import Relation
from hlo import Instruction

_STEPS = 4  # how many old classes may have vanished between a class and its operand
_SEARCHED = 200


def partitions(old: Quotient, new: Quotient) -> bool:
    """Whether the step gives each device its own part of the program."""

    def parameters(stage: Quotient) -> list[tuple[int, ...]]:
        return [stage.graph.shapes[node].dims for node in stage.graph.parameters]

    def per_device(stage: Quotient) -> bool:
        return any(definition.action.per_device for definition in stage.definitions)

    return parameters(old) != parameters(new) or (per_device(new) and not per_device(old))


def find_likenesses(relation: Relation, unverified: Iterable[int]) -> None:
    _Likeness(relation).run(sorted(new for new in unverified if relation.new.live[new]))


class _Likeness:
    def __init__(self, relation: Relation) -> None:
        self.relation, self.old, self.new = relation, relation.old, relation.new
        self.taken: set[int] = set()
        self.loops: dict[Loop, Loop | None] = {}
        # For a new class with no counterpart, such as a collective: those that it is made from.
        self.made_from: dict[int, set[int]] = {}

    def run(self, classes: list[int]) -> None:
        old, new, likeness = self.old, self.new, self.relation.likeness
        for a, b in zip(old.graph.parameters, new.graph.parameters) if classes else ():
            if self.relation.source[new.classes[b]] is None:
                self._pair(old.classes[a], new.classes[b])
        for found in classes:
            if self.relation.source[found] is not None or found in likeness:
                continue
            definition = new.definitions[found]
            if definition.action.kind is Kind.CARRY:
                self._pair_loop(new.loop_of[found])
            elif (other := self._best(found)) is not None:
                self._pair(other, found)
            if found not in likeness:
                near = (c for operand in definition.classes for c in self._near(operand))
                self.made_from[found] = set(sorted(c for c in near if not old.literal[c])[-8:])

    def _pair(self, old: int, new: int) -> None:
        self.relation.likeness[new] = old
        self.taken.add(old)

    def _pair_loop(self, loop: Loop) -> None:
        if loop not in self.loops:
            taken = {other for other in self.loops.values() if other}
            other = self.loops[loop] = cycles.find_loop(self.relation, loop, taken, sized=False)
            pairs = cycles.pair_carries(self.relation, other, loop, sized=False) if other else {}
            for new, old in pairs.items():
                if self.relation.source[new] is None and self.relation.image[old] is None:
                    self._pair(old, new)

    def _near(self, new: int) -> set[int]:
        if source := self.relation.source[new]:
            return {source[0]}
        if new in self.relation.likeness:
            return {self.relation.likeness[new]}
        return self.made_from.get(new, set())

    def _free(self, old: int) -> bool:
        return self.relation.image[old] is None and old not in self.taken

    def _best(self, new: int) -> int | None:
        """The old class with this opcode whose operands fit best. Metadata breaks a tie."""
        old, definition = self.old, self.new.definitions[new]
        operands = [self._near(operand) for operand in definition.classes]
        starts = {c for near in operands for c in near}
        level = sorted(
            {c for c in starts if not old.literal[c]} or starts, key=lambda c: len(old.users[c])
        )
        instruction = self.new.graph.instructions[definition.node]
        seen, scored = set(level), []
        for step in range(_STEPS):
            level = [u for c in level for u in old.users[c] if u not in seen and self._free(u)]
            level = list(dict.fromkeys(level))[:_SEARCHED]
            seen.update(level)
            for other in level:
                action, classes, _, _, node = old.definitions[other]
                if _family(action.opcode) == _family(definition.action.opcode):
                    fit = self._fit(classes, operands)
                    hint = old.graph.instructions[node]
                    same = (
                        op_name(hint) == op_name(instruction),
                        action.name == definition.action.name,
                    )
                    # A slice that the partitioner adds has no counterpart.
                    if fit == len(operands) or (same[0] and op_name(hint) and fit):
                        scored.append(
                            (
                                -fit,
                                step,
                                not same[0],
                                not same[1],
                                hint.metadata != instruction.metadata,
                                other,
                            )
                        )
        return min(scored)[-1] if scored else None

    def _fit(self, classes: tuple[int, ...], operands: list[set[int]]) -> int:
        """How many of the operands an old class has, directly or through vanished ones."""
        reached, level = set(classes), set(classes)
        for _ in range(_STEPS):
            level = {
                c
                for found in level
                if self._free(found)
                for c in self.old.definitions[found].classes
            }
            reached |= level
        return sum(not near or not near.isdisjoint(reached) for near in operands)


def _family(opcode: str) -> str:
    return "dot" if opcode == "convolution" else opcode


def op_name(instruction: Instruction) -> str:
    return instruction.metadata.partition('op_name="')[2].partition('"')[0]
