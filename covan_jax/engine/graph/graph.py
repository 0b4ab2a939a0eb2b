"""A module as a graph of tensors, with no tuples, fusions or calls left in it."""

from dataclasses import dataclass, field
from typing import Any

from covan_jax.engine.graph.actions import Action
from covan_jax.engine.graph.loops import Loop
from hlo import Instruction, Shape

Value = Any  # a node, or a tuple of values


@dataclass(eq=False, slots=True)
class Row:
    """An instruction at one call site. Only the first and the last stage list theirs."""

    id: str
    instruction: Instruction
    parent: "Row | None"
    fusion: "Row | None"  # the outermost
    operands: tuple["Row", ...]
    value: Value = ()
    nodes: range = range(0)  # those made by it and by all that it calls
    applied: bool = False  # part of a scalar function
    guarded: bool = False  # in a branch in a loop


@dataclass(eq=False)
class Graph:
    """Nodes are numbers. Operands come before their users, except where a carry looks ahead."""

    actions: list[Action] = field(default_factory=list)
    operands: list[tuple[int, ...]] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    fusions: list[Instruction | None] = field(default_factory=list)  # the outermost
    parameters: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    effects: list[int] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    scopes: list[range] = field(default_factory=list)  # the nodes of each loop body and branch
    rows: list[Row] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.actions)

    def roots(self) -> list[int]:
        return [*self.outputs, *self.effects, *self.parameters]

    def used(self) -> set[int]:
        used, todo = set(), self.roots()
        while todo:
            if (node := todo.pop()) not in used:
                used.add(node)
                todo += self.operands[node]
        return used


def pick(value: Value, index: int) -> Value:
    """An asynchronous start stands for its result, whatever tuple it is written as."""
    return value[min(index, len(value) - 1)] if isinstance(value, tuple) else value


def element(values: dict[str, Value], operand: str) -> Value:
    name, *path = operand.split("#")
    value = values[name]
    for index in path:
        value = pick(value, int(index))
    return value
