"""Transition systems, partition refinement, quotients and witnesses."""

from coalgebra.aut import SILENT_LABELS, AutError, Automaton, read_aut
from coalgebra.branching import branching_bisimulation
from coalgebra.formula import Formula, Observes, Step
from coalgebra.functor import (
    Functor,
    Labelled,
    Multiset,
    Ordered,
    Powerset,
    Weighted,
    approximants,
    refine,
)
from coalgebra.strong import bisimulation
from coalgebra.sweep import Sweep
from coalgebra.system import System, quotient
from coalgebra.witnesses import witness

__all__ = [
    "SILENT_LABELS",
    "AutError",
    "Automaton",
    "Formula",
    "Functor",
    "Labelled",
    "Multiset",
    "Observes",
    "Ordered",
    "Powerset",
    "Step",
    "Sweep",
    "System",
    "Weighted",
    "approximants",
    "bisimulation",
    "branching_bisimulation",
    "quotient",
    "read_aut",
    "refine",
    "witness",
]
