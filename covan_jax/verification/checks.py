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
from covan_jax.verification.stages import Original, Stages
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
    """Check that a compilation kept a program's numbers, or find the first place that did not.

    Args:
        subject: A function, jitted or not, which is run at least twice. Or a folder that XLA dumped
            into, whose stages are evaluated on pseudo-random inputs.
        *args: The function's arguments, as arrays.
        target: A GPU to compile for, such as "h100". Its kernels are then not run.
        devices: How many of them.
        compiler_options: For XLA.
        module: The name or number of one compilation, if the folder has several.
        every_stage: Evaluate every stage that changed, however large the program.
        progress: Is told the stage that is being evaluated, how many there are, and what is done.

    Returns:
        The verdict, the findings, and counts of what was and was not compared.

    Raises:
        CovanError: The program cannot be compiled or run, or nothing could be evaluated.

    Example:
        >>> covan.verify(step, x).verdict
        'same'
    """
    if not callable(subject):
        if args or target or devices or compiler_options:
            raise CovanError(f"{subject} is compiled already: it takes no arguments and no target")
        return _verify_dump(subject, module, every_stage, progress)
    from covan_jax.verification.program import RunnableProgram  # a dump needs no JAX

    with TemporaryDirectory(prefix="covan-") as folder:
        settings = {"target": target, "devices": devices, "compiler_options": compiler_options}
        program = RunnableProgram(subject, args, Path(folder), progress, **settings)
        stages = Stages(hlo.open_dump(folder), program.record, progress)
        result = Verification(program.record, invented_inputs=False)
        original = Original(stages, program.inputs(stages.first), with_samples=True)
        stages.report("the jaxpr", 0)
        program.check_jaxpr(original, result)
        _check_stages([original], program.compilation.holders, every_stage, result)
        stages.report("the kernels")
        program.check_execution(original, result)
    return _finished(result, original)


def _verify_dump(
    folder: str | os.PathLike[str], module: str | int | None, every: bool, progress: Progress | None
) -> Verification:
    record = follow(folder, module, progress)
    dump = hlo.open_dump(folder, module)
    if len(dump.stages) < 2:
        raise CovanError(f"the dump of {dump} has one stage, and nothing to compare it with")
    stages, result = Stages(dump, record, progress), Verification(record, invented_inputs=True)
    originals = [
        Original(stages, inputs, with_samples=not k)
        for k, inputs in enumerate(invented_inputs(stages.first))
    ]
    _check_stages(originals, Holders(record), every, result)
    return _finished(result, originals[0])


def _check_stages(
    originals: Sequence[Original], holders: Holders, every: bool, result: Verification
) -> None:
    main, stages = originals[0], originals[0].stages
    links = Links(holders, main)
    refuted = _check_final(main, links, result)
    earliest: tuple[int, Original] | None = None
    for original in originals:
        scan = every or (original is main and main.can_afford_all)
        candidates = stages.changed if scan else stages.suspects
        bad = original.first_differing([n for n in candidates if not earliest or n < earliest[0]])
        earliest = earliest if bad is None else (bad, original)
    if earliest:
        number, original = earliest
        culprit, difference = (
            rewrites.blame(stages, original.inputs, number),
            original.outcomes[number],
        )
        assert isinstance(difference, Difference)
        rewrites.report(number, culprit, difference, result)
    elif refuted:
        _explain_link(main, links, *refuted[0], result)
    tally = result.tally("stages")
    for number in stages.changed:
        outcomes = [
            original.outcomes[number] for original in originals if number in original.outcomes
        ]
        if not outcomes:
            after = earliest and number > earliest[0]
            tally.skip("it follows the mismatch" if after else "passed over; see --every-stage")
        elif all(isinstance(outcome, str) for outcome in outcomes):
            tally.skip(str(outcomes[0]))
        else:
            tally.count(any(isinstance(outcome, Difference) for outcome in outcomes))


def _check_final(
    original: Original, links: Links, result: Verification
) -> list[tuple[Holder, Difference]]:
    stages, non_finite = original.stages, FirstNonFinite(result.record)

    def see(
        name: str, instruction: hlo.Instruction, operands: Sequence[Value], x: Value, run: int
    ) -> None:
        links.see(name, x, run)
        if not original.inputs.invented:
            non_finite.see(name, instruction, operands, x)

    final = original.evaluate(stages.last, see)
    if stages.changed:  # the last stage has the text of the last that changed
        original.outcomes[stages.changed[-1]] = original.outcomes[stages.last]
    non_finite.report(final, result)
    return links.judge(final, result.tally("same_value links"))


def _explain_link(
    original: Original, links: Links, holder: Holder, difference: Difference, result: Verification
) -> None:
    """A value changed and the outputs do not show it. The passes that rewrote it are asked."""
    stages, tables = original.stages, result.record.tables
    events = map(tables.events.__getitem__, tables.instructions[holder.instruction].history)
    for number in sorted(
        {event.stage for event in events if event.kind in ("folded", "rewritten")}
    ):
        culprit = rewrites.blame(stages, original.inputs, number)
        if culprit.difference and any(
            holder.link.origin in event.origins for event in culprit.events
        ):
            rewrites.report(number, culprit, difference, result)
            return
    links.report(holder, difference, result)


def _finished(result: Verification, original: Original) -> Verification:
    tallies = result.tallies.values()
    if not any(tally.agreed or tally.differed for tally in tallies):
        reasons = [reason for tally in tallies for reason in tally.unevaluated]
        raise CovanError(f"nothing could be evaluated: {next(iter(reasons), 'there is no output')}")
    result.resolution = original.reference.resolution(original.first.outputs)
    return result
