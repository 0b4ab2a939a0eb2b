"""A profile or a memory peak as weighted stacks, which is what flame graphs draw."""

from collections import defaultdict
from typing import NamedTuple

from covan_jax.profiling.figures import UNATTRIBUTED
from covan_jax.profiling.peak.result import Memory
from covan_jax.profiling.timing.result import Profile
from covan_jax.record.record import Site


class FlameFrame(NamedTuple):
    name: str
    file: str = ""
    line: int = 0


Stack = tuple[FlameFrame, ...]  # outermost first


class Samples(NamedTuple):
    kind: str
    unit: str
    weights: dict[Stack, float]


def samples_of(result: Profile | Memory) -> Samples:
    weights: defaultdict[Stack, float] = defaultdict(float)
    if isinstance(result, Memory):
        for buffer in result.buffers:
            weights[*stack(buffer.site), FlameFrame(f"{buffer.reason} {buffer.shape}")] += (
                buffer.bytes
            )
        if result.gap_bytes:
            weights[FlameFrame(UNATTRIBUTED), FlameFrame("gaps")] = result.gap_bytes
        return Samples("space", "bytes", weights)
    for kernel in result.kernels:
        for site, fraction, overhead, _ in kernel.shares:
            marks: list[str] = [site.direction] if site and site.direction != "forward" else []
            if overhead:
                marks.append("overhead")
            leaf = (site.primitive if site else kernel.name) + "".join(
                f" [{mark}]" for mark in marks
            )
            weights[*stack(site), FlameFrame(leaf)] += 1e9 * kernel.seconds * fraction
    return Samples("estimated time" if result.estimate_for else "time", "nanoseconds", weights)


def stack(site: Site | None) -> Stack:
    if site is None:
        return (FlameFrame(UNATTRIBUTED),)
    return tuple(
        FlameFrame(frame.function or frame.file, frame.file, frame.line)
        for frame in reversed(site.stack)
    )
