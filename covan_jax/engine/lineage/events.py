"""The log of what the passes did."""

from collections.abc import Iterable

import hlo
from covan_jax.engine.lineage.lineage import BISIMILAR, EVIDENCE, Numbers
from covan_jax.record.tables import Event, EventKind

_MOST_TEXTS = 40  # on each side of an event
_MOST_CHARACTERS = 400


class EventLog:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.stage = 0
        self._texts: dict[hlo.Instruction, str] = {}

    def begin(self, stage: int) -> None:
        self.stage, self._texts = stage, {}

    def add(
        self,
        kind: EventKind,
        origins: Numbers,
        before: Iterable[hlo.Instruction],
        after: Iterable[hlo.Instruction],
        evidence: int = BISIMILAR,
    ) -> Numbers:
        """Gives the new event as a history of one."""
        texts = self._text(before), self._text(after)
        self.events.append(Event(kind, self.stage, origins, *texts, EVIDENCE[evidence]))
        return (len(self.events) - 1,)

    def _text(self, instructions: Iterable[hlo.Instruction]) -> tuple[str, ...]:
        texts = self._texts
        distinct = list(dict.fromkeys(instructions))[-_MOST_TEXTS:]
        return tuple([texts.get(it) or texts.setdefault(it, _brief(it)) for it in distinct])


def _brief(instruction: hlo.Instruction) -> str:
    """Without its metadata and its backend's settings, which can hold the user's paths."""
    text = hlo.instruction_text(instruction, metadata=False).strip().removeprefix("ROOT ")
    text = text.partition(", backend_config=")[0].partition(", frontend_attributes=")[0]
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"
