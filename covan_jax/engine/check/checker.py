"""Decides whether the two sides of a region are one tensor, by evaluating both.

It knows no rewrite rule, so it outlives XLA's releases.
"""

from collections.abc import Iterator

import numpy as np

from covan_jax.engine.check.agreement import agreement
from covan_jax.engine.check.discovery import discover_order
from covan_jax.engine.check.evaluation import MAX_COST, Evaluation, Plan, plan, viewed
from covan_jax.engine.check.inputs import Trial, bits, trials
from covan_jax.engine.check.reductions import same_reduction
from covan_jax.engine.check.regions import Region
from covan_jax.engine.match.relation import Verdict
from covan_jax.modes import Modes, Positions, plain
from hlo import semantics

_SAMPLES = 256
_FEWEST_SAMPLES = 8
_USUAL_COST = 30_000  # in elements, for one trial
_COST_OF_A_TERM = 2_000


class Checker:
    """It keeps its verdicts, since layers and passes repeat."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Region, int], Verdict] = {}
        self._orders: dict[tuple[Region, tuple[Modes, ...]], tuple[Verdict, Modes]] = {}
        self.wasted = 0.0  # the cost of the trials that showed a difference

    def equal(self, region: Region, size: int) -> Verdict:
        """Compare the first `size` positions of the two sides."""
        if (region, size) not in self._verdicts:
            try:
                with np.errstate(all="ignore"):
                    self._verdicts[region, size] = self._compare(region, size)
            except semantics.Unsupported:
                self._verdicts[region, size] = Verdict.UNKNOWN
        return self._verdicts[region, size]

    def order(self, region: Region, size: int, guesses: tuple[Modes, ...]) -> tuple[Verdict, Modes]:
        """Look for an index map that makes the old side equal to the new, first among guesses."""
        if (region, guesses) not in self._orders:
            try:
                with np.errstate(all="ignore"):
                    self._orders[region, guesses] = self._search(region, size, guesses)
            except semantics.Unsupported:
                self._orders[region, guesses] = Verdict.UNKNOWN, guesses[0]
        return self._orders[region, guesses]

    def _search(
        self, region: Region, size: int, guesses: tuple[Modes, ...]
    ) -> tuple[Verdict, Modes]:
        # Every index map leaves the first and the last element where they are.
        corners, chosen = np.array([0, size - 1]), plan(region, 2)
        if chosen.cost <= MAX_COST / 8 and self._differ(
            region, chosen, Trial(0, 1.0, False), corners
        ):
            return _refuted(region), guesses[0]
        verdicts = []
        for modes in _orders(region, size, guesses):
            verdicts.append(self.equal(viewed(region, modes, plain(size)), size))
            if verdicts[-1] is Verdict.EQUAL:
                return Verdict.EQUAL if _varies(region, size) else Verdict.UNKNOWN, modes
        return verdicts[0], guesses[0]

    def _compare(self, region: Region, size: int) -> Verdict:
        samples, chosen = _affordable(region, size)
        if chosen.cost > _USUAL_COST and same_reduction(region):
            return Verdict.EQUAL
        if chosen.cost > MAX_COST:
            return Verdict.UNKNOWN
        verdict = Verdict.UNKNOWN
        for trial in trials(region.terms, size):
            positions = np.arange(samples)
            if samples < size:
                positions = (bits(~trial.seed, positions) % np.uint64(size)).astype(np.int64)
                positions[0] = (size - 1) * (trial.seed % 2)
            differ = self._differ(region, chosen, trial, positions)
            if differ:
                return _refuted(region)
            verdict = verdict if differ is None else Verdict.EQUAL
        return verdict

    def _differ(self, region: Region, chosen: Plan, trial: Trial, at: Positions) -> bool | None:
        """None if the trial tells nothing."""
        verdict = agreement(region, chosen, trial, at)
        if verdict is Verdict.DIFFERENT:
            self.wasted += chosen.cost + _COST_OF_A_TERM * len(region.terms)
        return None if verdict is Verdict.UNKNOWN else verdict is Verdict.DIFFERENT


def _refuted(region: Region) -> Verdict:
    """A difference says nothing if it may come from what could not be looked into."""
    return Verdict.DIFFERENT if region.complete else Verdict.UNKNOWN


def _varies(region: Region, size: int) -> bool:
    """Two predicates that are never true are equal, but that does not make one the other."""
    if region.terms[region.old[0]].dtype != "pred":
        return True
    samples, chosen = _affordable(region, size)
    positions, seen = np.arange(samples) * (size // samples), set()
    for trial in trials(region.terms, size):
        seen.update(Evaluation(region, chosen.whole, trial).read(region.old, positions).tolist())
        if len(seen) > 1:
            return True
    return False


def _orders(region: Region, size: int, guesses: tuple[Modes, ...]) -> Iterator[Modes]:
    yield from guesses
    for backwards in (False, True):
        if found := discover_order(region, size, backwards):
            yield found


def _affordable(region: Region, size: int) -> tuple[int, Plan]:
    """Few samples where each costs much, and many where a piece could hide between them."""
    samples = min(size, _SAMPLES)
    chosen = plan(region, samples)
    while samples > 2 * _FEWEST_SAMPLES and chosen.cost > _USUAL_COST:
        fewer = max(_FEWEST_SAMPLES, samples // 4)
        if (cheaper := plan(region, fewer)).cost > 0.7 * chosen.cost:
            break
        samples, chosen = fewer, cheaper
    while samples < size and chosen.coverage < 1 and chosen.cost <= MAX_COST:
        samples = min(size, int(samples / chosen.coverage) + 1)
        chosen = plan(region, samples)
    return samples, chosen
