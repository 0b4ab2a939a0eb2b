"""What is checked, and what a check can give."""

from enum import Enum, auto
from typing import NamedTuple

from covan_jax.engine.graph.actions import Action
from covan_jax.modes import Modes

Operand = tuple[int, tuple[Modes, ...]]
"""A term, and the maps that lead from a position of its user to one in its array."""


class Term(NamedTuple):
    action: Action | None  # none for an input
    operands: tuple[Operand, ...]
    modes: Modes  # from the positions of the action's result to those of the array
    size: int
    dtype: str
    rounding: float  # how far XLA may have rounded it, if it is a literal of one side only
    devices: int = 1  # if more, the device is the leading digit of its own and its operands' places


class Region(NamedTuple):
    """Two tensors as functions of the same inputs.

    It names no class, so a rewrite that every layer repeats is one region.
    """

    terms: tuple[Term, ...]  # operands first
    old: Operand
    new: Operand


class Verdict(Enum):
    EQUAL = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


class Outcome(NamedTuple):
    verdict: Verdict
    cause: str = ""  # what stood in the way of EQUAL, in words for the user
    presumed: bool = True  # whether an unknown pair may be taken for one tensor

    @property
    def equal(self) -> bool:
        return self.verdict is Verdict.EQUAL

    @property
    def different(self) -> bool:
        return self.verdict is Verdict.DIFFERENT


EQUAL = Outcome(Verdict.EQUAL)
DIFFERENT = Outcome(Verdict.DIFFERENT, "the check gave other values")


def unknown(cause: str) -> Outcome:
    return Outcome(Verdict.UNKNOWN, cause)
