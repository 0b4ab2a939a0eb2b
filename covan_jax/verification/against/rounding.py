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
from hlo.semantics.values import Array, hold, storage_dtype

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
    origins = {origin.id: number for number, origin in enumerate(side.record.tables.origins)}
    probes = {it: probe for it in tensors if (probe := _probe(side, it, origins[it.key[0]]))}
    if not probes:
        return {}
    with side.in_force():
        probed = Probed(side.program.compilation, list(dict.fromkeys(probes.values())))
        _, logs = probed.on_devices(side.program.leaves)
    found = {}
    for tensor, probe in probes.items():
        run, own = tensor.key[1], storage_dtype(tensor.dtype)
        # Executions past a log's capacity overwrite its last entry.
        if all(
            run < log.count <= probe.capacity or run < min(log.count, probe.capacity - 1)
            for log in logs[probe]
        ):
            found[tensor] = [hold(log.values[run].astype(own), tensor.dtype) for log in logs[probe]]
    return found


def _probe(side: Side, tensor: Tensor, origin: int) -> Probe | None:
    compilation, (_, run, leaf) = side.program.compilation, tensor.key
    for holder in compilation.holders.ranked(origin) if not leaf else ():
        shard, dims = holder.link.shard, tensor.pieces[0].shape
        if shard and (shard.partial or any(n % part for n, part in zip(dims, shard.dims))):
            continue  # it has terms, or padding, among its values
        executions = side.record.tables.instructions[holder.instruction].executions
        capacity = min(executions or _MOST_EXECUTIONS, _MOST_EXECUTIONS)
        name = side.record.name_of(holder.instruction)
        if run < capacity and compilation.outline.can_probe(name, holder.link.result):
            return Probe(name, holder.link.result, capacity)
    return None
