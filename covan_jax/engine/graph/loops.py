"""Loops: how often one runs, and which of its carries are no cycle at all."""

import hlo
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.nodes import Class, Loop, Node


def handed_on(body: hlo.Computation, count: int) -> list[bool]:
    """For each of a loop's tensors, whether the text of its body returns it as it came."""
    (state,) = body.parameters
    if body.root.opcode != "tuple" or len(body.root.operands) != count:
        return [False] * count
    positions = {f"{state.name}#{k}": k for k in range(count)}
    for line in body.instructions:
        if line.operands == (state.name,) and line.opcode == "get-tuple-element":
            positions[line.name] = int(line.attributes["index"])
    return [positions.get(name) == k for k, name in enumerate(body.root.operands)]


def settle(loop: Loop) -> list[bool]:
    """Count the loop's trips, and say for each carry whether it is only ever its start."""
    positions = {carry: k for k, carry in enumerate(loop.carries)}

    def beneath(node: Node) -> Node:
        while node not in positions and node.action.moves == ():
            (node,) = node.operands
        return node

    def fill(node: Node) -> Action | None:
        while node not in positions and node.action.silent:
            (node,) = node.operands
        return node.action if node.action.fill else None

    def is_invariant(start: Node, carry: Node, update: Node) -> bool:
        empty = not carry.shape.size and carry.shape.dtype != "token"
        refilled = fill(start) is not None and fill(start) is fill(update)
        return empty or refilled or beneath(update) is carry

    invariant = list(map(is_invariant, loop.starts, loop.carries, loop.updates))

    def number(node: Node) -> int | None:
        k = positions.get(beneath(node))
        return _integer(fill(loop.starts[k] if k is not None and invariant[k] else node))

    # JAX writes a scan as `for (i = start; i < bound; i += step)`.
    test = beneath(loop.condition)
    if test.action.opcode == "compare" and test.instruction.attributes.get("direction") == "LT":
        counter, bound = beneath(test.operands[0]), number(test.operands[1])
        if (k := positions.get(counter)) is not None:
            start, update = number(loop.starts[k]), beneath(loop.updates[k])
            if update.action.opcode == "add" and beneath(update.operands[0]) is counter:
                step = number(update.operands[1])
                loop.trip_count = _trips(start, bound, step, counter.shape.dtype)
    return [True] * len(invariant) if loop.trip_count in (0, 1) else invariant


def _trips(start: int | None, bound: int | None, step: int | None, dtype: str) -> int | None:
    if start is None or bound is None or step is None or step < 1:
        return None
    trips = max(0, -((start - bound) // step))
    wraps = start + trips * step > hlo.semantics.limits(dtype).max
    return None if wraps else trips


def declared_trips(instruction: hlo.Instruction) -> int | None:
    """XLA's own count. It is a claim, so no equality is built on it."""
    config = hlo.backend_config(instruction.attributes.get("backend_config", ""))
    known = config.get("known_trip_count")
    return None if known is None else int(known.get("n", 0))


def induction_step(carry: Class) -> int | None:
    """The constant that each iteration adds to an integer carry, if that is all it does."""
    if carry.action.kind is not Kind.CARRY or carry.size != 1:
        return None
    update = carry.operands[1]
    if update.action.opcode != "add" or carry not in update.operands:
        return None
    other = update.operands[1 - update.operands.index(carry)]
    return _integer(other.action if other.action.fill else None)


def _integer(fill: Action | None) -> int | None:
    if fill is None or fill.bound is None or fill.shape.dtype[0] not in "su" or not fill.shape.size:
        return None
    return int(hlo.semantics.constant(fill.bound.instruction.operation).flat[0])
