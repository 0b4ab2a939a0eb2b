"""Holds the record's `same_value` links against one evaluation of the final program."""

from collections import defaultdict

import numpy as np

from covan_jax.modes import Positions
from covan_jax.taps.holders import Holder, Holders
from covan_jax.verification.evaluation import SAMPLED_EXECUTIONS, Evaluation, sampled_positions
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Tally, Verification
from hlo import leaves
from hlo.semantics import Value
from hlo.semantics.comparison import Difference
from hlo.semantics.values import Array

_F16_STEP = 2.0**-24  # between its subnormal numbers


class Links:
    """Samples each linked tensor, through its index map, where the first stage was sampled."""

    def __init__(self, holders: Holders, original: Original) -> None:
        self.holders, self.original, self.tables = holders, original, holders.tables
        self._by_id: defaultdict[str, list[Holder]] = defaultdict(list)
        for holder in (holder for linked in holders.links.values() for holder in linked):
            self._by_id[self.tables.instructions[holder.instruction].id].append(holder)
        self._samples: defaultdict[Holder, list[Array]] = defaultdict(list)
        self._positions: dict[object, Positions] = {}
        self._accepted: dict[object, Array] = {}

    def see(self, name: str, value: Value, run: int) -> None:
        taken: dict[object, Array] = {}
        if run >= SAMPLED_EXECUTIONS:
            return
        for holder in self._by_id.get(name, ()):
            link = holder.link
            x = list(leaves(value))[link.result]
            if isinstance(x, np.ndarray) and x.size:
                maps = link.origin_modes, link.modes
                if maps not in self._positions:
                    self._positions[maps] = holder.positions(sampled_positions(x.size))
                if (link.result, maps) not in taken:
                    taken[link.result, maps] = x.flat[self._positions[maps]]
                self._samples[holder].append(taken[link.result, maps])

    def judge(self, final: Evaluation, tally: Tally) -> list[tuple[Holder, Difference]]:
        """Those that the numbers refute, in the order of execution."""
        refuted = []
        for holder, samples in self._samples.items():
            origin = self.tables.origins[holder.link.origin].id
            own = self.tables.instructions[holder.instruction].id
            runs = [
                k for k in range(len(samples)) if (origin, k) in self.original.reference.tensors
            ]
            in_step = final.executions[own] == self.original.first.executions[origin]
            differences = (self._difference(holder, (origin, k), samples[k]) for k in runs)
            if not runs:
                tally.skip("its tensor in the first stage was not evaluated, or is in a tuple")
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
        reason = self.original.obstacle(final) if final.obstacles else "it did not run, or is empty"
        tally.skip(reason, mapped - len(self._samples))
        return refuted

    def _difference(self, holder: Holder, key: tuple[str, int], actual: Array) -> Difference | None:
        gaps = self.holders.gap(holder.instruction), self.holders.origin_gap(holder.link.origin)
        if gaps[0] != gaps[1]:  # a narrower type has a narrower range too
            expected = self.original.reference.tensors[key].values
            outside = (
                np.isinf(actual) | np.isinf(expected) | np.isclose(actual, expected, 0, _F16_STEP)
            )
            actual = np.where(outside, expected, actual)
        if key in self._accepted and np.array_equal(self._accepted[key], actual):
            return None
        difference = self.original.reference.difference(key, actual, max(gaps))
        if difference is None:
            self._accepted[key] = actual
        return difference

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
