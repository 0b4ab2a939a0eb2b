"""Reads what real kernels took and gave, and compares each with its own HLO on those operands."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax import log
from covan_jax.record.instructions import without_workspace
from covan_jax.taps.executables import Compilation, Log, Probed
from covan_jax.taps.probes import Outline, Probe, is_one_kernel
from covan_jax.verification import capacity, fused
from covan_jax.verification.evaluation import Inputs, is_uninitialised
from covan_jax.verification.library import RealCall, signature
from covan_jax.verification.verdict import Tally, Verification
from hlo import Instruction, Shape, leaves
from hlo.semantics import Bound, Unsupported, Value
from hlo.semantics.comparison import Difference, Observation, Observed, Question, Reference
from hlo.semantics.interpreter import Compute, Interceptor
from hlo.semantics.rounding import compact_dtype
from hlo.semantics.values import Array

KEPT_EXECUTIONS = 4  # of a kernel in a loop: the first three and the last
BYTES_PER_RUN = 1 << 30  # of taps. A larger program runs several times.


class _Tapped(NamedTuple):
    """A kernel, with probes of its operands and its results."""

    instruction: Instruction
    shapes: dict[str, Shape]
    probes: dict[tuple[str, int], Probe]

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.shapes[name] for name in self.instruction.operands]

    def executions(self, logs: dict[Probe, Log]) -> int:
        return logs[next(iter(self.probes.values()))].count

    def runs(self, logs: dict[Probe, Log]) -> range:
        """Those that were kept."""
        return range(min(self.executions(logs), next(iter(self.probes.values())).capacity))

    def arrays(self, name: str, logs: dict[Probe, Log], run: int) -> Iterator[Array]:
        for leaf, shape in enumerate(self.shapes[name].leaves()):
            probe = self.probes.get((name, leaf))
            x = logs[probe].values[run] if probe else np.zeros(shape.dims)
            yield np.asarray(x, compact_dtype(shape.dtype))


def _tapped(outline: Outline, instruction: Instruction, kept: int) -> _Tapped | None:
    names = (*instruction.operands, instruction.name)
    shapes = {name: outline.instructions[name].shape for name in names}
    probes = {
        (name, leaf): Probe(name, leaf, kept)
        for name in names
        for leaf, shape in enumerate(shapes[name].leaves())
        if shape.size
    }
    if probes and all(outline.can_probe(*place) for place in probes):
        return _Tapped(instruction, shapes, probes)
    return None


def _run(
    compilation: Compilation, kernels: Sequence[_Tapped], arguments: Sequence[Any]
) -> tuple[Any, dict[Probe, Log]]:
    probes = dict.fromkeys(probe for kernel in kernels for probe in kernel.probes.values())
    log.info("running %d kernels with %d taps", len(kernels), len(probes))
    return Probed(compilation, list(probes))(arguments)


def _bytes(outline: Outline, kernel: _Tapped) -> dict[Probe, int]:
    return {probe: outline.outputs(probe)[-1].bytes for probe in kernel.probes.values()}


def real_calls(compilation: Compilation, arguments: Sequence[Any]) -> tuple[Any, list[RealCall]]:
    """The outputs of one run, and every execution of its custom calls that can be tapped."""
    outline = compilation.outline
    calls = (i for i in outline.instructions.values() if i.opcode == "custom-call")
    kernels = list(filter(None, (_tapped(outline, call, 1) for call in calls if call.shape.size)))
    if not kernels:
        return None, []
    outputs, logs = _run(compilation, kernels, arguments)
    if any(kernel.executions(logs) > 1 for kernel in kernels):  # now their number is known
        again = (_tapped(outline, k.instruction, max(k.executions(logs), 1)) for k in kernels)
        kernels = [k for k in again if k and sum(_bytes(outline, k).values()) <= BYTES_PER_RUN]
        outputs, logs = _run(compilation, kernels, arguments)
    return outputs, [
        RealCall(
            signature(kernel.instruction, kernel.operand_shapes),
            [x for name in kernel.instruction.operands for x in kernel.arrays(name, logs, run)],
            list(kernel.arrays(kernel.instruction.name, logs, run)),
        )
        for kernel in kernels
        for run in kernel.runs(logs)
    ]


def check_kernels(
    compilation: Compilation,
    arguments: Sequence[Any],
    inputs: Inputs,
    result: Verification,
    question: Question | None = None,
) -> None:
    """With a `question`, only the first kernel that fails it is reported, and none is counted."""
    tally, steps = Tally() if question else result.tally("kernels"), 0
    kernels = dict(_kernels(compilation, tally))
    for batch in _batches(compilation.outline, kernels):
        _, logs = _run(compilation, [kernels[number] for number in batch], arguments)
        steps += sum(kernels[number].executions(logs) for number in batch)
        capacity.check_steps(steps)
        for number in batch:
            kernel = kernels[number]
            runs = (_Run(compilation.outline, kernel, logs, k, inputs) for k in kernel.runs(logs))
            try:
                wrong = next((run for run in runs if run.differs(question)), None)
            except Unsupported as error:
                tally.skip(str(error))
                continue
            if kernel.runs(logs):
                tally.count(wrong)
            else:
                tally.skip("it did not run on these inputs")
            if wrong:
                wrong.report(number, result, is_rounding=question is not None)
                if question:
                    return


def _kernels(compilation: Compilation, tally: Tally) -> Iterator[tuple[int, _Tapped]]:
    outline, record = compilation.outline, compilation.record
    calls = (n for n, row in enumerate(record.tables.instructions) if row.opcode == "call")
    for number in sorted([*record.kernels, *calls]):
        instruction = outline.instructions[record.name_of(number)]
        is_inside_one = any(map(is_one_kernel, outline.enclosing(instruction.name)))
        if is_inside_one or is_uninitialised(instruction):
            continue
        if instruction.opcode == "call" and not is_one_kernel(instruction):
            continue
        executions = record.tables.instructions[number].executions or KEPT_EXECUTIONS
        if kernel := _tapped(outline, instruction, min(executions, KEPT_EXECUTIONS)):
            yield number, kernel
        else:
            tally.skip("it is in a loop's test, or cannot be tapped")


def _batches(outline: Outline, kernels: dict[int, _Tapped]) -> Iterator[list[int]]:
    batch: list[int] = []
    sizes: dict[Probe, int] = {}
    total = 0
    for number, kernel in kernels.items():
        own = _bytes(outline, kernel)
        total += sum(size for probe, size in own.items() if probe not in sizes)
        if batch and total > BYTES_PER_RUN:
            yield batch
            batch, sizes, total = [], {}, sum(own.values())
        batch.append(number)
        sizes |= own
    if batch:
        yield batch


class _Run:
    """One real execution of a kernel. Once it `differs`, `_wrong` has the result and how."""

    def __init__(
        self, outline: Outline, kernel: _Tapped, logs: dict[Probe, Log], run: int, inputs: Inputs
    ) -> None:
        self._module, self._kernel, self._inputs = outline.module, kernel, inputs
        instruction = kernel.instruction
        self._operands = [
            hlo.shaped_like(kernel.shapes[name], kernel.arrays(name, logs, run))
            for name in instruction.operands
        ]
        count = len(without_workspace(instruction.opcode, instruction.shape))
        self._results = list(kernel.arrays(instruction.name, logs, run))[:count]
        self._wrong: tuple[int, Difference]

    def _bound(self, step: Interceptor | None = None) -> Bound:
        return Bound(self._kernel.instruction, self._kernel.operand_shapes, self._module, step)

    def _evaluate(self, step: Interceptor) -> Observed:
        shapes = self._kernel.instruction.shape.leaves()
        pairs = enumerate(zip(leaves(self._bound(step).compute(self._operands)), shapes))
        return {k: Observation(x, shape.dtype) for k, (x, shape) in pairs}

    def differs(self, question: Question | None) -> bool:
        reference = Reference(lambda trial: self._evaluate(self._inputs.rounding(trial)))
        for k, x in enumerate(self._results):
            if difference := reference.difference(k, x, question=question):
                self._wrong = k, difference
                return True
        return False

    def report(self, number: int, result: Verification, is_rounding: bool) -> None:
        (k, difference), rounding = self._wrong, self._inputs.rounding(None)

        def reproduces(fusing: fused.Fusing) -> bool:
            def step(bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
                return fusing(bound, operands, lambda xs: rounding(bound, xs, compute))

            return difference.is_shown_by(self._evaluate(step)[k])

        inside = self._bound().computations.values()
        instructions = {i.name: i for computation in inside for i in computation.instructions}
        if multiply_adds := fused.find(instructions, reproduces):
            fused.report(multiply_adds[-1], f"its result, {difference}", result)
            return
        row = result.record.tables.instructions[number]
        how = "rounds otherwise than" if is_rounding else "disagrees with"
        message = f"The code of the kernel {row.id} {how} its own HLO: {difference}."
        result.add("kernel", message, row.equations, instruction=number)
