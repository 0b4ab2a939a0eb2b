"""From outputs that differ to a line on each side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from covan_jax.verification.against import parting, rounding
from covan_jax.verification.against.counterparts import Counterparts
from covan_jax.verification.against.diagnosis import diagnose, located
from covan_jax.verification.against.outputs import Output
from covan_jax.verification.against.parting import Parting
from covan_jax.verification.against.sides import Side
from covan_jax.verification.against.tensors import Tensor, TooLarge, Trace, upstream
from covan_jax.verification.against.values import Values
from covan_jax.verification.evaluation import Inputs

_BLURRED = 0.005  # a relative tolerance at which unequal tensors may pass for counterparts


class Location(NamedTuple):
    """A sentence, and the equations of each side that it is about."""

    message: str
    ours: Sequence[int] = ()
    theirs: Sequence[int] = ()


class Locator:
    """Each method answers one question about some outputs."""

    def __init__(
        self, sides: Sequence[Side], inputs: Sequence[Inputs], outputs: Sequence[Output]
    ) -> None:
        self._traces = list(map(Trace, sides, inputs))
        for trace in self._traces:
            trace.measure_errors()
        self._ends = []
        for output in outputs:
            a, b = (trace.outputs[n] for trace, n in zip(self._traces, output.numbers))
            assert a and b, "both were evaluated"
            self._ends.append(Parting(a, b))
        self._counterparts = Counterparts(self._traces)

    def as_written(self) -> Location:
        trail = parting.find(self._ends, self._counterparts)
        message, ours, theirs = diagnose(trail, self._traces, self._counterparts)
        before = upstream(trail[-1].ours.operands + trail[-1].theirs.operands, lambda _: True)
        if any(it.is_recognisable and it.tolerance[0] > _BLURRED for it in before):
            message = f"They part here at the latest, as rounding blurs earlier tensors. {message}"
        return self._at(message, ours, theirs)

    def overflow(self) -> Location:
        for side, trace in enumerate(self._traces):
            if tensor := rounding.first_overflow(trace.side, self._before(side)):
                others = [end[1 - side] for end in self._ends]
                pair = [tensor], [parting.facing(tensor, others, self._counterparts) or others[0]]
                message = (
                    f"They are one function, but here {trace.side.name} leaves its type's range."
                )
                return self._at(message, pair[side], pair[1 - side])
        return self.in_numbers("", lambda a, b: a.specials != b.specials)

    def in_numbers(self, how: str, is_apart: Callable[[Values, Values], bool]) -> Location:
        found = rounding.find(self._traces, self._before(0), self._counterparts, is_apart)
        ours, theirs = found.parting if found else self._ends[0]
        where = "here" if found and found.is_read else "here at the latest"
        return self._at(f"They are one function, whose values part {how}{where}.", [ours], [theirs])

    def _before(self, side: int) -> list[Tensor]:
        return upstream((end[side] for end in self._ends), lambda _: True)

    def _at(self, message: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Location:
        return Location(message, *map(list, map(located, self._traces, (ours, theirs))))


def locate(
    sides: Sequence[Side],
    inputs: Sequence[Inputs],
    outputs: Sequence[Output],
    question: Callable[[Locator], Location],
) -> Location:
    try:
        return question(Locator(sides, inputs, outputs))
    except TooLarge:
        return Location("They have too many tensors to find a line: give them a smaller batch.")
