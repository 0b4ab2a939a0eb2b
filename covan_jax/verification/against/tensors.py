"""Every tensor of one evaluation, with those that it was made from."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax.verification.against.sides import Side
from covan_jax.verification.evaluation import Inputs, Seen
from hlo import Instruction, opcodes
from hlo.borders import is_border
from hlo.meshes import MESH, Mesh
from hlo.semantics import Bound, Value, epsilon
from hlo.semantics.comparison import MARGIN, distance, is_inexact, magnitude
from hlo.semantics.interpreter import Compute
from hlo.semantics.library import is_annotation
from hlo.semantics.values import Array

MOST_TENSORS = 50_000
MOST_BYTES = 1 << 30  # on each side
_TRIALS = 0, 2  # errors in all directions, and errors in one
_MOVING = (opcodes.MOVEMENT | opcodes.PER_DEVICE | {"gather"}) - opcodes.SUMMING_COLLECTIVES
_PASSING_ON = opcodes.NESTING | opcodes.TUPLES

Key = tuple[str, int, int]  # an instruction's id, which of its executions, and which result


class TooLarge(Exception):
    pass


class Axes(NamedTuple):
    """Some axes of a mesh."""

    names: tuple[str, ...]
    groups: list[list[int]]  # the devices that differ along these alone

    def __str__(self) -> str:
        return " and ".join(f"`{name}`" for name in self.names)


@dataclass(eq=False)
class Tensor:
    """One result of one execution of an instruction. Only `error` changes after its evaluation."""

    key: Key
    order: int
    instruction: Instruction
    dtype: str
    bound: Bound | None  # none for an argument
    operands: list["Tensor"] = field(default_factory=list)
    held: dict[int, Array] = field(default_factory=dict)  # by device
    is_literal: bool = False  # it depends on no argument
    depth: int = 0  # the most operations between it and an argument
    error: float = 0  # how far a trial moved an element, relative to its size plus `floor`

    @cached_property
    def pieces(self) -> list[Array]:
        """What the devices hold, each once."""
        return list({id(x): x for x in self.held.values()}.values())

    @property
    def is_border(self) -> bool:
        """Of a `shard_map`."""
        return is_border(self.instruction)

    @cached_property
    def is_fill(self) -> bool:
        """A constant number, or a broadcast of one."""
        return self.is_literal and len(self.pieces) == 1 and elements(self.pieces[0]).size == 1

    @cached_property
    def is_recognisable(self) -> bool:
        """Whether it makes new values, such as another tensor would not have by chance."""
        instruction, x = self.instruction, self.pieces[0]
        if self.is_literal or not x.size or instruction.opcode in _MOVING or self.is_border:
            return False
        if self.bound is None or is_annotation(instruction):
            return self.bound is None and is_inexact(x)
        values = np.unique(np.concatenate([elements(x)[:4096] for x in self.pieces]))
        if (values != np.round(values)).any() or (is_inexact(x) and not np.isfinite(values).all()):
            return True
        return len(values) > 3 and np.ptp(values) > 4 * len(values)  # unlike masks and indices

    @cached_property
    def sources(self) -> list["Tensor"]:
        """Itself, or else the recognisable tensors that it was moved or selected from."""
        found = upstream([self], lambda tensor: not tensor.is_recognisable)
        return [tensor for tensor in found if tensor.is_recognisable]

    @cached_property
    def floor(self) -> float:
        """An element near zero has the errors of one of this size."""
        sizes = magnitude(elements(self.pieces[0]))
        return float(np.median(sizes[sizes > 0])) if sizes.any() else 0

    @cached_property
    def tolerance(self) -> tuple[float, float]:
        """Relative and absolute."""
        sources = [tensor for tensor in self.sources if is_inexact(tensor.pieces[0])]
        if not is_inexact(self.pieces[0]):
            return 0, 0
        least = min(epsilon(self.dtype), epsilon("f32"))
        relative = MARGIN * (max((tensor.error for tensor in sources), default=0) + least)
        return relative, relative * max((tensor.floor for tensor in sources), default=0)


def elements(x: Array) -> Array:
    """As real numbers, flat. Those that a broadcast repeats are there once."""
    x = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)].reshape(-1)
    return np.concatenate([x.real, x.imag]) if x.dtype.kind == "c" else x.astype(float, copy=False)


def upstream(ends: Iterable[Tensor], goes_on: Callable[[Tensor], bool]) -> list[Tensor]:
    """In order: these, and the operands of each tensor found for which the search `goes_on`."""
    found = set(ends)
    pending = list(found)
    while pending:
        if goes_on(tensor := pending.pop()):
            new = set(tensor.operands) - found
            found |= new
            pending += new
    return sorted(found, key=lambda tensor: tensor.order)


class Trace:
    """An evaluation of a program's first stage.

    Tuples, calls and loops pass an array on as the same object, so its identity tells its maker.
    Raises `TooLarge` where the tensors would be too many to keep.
    """

    def __init__(self, side: Side, inputs: Inputs) -> None:
        self.side, self._inputs = side, inputs
        self.tensors: dict[Key, Tensor] = {}
        self._makers: dict[int, Tensor] = {}  # by the id of an array, which that tensor keeps alive
        self._made: dict[int, tuple[Array, Bound, list[Array]]] = {}  # and not yet of a tensor
        self._bytes = 0
        self._root: list[Any] = []
        with side.in_force():
            side.stages.evaluate(0, inputs, None, self._see, self._around)
        self._made.clear()
        shapes = side.stages.first.entry.root.shape.leaves()
        self.outputs = [
            self._makers.get(id(x))
            for x, shape in zip(self._root, shapes)
            if shape.dtype != "token"
        ]

    def _around(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        value = compute(operands)
        # A view, since a result can be the very operand, and has to be told from it.
        views = (x.view() for x in hlo.leaves(value))
        result: Value = hlo.shaped_like(bound.instruction.shape, views)
        results, arrays = list(hlo.leaves(result)), list(hlo.leaves(tuple(operands)))
        is_exchange = (
            is_border(bound.instruction) or bound.instruction.opcode in opcodes.COLLECTIVES
        )
        for leaf, x in enumerate(results):  # in an exchange, each operand goes its own way
            self._made[id(x)] = x, bound, arrays[leaf :: len(results)] if is_exchange else arrays
        return result

    def _see(self, seen: Seen) -> None:
        instruction, entry = seen.instruction, self.side.stages.first.entry
        results = zip(hlo.leaves(seen.value), instruction.shape.leaves())
        if instruction is entry.root and not seen.device:
            self._root = list(hlo.leaves(seen.value))
        if instruction.opcode in _PASSING_ON:
            return
        for leaf, (x, shape) in enumerate(results):
            key, maker = (seen.id, seen.run, leaf), self._makers.get(id(x))
            if isinstance(x, np.ndarray) and maker is None:
                self._add(key, instruction, shape.dtype, x).held[seen.device] = x
            elif maker and maker.instruction is instruction:
                maker.held[seen.device] = x

    def _add(self, key: Key, instruction: Instruction, dtype: str, x: Array) -> Tensor:
        _, bound, arrays = self._made.pop(id(x), (x, None, []))
        if key not in self.tensors:
            self.tensors[key] = Tensor(key, len(self.tensors), instruction, dtype, bound)
        tensor = self._makers[id(x)] = self.tensors[key]
        makers = [self._makers[id(x)] for x in arrays if id(x) in self._makers]
        if tensor.operands or len(makers) > len(instruction.operands):  # several devices' too
            makers = list(dict.fromkeys(m for m in makers if m not in tensor.operands))
        tensor.operands += makers
        tensor.depth = max((t.depth + 1 for t in tensor.operands if not t.is_literal), default=0)
        tensor.is_literal = bound is not None and all(t.is_literal for t in tensor.operands)
        self._bytes += 0 if arrays and np.may_share_memory(x, arrays[0]) else x.nbytes
        if self._bytes > MOST_BYTES or len(self.tensors) > MOST_TENSORS:
            raise TooLarge
        return tensor

    def measure_errors(self) -> None:
        def see(seen: Seen) -> None:
            if seen.instruction.opcode in _PASSING_ON:
                return
            for leaf, x in enumerate(hlo.leaves(seen.value)):
                tensor = self.tensors.get((seen.id, seen.run, leaf))
                if tensor and tensor.is_recognisable and isinstance(x, np.ndarray):
                    _note_error(tensor, seen.device, x)

        with self.side.in_force():
            for trial in _TRIALS:
                self.side.stages.evaluate(0, self._inputs, trial, see)

    @cached_property
    def axes(self) -> list[Axes]:
        """Every choice among the axes of each mesh, the smallest first."""
        text = self.side.record.tables.first_text.replace('\\"', '"')
        choices: dict[tuple[str, ...], Axes] = {}
        for match in {match[0]: match for match in re.finditer(MESH, text)}.values():
            mesh = Mesh.read(match)
            quoted = [name for name, size in mesh.sizes.items() if size > 1]
            for count in range(1, len(quoted) + 1):
                for chosen in combinations(quoted, count):
                    names = tuple(name.strip("'\"") for name in chosen)
                    choices[names] = Axes(names, mesh.arranged([",".join(chosen)]).T.tolist())
        return list(choices.values())

    @cached_property
    def _equations(self) -> dict[str, int | None]:
        return {origin.id: origin.equation for origin in self.side.record.tables.origins}

    def equation(self, tensor: Tensor) -> int | None:
        return self._equations.get(tensor.key[0])


def _note_error(tensor: Tensor, device: int, disturbed: Array) -> None:
    x = tensor.held.get(device)
    if x is None or not is_inexact(x) or not tensor.floor:
        return
    if device and x is tensor.held.get(0):
        return
    error = distance(disturbed, x, 0) / (magnitude(x) + tensor.floor)
    tensor.error = max(tensor.error, float(error.max(initial=0, where=np.isfinite(error))))
