"""Bytes or seconds by place, and the places that account for a difference in their sum."""

from collections import defaultdict
from collections.abc import Iterable

from covan_jax.findings import Involved, Place
from covan_jax.record.record import Site
from covan_jax.regression.sides import Side

_LEAST_SHARE = 0.1


class Breakdown:
    def __init__(self, side: Side, entries: Iterable[tuple[Site | None, float]]) -> None:
        self.amounts: dict[Place | None, float] = defaultdict(float)
        self._equations: dict[Place | None, set[int]] = defaultdict(set)
        for site, amount in entries:
            if site and site.equation is not None:
                self.amounts[side.places[site.equation]] += amount
                self._equations[side.places[site.equation]].add(site.equation)

    def rows(self, place: Place | None) -> Involved:
        return Involved(equations=tuple(sorted(self._equations[place])))


def largest_changes(old: Breakdown, new: Breakdown, whole: float) -> list[tuple[Place, float]]:
    """The places that have a fair part of the whole change, largest first, each with its change."""
    places = filter(None, old.amounts.keys() | new.amounts.keys())
    changes = [(place, new.amounts[place] - old.amounts[place]) for place in sorted(places)]
    changes.sort(key=lambda change: -change[1] / whole)
    fair = [change for change in changes if change[1] / whole >= _LEAST_SHARE]
    return fair or [change for change in changes[:1] if change[1] / whole > 0]
