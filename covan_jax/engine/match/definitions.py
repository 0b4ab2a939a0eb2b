"""How a class is computed, for a check. What is in a loop needs more than its own operation."""

from collections.abc import Callable
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.loops import induction_step
from covan_jax.engine.graph.nodes import Class, Node
from covan_jax.engine.graph.views import View, plain_view
from covan_jax.engine.match.packing import packed
from covan_jax.engine.match.relation import Relation

_MAX_LOOP_STEPS = 50_000  # instructions, over all the iterations of a loop that is run whole
_FLOAT_BITS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23)}  # exponent and mantissa
_COUNT = hlo.parse_shape("s64[]")


class Definition(NamedTuple):
    action: Action
    operands: tuple[Class, ...]
    views: tuple[View, ...]
    view: View

    @property
    def devices(self) -> int:
        return max([self.action.devices, self.view.devices, *(v.devices for v in self.views)])


class Definitions:
    """`is_invariant` checks whether a carry's update gives the carry back."""

    def __init__(
        self, relation: Relation, actions: Actions, is_invariant: Callable[[Class], bool]
    ) -> None:
        self.relation, self._actions, self._is_invariant = relation, actions, is_invariant
        self._counts: dict[tuple[Class, Kind], Class] = {}

    def of(self, cls: Class) -> Definition | str:
        """Its definition, or why it has to be an input."""
        action = cls.action
        if action.kind in (Kind.CARRY, Kind.EXIT):
            return self._in_loop(cls)
        if _rounds_to_its_own_type(action):  # a check does not round to that type either
            copy = self._actions.structural(Kind.ARRANGE, action.shape)
            return Definition(copy, cls.operands, cls.views, cls.view)
        if found := packed(cls):
            total = self._actions.all_reduce(action.shape, found.summed)
            return Definition(total, (found.summand,), (found.view,), cls.view)
        if action.kind is Kind.PARAMETER:
            return "it reads an argument that the other stage lacks"
        if action.kind is Kind.ELIDED:
            return "the dump leaves out the elements of a large constant"
        if action.effect:
            return f"{name_of(cls)} has a side effect"
        if action.opaque:
            return f"{action.opcode} depends on other devices"
        if action.bound and action.devices == 1 and action.bound.obstacle:
            return action.bound.obstacle
        if action.opcode == "custom-call" and self.relation.is_related(cls):
            return f"{name_of(cls)} is a library's"
        return Definition(action, cls.operands, cls.views, cls.view)

    def operands(self, cls: Class) -> tuple[Class, ...]:
        """What it is computed from within one iteration."""
        if cls.action.kind in (Kind.CARRY, Kind.EXIT):
            counted = self._counted(cls)
            return counted.operands if counted else ()
        return cls.operands

    def _in_loop(self, cls: Class) -> Definition | str:
        if counted := self._counted(cls):
            return counted
        carry = _carry_of(cls)
        if self.relation.is_related(carry):
            return "it depends on all the iterations of a loop"
        if self._is_invariant(carry):
            copy = self._actions.structural(Kind.ARRANGE, cls.action.shape)
            return Definition(copy, carry.operands[:1], carry.views[:1], cls.view)
        if cls is carry:
            return "a loop carries a tensor that no loop of the other stage was seen to carry"
        return self._whole_loop(cls)

    def _counted(self, cls: Class) -> Definition | None:
        """An induction variable is its start and so many steps, in both stages of a paired loop."""
        carry = _carry_of(cls)
        step, loop = induction_step(carry), carry.loop
        if carry in self.relation.fresh and loop:
            loop = self.relation.loops.get(loop)
        if step is None or loop is None or loop not in self.relation.loops.values():
            return None
        # Inside the loop the count is of the iterations so far, and after it of them all.
        key, one = (loop.condition.cls, cls.action.kind), plain_view(())
        if key not in self._counts:
            count = self._actions.structural(Kind.PARAMETER, _COUNT, "iterations")
            self._counts[key] = Class((), count, (), (), one, cls.node)
        action = self._actions.structural(Kind.INDUCTION, cls.action.shape, step)
        operands = carry.operands[0], self._counts[key]
        return Definition(action, operands, (carry.views[0], one), cls.view)

    def _whole_loop(self, exit: Class) -> Definition | str:
        """As a function of all that its loop is given, if the loop is short enough to run."""
        loop = exit.loop
        assert loop is not None
        line, computations = loop.whole.instruction, loop.whole.computations
        if loop.trip_count is None:
            return "a loop of unknown length was not matched with one of the other stage"
        if loop.trip_count * len(computations[line.called[1]].instructions) > _MAX_LOOP_STEPS:
            return f"a loop of {loop.trip_count:,} iterations is too long to run"
        result = loop.carries.index(exit.node.operands[0]) if line.shape.is_tuple else None
        action = self._actions.of(line, (line.shape,), computations, result)
        operands, views = zip(*[self._given(exit, start) for start in loop.starts])
        return Definition(action, operands, views, exit.view)

    def _given(self, exit: Class, start: Node) -> tuple[Class, View]:
        """Zeros do for a tensor that nothing depends on, which has no class."""
        live = start.live if exit in self.relation.fresh else self.relation.change.was_live(start)
        if live:
            return start.cls, start.view
        zeros, view = (
            self._actions.structural(Kind.CONSTANT, start.shape),
            plain_view(start.shape.dims),
        )
        return Class((), zeros, (), (), view, start), view


def _rounds_to_its_own_type(action: Action) -> bool:
    if action.opcode != "reduce-precision" or action.bound is None:
        return False
    attributes = action.bound.instruction.attributes
    bits = int(attributes["exponent_bits"]), int(attributes["mantissa_bits"])
    return bits == _FLOAT_BITS.get(action.shape.dtype)


def _carry_of(cls: Class) -> Class:
    return cls.operands[0] if cls.action.kind is Kind.EXIT else cls


def name_of(cls: Class) -> str:
    """Its operation as a user knows it, and not its instruction, so that equal causes count up."""
    if cls.action.kind in (Kind.CARRY, Kind.EXIT):
        return "loop carry" if cls.action.kind is Kind.CARRY else "loop result"
    if cls.action.kind is Kind.BRANCH:
        return "conditional"
    if cls.action.kind is Kind.ARRANGE:
        return "reshape"
    if cls.action.opcode == "custom-call":
        return hlo.string(cls.node.instruction.attributes.get("custom_call_target", "custom-call"))
    return cls.action.opcode
