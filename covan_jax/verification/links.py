"""Holds the record's `same_value` links against one evaluation of the final program."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.modes import Positions
from covan_jax.taps.holders import Holder, Holders
from covan_jax.verification.evaluation import (
    SAMPLED_EXECUTIONS,
    Evaluation,
    Seen,
    sampled_positions,
)
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Tally, Verification
from hlo import leaves, opcodes
from hlo.semantics.comparison import MARGIN, Difference, identical
from hlo.semantics.values import Array

_F16_STEP = 2.0**-24  # between its subnormal numbers


class _Part(NamedTuple):
    """Those of an origin's sampled elements that one device holds."""

    which: Array | slice  # of the sample
    positions: Positions  # in the device's array


class Links:
    """Samples each linked tensor, through its index map, where the first stage was sampled."""

    def __init__(self, holders: Holders, original: Original) -> None:
        self.holders, self.original, self.tables = holders, original, holders.tables
        self._by_id: defaultdict[str, list[Holder]] = defaultdict(list)
        for holder in chain.from_iterable(holders.links.values()):
            self._by_id[self.tables.instructions[holder.instruction].id].append(holder)
        # By holder, run and device.
        self._samples: defaultdict[Holder, dict[int, dict[int, Array]]] = defaultdict(dict)
        self._parts: dict[Hashable, list[_Part]] = {}
        self._accepted: dict[Hashable, Array] = {}

    def see(self, seen: Seen) -> None:
        if seen.run >= SAMPLED_EXECUTIONS or seen.id not in self._by_id:
            return
        opcode, shape, value = seen.instruction.opcode, seen.instruction.shape, seen.value
        if opcodes.result_shape(opcode, shape) is not shape:  # a start also holds its operands
            value = value[0 if opcode == "copy-start" else 1]
        arrays, taken = list(leaves(value)), dict[Hashable, Array]()
        for holder in self._by_id[seen.id]:
            x = arrays[holder.link.result]
            if isinstance(x, np.ndarray) and holder.shape.size:
                part = self._parts_of(holder)[seen.device]
                if (key := (holder.link.result, id(part))) not in taken:
                    taken[key] = x.flat[part.positions]
                self._samples[holder].setdefault(seen.run, {})[seen.device] = taken[key]

    def _parts_of(self, holder: Holder) -> list[_Part]:
        """By device."""
        link, devices = holder.link, self.original.stages.devices
        shard = link.shard
        origin = self.tables.origins[link.origin].shape if shard else None
        key = link.origin_modes, link.modes, shard, origin
        if key in self._parts:
            return self._parts[key]
        if shard is None or origin is None:
            whole = _Part(slice(None), holder.positions(sampled_positions(holder.shape.size)))
            return self._parts.setdefault(key, [whole] * devices)
        shape = hlo.parse_shape(origin).leaves()[link.origin_result]
        wanted = np.array(np.unravel_index(sampled_positions(shape.size), shape.dims or (1,)))
        dims, by_start = shard.dims or (1,), {}
        for start in set(shard.starts):
            local = wanted - np.array(start or (0,))[:, None]
            inside = ((local >= 0) & (local < np.array(dims)[:, None])).all(0)
            in_block = np.ravel_multi_index(tuple(local[:, inside]), dims)
            by_start[start] = _Part(inside, holder.positions(in_block))
        return self._parts.setdefault(key, [by_start[start] for start in shard.starts])

    def judge(self, final: Evaluation, tally: Tally) -> list[tuple[Holder, Difference]]:
        """Those that the numbers refute, in the order of execution."""
        refuted, original = [], self.original
        for holder, samples in self._samples.items():
            origin = self.tables.origins[holder.link.origin].id
            own = self.tables.instructions[holder.instruction].id
            runs = [
                k
                for k in samples
                if original.sample_key(origin, holder.link.origin_result, k)
                in original.reference.tensors
            ]
            in_step = final.executions[own, 0] == original.first.executions[origin, 0]
            differences = (self._difference(holder, origin, run) for run in runs)
            if not runs:
                tally.skip("its tensor in the first stage was not evaluated")
            elif in_step:
                difference = next(filter(None, differences), None)
                tally.count(difference)
                if difference:
                    refuted.append((holder, difference))
            elif next(differences) is None:  # XLA moved it out of a loop or a branch
                tally.count(False)
            else:
                tally.skip("its two sides run at different times")
        every = sum(len(set(instruction.same_value)) for instruction in self.tables.instructions)
        mapped = sum(map(len, self._by_id.values()))
        tally.skip("the order of its elements is not known", every - mapped)
        reason = original.obstacle(final) if final.obstacles else "it did not run, or is empty"
        tally.skip(reason, mapped - len(self._samples))
        return refuted

    def _difference(self, holder: Holder, origin: str, run: int) -> Difference | None:
        gaps = self.holders.gap(holder.instruction), self.holders.origin_gap(holder.link.origin)
        for key, actual in self._claims(holder, origin, run, max(gaps)):
            if gaps[0] != gaps[1]:  # a narrower type has a narrower range too
                expected = self.original.reference.tensors[key].values
                tiny = np.isclose(actual, expected, 0, _F16_STEP)
                actual = np.where(np.isinf(actual) | np.isinf(expected) | tiny, expected, actual)
            if key in self._accepted and identical(self._accepted[key], actual).all():
                continue
            if difference := self.original.reference.difference(key, actual, max(gaps)):
                return difference
            self._accepted[key] = actual
        return None

    def _claims(
        self, holder: Holder, origin: str, run: int, gap: float
    ) -> Iterator[tuple[Hashable, Array]]:
        """The origin's sample as each set of replicas has it. What none of them holds agrees."""
        held, parts = self._samples[holder][run], self._parts_of(holder)
        shard, tensors = holder.link.shard, self.original.reference.tensors
        replicas: Counter[Hashable] = Counter()
        claims: dict[tuple[Hashable, int], Array] = {}
        for group in (shard and shard.summed) or [[device] for device in held]:
            key, part = (
                self.original.sample_key(origin, holder.link.origin_result, run, group[0]),
                parts[group[0]],
            )
            if key not in tensors or not all(device in held for device in group):
                continue
            expected, x = tensors[key].values, held[group[0]]
            if len(group) > 1:
                x = _total([held[device] for device in group], expected[part.which], gap)
            replica = key, replicas[key, id(part)]
            replicas[key, id(part)] += 1
            if replica not in claims:
                claims[replica] = expected.astype(np.result_type(expected, x))
            claims[replica][part.which] = x
        return ((key, x) for (key, _), x in claims.items())

    def report(self, holder: Holder, difference: Difference, result: Verification) -> None:
        instruction, origin = (
            self.tables.instructions[holder.instruction],
            self.tables.origins[holder.link.origin],
        )
        result.add(
            "link",
            f"The record says that {instruction.id} holds the tensor of {origin.id}, but "
            f"{difference}. No pass was seen to change it, so the record may be wrong.",
            () if origin.equation is None else (origin.equation,),
            instruction=holder.instruction,
        )


def _total(summands: list[Array], expected: Array, gap: float) -> Array:
    """Each partial sum has its own rounding error, however small their total is."""
    total = np.sum(summands, 0, summands[0].dtype)
    if not gap:
        return np.asarray(total)
    with np.errstate(all="ignore"):
        is_rounding = np.abs(total - expected) <= MARGIN * gap * np.abs(summands).sum(0)
    return np.where(is_rounding, expected, total)
