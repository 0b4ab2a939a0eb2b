"""A profile from the model alone, for a GPU that is not here."""

import numpy as np

from covan_jax import log
from covan_jax.capture import TARGETS
from covan_jax.errors import CovanError
from covan_jax.profiling.movement import movements
from covan_jax.profiling.timing import costs
from covan_jax.profiling.timing.result import Kernel, Profile, Timeline
from covan_jax.profiling.timing.splitting import Splitter
from covan_jax.profiling.traces.events import Trace, TracedOp
from covan_jax.record.record import Record

# Peak rates per second: dense TF32 operations, and bytes over NVLink in one direction.
_MATRIX_AND_LINK = {"a100": (156e12, 300e9), "h100": (495e12, 450e9), "b200": (1100e12, 900e9)}
_LAUNCH_SECONDS = 2e-6


def estimate(record: Record) -> Profile:
    """A profile of one step on a GPU that is not here: each kernel at its roofline, in turn.

    Args:
        record: A program that was compiled with a target, such as "h100".

    Returns:
        The profile of one device. Its `estimate_for` is the target.

    Raises:
        CovanError: The record has no target.

    Example:
        >>> estimate(covan.trace(step, x, target="h100")).estimate_for  # doctest: +SKIP
        'h100'
    """
    program = record.tables.program
    if program.target not in _MATRIX_AND_LINK:
        raise CovanError(f"{program.name} was not compiled with a target, such as h100")
    gpu, (matrix, link) = TARGETS[program.target], _MATRIX_AND_LINK[program.target]
    operations = gpu.multiprocessors * gpu.fp32_units * gpu.boost_ghz * 1e9
    machine = costs.Machine(operations, matrix, gpu.gigabytes_per_second * 1e9)
    log.info("estimating %d kernels for %s", len(record.kernels), program.target)
    splitter = Splitter(record, machine)
    kernels, trace, now = {}, Trace(), 0
    for number in record.kernels:
        instruction = record.tables.instructions[number]
        cost = costs.total(list(splitter.costs.of_kernel(number).values()))
        bound = max(cost.roofline(machine), record.bytes_sent.get(number, 0) / link)
        runs = record.runs(number)
        seconds = runs * (_LAUNCH_SECONDS + bound)
        shares = splitter.split([number])
        kernels[number] = Kernel(
            program.name, instruction.id, (number,), seconds, seconds, runs, shares
        )
        start, now = now, min(now + round(seconds * 1e12), 2**62)
        operation = trace.operation(TracedOp(None, instruction.id))
        trace.add(operation, trace.track(program.target, "estimate"), start, now)
    warnings = []
    if any(record.tables.instructions[number].executions is None for number in kernels):
        warnings.append("A loop of unknown length is counted as one iteration.")
    seconds_of = {number: kernel.seconds for number, kernel in kernels.items()}
    return Profile(
        list(kernels.values()),
        {program.target: sum(seconds_of.values())},
        {program.name: 1},
        [movement.timed(seconds_of) for movement in movements(record)],
        [f"Each kernel takes 2 µs and its operations or its bytes at the {gpu.name}'s peak rate."],
        warnings,
        Timeline(list(trace.tracks), trace.events(), np.arange(len(kernels))),
        program.target,
    )
