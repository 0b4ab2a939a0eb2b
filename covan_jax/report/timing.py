"""Where the time goes: by a profile, or without one by the model of operations and bytes."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from covan_jax.errors import CovanError
from covan_jax.profiling import Profile
from covan_jax.profiling.exports.samples import samples_of
from covan_jax.profiling.movement import Movement, movements
from covan_jax.profiling.timing import costs
from covan_jax.profiling.timing.programs import module_name
from covan_jax.profiling.timing.result import Kernel
from covan_jax.profiling.timing.splitting import Splitter
from covan_jax.record.record import Line, Record


def timing_data(record: Record, profile: Profile | None) -> dict[str, Any]:
    """Times are of one call on one device. Those of the model mean something as shares only."""
    if profile is None:
        return _charged(_modelled(record), 1, movements(record)) | {"basis": "model", "notes": []}
    name, kernels = _own_kernels(record, profile)
    calls = profile.steps[name] * len(profile.devices)
    moved = [movement for movement in profile.movements if movement.program == name]
    others = profile.total_seconds - sum(kernel.seconds for kernel in kernels)
    notes = [*profile.notes, *profile.warnings]
    if others > 0.001 * profile.total_seconds:
        notes.append(f"{others / profile.total_seconds:.1%} of the trace is not of this program.")
    return _charged(kernels, calls, moved) | {
        "basis": "estimate" if profile.estimate_for else "profile",
        "steps": profile.steps[name],
        "notes": notes,
        "stacks": list(samples_of(replace(profile, kernels=kernels)).weights.items()),
    }


def _charged(kernels: list[Kernel], calls: int, moved: list[Movement]) -> dict[str, Any]:
    shares: defaultdict[tuple[int | None, str], float] = defaultdict(float)
    seconds: defaultdict[int, float] = defaultdict(float)
    fused: defaultdict[Line | None, float] = defaultdict(float)  # overhead beside other work
    movers = {movement.instruction for movement in moved}
    for kernel in kernels:
        for instruction in kernel.instructions:
            seconds[instruction] += kernel.seconds / calls / len(kernel.instructions)
        for site, fraction, overhead, _ in kernel.shares:
            direction = site.direction if site else "forward"
            part = "overhead" if overhead else direction
            shares[site and site.equation, part] += kernel.seconds * fraction / calls
            if overhead and movers.isdisjoint(kernel.instructions):
                fused[site and site.line] += kernel.seconds * fraction / calls
    return {
        "seconds": sum(kernel.seconds for kernel in kernels) / calls,
        "shares": [(*key, value) for key, value in shares.items()],
        "instructions": list(seconds.items()),
        "fused_overhead": list(fused.items()),
        "movements": [
            {
                "instruction": movement.instruction,
                "opcode": movement.opcode,
                "added": movement.added,
                "bytes": movement.step_bytes,
                "share": movement.share,
                "executions": movement.executions,
                "lines": movement.lines,
            }
            for movement in moved
        ],
    }


def _own_kernels(record: Record, profile: Profile) -> tuple[str, list[Kernel]]:
    """A trace can hold other programs, and other compilations under the same name."""
    names = record.tables.program.name, module_name(record)
    for name in profile.steps:
        kernels = [kernel for kernel in profile.kernels if kernel.program == name]
        if name.partition(" #")[0] in names and all(_agrees(record, kernel) for kernel in kernels):
            return name, kernels
    raise CovanError(
        f"the profile was not made with this record of {names[0]}. "
        "Read the trace with it: covan_jax.profiling.read_profile(trace, record)"
    )


def _agrees(record: Record, kernel: Kernel) -> bool:
    tables = record.tables
    return all(number < len(tables.instructions) for number in kernel.instructions) and all(
        site.equation is not None
        and site.equation < len(tables.equations)
        and site == record.site(site.equation)
        for site, *_ in kernel.shares
        if site
    )


def _modelled(record: Record) -> list[Kernel]:
    on_cpu = record.tables.program.platform == "cpu"
    machine = costs.CPU if on_cpu else costs.ACCELERATOR
    splitter, kernels = Splitter(record, machine), []
    for number in record.kernels:
        cost = costs.total(list(splitter.costs.of_kernel(number).values()))
        runs = record.runs(number)
        seconds = runs * cost.roofline(machine)
        kernels.append(Kernel("", "", (number,), seconds, seconds, runs, splitter.split([number])))
    return kernels
