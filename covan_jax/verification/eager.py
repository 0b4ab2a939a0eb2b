"""JAX's own evaluation of the program, one equation at a time, against the first stage."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from covan_jax.capture import internals
from covan_jax.errors import CovanError
from covan_jax.taps.executables import Compilation, on_host
from covan_jax.taps.reading import arguments
from covan_jax.taps.replay import (
    Block,
    Emit,
    Replay,
    Replayed,
    ReplayPlan,
    Results,
    Statement,
    unfold,
)
from covan_jax.verification.evaluation import sample
from covan_jax.verification.outputs import Outputs
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Verification
from hlo.semantics.values import Array


class _ForgetfulReplay(Replay):
    """Lets go of each tensor after its last reader, by running each statement as its own block."""

    def __init__(self, plan: ReplayPlan, emit: Emit) -> None:
        super().__init__(plan, None, emit)
        self._steps: dict[Block, list[tuple[Block, set[Any]]]] = {}

    def block(self, block: Block, arguments: Results) -> Results:
        if block not in self._steps:
            self._steps[block] = _steps(block)
        values = dict(zip(block.jaxpr.constvars, map(Replayed, block.constants)))
        values.update(zip(block.jaxpr.invars, arguments))
        *steps, (end, _) = self._steps[block]
        for step, dead in steps:
            results = super().block(step, list(map(values.get, step.jaxpr.invars)))
            # A queued operation would keep its operands.
            jax.block_until_ready(results)  # type: ignore[no-untyped-call]
            values.update(zip(step.jaxpr.outvars, results))
            for variable in dead:
                values.pop(variable, None)
        return super().block(end, list(map(values.get, end.jaxpr.invars)))


def _steps(block: Block) -> list[tuple[Block, set[Any]]]:
    """A block for each statement, with the variables that it reads last, and one for the end."""

    def alone(reads: Sequence[Any], results: Sequence[Any], *statements: Statement) -> Block:
        variables = [atom for atom in reads if not internals.is_literal(atom)]
        jaxpr = SimpleNamespace(constvars=(), invars=variables, outvars=results)
        return Block(block.key, jaxpr, (), block.parent, list(statements))

    end = alone(block.jaxpr.outvars, block.jaxpr.outvars)
    steps, live = [(end, set[Any]())], set(end.jaxpr.invars)
    for statement in reversed(block.statements):
        step = alone(statement.equation.invars, statement.equation.outvars, statement)
        steps.append((step, set(step.jaxpr.invars) - live))
        live.update(step.jaxpr.invars)
    return steps[::-1]


def as_in_hlo(leaf: Any) -> Array:
    """The gradient of an integer has the type `float0`, which is lowered to booleans."""
    x = on_host(leaf)
    return np.zeros(x.shape, bool) if x.dtype == jax.dtypes.float0 else x


def check_jaxpr(
    compilation: Compilation, leaves: Sequence[Any], original: Original, result: Verification
) -> Outputs:
    """Gives eager JAX's outputs, or none if it cannot run the program."""
    tally, first = result.tally("outputs of the jaxpr"), original.first
    if result.record.tables.program.devices > 1:
        tally.skip("eager JAX goes through the same partitioner", len(first.output_types))
        return {}
    (program, _), plan = unfold(compilation.jaxpr), ReplayPlan(lambda *_: False)

    def run(emit: Emit) -> Results:
        return _ForgetfulReplay(plan, emit).block(program, arguments(program, plan, leaves))

    try:
        plan.want(program, program.jaxpr.outvars)
        outputs: dict[Hashable, Array] = {
            k: as_in_hlo(output.array) for k, output in enumerate(run(lambda *_: None))
        }
    except (CovanError, NotImplementedError, ValueError, jax.errors.JaxRuntimeError) as error:
        # Such as a kernel for a GPU that is not here.
        tally.skip(str(error).partition("\n")[0], len(first.output_types))
        return {}
    known = first.outputs
    if any(not isinstance(key, int) for key in known):
        # Eagerly, a library may choose another of several right results.
        known = original.stages.evaluate(0, replace(original.inputs, library=None)).outputs
    differences = [original.reference.difference(k, x) for k, x in outputs.items() if k in known]
    for difference in differences:
        tally.count(difference)
    reason = next(iter(first.obstacles), "it depends on a library call")
    tally.skip(reason, len(outputs) - len(differences))
    if difference := next(filter(None, differences), None):
        culprits: list[int] = []
        run(_finder(compilation, original, culprits))
        message = f"The first HLO stage disagrees with the jaxpr, run eagerly: {difference}."
        result.add("lowering", message, tuple(culprits), pass_name="stablehlo-export")
    return outputs


def _finder(compilation: Compilation, original: Original, culprits: list[int]) -> Emit:
    """Collects the first equation that differs, and those before it that the export removed."""
    runs: Counter[int] = Counter()
    tables, reference = compilation.record.tables, original.reference

    def removed_before(number: int) -> Iterator[int]:
        for maker in tables.equations[number].inputs:
            if tables.equations[maker].decided_by == "stablehlo-export":
                yield from removed_before(maker)
                yield maker

    def emit(statement: Statement, results: Results, _: tuple[int, ...]) -> None:
        if culprits or statement.kind != "leaf" or len(results) != 1:
            return
        for origin in compilation.holders.result_origins(statement.number, 0)[:1]:
            key = original.sample_key(tables.origins[origin].id, 0, runs[origin])
            runs[origin] += 1
            if key in reference.tensors and reference.difference(
                key, sample(as_in_hlo(results[0].array))
            ):
                culprits.extend([*removed_before(statement.number), statement.number])

    return emit
