"""`verify`: which checks run, and in what order."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hlo
from covan_jax.engine import Progress, follow
from covan_jax.errors import CovanError
from covan_jax.taps.holders import Holder, Holders
from covan_jax.verification import rewrites
from covan_jax.verification.evaluation import invented_inputs
from covan_jax.verification.links import FirstNonFinite, Links
from covan_jax.verification.reference import Difference
from covan_jax.verification.stages import Baseline, Stages
from covan_jax.verification.verdict import Verification
from hlo.semantics import Value


def verify(
    subject: Callable[..., Any] | str | os.PathLike[str],
    *args: Any,
    target: str | None = None,
    devices: int | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    module: str | int | None = None,
    every_stage: bool = False,
    progress: Progress | None = None,
) -> Verification:
    """Check that compiling `subject(*args)` kept its numbers, or find the first place that did not.

    `subject` may also be a folder that XLA dumped into. Its stages run on pseudo-random inputs.
    """
    if not callable(subject):
        if args or target or devices or compiler_options:
            raise CovanError(f"{subject} is compiled already: it takes no arguments and no target")
        return _verify_dump(subject, module, every_stage, progress)
    from covan_jax.verification.program import Program  # a dump needs no JAX

    with TemporaryDirectory(prefix="covan-") as folder:
        settings = {"target": target, "devices": devices, "compiler_options": compiler_options}
        program = Program(subject, args, Path(folder), progress, **settings)
        stages = Stages(hlo.open_dump(folder), program.record, progress)
        result = Verification(program.record, invented_inputs=False)
        baseline = Baseline(stages, program.inputs(stages.first), with_samples=True)
        stages.report("the jaxpr", 0)
        program.check_jaxpr(baseline, result)
        _check_stages([baseline], program.compilation.holders, every_stage, result)
        stages.report("the kernels")
        program.check_execution(baseline, result)
    return _finished(result, baseline)


def _verify_dump(
    folder: str | os.PathLike[str], module: str | int | None, every: bool, progress: Progress | None
) -> Verification:
    record = follow(folder, module, progress)
    dump = hlo.open_dump(folder, module)
    if len(dump.stages) < 2:
        raise CovanError(f"the dump of {dump} has one stage, and nothing to compare it with")
    stages, result = Stages(dump, record, progress), Verification(record, invented_inputs=True)
    baselines = [
        Baseline(stages, inputs, with_samples=not k)
        for k, inputs in enumerate(invented_inputs(stages.first))
    ]
    _check_stages(baselines, Holders(record), every, result)
    return _finished(result, baselines[0])


def _check_stages(
    baselines: Sequence[Baseline], holders: Holders, every: bool, result: Verification
) -> None:
    main, stages = baselines[0], baselines[0].stages
    links = Links(holders, main)
    refuted = _check_final(main, links, result)
    earliest: tuple[int, Baseline] | None = None
    for baseline in baselines:
        scan = every or (baseline is main and main.can_afford_all)
        candidates = stages.changed if scan else stages.suspects
        bad = baseline.first_differing([n for n in candidates if not earliest or n < earliest[0]])
        earliest = earliest if bad is None else (bad, baseline)
    if earliest:
        number, baseline = earliest
        culprit, difference = (
            rewrites.blame(stages, baseline.inputs, number),
            baseline.outcomes[number],
        )
        assert isinstance(difference, Difference)
        rewrites.report(number, culprit, difference, result)
    elif refuted:
        _explain_link(main, links, *refuted[0], result)
    tally = result.tally("stages")
    for number in stages.changed:
        outcomes = [it.outcomes[number] for it in baselines if number in it.outcomes]
        if not outcomes:
            after = earliest and number > earliest[0]
            tally.skip("it follows the mismatch" if after else "passed over; see --every-stage")
        elif all(isinstance(outcome, str) for outcome in outcomes):
            tally.skip(str(outcomes[0]))
        else:
            tally.count(any(isinstance(outcome, Difference) for outcome in outcomes))


def _check_final(
    baseline: Baseline, links: Links, result: Verification
) -> list[tuple[Holder, Difference]]:
    stages, non_finite = baseline.stages, FirstNonFinite(result.record)

    def see(name: str, it: hlo.Instruction, operands: Sequence[Value], x: Value, run: int) -> None:
        links.see(name, x, run)
        if not baseline.inputs.invented:
            non_finite.see(name, it, operands, x)

    final = baseline.evaluate(stages.last, see)
    if stages.changed:  # the last stage has the text of the last that changed
        baseline.outcomes[stages.changed[-1]] = baseline.outcomes[stages.last]
    non_finite.report(final, result)
    return links.judge(final, result.tally("same_value links"))


def _explain_link(
    baseline: Baseline, links: Links, holder: Holder, difference: Difference, result: Verification
) -> None:
    """A value changed and the outputs do not show it. The passes that rewrote it are asked."""
    stages, tables = baseline.stages, result.record.tables
    events = map(tables.events.__getitem__, tables.instructions[holder.instruction].history)
    for number in sorted({it.stage for it in events if it.kind in ("folded", "rewritten")}):
        culprit = rewrites.blame(stages, baseline.inputs, number)
        if culprit.difference and any(holder.link.origin in it.origins for it in culprit.events):
            rewrites.report(number, culprit, difference, result)
            return
    links.report(holder, difference, result)


def _finished(result: Verification, baseline: Baseline) -> Verification:
    tallies = result.tallies.values()
    if not any(tally.agreed or tally.differed for tally in tallies):
        reasons = [reason for tally in tallies for reason in tally.unevaluated]
        raise CovanError(f"nothing could be evaluated: {next(iter(reasons), 'there is no output')}")
    result.resolution = baseline.reference.resolution(baseline.first.outputs)
    return result
