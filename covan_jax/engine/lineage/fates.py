"""What became of each first-stage instruction."""

from collections.abc import Iterable

from covan_jax.record.tables import Fate

Decision = tuple[Fate, int | None]  # with its stage


class Decisions:
    """What the passes did to origins. It counts only where no duplicate lives on."""

    def __init__(self) -> None:
        self.merged: dict[int, tuple[int, int]] = {}  # into which origin, at which stage
        self.folded: dict[int, int | None] = {}  # at which stage, if that was seen
        self.tensor_lost: dict[int, Decision] = {}
        self.work_lost: dict[int, Decision] = {}

    def merge(self, origins: Iterable[int], into: int, stage: int) -> None:
        for origin in origins:
            self.merged[origin] = into, stage

    def fold(self, origins: Iterable[int], stage: int | None) -> None:
        for origin in origins:
            self.folded.setdefault(origin, stage)

    def lose(self, own: Iterable[int], origins: Iterable[int], fate: Fate, stage: int) -> None:
        for lost, affected in (self.tensor_lost, own), (self.work_lost, origins):
            for origin in affected:
                if fate != "dead" or origin not in lost or lost is self.work_lost:
                    lost[origin] = fate, stage

    def of(self, origin: int, computed: bool, worked: bool) -> Decision:
        """Given whether a final instruction carries it on, and whether one does its work."""
        if origin in self.merged and not computed:
            return "merged", self.merged[origin][1]
        if origin in self.folded:
            return "folded", self.folded[origin]
        if computed:
            return "computed", None
        tensor = self.tensor_lost.get(origin, ("unknown", None))
        if worked:
            return ("rewritten", tensor[1]) if tensor[0] == "dead" else tensor
        return self.work_lost.get(origin, tensor) if tensor[0] == "rewritten" else tensor
