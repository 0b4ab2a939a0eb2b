"""Writes a small HLO module, one instruction at a time."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlo.ir import Module
from hlo.parser import parse
from hlo.shapes import Shape, array_type, parse_shape


class Node(NamedTuple):
    name: str
    shape: Shape


def braces(numbers: Iterable[object]) -> str:
    return f"{{{','.join(map(str, numbers))}}}"


def array(dtype: str, dims: Iterable[int]) -> Shape:
    return parse_shape(array_type(dtype, dims))


class Builder:
    def __init__(self, parameters: Sequence[Shape]) -> None:
        self.lines: list[str] = []
        self.callees: list[str] = []
        self.parameters = [self._line(s, f"parameter({k})") for k, s in enumerate(parameters)]

    def _line(self, shape: Shape, text: str) -> Node:
        node = Node(f"%v{len(self.lines)}", shape)
        self.lines.append(f"{node.name} = {shape} {text}")
        return node

    def emit(self, opcode: str, shape: Shape, *operands: Node, **attributes: object) -> Node:
        call = f"{opcode}({', '.join(x.name for x in operands)})"
        return self._line(shape, ", ".join([call, *(f"{k}={v}" for k, v in attributes.items())]))

    def scalar(self, dtype: str, value: complex) -> Node:
        literal = f"({value.real}, {value.imag})" if dtype[0] == "c" else f"{value.real:.17g}"
        return self._line(array(dtype, ()), f"constant({literal})")

    def full(self, shape: Shape, value: complex) -> Node:
        return self.emit("broadcast", shape, self.scalar(shape.dtype, value), dimensions="{}")

    def apply(self, opcode: str, *operands: Node | complex) -> Node:
        """An elementwise opcode. Numbers are broadcast, and all take the first node's type."""
        shape = next(x.shape for x in operands if isinstance(x, Node))
        nodes = [
            self.convert(x, shape.dtype) if isinstance(x, Node) else self.full(shape, x)
            for x in operands
        ]
        return self.emit(opcode, shape, *nodes)

    def scale(self, x: Node, factor: complex) -> Node:
        return x if factor == 1 else self.apply("multiply", x, factor)

    def convert(self, x: Node, dtype: str) -> Node:
        return x if x.shape.dtype == dtype else self.emit("convert", array(dtype, x.shape.dims), x)

    def add_bias(self, x: Node, bias: Node, axis: int) -> Node:
        shape = array(bias.shape.dtype, x.shape.dims)
        return self.apply("add", x, self.emit("broadcast", shape, bias, dimensions=braces([axis])))

    def finish(self, shape: Shape, results: Sequence[Node]) -> Module:
        """The module that returns `results`. The rest of a tuple is scratch memory, here zero."""
        if shape.is_tuple:
            scratch = [self.full(element, 0) for element in shape.elements[len(results) :]]
            root = self.emit("tuple", shape, *results, *scratch)
        else:
            (root,) = results
        lines = [
            f"ROOT {line}" if line.startswith(f"{root.name} ") else line for line in self.lines
        ]
        return parse("\n".join(["HloModule library", *self.callees, "ENTRY %main {", *lines, "}"]))
