"""Loops: how often one runs, and which of its carries are no cycle at all."""

from dataclasses import dataclass, field

import hlo
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.alphabet import Actions
from hlo import Instruction, Module


@dataclass(eq=False)
class Loop:
    """The nodes of a `while`, one of each list for each tensor in its tuple."""

    instruction: Instruction
    module: Module
    parent: "Loop | None"
    inputs: list[int]
    carries: list[int]
    exits: list[int] = field(default_factory=list)
    condition: int = -1
    trip_count: int | None = None

    @property
    def depth(self) -> int:
        return 1 + self.parent.depth if self.parent else 0


def simplify_loop(
    loop: Loop, actions: list[Action], operands: list[tuple[int, ...]], made: Actions
) -> None:
    """Make silent the carries that never change, and all those of a loop that runs at most once.

    Hoisting invariant code and unwrapping such a loop are then bisimulations.
    """

    def beneath(node: int) -> int:
        while actions[node].moves == ():
            node = operands[node][0]
        return node

    def constant(node: int) -> Action | None:
        while actions[node].moves is not None:
            node = operands[node][0]
        action = actions[node]
        scalar = action.kind is Kind.CONSTANT and (action.uniform or action.shape.size == 1)
        return action if scalar else None

    def forward(node: int, source: int) -> None:
        actions[node] = made.structural(Kind.PASS, actions[node].shape)
        operands[node] = (source,)

    updates = [operands[carry][1] for carry in loop.carries]
    for start, carry, update, last in zip(loop.inputs, loop.carries, updates, loop.exits):
        refilled = constant(start) is not None and constant(start) is constant(update)
        if (
            refilled
            or beneath(update) == carry
            or (not actions[carry].shape.size and actions[carry].shape.dtype != "token")
        ):
            forward(carry, start)
            forward(last, carry)

    def number(node: int) -> int | None:
        action = constant(node)
        if action is None or action.bound is None or action.shape.dtype[0] not in "su":
            return None
        return int(hlo.semantics.constant(action.bound.instruction.operation).flat[0])

    def counted() -> int | None:
        """The trips of `for (i = a; i < b; i += c)`, which is how JAX writes a scan."""
        test = beneath(loop.condition)
        comparison = actions[test].bound
        if not comparison or comparison.instruction.attributes.get("direction") != "LT":
            return None
        counter, bound = beneath(operands[test][0]), number(operands[test][1])
        if counter not in loop.carries or actions[counter].kind is not Kind.CARRY:
            return None
        start, update = number(operands[counter][0]), beneath(operands[counter][1])
        if actions[update].opcode != "add" or beneath(operands[update][0]) != counter:
            return None
        step = number(operands[update][1])
        if start is None or bound is None or step is None or step < 1:
            return None
        trips = max(0, -((start - bound) // step))
        wraps = start + trips * step > hlo.semantics.limits(actions[counter].shape.dtype).max
        return None if wraps else trips

    config = hlo.backend_config(loop.instruction.attributes.get("backend_config", ""))
    known = config.get("known_trip_count")
    trips = counted()
    loop.trip_count = trips if trips is not None or known is None else int(known.get("n", 0))
    if trips in (0, 1):  # XLA's own count is a claim, and nothing is built on it
        for start, carry, update, last in zip(loop.inputs, loop.carries, updates, loop.exits):
            forward(carry, start)
            forward(last, update if trips else carry)
