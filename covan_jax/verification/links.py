"""What one evaluation of the final program shows: its links, and its first NaN or infinity."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import hlo
from covan_jax.modes import Positions
from covan_jax.record.record import Record
from covan_jax.taps.holders import Holder, Holders
from covan_jax.verification.evaluation import SAMPLED_EXECUTIONS, Evaluation, sampled_positions
from covan_jax.verification.reference import Difference
from covan_jax.verification.stages import Original
from covan_jax.verification.verdict import Tally, Verification
from hlo import leaves, opcodes
from hlo.semantics import ELEMENTWISE, Value
from hlo.semantics.comparison import is_inexact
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


class FirstNonFinite:
    """A constant infinity, such as a mask's, is no finding. What makes a new one is."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._found: tuple[int, str] | None = None

    def see(
        self, name: str, instruction: hlo.Instruction, operands: Sequence[Value], x: Value
    ) -> None:
        if self._found or not isinstance(x, np.ndarray) or not is_inexact(x):
            return
        number = self.record.instruction_numbers.get(name)
        if number is None or not operands or instruction.opcode in opcodes.NESTING:
            return
        role = self.record.tables.instructions[number].role
        if (role != "compute" and instruction.opcode != "convert") or np.isfinite(x).all():
            return
        floats = [y for y in leaves(tuple(operands)) if is_inexact(y)]
        if instruction.opcode.startswith(
            "reduce"
        ):  # its initial value, often an infinity, excuses nothing
            floats = floats[:1]
        tests = ("NaN", np.isnan, np.isnan), ("an infinity", np.isinf, lambda y: ~np.isfinite(y))
        for what, is_bad, excuses in tests:
            new = is_bad(x)
            for y in floats:
                new = new & ~(excuses(y) if instruction.opcode in ELEMENTWISE else excuses(y).any())
            if new.any() and not self._found:
                self._found = number, f"{what}, in {new.sum():,} of {x.size:,} elements"

    def report(self, final: Evaluation, result: Verification) -> None:
        if self._found is None:
            return
        number, what = self._found
        instruction = self.record.tables.instructions[number]
        floats = (x for x, _ in final.outputs.values() if is_inexact(x))
        finite = not final.obstacles and all(np.isfinite(x).all() for x in floats)
        remark = " The outputs are finite all the same." if finite else ""
        result.add(
            "non-finite",
            f"{instruction.id} ({instruction.opcode}) is the first instruction of the optimised "
            f"program to yield {what}.{remark}",
            instruction.equations,
            instruction=number,
        )
