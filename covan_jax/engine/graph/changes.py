"""What a pass did to the graph."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class, Loop, Node, by_number, reachable
from hlo import semantics
from hlo.source import FrameTables

_BEYOND = 2  # steps


class Outline(NamedTuple):
    """The nodes of a stage that everything else hangs from."""

    parameters: list[Node]
    outputs: list[Node]
    effects: list[Node]
    loops: list[Loop]
    frames: FrameTables  # which its metadata points into

    def roots(self) -> list[Node]:
        return [*self.outputs, *self.effects, *self.parameters]


@dataclass(eq=False)
class Change:
    """Two stages at once. A node that is neither born nor dead is in both.

    Classes still have their old definitions and counts of members.
    """

    old: Outline
    new: Outline
    born: list[Node]  # live in the new stage alone, operands first
    died: list[Node]  # live in the old stage alone, in the order of their making
    rewired: dict[Node, tuple[Node, ...]]  # with their old operands
    added: list[Node]  # whether live or not
    complete: bool  # no node is in both
    partitions: bool = False  # the step gives each device its own part of the program

    def old_operands(self, node: Node) -> tuple[Node, ...]:
        """Of dead nodes too: one that was rewired as it died reads nodes that have no class."""
        return self.rewired.get(node, node.operands)

    def was_live(self, node: Node) -> bool:
        return node.live != (node in self._flipped)

    @cached_property
    def _flipped(self) -> set[Node]:
        return {*self.born, *self.died}

    def old_nodes(self) -> list[Node]:
        """All that were live. Unlike the rest, this costs as much as the whole stage."""
        survivors = reachable(self.new.roots()) - self._flipped
        return sorted([*self.died, *survivors], key=by_number)

    @cached_property
    def edges(self) -> list[tuple[Node, Node, Node]]:
        """(old operand, new operand, user) for each edge of a surviving node that has moved."""
        return [
            (old, new, user)
            for user, operands in self.rewired.items()
            if user.live
            for old, new in zip(operands, user.operands)
            if old is not new
        ]

    @cached_property
    def gains(self) -> Counter[Class]:
        """By class: how many members it has more than before."""
        gains = Counter([node.cls for node in self.born if not node.action.silent])
        gains.subtract(Counter([node.cls for node in self.died if not node.action.silent]))
        return gains

    @cached_property
    def fresh(self) -> dict[Class, None]:
        """The classes of the new stage alone, operands first."""
        classes = dict.fromkeys([node.cls for node in self.born])
        return _with_arrangements(cls for cls in classes if not cls.members)

    @cached_property
    def positions(self) -> dict[Class, int]:
        """By fresh class: its place in their order."""
        return {cls: position for position, cls in enumerate(self.fresh)}

    @cached_property
    def gone(self) -> dict[Class, None]:
        """The classes of the old stage alone."""
        classes, gains = dict.fromkeys([node.cls for node in self.died]), self.gains
        return _with_arrangements(cls for cls in classes if not cls.members + gains[cls])

    @cached_property
    def old_users(self) -> defaultdict[Class, list[Class]]:
        """By class: those that read it, among the classes of the dead nodes and their operands.

        A rewrite often reads through a tensor that others still need.
        """
        classes = _classes_of(self.died)
        for _ in range(_BEYOND):
            classes |= dict.fromkeys([operand for cls in classes for operand in cls.operands])
        return _users(classes)

    @cached_property
    def new_users(self) -> defaultdict[Class, list[Class]]:
        """By class: those that read it, among the classes of the newborn nodes."""
        return _users(_classes_of(self.born))

    @cached_property
    def conversions(self) -> dict[Class, float]:
        """By literal: the coarsest precision that a silent conversion gives it, in either stage."""
        coarsest: dict[Class, float] = defaultdict(float)
        for node in (*self.died, *self.born):
            if node.cls.literal and node.action.silent and node.action.opcode == "convert":
                coarsest[node.cls] = max(coarsest[node.cls], semantics.epsilon(node.shape.dtype))
        return coarsest


def _with_arrangements(classes: Iterable[Class]) -> dict[Class, None]:
    """With the views that are written out for them, which have no nodes to show that they exist."""
    found: dict[Class, None] = {}
    for cls in classes:
        _add_arranged(cls, found)
    return found


def _add_arranged(cls: Class, found: dict[Class, None]) -> None:
    for operand in cls.operands:
        if operand.action.kind is Kind.ARRANGE and cls.action.kind is not Kind.CARRY:
            _add_arranged(operand, found)
    found[cls] = None


def _classes_of(nodes: list[Node]) -> dict[Class, None]:
    # A silent node shows its operand's class, unless it has had to write a view out.
    made = [node.cls for node in nodes if node.base is node or node.cls is not node.base.cls]
    return _with_arrangements(dict.fromkeys(made))


def _users(classes: Iterable[Class]) -> defaultdict[Class, list[Class]]:
    users = defaultdict(list)
    for cls in classes:
        for operand in cls.operands:
            users[operand].append(cls)
    return users
