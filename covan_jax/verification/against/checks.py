"""Which comparisons decide whether two programs are one function, and in what order.

1. Both are run. Outputs with the same bits settle it.
2. Both are evaluated as they are written. What differs there is another function.
3. What is left is rounding, unless an executable departs from its own evaluation.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import sqrt

import numpy as np

from covan_jax.findings import Severity
from covan_jax.terminal import listed
from covan_jax.verification import capacity
from covan_jax.verification.against import diagnosis, rounding
from covan_jax.verification.against.arguments import Arguments
from covan_jax.verification.against.ideal import FLOAT32, IdealInputs, narrow_constants
from covan_jax.verification.against.locating import Location, Locator, locate
from covan_jax.verification.against.outputs import IdealOutputs, Output, pair_outputs
from covan_jax.verification.against.sides import Side
from covan_jax.verification.against.values import Values
from covan_jax.verification.against.verdict import Equivalence, Kind
from covan_jax.verification.stages import Original
from hlo.semantics import epsilon
from hlo.semantics.comparison import (
    Difference,
    Observation,
    distance,
    far_apart,
    identical,
    one_sided,
)
from hlo.semantics.values import Array

_NEGLIGIBLE = 1e-3


def compare(first: Side, second: Side) -> Equivalence:
    sides, arguments = (first, second), Arguments(first.arguments, second.arguments)
    outputs = pair_outputs(sides, arguments.batches)
    result = Equivalence(first.record, arguments.is_invented, other=second.record)
    result.replaced = [leaf.name for leaf in arguments.replaced]
    _Comparison(sides, outputs, result).judge()
    if result.verdict == "mismatch" and all(arguments.unpaired):
        ours, theirs = (listed([leaf.name for leaf in side]) for side in arguments.unpaired)
        message = (
            f"The inputs may not be the same: PROGRAM's {ours} and OTHER's {theirs} have neither "
            "a path nor values in common. Make them from the same arrays."
        )
        result.findings = [replace(finding, severity="worse") for finding in result.findings]
        result.report("arguments", "worse", message)
    if result.verdict == "same" and (uniform := arguments.vary_uniform()):
        varied = Equivalence(first.record, invented_inputs=True, other=second.record)
        _Comparison(sides, outputs, varied).judge_functions()
        names = listed([leaf.name for leaf in uniform])
        hidden = f"They agree only while all elements are equal in {names}. With other values:"
        result.findings[:0] = [
            replace(finding, severity="worse", message=f"{hidden} {finding.message}")
            for finding in varied.findings
            if finding.severity == "regression"
        ]
    return result


def _where_other_bits(locator: Locator) -> Location:
    return locator.in_numbers("by rounding ", rounding.has_other_bits)


class _Comparison:
    """On the arguments that the sides have now. `open` has the outputs that are not identical."""

    def __init__(self, sides: Sequence[Side], outputs: list[Output], result: Equivalence) -> None:
        self.sides, self.outputs, self.result = sides, outputs, result
        for side in sides:
            side.take_arguments()
        self.runs = [run for side in sides if (run := side.run()) is not None]
        self.open = [k for k in range(len(outputs)) if not self._is_identical(k)]

    def _real(self, k: int, side: int) -> list[Array]:
        output = self.outputs[k]
        return [output.part(side, x) for x in self.runs[side][output.numbers[side]]]

    def _is_identical(self, k: int) -> bool:
        if not self.runs:
            return False
        first, *others = *self._real(k, 0), *self._real(k, 1)
        return all(identical(first, x).all() for x in others)

    def _real_difference(
        self, k: int, question: Callable[[Observation, Array], Difference | None]
    ) -> Difference | None:
        expected = Observation(self._real(k, 1)[0], self.outputs[k].dtype)
        return next(filter(None, (question(expected, x) for x in self._real(k, 0))), None)

    @cached_property
    def _shared_constants(self) -> frozenset[tuple[str, str]]:
        ours, theirs = (narrow_constants(side.stages.first) for side in self.sides)
        return ours & theirs

    def _ideal(self, trusted: frozenset[tuple[str, str]]) -> IdealOutputs:
        return IdealOutputs(
            self.sides, self.outputs, [IdealInputs.of(side.inputs, trusted) for side in self.sides]
        )

    @cached_property
    def ideal(self) -> IdealOutputs:
        for side in self.sides:
            capacity.check(side.stages, element_bytes=8)
        return self._ideal(self._shared_constants)

    def judge(self) -> None:
        tally = self.result.tally("outputs")
        self.result.is_identical = not self.open
        differing = self.judge_functions()
        unknown = [k for k in self.open if k not in self.ideal.known]
        if self.open and not differing:
            differing = self._judge_unknown(unknown) or self._judge_numbers()
            self.result.resolution = self.ideal.reference.resolution(self.ideal.known)
        for k in range(len(self.outputs)):
            if k in unknown and k not in differing:
                tally.skip(self._obstacle)
            else:
                tally.count(k in differing)
        self._report_empty()

    def judge_functions(self) -> list[int]:
        """The outputs that differ as the programs are written."""
        known = (k for k in self.open if k in self.ideal.known)
        differences = {k: each for k in known if (each := self.ideal.difference(k))}
        if not differences:
            return []
        k, difference = next(iter(differences.items()))
        doubt = self._doubt(differences)
        severity: Severity = "worse" if doubt else "regression"
        found, expected = self.ideal.values(k, 0), self.ideal.values(k, 1)
        if factor := diagnosis.multiple(found, expected, sqrt(FLOAT32) / 8):
            effect = f"{self.outputs[k].name} is {factor} OTHER's"
        else:
            effect = f"in {self.outputs[k].name}, {difference}"
        self._report(
            "value",
            severity,
            list(differences),
            f"So {effect}. {doubt}".strip(),
            Locator.as_written,
        )
        return list(differences)

    def _doubt(self, differences: dict[int, Difference]) -> str:
        """Why outputs that differ as they are written may not be another function's."""
        if self.runs and not any(map(self._is_borne_out, differences, differences.values())):
            return "That is as they are written: the executables nearly agree."
        if self.ideal.uses_library and not any(map(self._ideal_far_apart, differences)):
            return "The rounding in a library call could do that."
        if self._shared_constants and not any(
            map(self._ideal(frozenset()).difference, differences)
        ):
            return "The rounding of their constants could do that."
        return ""

    def _is_borne_out(self, k: int, difference: Difference) -> bool:
        first, *others = *self._real(k, 0), *self._real(k, 1)
        apart = max(distance(first, x).max() for x in others)
        return not apart < _NEGLIGIBLE * abs(difference.found - difference.expected)

    def _ideal_far_apart(self, k: int, coarsest: float = 0) -> Difference | None:
        return far_apart(self.ideal.reference.tensors[k], self.ideal.values(k, 0), coarsest)

    @property
    def _obstacle(self) -> str:
        return next(reason for run in self.ideal.plain for reason in run.obstacles)

    def _judge_unknown(self, unknown: Sequence[int]) -> list[int]:
        """With no evaluation there is no tolerance, and only a gross difference is a mismatch."""
        if not unknown:
            return []
        for k in unknown if self.runs else ():
            difference = self._real_difference(k, self._far_apart)
            if difference and 2 * difference.count > difference.size:
                effect = f"In {self.outputs[k].name}, {difference}."
                message = f"{effect} No line can be named, as {self._obstacle}."
                self.result.report("runtime", "regression", message)
                return [k]
        names = listed([self.outputs[k].name for k in unknown])
        message = f"Whether rounding explains {names} is not known: {self._obstacle}."
        self.result.report("unevaluated", "worse", message)
        return []

    @cached_property
    def originals(self) -> list[Original]:
        return [Original(side.stages, side.inputs, with_samples=False) for side in self.sides]

    @cached_property
    def _coarsest(self) -> float:
        return max(original.coarsest for original in self.originals)

    def _far_apart(self, expected: Observation, found: Array) -> Difference | None:
        return far_apart(expected, found, self._coarsest)

    def _judge_numbers(self) -> list[int]:
        """They are one function. Gives the outputs in which the executables differ nevertheless."""
        known = [k for k in self.open if k in self.ideal.known]
        if not self.runs:
            self._report_doubt(known, lambda k: self._ideal_far_apart(k, self._coarsest))
            return []
        for k in known:
            if difference := self._real_difference(k, one_sided):
                effect = f"So in {self.outputs[k].name}, {difference}."
                self._report("runtime", "regression", [k], effect, Locator.overflow)
                return [k]
        for k in known:
            if message := self._departure(k):
                self._report("runtime", "regression", [k], message, self._where_far)
                return [k]
        if known and not self._report_doubt(
            known, lambda k: self._real_difference(k, self._far_apart)
        ):
            effect = f"In the end {self.outputs[known[0]].name} differs {self._share(known[0])}."
            self._report("rounding", "change", known, effect, _where_other_bits)
        return []

    def _departure(self, k: int) -> str | None:
        first = self._real(k, 1)[0]
        if all(self.ideal.explains(k, x, first) for x in (*self._real(k, 0), *self._real(k, 1))):
            return None
        for number, (side, original) in enumerate(zip(self.sides, self.originals)):
            key = self.outputs[k].numbers[number]
            if key not in original.first.outputs:
                continue
            with side.in_force():
                real = original.furthest(key, self.runs[number][key])
                difference = original.reference.difference(key, real)
            if difference:
                return (
                    f"The executable of {side.name} does not give what is written: in "
                    f"{self.outputs[k].name}, {difference}. `covan verify` on it alone finds why."
                )
        return None

    def _report_doubt(self, known: list[int], far: Callable[[int], Difference | None]) -> bool:
        """Of an output that is far off, so that its tolerance proves nothing."""
        for k in known:
            difference = far(k)
            # Rounding decides a comparison now and then, and the more often the coarser it is.
            if not difference or difference.count < sqrt(self._coarsest) * difference.size:
                continue
            if not self._is_residue(k, difference):
                effect = f"In {self.outputs[k].name}, {difference}. Rounding could do that here."
                self._report("rounding", "worse", [k], effect, self._where_far)
                return True
        return False

    def _is_residue(self, k: int, difference: Difference) -> bool:
        """Whether it is zero but for rounding, as the gradient of the bias of attention's keys."""
        if not epsilon(self.outputs[k].dtype):
            return False
        largest = max(np.abs(self.ideal.values(k, side)).max() for side in range(2))
        scale = max(tensor.typical for tensor in self.ideal.reference.tensors.values())
        error = abs(difference.found - difference.expected)
        return bool(largest <= max(_NEGLIGIBLE * error, FLOAT32 * scale))

    def _where_far(self, locator: Locator) -> Location:
        def is_far(a: Values, b: Values) -> bool:
            reach = sqrt(self._coarsest)
            a.tolerance = reach, reach * Observation(a.sorted, "f64").typical
            return rounding.has_other_bits(a, b)

        return locator.in_numbers("widely ", is_far)

    def _share(self, k: int) -> str:
        ours, theirs = self._real(k, 0)[0], self._real(k, 1)[0]
        if not epsilon(self.outputs[k].dtype):
            return f"in {np.count_nonzero(ours != theirs):,} of its {ours.size:,} elements"
        finite = np.isfinite(ours) & np.isfinite(theirs)
        return f"by up to {np.abs(ours[finite] - theirs[finite]).max(initial=0):.1e}"

    def _report_empty(self) -> None:
        for k, output in enumerate(self.outputs if self.runs else ()):
            x = self._real(k, 0)[0]
            if k not in self.open and x.size and (x != x).all():
                message = f"{output.name} is NaN throughout on both sides, which shows nothing."
                self.result.report("unevaluated", "worse", message)
                return

    def _report(
        self,
        kind: Kind,
        severity: Severity,
        ks: Sequence[int],
        effect: str,
        question: Callable[[Locator], Location],
    ) -> None:
        outputs = [self.outputs[k] for k in ks]
        message, ours, theirs = locate(self.sides, self.ideal.inputs, outputs, question)
        self.result.report(kind, severity, f"{message} {effect}", ours, theirs)
