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
from hlo.semantics.devices import Lockstep
from hlo.semantics.interpreter import Compute, Interceptor
from hlo.semantics.rounding import compact_dtype
from hlo.semantics.values import Array

KEPT_EXECUTIONS = 4  # of a kernel in a loop: the first three and the last
BYTES_PER_RUN = 1 << 30  # of taps. A larger program runs several times.

_Logs = dict[Probe, list[Log]]  # by device


class _Tapped(NamedTuple):
    """A kernel, with probes of its operands and its results."""

    instruction: Instruction
    shapes: dict[str, Shape]
    probes: dict[tuple[str, int], Probe]

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.shapes[name] for name in self.instruction.operands]

    def executions(self, logs: _Logs) -> list[int]:
        """By device."""
        return [log.count for log in logs[next(iter(self.probes.values()))]]

    def kept(self, logs: _Logs) -> list[int]:
        capacity = next(iter(self.probes.values())).capacity
        return [min(count, capacity) for count in self.executions(logs)]

    def arrays(self, name: str, logs: _Logs, device: int, run: int) -> Iterator[Array]:
        for leaf, shape in enumerate(self.shapes[name].leaves()):
            probe = self.probes.get((name, leaf))
            x = logs[probe][device].values[run] if probe else np.zeros(shape.dims)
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
) -> tuple[Any, _Logs]:
    probes = dict.fromkeys(probe for kernel in kernels for probe in kernel.probes.values())
    log.info("running %d kernels with %d taps", len(kernels), len(probes))
    return Probed(compilation, list(probes)).on_devices(arguments)


def _bytes(outline: Outline, kernel: _Tapped) -> dict[Probe, int]:
    return {p: outline.devices * outline.outputs(p)[-1].bytes for p in kernel.probes.values()}


def real_calls(compilation: Compilation, arguments: Sequence[Any]) -> tuple[Any, list[RealCall]]:
    """The outputs of one run, and every execution of its custom calls that can be tapped."""
    outline = compilation.outline
    calls = (i for i in outline.instructions.values() if i.opcode == "custom-call")
    kernels = list(filter(None, (_tapped(outline, call, 1) for call in calls if call.shape.size)))
    if not kernels:
        return None, []
    outputs, logs = _run(compilation, kernels, arguments)
    if any(max(kernel.executions(logs)) > 1 for kernel in kernels):  # now their number is known
        again = (_tapped(outline, k.instruction, max(1, *k.executions(logs))) for k in kernels)
        kernels = [k for k in again if k and sum(_bytes(outline, k).values()) <= BYTES_PER_RUN]
        outputs, logs = _run(compilation, kernels, arguments)
    return outputs, [
        RealCall(
            signature(kernel.instruction, kernel.operand_shapes),
            [
                x
                for name in kernel.instruction.operands
                for x in kernel.arrays(name, logs, device, k)
            ],
            list(kernel.arrays(kernel.instruction.name, logs, device, k)),
        )
        for kernel in kernels
        for device, kept in enumerate(kernel.kept(logs))
        for k in range(kept)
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
        logs = _run(compilation, [kernels[number] for number in batch], arguments)[1]
        steps += sum(sum(kernels[number].executions(logs)) for number in batch)
        capacity.check_steps(steps)
        for number in batch:
            kernel = kernels[number]
            kept = max(kernel.kept(logs))
            runs = (_Run(compilation.outline, kernel, logs, k, inputs) for k in range(kept))
            try:
                wrong = next((run for run in runs if run.differs(question)), None)
            except Unsupported as error:
                tally.skip(str(error))
                continue
            if kept:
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
    """One real execution of a kernel, on the devices that had it.

    Once it `differs`, `_wrong` says which device's result does, and how.
    """

    def __init__(
        self, outline: Outline, kernel: _Tapped, logs: _Logs, run: int, inputs: Inputs
    ) -> None:
        self._module, self._kernel, self._inputs = outline.module, kernel, inputs
        instruction, self._devices = kernel.instruction, outline.devices
        count = len(without_workspace(instruction.opcode, instruction.shape))
        self._operands: dict[int, list[Value]] = {}
        self._results: dict[tuple[int, int], Array] = {}  # by device and leaf
        for device in (device for device, kept in enumerate(kernel.kept(logs)) if run < kept):
            self._operands[device] = [
                hlo.shaped_like(kernel.shapes[name], kernel.arrays(name, logs, device, run))
                for name in instruction.operands
            ]
            results = zip(range(count), kernel.arrays(instruction.name, logs, device, run))
            self._results |= {(device, leaf): x for leaf, x in results}
        self._wrong: tuple[tuple[int, int], Difference]

    def _bound(self, step: Interceptor | None = None) -> Bound:
        return Bound(self._kernel.instruction, self._kernel.operand_shapes, self._module, step)

    def _evaluate(self, step: Interceptor) -> Observed:
        instruction, attributes = self._kernel.instruction, self._module.attributes
        replicas = int(attributes.get("replica_count", 1))
        lockstep = Lockstep(self._devices // replicas, replicas, attributes)
        with np.errstate(all="ignore"):
            values = lockstep.compute(self._bound(step), (), self._operands, None)
        return {
            (device, leaf): Observation(x, shape.dtype)
            for device, value in values.items()
            for leaf, (x, shape) in enumerate(zip(leaves(value), instruction.shape.leaves()))
        }

    def differs(self, question: Question | None) -> bool:
        reference = Reference(lambda trial: self._evaluate(self._inputs.rounding(trial)))
        for key, x in self._results.items():
            if difference := reference.difference(key, x, question=question):
                self._wrong = key, difference
                return True
        return False

    def report(self, number: int, result: Verification, is_rounding: bool) -> None:
        (key, difference), rounding = self._wrong, self._inputs.rounding(None)

        def reproduces(fusing: fused.Fusing) -> bool:
            def step(bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
                return fusing(bound, operands, lambda xs: rounding(bound, xs, compute))

            return difference.is_shown_by(self._evaluate(step)[key])

        inside = self._bound().computations.values()
        instructions = {i.name: i for computation in inside for i in computation.instructions}
        if multiply_adds := fused.find(instructions, reproduces):
            fused.report(multiply_adds[-1], f"its result, {difference}", result)
            return
        row = result.record.tables.instructions[number]
        how = "rounds otherwise than" if is_rounding else "disagrees with"
        where = f" on device {key[0]}" if self._devices > 1 else ""
        message = f"The code of the kernel {row.id} {how} its own HLO{where}: {difference}."
        result.add("kernel", message, row.equations, instruction=number)
