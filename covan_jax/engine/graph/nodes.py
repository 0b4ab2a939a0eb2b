"""The parts of the graph. It has no tuples, fusions or calls: only tensors and their classes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.views import View
from covan_jax.modes import extent
from hlo import Computation, Instruction, Shape
from hlo.semantics import Bound

Value = Any
"""A node, or a tuple of values."""

Signature = tuple[Any, ...]
"""A label, and then the classes of the operands."""

by_number = attrgetter("number")
_next_number = count().__next__


class Node:
    """A tensor at one call site. It lasts for as long as its line of text stays the same.

    When a pass replaces what a line reads, its node is *rewired*: only `operands` changes.
    `cls`, `view` and `base` are set once the node is live. `users` has one entry for each edge
    from a live node, and a node is live if it or a sibling has a user or is a root.
    """

    __slots__ = (
        *("action", "operands", "shape", "instruction", "context", "number"),
        *("cls", "view", "base", "users", "siblings", "live", "removed"),
    )

    cls: "Class"
    view: View  # on the array of its class
    base: "Node"  # the nearest node at or below it that is not silent

    def __init__(
        self,
        action: Action,
        operands: tuple["Node", ...],
        shape: Shape,
        instruction: Instruction,
        context: "Context",
    ) -> None:
        self.action = action
        self.operands = operands
        self.shape = shape  # with its layout, which an action does not know
        self.instruction = instruction
        self.context = context
        self.number = _next_number()  # in the order of making
        self.users: list[Node] = []
        self.siblings: tuple[Node, ...] = ()  # all the results of its instruction, if several
        self.live = False
        self.removed = False

    def release(self) -> None:
        """Once no stage has it: let go of other nodes and of itself, as the collector is paused."""
        self.operands = self.siblings = ()
        if hasattr(self, "base"):
            del self.base

    def __repr__(self) -> str:
        return f"<node {self.number}: {self.action.opcode} of %{self.instruction.name}>"


class Class:
    """A flat array, of which each of its nodes is a view.

    It stands for one value for ever. Its definition, from `signature` to `literal`, says how the
    latest stage computes that value.
    """

    __slots__ = (
        *("signature", "action", "operands", "views", "view", "node", "literal"),
        *("number", "size", "members", "loop", "repeat"),
    )

    def __init__(
        self,
        signature: Signature,
        action: Action,
        operands: tuple["Class", ...],
        views: tuple[View, ...],
        view: View,
        node: Node,
    ) -> None:
        self.signature = signature  # empty for a carry and for an elided constant
        self.action = action
        self.operands = operands
        self.views = views  # of the operands, on their classes
        self.view = view  # of the action's result, on this class
        self.node = node  # the one that it was defined from, which may since have been released
        self.literal = _literal_steps(action, operands)
        self.number = _next_number()
        self.size = extent(view.modes)
        self.members = 0  # the live nodes in it that are not silent
        self.loop: Loop | None = None  # of a carry or an exit
        self.repeat = 0  # of an effect: how many equal ones come before it

    def __repr__(self) -> str:
        return f"<class {self.number}: {self.action.opcode} of %{self.node.instruction.name}>"


def _literal_steps(action: Action, operands: tuple[Class, ...]) -> int:
    """How many steps compute it from printed constants alone, or 0 if none do."""
    if not operands:
        return int(action.kind is Kind.CONSTANT or action.opcode in ("iota", "partition-id"))
    if not operands[0].literal or action.effect:
        return 0
    steps = [operand.literal for operand in operands]
    return 1 + max(steps) if all(steps) else 0


class Context:
    """A computation at one call site, with what each of its lines made.

    `values` is by operand, so it has `state#1` as well as `state`. `made` has a key for each
    line of `computation` but the parameters.
    """

    __slots__ = (
        *("caller", "parent", "fusion", "loop", "library_call"),
        *("computation", "values", "made", "callees"),
    )

    def __init__(self, caller: Instruction | None = None, parent: "Context | None" = None) -> None:
        self.caller = caller
        self.parent = parent
        self.fusion: Context | None = parent and parent.fusion  # the outermost
        self.loop: Context | None = parent and parent.loop  # the innermost loop's test
        # The custom call whose meaning this is. Its nodes count as that instruction's.
        self.library_call: Instruction | None = parent.library_call if parent else None
        self.computation: Computation | None = None
        self.values: dict[str, Value] = {}
        self.made: dict[Instruction, tuple[Node, ...]] = {}
        self.callees: dict[str, list[Context]] = {}  # by the name of their caller


@dataclass(eq=False)
class Loop:
    """A `while` in one stage. Each list has a node for each tensor in its tuple."""

    test: Context  # it stands for the loop in all stages that leave its name
    whole: Bound  # runs all its iterations
    starts: list[Node]
    carries: list[Node]  # silent where a tensor never changes
    updates: list[Node]
    condition: Node
    exits: list[Node] = field(default_factory=list)
    trip_count: int | None = None
    declared: bool = False  # the trip count is XLA's claim, and was not counted

    @property
    def parent(self) -> Context | None:
        """The test of the loop around it."""
        return _enclosing_loop(self.test)

    @property
    def depth(self) -> int:
        depth, around = 0, self.parent
        while around:
            depth, around = depth + 1, _enclosing_loop(around)
        return depth

    def holds(self, node: Node) -> bool:
        """Whether it is a carry, or is computed on each iteration."""
        test = node.context.loop
        while test and test is not self.test:
            test = _enclosing_loop(test)
        return test is not None or node in self.carries

    def cycle(self) -> list[Node]:
        """The carries that go round."""
        return [carry for carry in self.carries if not carry.action.silent]


def _enclosing_loop(test: Context) -> Context | None:
    return test.parent.loop if test.parent else None


def reachable(roots: Iterable[Node]) -> set[Node]:
    """The nodes that these depend on, with themselves."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.operands
            pending += node.siblings
    return found


def is_fill(node: Node) -> bool:
    """Whether it is a scalar constant or a broadcast of one. XLA shares those freely."""
    return node.base.action.fill
