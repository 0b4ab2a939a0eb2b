"""Where two tensors part, read off the solver's witness that they are not bisimilar."""

from itertools import count

import coalgebra
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.systems import State, system_from
from covan_jax.engine.match.definitions import name_of
from covan_jax.engine.match.proposals import FAR
from covan_jax.engine.match.relation import Relation

Path = list[tuple[Class, Class]]
"""Old and new classes, from the top down."""


def path_to_parting(relation: Relation, old: Class, new: Class) -> Path:
    """The shortest way from a pair, by like operands of like operations, to an unlike pair."""
    described = count()

    def describe(cls: Class) -> State:
        if relation.is_related(cls):
            return State(relation.representative(cls)[0], [])
        if next(described) > FAR:
            return State(None, [])
        action = cls.action
        observation = action.name, action.shape.dims, *[view.dims for view in cls.views]
        return State(observation, list(enumerate(_operands(relation, cls))))

    system, states = system_from([old, new], describe)
    formula, path = coalgebra.witness(system, states[old], states[new]), [(old, new)]
    clause = formula and formula.clauses[-1]
    # A state has one transition for each label, so the formula is a chain of single steps.
    while formula and isinstance(clause, coalgebra.Step) and clause.parts:
        assert isinstance(clause.label, int)
        old, new = (_operands(relation, cls)[clause.label] for cls in (old, new))
        path.append((old, new))
        clause = formula.clauses[clause.parts[0]]
    return path


def slices_parting(old: Class, new: Class) -> Path:
    """Of two tensors, with their starts if they are slices of one at constants that differ."""
    starts = [(a, b) for a, b in zip(old.operands, new.operands) if a is not b]
    sliced = old.action.opcode == new.action.opcode == "dynamic-slice"
    if sliced and len(starts) == 1 and all(cls.action.fill for cls in starts[0]):
        return [(old, new), *starts]
    return [(old, new)]


def _operands(relation: Relation, cls: Class) -> list[Class]:
    """XLA may swap those of a commutative operation, so the known ones are put first."""
    if not (cls.action.commutative and cls.action.elementwise):
        return list(cls.operands)

    def rank(operand: Class) -> tuple[bool, bool, int]:
        related = relation.is_related(operand) and not operand.literal
        number = relation.representative(operand)[0].number if related else 0
        return bool(operand.literal), not related, number

    return sorted(cls.operands, key=rank)


def describe_parting(path: Path) -> tuple[Class, str]:
    """The new class that first computes something else, and what it has: "2 in place of 3"."""
    was, now = map(_described, path[-1])
    at = path[max(len(path) - 2, 0)][1]
    if was != now:
        return at, f"{now} in place of {was}"
    return at, f"another {now}" if len(path) > 1 else "other operands"


def _described(cls: Class) -> str:
    action = cls.action
    if action.kind is Kind.CONSTANT and action.bound:
        return (
            "array of constants"
            if action.shape.dims
            else action.bound.instruction.operation.literal
        )
    return "argument" if action.kind is Kind.PARAMETER else name_of(cls)
