"""Compares each real kernel with its own HLO, on the operands that it really had."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from covan_jax import log
from covan_jax.record.instructions import without_workspace
from covan_jax.taps.executables import Compilation, Log, Probed
from covan_jax.taps.probes import Probe, is_one_kernel
from covan_jax.verification.evaluation import Inputs, is_uninitialised
from covan_jax.verification.reference import Difference, Observation, Observed, Reference
from covan_jax.verification.verdict import Verification
from hlo import Instruction, Shape, leaves
from hlo.semantics import Bound, Unsupported
from hlo.semantics.values import hold

KEPT_EXECUTIONS = 4  # of a kernel in a loop: the first three and the last
BYTES_PER_RUN = 1 << 30  # of taps. A larger program runs several times.


class _ProbedKernel(NamedTuple):
    number: int
    instruction: Instruction
    probes: dict[tuple[str, int], Probe]  # of its operands and its results


def check_kernels(
    compilation: Compilation, arguments: Sequence[Any], inputs: Inputs, result: Verification
) -> None:
    tally, instructions = result.tally("kernels"), compilation.record.tables.instructions
    for batch in _batches(compilation, list(_kernels(compilation, result))):
        probes = dict.fromkeys(probe for kernel in batch for probe in kernel.probes.values())
        log.info("running %d kernels with %d taps", len(batch), len(probes))
        _, logs = Probed(compilation, list(probes))(arguments)
        for kernel in batch:
            probe = next(iter(kernel.probes.values()))
            runs = range(min(logs[probe].count, probe.capacity))
            try:
                differences = (_difference(compilation, kernel, logs, run, inputs) for run in runs)
                difference = next(filter(None, differences), None)
            except Unsupported as error:
                tally.skip(str(error))
                continue
            if runs:
                tally.count(difference)
            else:
                tally.skip("it did not run on these inputs")
            if difference:
                instruction = instructions[kernel.number]
                message = (
                    f"The code of the kernel {instruction.id} disagrees with its own HLO: "
                    f"{difference}."
                )
                result.add("kernel", message, instruction.equations, instruction=kernel.number)


def _kernels(compilation: Compilation, result: Verification) -> Iterator[_ProbedKernel]:
    outline, record = compilation.outline, compilation.record
    calls = (
        n
        for n, instruction in enumerate(record.tables.instructions)
        if instruction.opcode == "call"
    )
    for number in sorted([*record.kernels, *calls]):
        row = record.tables.instructions[number]
        instruction = outline.instructions[record.name_of(number)]
        if any(map(is_one_kernel, outline.enclosing(instruction.name))) or is_uninitialised(
            instruction
        ):
            continue
        if instruction.opcode == "call" and not is_one_kernel(instruction):
            continue
        capacity = min(row.executions or KEPT_EXECUTIONS, KEPT_EXECUTIONS)
        probes = {
            (name, leaf): Probe(name, leaf, capacity)
            for name in (*instruction.operands, instruction.name)
            for leaf, shape in enumerate(outline.instructions[name].shape.leaves())
            if shape.size
        }
        if probes and all(outline.can_probe(*place) for place in probes):
            yield _ProbedKernel(number, instruction, probes)
        else:
            result.tally("kernels").skip("it is in a loop's test, or cannot be tapped")


def _batches(
    compilation: Compilation, kernels: list[_ProbedKernel]
) -> Iterator[list[_ProbedKernel]]:
    batch: list[_ProbedKernel] = []
    sizes: dict[Probe, int] = {}
    total = 0
    for kernel in kernels:
        own = {p: compilation.outline.outputs(p)[-1].bytes for p in kernel.probes.values()}
        total += sum(size for probe, size in own.items() if probe not in sizes)
        if batch and total > BYTES_PER_RUN:
            yield batch
            batch, sizes, total = [], {}, sum(own.values())
        batch.append(kernel)
        sizes |= own
    if batch:
        yield batch


def _difference(
    compilation: Compilation,
    kernel: _ProbedKernel,
    logs: dict[Probe, Log],
    run: int,
    inputs: Inputs,
) -> Difference | None:
    instruction, outline = kernel.instruction, compilation.outline

    def real(name: str, shape: Shape, numbers: Iterator[int]) -> Any:
        if shape.is_tuple:
            return tuple(real(name, element, numbers) for element in shape.elements)
        probe = kernel.probes.get((name, next(numbers)))
        return hold(logs[probe].values[run] if probe else np.zeros(shape.dims), shape.dtype)

    shapes = [
        outline.instructions[name].shape for name in (*instruction.operands, instruction.name)
    ]
    *operands, results = (
        real(name, shape, iter(range(len(shape.leaves()))))
        for name, shape in zip((*instruction.operands, instruction.name), shapes)
    )

    def evaluate(trial: int | None) -> Observed:
        value = Bound(instruction, shapes[:-1], outline.module, inputs.rounding(trial)).compute(
            operands
        )
        pairs = enumerate(zip(leaves(value), instruction.shape.leaves()))
        return {k: Observation(x, shape.dtype) for k, (x, shape) in pairs}

    reference = Reference(evaluate)
    arrays = list(leaves(results))[: len(without_workspace(instruction.opcode, instruction.shape))]
    return next(filter(None, (reference.difference(k, x) for k, x in enumerate(arrays))), None)
