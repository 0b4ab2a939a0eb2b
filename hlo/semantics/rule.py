"""What every opcode's rule is given, and what it offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np

from hlo import attributes
from hlo.ir import Instruction
from hlo.semantics.values import Array, Value
from hlo.shapes import Shape

Read: TypeAlias = Callable[[int, Array], Array]
Watch: TypeAlias = Callable[[str, Instruction, Sequence[Value], Value], None]


class Callee(Protocol):
    """A computation that an instruction calls."""

    @property
    def combiner(self) -> str | None: ...

    def run(self, arguments: Sequence[Value], watch: Watch | None = None) -> Any: ...

    def map(self, arguments: Sequence[Array]) -> Any:
        """Apply a computation on scalars to every element of arrays that broadcast together."""


@dataclass(frozen=True)
class Site:
    """An instruction in its context. Opcode and shape differ from its own in an async start."""

    instruction: Instruction
    opcode: str
    shape: Shape
    operands: Sequence[Shape]
    called: Sequence[Callee]

    @property
    def attributes(self) -> Mapping[str, str]:
        return self.instruction.attributes

    def ints(self, name: str) -> tuple[int, ...]:
        return attributes.ints(self.attributes.get(name, ""))

    def number(self, name: str, default: int = 1) -> int:
        return int(self.attributes.get(name, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.attributes[name] == "true" if name in self.attributes else default


class Rule(ABC):
    """The meaning of one instruction, with its attributes parsed."""

    reads: tuple[int, ...] | None = None
    pieces: tuple[int, ...] = ()  # the operands that each make up a part of the result

    def __init__(self, site: Site) -> None:
        self.site = site

    @abstractmethod
    def compute(self, *operands: Any) -> Any: ...

    def watched(self, operands: Sequence[Value], watch: Watch | None) -> Any:
        return self.compute(*operands)

    def sample(self, index: Array, read: Read) -> Array:
        """The elements at `index`, which is flat and not empty. Rules with `reads` have this."""
        raise NotImplementedError

    def land(self, operand: int, index: Array, read: Read) -> Array:
        """Where some elements of one of the `pieces` end up in the result, for those that do."""
        raise NotImplementedError


Rules: TypeAlias = dict[str, Callable[[Site], Rule]]


def function(compute: Callable[..., Any]) -> Callable[[Site], Rule]:
    """The rule for an opcode that only computes: `compute(site, *operands)`."""

    class Function(Rule):
        def compute(self, *operands: Any) -> Any:
            return compute(self.site, *operands)

    return Function


def row_major(dims: Sequence[int]) -> list[int]:
    """The distance between neighbours along each axis, in flat positions."""
    return [prod(dims[axis + 1 :]) for axis in range(len(dims))]


def others(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def pick(items: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [items[axis] for axis in axes]


def offsets(dims: Sequence[int], strides: Sequence[int]) -> Array:
    """The flat positions of a strided block, in row-major order."""
    result = np.zeros(1, np.int64)
    for size, stride in zip(dims, strides):
        result = (result[:, None] + np.arange(size) * stride).reshape(-1)
    return result


class Affine:
    """Maps flat positions in `dims` to `start` plus each coordinate times its stride."""

    def __init__(self, dims: Sequence[int], strides: Sequence[int], start: int = 0) -> None:
        self.start = start
        self.terms: list[tuple[int, int, int]] = []
        for step, size, stride in zip(row_major(dims), dims, strides):
            if size == 1 or stride == 0:
                continue
            if self.terms and self.terms[-1][::2] == (step * size, stride * size):
                size *= self.terms.pop()[1]  # Axes that stay neighbours count as one.
            self.terms.append((step, size, stride))

    def __call__(self, index: Array) -> Array:
        result = np.full(index.shape, self.start, np.int64)
        for step, size, stride in self.terms:
            result += index // step % size * stride
        return result


def read_where(read: Read, operand: int, positions: Array, wanted: Array, rest: Array) -> Array:
    """Overwrite `rest` with the operand's elements where they are wanted, reading no others."""
    if wanted.any():
        rest[wanted] = read(operand, positions[wanted])
    return rest


def read_scalar(read: Read, operand: int) -> Array:
    return read(operand, np.zeros(1, np.int64)).reshape(())


def as_index(x: Array) -> Array:
    """Integers of any type as int64, with those too large for it kept large."""
    return np.asarray(np.minimum(x, 2**62) if x.dtype == np.uint64 else x, np.int64)


def coordinates(index: Array, dims: Sequence[int]) -> Sequence[Array]:
    return np.unravel_index(index, dims) if dims else ()


def as_list(value: Any) -> list[Any]:
    """The results of an instruction or a computation that may be variadic."""
    return list(value) if isinstance(value, tuple) else [value]


def from_list(results: Sequence[Array]) -> Value:
    return results[0] if len(results) == 1 else tuple(results)
