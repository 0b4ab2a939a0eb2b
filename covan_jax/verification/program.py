"""The checks that need the program itself: its jaxpr, its kernels and its real outputs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from covan_jax.capture import internals
from covan_jax.capture.calls import dynamic_arguments
from covan_jax.engine import Progress
from covan_jax.errors import CovanError
from covan_jax.taps.executables import Compilation, has_hook, on_host
from covan_jax.taps.reading import arguments
from covan_jax.taps.replay import Replay, ReplayPlan, Results, Statement, unfold
from covan_jax.verification.evaluation import Inputs, sample
from covan_jax.verification.kernels import check_kernels
from covan_jax.verification.reference import Difference
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Tally, Verification
from hlo import Module


class RunnableProgram:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        folder: Path,
        progress: Progress | None,
        **settings: Any,
    ) -> None:
        self.compilation = Compilation(fn, args, {}, folder, progress, **settings)
        self.record = self.compilation.record
        self.leaves = jax.tree.leaves(dynamic_arguments(fn, args))
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves):
            raise CovanError("verify runs the program, so its arguments must be arrays, not shapes")
        if internals.takes_references(self.compilation.compiled):
            raise CovanError(
                "verify runs the program more than once, so it cannot take mutable arrays: "
                "make them inside the function"
            )

    def inputs(self, first: Module) -> Inputs:
        kept = iter(internals.kept_arguments(self.compilation.compiled, self.leaves))
        arrays = [
            on_host(
                False if instruction.shape.dtype == "token" else jax.numpy.asarray(next(kept))
            ).copy()
            for instruction in first.entry.parameters
        ]
        return Inputs(arrays, runs_on=jax.devices()[0].platform.replace("gpu", "cuda"))

    def check_jaxpr(self, original: Original, result: Verification) -> None:
        """JAX's own evaluation, one equation at a time, against the first stage."""
        tally, (program, _) = result.tally("outputs of the jaxpr"), unfold(self.compilation.jaxpr)
        plan = ReplayPlan(lambda *_: False)
        try:
            plan.want(program, program.jaxpr.outvars)
        except CovanError as error:
            tally.skip(str(error), original.first.output_count)
            return
        given = arguments(program, plan, self.leaves)
        outputs = Replay(plan, None, lambda *_: None).block(program, given)
        if difference := _compare(original, [output.array for output in outputs], tally):
            culprits: list[int] = []
            Replay(plan, None, self._finder(original, culprits)).block(program, given)
            message = f"The first HLO stage disagrees with the jaxpr, run eagerly: {difference}."
            result.add("lowering", message, tuple(culprits), pass_name="stablehlo-export")

    def _finder(self, original: Original, culprits: list[int]) -> Callable[..., None]:
        """Collects the first equation that differs, and those before it that the export removed."""
        runs: Counter[int] = Counter()
        tables, reference = self.record.tables, original.reference

        def removed_before(number: int) -> Iterator[int]:
            for maker in tables.equations[number].inputs:
                if tables.equations[maker].decided_by == "stablehlo-export":
                    yield from removed_before(maker)
                    yield maker

        def emit(statement: Statement, results: Results, _: tuple[int, ...]) -> None:
            if culprits or statement.kind != "leaf" or len(results) != 1:
                return
            for origin in self.compilation.holders.result_origins(statement.number, 0)[:1]:
                key = tables.origins[origin].id, runs[origin]
                runs[origin] += 1
                if key in reference.tensors and reference.difference(
                    key, sample(on_host(results[0].array))
                ):
                    culprits.extend([*removed_before(statement.number), statement.number])

        return emit

    def check_execution(self, original: Original, result: Verification) -> None:
        compilation, program = self.compilation, self.record.tables.program
        kernels, outputs = result.tally("kernels"), result.tally("outputs of the executable")
        if program.target:
            kernels.skip(f"no {program.target} is here to run it", len(self.record.kernels))
            outputs.skip(f"no {program.target} is here to run it", original.first.output_count)
            return
        if not has_hook():
            kernels.skip("reading kernels needs jax 0.10.2 or later", len(self.record.kernels))
        elif not compilation.takes_probes:
            kernels.skip("the program is split over devices", len(self.record.kernels))
        else:
            check_kernels(compilation, self.leaves, original.inputs, result)
        real = jax.tree.leaves(compilation.call(self.leaves))
        if (difference := _compare(original, real, outputs)) and result.verdict == "same":
            message = (
                f"The executable disagrees with the first HLO stage: {difference}. "
                "No pass or kernel that could be evaluated explains it."
            )
            result.add("runtime", message)


def _compare(original: Original, outputs: Sequence[Any], tally: Tally) -> Difference | None:
    first, differences = original.first, []
    tally.skip(original.obstacle(first), first.output_count - len(first.outputs))
    for k, output in enumerate(outputs):
        if k in first.outputs:
            differences.append(original.reference.difference(k, on_host(output)))
            tally.count(differences[-1])
    return next(filter(None, differences), None)
