"""Hands modules to another process, sending only the parts that it does not have yet.

A part is an operation, an instruction or a computation. Both ends number the parts in the order in
which they first appear, so what the sender's modules share, the receiver's share too.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import chain, count
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from hlo.ir import Computation, Instruction, Module, Operation
from hlo.source import FrameTables

Part = TypeVar("Part", Operation, Instruction, Computation)


class _Parts(NamedTuple):
    operations: list[Operation]
    instructions: list[Instruction]
    computations: list[Computation]


class _PackedComputation(NamedTuple):
    name: str
    instructions: list[int]
    root: int
    parameters: list[int]
    called: tuple[str, ...]
    attributes: Mapping[str, str]
    callers: list[int]


class Packed(NamedTuple):
    """A module that refers to its parts by number, with the parts that are new."""

    operations: list[Operation]
    instructions: dict[str, list[Any]]  # a column for each field
    computations: list[_PackedComputation]
    name: str
    attributes: Mapping[str, str]
    order: list[int]  # of all its computations
    entry: int
    frame_tables: str


class Sender:
    """`first` is a module that the receiver has an equal of."""

    def __init__(self, first: Module) -> None:
        self._numbers = dict(zip(chain(*_new_parts(first, ())), count()))

    def pack(self, module: Module) -> Packed:
        new = _new_parts(module, self._numbers)
        self._numbers.update(zip(chain(*new), count(len(self._numbers))))
        columns = {
            field.name: list(map(attrgetter(field.name), new.instructions))
            for field in fields(Instruction)
        }
        return Packed(
            new.operations,
            columns | {"operation": self._numbered(columns["operation"])},
            [self._pack_computation(computation) for computation in new.computations],
            module.name,
            module.attributes,
            self._numbered(module.computations),
            self._numbers[module.entry],
            module.frame_tables.text,
        )

    def _pack_computation(self, computation: Computation) -> _PackedComputation:
        return _PackedComputation(
            computation.name,
            self._numbered(computation.instructions),
            self._numbers[computation.root],
            self._numbered(computation.parameters),
            computation.called,
            computation.attributes,
            self._numbered(computation.callers),
        )

    def _numbered(self, parts: Iterable[Part]) -> list[int]:
        return list(map(self._numbers.__getitem__, parts))


class Receiver:
    """It must unpack all that the sender packed, in order."""

    def __init__(self, first: Module) -> None:
        self._parts: list[Any] = list(chain(*_new_parts(first, ())))
        self._frame_tables = first.frame_tables

    def unpack(self, packed: Packed) -> Module:
        self._parts += packed.operations
        columns = packed.instructions | {"operation": self._named(packed.instructions["operation"])}
        self._parts += map(Instruction, *columns.values())
        self._parts += map(self._unpack_computation, packed.computations)
        if packed.frame_tables != self._frame_tables.text:
            self._frame_tables = FrameTables(packed.frame_tables)
        computations, entry = self._named(packed.order), self._parts[packed.entry]
        return Module(packed.name, packed.attributes, computations, entry, self._frame_tables)

    def _unpack_computation(self, packed: _PackedComputation) -> Computation:
        return Computation(
            packed.name,
            self._named(packed.instructions),
            self._parts[packed.root],
            self._named(packed.parameters),
            packed.called,
            packed.attributes,
            self._named(packed.callers),
        )

    def _named(self, numbers: Sequence[int]) -> tuple[Any, ...]:
        return tuple(map(self._parts.__getitem__, numbers))


def _new_parts(module: Module, known: Container[object]) -> _Parts:
    def new(parts: Iterable[Part]) -> list[Part]:
        return list(dict.fromkeys([part for part in parts if part not in known]))

    computations = new(module.computations)
    instructions = new(chain.from_iterable(c.instructions for c in computations))
    operations = new(instruction.operation for instruction in instructions)
    return _Parts(operations, instructions, computations)
