"""What the user sees: the compiled program's outputs, beside eager JAX's and the reference's."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import sqrt

import numpy as np

from covan_jax.verification.evaluation import Evaluation
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Tally
from hlo.semantics.comparison import Difference, Observation, Question, one_sided
from hlo.semantics.values import Array, epsilon

Outputs = Mapping[Hashable, Array]

_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Departure:
    """An output that is not shown to be the same.

    It is a mismatch, unless all that is wrong is that it is far off and rounding may explain that.
    """

    key: Hashable
    difference: Difference
    question: Question | None  # that it failed; None for what rounding explains
    is_mismatch: bool

    @property
    def output(self) -> str:
        return f"output {self.key}" if isinstance(self.key, int) else "a library call's operand"

    def is_shown_by(self, evaluation: Evaluation) -> bool:
        if self.key not in evaluation.outputs:
            return False
        first, dtype = evaluation.outputs[self.key]
        copies = first, *evaluation.replicas.get(self.key, ())
        return any(self.difference.is_shown_by(Observation(x, dtype)) for x in copies)


@dataclass
class Comparison:
    departure: Departure | None  # a mismatch if there is one
    unknown: list[int]  # the outputs that had nothing to be compared with
    non_finite: dict[int, Array]  # those with a NaN or an infinity


def compare(original: Original, found: Outputs, eager: Outputs, tally: Tally) -> Comparison:
    """`found` has the compiled program's outputs."""
    types, departures, unknown = original.first.output_types, [], []
    for key in dict.fromkeys([*range(len(types)), *original.first.outputs]):
        witnesses = [original.first.outputs[key]] if key in original.first.outputs else []
        if isinstance(key, int) and key in eager:
            witnesses.insert(0, Observation(eager[key], types[key]))
        if witnesses and key in found:
            departures.append(_departure(original, key, found[key], witnesses))
            if isinstance(key, int):
                tally.count(departures[-1])
        elif isinstance(key, int):
            unknown.append(key)
    worst = max(filter(None, departures), key=lambda known: known.is_mismatch, default=None)
    if worst and not worst.is_mismatch and _is_as_eagerly(original, found, eager):
        worst = None  # a library call's operand is far off, and no output is for it
    tally.skip(original.obstacle(original.first), len(unknown))
    floats = (k for k, dtype in enumerate(types) if epsilon(dtype) and k in found)
    return Comparison(
        worst, unknown, {k: found[k] for k in floats if not np.isfinite(found[k]).all()}
    )


def _is_as_eagerly(original: Original, found: Outputs, eager: Outputs) -> bool:
    return all(
        k in eager and not original.far_apart(Observation(eager[k], dtype), found[k])
        for k, dtype in enumerate(original.first.output_types)
    )


def compare_last_stage(original: Original) -> Comparison:
    """For a program that cannot be run. Eager JAX, on another machine, is no witness for it."""
    last = original.stages.evaluate(original.stages.last, original.inputs)
    return compare(original, original.outputs_of(last), {}, Tally())


def _departure(
    original: Original, key: Hashable, found: Array, witnesses: list[Observation]
) -> Departure | None:
    """The first witness is the one that the user can see, if there is one."""
    difference = None if original.inputs.invented else one_sided(witnesses[0], found)
    if difference and witnesses[0] is original.first.outputs.get(key):
        # Eager JAX would have shown whether this machine takes subnormal numbers for zeros.
        witnesses = [original.flushed.outputs.get(key, witnesses[0])]
        difference = one_sided(witnesses[0], found)
    if difference:
        return Departure(key, difference, one_sided, is_mismatch=True)
    if key in original.first.outputs and (difference := original.reference.difference(key, found)):
        return Departure(key, difference, None, is_mismatch=True)
    differences = []
    for witness in witnesses:
        difference = original.far_apart(witness, found)
        # Rounding decides a comparison now and then, and the more often the coarser it is.
        if not difference or difference.count < sqrt(original.coarsest) * difference.size:
            return None
        differences.append(difference)
    if key in original.first.outputs and _is_residue(original, key, differences[0]):
        return None
    return Departure(key, differences[0], original.far_apart, is_mismatch=False)


def _is_residue(original: Original, key: Hashable, difference: Difference) -> bool:
    """Whether it is zero but for rounding, as the gradient of the bias of attention's keys is.

    Then it has no size of its own, and its error has to be small beside the other outputs.
    """
    floats = (x for x in original.first.outputs.values() if epsilon(x.dtype))
    error = abs(difference.found - difference.expected)
    if not error < sqrt(original.coarsest) * max((x.typical for x in floats), default=0):
        return False
    if original.coarsest <= epsilon("f64"):  # there is no finer evaluation to ask
        return bool(epsilon(original.first.outputs[key].dtype))
    exact = original.exact.outputs.get(key)
    return bool(exact and epsilon(exact.dtype) and np.abs(exact.values).max() < error * _NEGLIGIBLE)
