"""Finds where two programs that are one function begin to give other numbers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.taps.executables import Probed
from covan_jax.taps.probes import Probe
from covan_jax.verification.against.counterparts import Counterparts
from covan_jax.verification.against.parting import Parting
from covan_jax.verification.against.sides import Side
from covan_jax.verification.against.tensors import Tensor, Trace
from covan_jax.verification.against.values import Values
from covan_jax.verification.evaluation import Seen
from hlo.semantics.values import Array, hold

_TENSORS_PER_RUN = 256  # XLA compiles a kernel for each
_MOST_EXECUTIONS = 64  # that are read of an instruction in a loop

Read = Callable[[Side, Sequence[Tensor]], dict[Tensor, list[Array]]]


class RealParting(NamedTuple):
    parting: Parting
    is_read: bool  # from the real kernels. Otherwise it was evaluated, in the program's own types


def find(
    traces: Sequence[Trace],
    tensors: Sequence[Tensor],
    counterparts: Counterparts,
    is_apart: Callable[[Values, Values], bool],
) -> RealParting | None:
    """The first of PROGRAM's `tensors` that is apart from every counterpart."""
    sides = [trace.side for trace in traces]
    is_read = not any(side.program.why_untappable for side in sides)
    read: Read = _tapped if is_read else _evaluated
    pending = _pairs(tensors, counterparts)
    while batch := dict(islice(pending, _TENSORS_PER_RUN if is_read else None)):
        others = list(dict.fromkeys(other for alike in batch.values() for other in alike))
        ours, theirs = read(sides[0], list(batch)), read(sides[1], others)
        for tensor, alike in batch.items():
            known = [other for other in alike if other in theirs]
            if tensor in ours and known:
                own = Values(ours[tensor])
                if all(is_apart(own, Values(theirs[other])) for other in known):
                    return RealParting(Parting(tensor, known[0]), is_read)
    return None


def _pairs(
    tensors: Sequence[Tensor], counterparts: Counterparts
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    for tensor in tensors:
        matches = counterparts.matches.get(tensor, ())
        if tensor.bound and (alike := [match.tensor for match in matches if match.is_plain]):
            yield tensor, alike


def has_other_bits(a: Values, b: Values) -> bool:
    return not (a in b or b in a)


def first_overflow(side: Side, tensors: Sequence[Tensor]) -> Tensor | None:
    """The first that is finite as it is written, and not in its own type."""
    finite = [it for it in tensors if all(np.isfinite(x).all() for x in it.pieces)]
    found = _evaluated(side, finite)
    return next(
        (it for it in finite if not all(np.isfinite(x).all() for x in found.get(it, ()))), None
    )


def _evaluated(side: Side, tensors: Sequence[Tensor]) -> dict[Tensor, list[Array]]:
    wanted, found = {tensor.key: tensor for tensor in tensors}, dict[Tensor, list[Array]]()

    def see(seen: Seen) -> None:
        for leaf, x in enumerate(hlo.leaves(seen.value)):
            if (tensor := wanted.get((seen.id, seen.run, leaf))) and isinstance(x, np.ndarray):
                found.setdefault(tensor, []).append(x)

    with side.in_force():
        side.stages.evaluate(0, side.inputs, None, see)
    return found


def _tapped(side: Side, tensors: Sequence[Tensor]) -> dict[Tensor, list[Array]]:
    compilation, record = side.program.compilation, side.record
    origins = {origin.id: number for number, origin in enumerate(record.tables.origins)}
    probes: dict[Tensor, Probe] = {}
    for tensor in tensors:
        name, run, leaf = tensor.key
        for holder in compilation.holders.of(origins[name]) if not leaf else ():
            row, own = record.tables.instructions[holder.instruction], holder.link.result
            final = record.name_of(holder.instruction)
            capacity = min(row.executions or _MOST_EXECUTIONS, _MOST_EXECUTIONS)
            if run < capacity and compilation.outline.can_probe(final, own):
                probes[tensor] = Probe(final, own, capacity)
                break
    if not probes:
        return {}
    with side.in_force():
        _, logs = Probed(compilation, list(dict.fromkeys(probes.values())))(side.program.leaves)
    return {
        tensor: [hold(logs[probe].values[tensor.key[1]], tensor.dtype)]
        for tensor, probe in probes.items()
        if tensor.key[1] < logs[probe].count
        and (logs[probe].count <= probe.capacity or tensor.key[1] < probe.capacity - 1)
    }
