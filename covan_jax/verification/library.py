"""Lets an evaluation go on from the real result of a call whose meaning is not known."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

import hlo
from hlo import Instruction, Shape, leaves
from hlo.semantics import Bound, Value
from hlo.semantics.comparison import MARGIN, Observation, distance
from hlo.semantics.values import Array

_COMPARED_ELEMENTS = 256  # of each operand, to tell one call from another


class RealCall(NamedTuple):
    """One execution of a custom call in the compiled program."""

    signature: Hashable
    operands: list[Array]
    results: list[Array]


class LibraryOperand(NamedTuple):
    call: int  # in `Library.calls`
    position: int


def signature(call: Instruction, operand_shapes: Iterable[Shape]) -> Hashable:
    """What a call keeps through all passes, which may rename it and change its layouts."""
    types = (leaf.array_type for shape in (*operand_shapes, call.shape) for leaf in shape.leaves())
    options = (call.attributes.get(key) for key in ("custom_call_target", "backend_config"))
    return *options, *types


class Library:
    """The real calls of one run. `tap` makes that run, when an evaluation first needs it."""

    def __init__(self, tap: Callable[[], list[RealCall]]) -> None:
        self._tap = tap

    @cached_property
    def calls(self) -> list[RealCall]:
        return self._tap()

    @cached_property
    def by_signature(self) -> dict[Hashable, tuple[list[int], Array]]:
        """The numbers of the calls, and a row of elements from the operands of each."""
        numbers = defaultdict(list)
        for number, call in enumerate(self.calls):
            numbers[call.signature].append(number)
        return {
            key: (alike, np.stack([_some_elements(self.calls[n].operands) for n in alike]))
            for key, alike in numbers.items()
        }


class Playback:
    """Gives one evaluation its results. `operands` has what it passed to each call that it used."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._uses: Counter[int] = Counter()
        self.operands: dict[Hashable, Observation] = {}

    def result(self, bound: Bound, operands: Sequence[Value]) -> "Value | None":
        """That of the real call with the nearest operands. Calls about as near take turns."""
        alike = self._library.by_signature.get(signature(bound.instruction, bound.operand_shapes))
        if alike is None:
            return None
        (numbers, rows), arrays = alike, list(leaves(tuple(operands)))
        apart = distance(rows, _some_elements(arrays)).max(1, initial=0)
        near = (numbers[k] for k in np.flatnonzero(apart <= MARGIN * apart.min()))
        number = min(near, key=self._uses.__getitem__)
        self._uses[number] += 1
        dtypes = (leaf.dtype for shape in bound.operand_shapes for leaf in shape.leaves())
        for position, (x, dtype) in enumerate(zip(arrays, dtypes)):
            self.operands.setdefault(LibraryOperand(number, position), Observation(x, dtype))
        results = self._library.calls[number].results
        value: Value = hlo.shaped_like(bound.instruction.shape, iter(results))
        return value


def _some_elements(operands: Sequence[Array]) -> Array:
    parts = [x.flat[:: (x.size // _COMPARED_ELEMENTS) | 1].astype(complex) for x in operands]
    return np.concatenate([np.zeros(0, complex), *parts])
