"""A module with its short loops written out, and the graph that knows their counters' values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

import hlo
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.classes import Quotient
from covan_jax.engine.graph.devices import Mask
from covan_jax.engine.graph.exchanges import Array
from covan_jax.engine.graph.nodes import Class, Loop, Node
from hlo import Computation, Instruction, Module, Operation, Shape, semantics

MOST_TRIPS = 128
ITERATION = "@"  # between a loop's name and the number of an iteration


def count_trips(loop: Loop) -> int | None:
    """By running the scalars that its condition reads. None if it reads more, or runs long."""

    @cache
    def value(cls: Class, trip: int) -> Array:
        action = cls.action
        if cls.size != 1 or action.devices > 1 or action.shape.size != 1:
            raise semantics.Unsupported("the condition reads a tensor")
        if action.kind is Kind.CARRY and cls.loop and cls.loop.depth == loop.depth:
            return value(cls.operands[1], trip - 1) if trip else value(cls.operands[0], -1)
        if action.bound is None:
            raise semantics.Unsupported("the condition reads an argument")
        return action.bound.sample(np.zeros(1, int), lambda k, at: read(cls.operands[k], trip, at))

    def read(cls: Class, trip: int, at: Array) -> Array:
        return value(cls, trip).repeat(at.size).reshape(at.shape)

    try:
        ends = (trip for trip in range(MOST_TRIPS + 1) if not value(loop.condition.cls, trip))
        return next(ends, None)
    except (semantics.Unsupported, RecursionError):
        return None


def unrolled(module: Module, trips: Mapping[Instruction, int]) -> Module:
    """Each of these loops becomes so many calls of its body."""

    def calls(line: Instruction) -> list[Instruction]:
        if line not in trips:
            return [line]
        names = [f"{line.name}{ITERATION}{trip}" for trip in range(1, trips[line])] + [line.name]
        call = Operation("call", line.shape, {})
        return [
            Instruction(name, call, (given,), line.called[1:], ("to_apply",))
            for name, given in zip(names, [*line.operands, *names])
        ]

    def written_out(old: Computation) -> Computation:
        if trips.keys().isdisjoint(old.callers):
            return old
        lines = tuple(new for line in old.instructions for new in calls(line))
        root = next(line for line in lines if line.name == old.root.name)
        callers = tuple(line for line in lines if line.called)
        return replace(old, instructions=lines, root=root, callers=callers)

    computations = {old: written_out(old) for old in module.computations}
    parts = tuple(computations.values())
    return replace(module, computations=parts, entry=computations[module.entry])


def size_of(module: Module) -> int:
    """Its instructions, counted at each call site."""
    sizes: dict[str, int] = {}
    for computation in module.computations:
        called = (sizes[name] for line in computation.callers for name in line.called)
        sizes[computation.name] = len(computation.instructions) + sum(called)
    return sizes[module.entry.name]


class FoldingQuotient(Quotient):
    """Knows what the number of an iteration decides: integers, and the choices made by those."""

    def classify(self, node: Node, spread: Mask = ()) -> None:
        super().classify(node, spread)
        if node.action.kind is Kind.WORK and (same := self._chosen(node) or self._folded(node)):
            node.cls, node.view = same.cls, same.view

    def _chosen(self, node: Node) -> Node | None:
        if node.action.opcode != "select" or not node.operands[0].cls.action.fill:
            return None
        return node.operands[1 if self.indices.array(node.operands[0].cls)[0] else 2]

    def _folded(self, node: Node) -> Node | None:
        shape = node.action.shape
        if not node.cls.literal or node.view.size != 1 or shape.dtype[0] not in "psu":
            return None
        try:
            (value,) = self.indices.array(node.cls).tolist()
        except semantics.Unsupported:
            return None
        action = self.actions.of(_constant(shape, value), (), {})
        constant = Node(action, (), shape, node.instruction, node.context)
        super().classify(constant)
        return constant


@cache
def _constant(shape: Shape, value: int) -> Instruction:
    literal = "{" * len(shape.dims) + str(value).lower() + "}" * len(shape.dims)
    return hlo.parse(f"f {{ ROOT c = {shape} constant({literal}) }}").entry.root
