"""The log of what the passes did, and of why some of it could not be checked."""

from collections.abc import Iterable, Sequence

import hlo
from covan_jax.engine.lineage.lineage import BISIMILAR, EXPORT, Numbers, Support
from covan_jax.record.tables import Event, EventKind, Reason

_MOST_TEXTS = 40  # on each side of an event
_MOST_CHARACTERS = 400


class EventLog:
    """`passes` has the name of each stage's pass. Events are added to the current `stage`.

    They get their reasons from `close`, since a pass may be named only by a later stage.
    """

    def __init__(self, passes: Sequence[str]) -> None:
        self.passes = passes
        self.events: list[Event] = []
        self.reasons: dict[Reason, int] = {}  # with their numbers in the record
        self.stage = 0
        self._texts = _Texts()
        self._inferred: list[tuple[Event, Support]] = []

    def begin(self, stage: int) -> None:
        self.stage, self._texts = stage, _Texts()

    def add(
        self,
        kind: EventKind,
        origins: Numbers,
        before: Iterable[hlo.Instruction],
        after: Iterable[hlo.Instruction],
        support: Support = BISIMILAR,
    ) -> Numbers:
        """Gives the new event as a history of one."""
        texts = self._text(before), self._text(after)
        self.events.append(Event(kind, self.stage, origins, *texts, support.evidence))
        if support.cause:
            self._inferred.append((self.events[-1], support))
        return (len(self.events) - 1,)

    def close(self, passes: Sequence[str]) -> None:
        """After the last stage, with the passes' final names."""
        self.passes = passes
        for event, support in self._inferred:
            event.reason = self.reason(support)

    def reason(self, support: Support) -> int | None:
        if not support.cause:
            return None
        name = "stablehlo-export" if support.stage == EXPORT else self.passes[support.stage]
        reason = Reason(name, support.cause)
        return self.reasons.setdefault(reason, len(self.reasons))

    def _text(self, instructions: Iterable[hlo.Instruction]) -> tuple[str, ...]:
        distinct = list(dict.fromkeys(instructions))[-_MOST_TEXTS:]
        return tuple(map(self._texts.__getitem__, distinct))


class _Texts(dict[hlo.Instruction, str]):
    def __missing__(self, instruction: hlo.Instruction) -> str:
        """Without its metadata and its backend's settings, which can hold the user's paths."""
        text = hlo.instruction_text(instruction, metadata=False).removeprefix("ROOT ")
        text = text.partition(", backend_config=")[0].partition(", frontend_attributes=")[0]
        if len(text) > _MOST_CHARACTERS:
            text = text[: _MOST_CHARACTERS - 1] + "…"
        self[instruction] = text
        return text
