"""Pairs classes that cannot be shown equal by how they look.

Every such pair is shown as inferred.
"""

from collections import defaultdict

from covan_jax.engine.check.regions import Outcome, unknown
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class, Loop, by_number
from covan_jax.engine.match.loops import LoopPairing
from covan_jax.engine.match.relation import Relation
from hlo import Instruction

ELIDED = unknown("the dump leaves out the elements of a large constant")

_STEPS = 4  # how many old classes may have vanished between a class and its operand
_SEARCHED = 200
_MOST_SOURCES = 8


def pair_elided(relation: Relation) -> None:
    """Constants that a dump leaves out can only be paired by their type, name and order."""
    unpaired = defaultdict(list)
    for old in relation.gone:
        if old.action.kind is Kind.ELIDED:
            unpaired[old.action.shape.dtype, old.action.shape.dims].append(old)
    if not unpaired:
        return
    for new in relation.change.born:
        alike = unpaired.get((new.shape.dtype, new.shape.dims))
        # A constant that was printed before too is none of these.
        if alike and new.action.opcode == "constant" and new.cls in relation.fresh:
            name = new.instruction.name
            old = next((old for old in alike if old.node.instruction.name == name), alike[0])
            alike.remove(old)
            relation.link(old, old.view.modes, new.cls, new.view.modes)
            relation.outcomes[new.cls] = ELIDED


def guess_the_rest(relation: Relation, unverified: dict[Class, Outcome]) -> None:
    """`unverified` has the new classes to be guessed, and why each could not be checked."""
    if unverified:
        _Guesser(relation).run(sorted(unverified, key=relation.change.positions.__getitem__))
    for new, outcome in unverified.items():
        if not relation.source(new):
            relation.outcomes.setdefault(new, outcome)


class _Guesser:
    def __init__(self, relation: Relation) -> None:
        self.relation, self.users = relation, relation.change.old_users
        self.loop_pairing = LoopPairing(relation, sized=False)
        self.taken: set[Class] = set()
        self.loops: set[Loop] = set()
        # For a new class with no counterpart, such as a collective: those that it is made from.
        self.made_from: dict[Class, list[Class]] = {}

    def run(self, classes: list[Class]) -> None:
        relation, change = self.relation, self.relation.change
        for old, new in zip(change.old.parameters, change.new.parameters):
            if not relation.source(new.cls):
                self._pair(old.cls, new.cls)
        for cls in classes:
            if relation.source(cls) or cls in relation.guesses:
                continue
            if cls.action.kind is Kind.CARRY and cls.loop:
                self._pair_loop(cls.loop)
            elif other := self._best(cls):
                self._pair(other, cls)
            if cls not in relation.guesses:
                near = {c for operand in cls.operands for c in self._near(operand) if not c.literal}
                self.made_from[cls] = sorted(near, key=by_number)[-_MOST_SOURCES:]

    def _pair(self, old: Class, new: Class) -> None:
        self.relation.guesses[new] = old
        self.taken.add(old)

    def _pair_loop(self, loop: Loop) -> None:
        if loop in self.loops:
            return
        self.loops.add(loop)
        if paired := self.loop_pairing.pair(loop):
            for new, old in paired[1].items():
                if not self.relation.source(new) and not self.relation.image(old):
                    self._pair(old, new)

    def _near(self, new: Class) -> list[Class]:
        if source := self.relation.source(new):
            return [source[0]]
        if new in self.relation.guesses:
            return [self.relation.guesses[new]]
        return self.made_from.get(new, [])

    def _free(self, old: Class) -> bool:
        return not self.relation.image(old) and old not in self.taken

    def _best(self, new: Class) -> Class | None:
        """The old class with this opcode whose operands fit best. Metadata breaks a tie."""
        operands = [self._near(operand) for operand in new.operands]
        starts = list(dict.fromkeys(cls for near in operands for cls in near))
        level = [cls for cls in starts if not cls.literal] or starts
        level.sort(key=lambda cls: len(self.users[cls]))
        instruction, seen = new.node.instruction, set(level)
        scores: dict[Class, tuple[int, ...]] = {}
        for step in range(_STEPS):
            users = (user for cls in level for user in self.users[cls])
            level = [u for u in dict.fromkeys(users) if u not in seen and self._free(u)][:_SEARCHED]
            seen.update(level)
            for old in level:
                if _family(old) != _family(new):
                    continue
                fit, hint = self._fit(old, operands), old.node.instruction
                same_name = op_name(hint) == op_name(instruction)
                # A slice that the partitioner adds has no counterpart.
                if fit == len(operands) or (same_name and op_name(hint) and fit):
                    same_action = old.action.name == new.action.name
                    same_place = hint.metadata == instruction.metadata
                    scores[old] = fit, -step, same_name, same_action, same_place, -old.number
        return max(scores, key=scores.__getitem__, default=None)

    def _fit(self, old: Class, operands: list[list[Class]]) -> int:
        """How many of the operands an old class has, directly or through vanished ones."""
        reached, level = set(old.operands), set(old.operands)
        for _ in range(_STEPS):
            level = {operand for cls in level if self._free(cls) for operand in cls.operands}
            reached |= level
        return sum(not near or not reached.isdisjoint(near) for near in operands)


def _family(cls: Class) -> str:
    return "dot" if cls.action.opcode == "convolution" else cls.action.opcode


def op_name(instruction: Instruction) -> str:
    return instruction.metadata.partition('op_name="')[2].partition('"')[0]
