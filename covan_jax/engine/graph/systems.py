"""Classes as a labelled transition system, for the solver."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import coalgebra
from covan_jax.engine.graph.actions import Kind, number_type
from covan_jax.engine.graph.nodes import Class


class State(NamedTuple):
    """What is seen of a class, and where its transitions lead."""

    observation: Hashable
    successors: list[tuple[Hashable, Class]]


def state_of(cls: Class) -> State:
    """Equal states with equal successors have equal arrays."""
    action = cls.action
    if action.kind is Kind.CARRY:
        assert cls.loop is not None
        shape = number_type(action.shape.dtype), action.shape.dims, cls.view.modes
        views = tuple(view.modes for view in cls.views)
        return State((shape, views, cls.loop.depth), list(enumerate(cls.operands)))
    if not cls.signature:
        return State(cls, [])
    label, *operands = cls.signature
    # Which of two equally read operands comes first in a signature depends on their numbers.
    if action.commutative and action.elementwise and cls.views[0] is cls.views[1]:
        return State(label, [(0, operand) for operand in operands])
    return State(label, list(enumerate(operands)))


def system_from(
    roots: Iterable[Class], describe: Callable[[Class], State]
) -> tuple[coalgebra.System, dict[Class, int]]:
    """The system of all that the roots lead to, and the state of each class in it."""
    states = {cls: number for number, cls in enumerate(dict.fromkeys(roots))}
    classes, observations, transitions = list(states), [], []
    for source, cls in enumerate(classes):
        observation, successors = describe(cls)
        observations.append(observation)
        for label, successor in successors:
            if successor not in states:
                states[successor] = len(classes)
                classes.append(successor)
            transitions.append((source, label, states[successor]))
    return coalgebra.System(observations, transitions), states
