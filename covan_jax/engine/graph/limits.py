"""Limits on what is unfolded, far above what real programs reach."""

from covan_jax.errors import CovanError
from hlo import Module

MAX_NESTING = 200
MAX_INSTRUCTIONS = 20_000_000


def check_limits(module: Module) -> None:
    depth: dict[str, int] = {}
    size: dict[str, int] = {}
    for computation in module.computations:
        name = computation.name
        depth[name], size[name] = 1, len(computation.instructions)
        if computation.called:
            depth[name] += max(map(depth.__getitem__, computation.called))
            size[name] += sum([size[c] for caller in computation.callers for c in caller.called])
    if depth[module.entry.name] > MAX_NESTING:
        raise CovanError(f"{module.name} nests its calls past the limit of {MAX_NESTING}")
    if size[module.entry.name] > MAX_INSTRUCTIONS:
        raise CovanError(
            f"{module.name} has over {MAX_INSTRUCTIONS:,} instructions, the limit, "
            "when each call site is counted"
        )
