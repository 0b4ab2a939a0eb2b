"""Says where an output went astray, when no stage or kernel differs by more than rounding."""

from collections.abc import Callable, Sequence

import hlo
from covan_jax.terminal import listed
from covan_jax.verification import fused, rewrites
from covan_jax.verification.evaluation import Inputs
from covan_jax.verification.fused import Fusing, MultiplyAdd
from covan_jax.verification.outputs import Comparison, Departure
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Verification
from hlo.semantics.comparison import Question

CheckKernels = Callable[[Inputs, Verification, Question], None]


def explain(
    comparison: Comparison, original: Original, result: Verification, check_kernels: CheckKernels
) -> Sequence[MultiplyAdd]:
    """Add the findings of a comparison. Gives the multiply-adds that were found to be fused."""
    report_unknown(comparison.unknown, original, result)
    departure = comparison.departure
    if departure is None or result.verdict == "mismatch":
        return ()
    is_evaluated = departure.key in original.first.outputs
    if is_evaluated and not departure.is_shown_by(original.first):
        if blame_pass(departure, original, result):
            return ()
        if multiply_adds := _find_fused(departure, original):
            effect = f"{departure.output}, {departure.difference}"
            fused.report(multiply_adds[-1], effect, result, departure.is_mismatch)
            return multiply_adds
    known = len(result.findings)
    if departure.is_mismatch and departure.question:
        check_kernels(original.inputs, result, departure.question)
    if len(result.findings) == known:
        remark = "No pass or kernel that could be evaluated explains it."
        if not departure.is_mismatch and is_evaluated:
            remark = "Rounding could do that here, so the tolerance proves nothing."
        message = f"In {departure.output} of the executable, {departure.difference}. {remark}"
        result.add("runtime", message, is_mismatch=departure.is_mismatch)
    return ()


def report_unknown(outputs: Sequence[int], original: Original, result: Verification) -> None:
    if outputs:
        outcome = original.outcomes[original.stages.last]
        reason = outcome if isinstance(outcome, str) else original.obstacle(original.first)
        which = "Output" if len(outputs) == 1 else "Outputs"
        numbers = listed([str(k) for k in outputs])
        result.add("unevaluated", f"{which} {numbers} could not be compared: {reason}.")


def blame_pass(departure: Departure, original: Original, result: Verification) -> bool:
    """Add a finding for the first stage that shows it. False if not even the last does."""
    stages = original.stages

    def shows_it(number: int) -> bool | None:
        evaluation = stages.evaluate(number, original.inputs)
        return departure.is_shown_by(evaluation) if departure.key in evaluation.outputs else None

    if not shows_it(stages.last):
        return False
    number = stages.bisect(0, stages.last, shows_it)
    culprit = rewrites.blame(stages, original.inputs, number, departure.question)
    rewrites.report(number, culprit, departure.difference, result, departure.is_mismatch)
    return True


def _find_fused(departure: Departure, original: Original) -> list[MultiplyAdd]:
    stages = original.stages

    def reproduces(fusing: Fusing) -> bool:
        return departure.is_shown_by(stages.evaluate(stages.last, original.inputs, around=fusing))

    return fused.find(hlo.instructions_by_name(stages.module(stages.last)), reproduces)
