"""Loops: how often one runs, and which of its carries are no cycle at all."""

import operator
from collections.abc import Container

import hlo
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.nodes import Class, Loop, Node
from covan_jax.engine.graph.tilings import Tile, Untile
from covan_jax.engine.graph.views import Move, View, plain_view
from covan_jax.modes import plain

_SIGNS = {"add": 1, "subtract": -1}
_COMPARISONS = {name.upper(): getattr(operator, name) for name in "eq ge gt le lt ne".split()}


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
        return empty or refilled or _gives_back(update, carry, positions)

    invariant = list(map(is_invariant, loop.starts, loop.carries, loop.updates))

    def number(node: Node) -> int | None:
        k = positions.get(beneath(node))
        node = beneath(loop.starts[k] if k is not None and invariant[k] else node)
        if node.action.opcode == "negate":  # XLA writes `i - 1` so, until it folds the constant
            value = _integer(fill(node.operands[0]))
            return value and -value
        return _integer(fill(node))

    # As in `for (i = start; i < bound; i += step)`, which is how JAX writes a scan.
    test = beneath(loop.condition)
    if test.action.opcode == "compare":
        counter, bound = beneath(test.operands[0]), number(test.operands[1])
        if (k := positions.get(counter)) is not None:
            start, update = number(loop.starts[k]), beneath(loop.updates[k])
            sign, step = _SIGNS.get(update.action.opcode), None
            if sign and beneath(update.operands[0]) is counter:
                step = number(update.operands[1])
            if start is not None and bound is not None:
                direction = test.instruction.attributes["direction"]
                step = sign and step and sign * step
                loop.trip_count = _trips(start, direction, bound, step, counter.shape.dtype)
    return [True] * len(invariant) if loop.trip_count in (0, 1) else invariant


def _gives_back(update: Node, carry: Node, carries: Container[Node]) -> bool:
    """Whether silent steps lead from a carry to its update, and undo each other."""
    moves: list[Move | Tile | Untile] = []
    while update not in carries and update.action.silent:
        moves[:0] = update.action.moves or ()
        (update,) = update.operands
    if update is not carry:
        return False
    shown: View | None = plain_view(carry.shape.dims)
    for move in moves:
        shown = shown and move.apply(shown)
    return shown is not None and shown.modes == plain(carry.shape.size)


def _trips(start: int, direction: str, bound: int, step: int | None, dtype: str) -> int | None:
    holds = _COMPARISONS[direction]
    if not holds(start, bound):
        return 0
    if not step:
        return None
    # The test can change its answer only next to the bound, or as the counter leaves it.
    reach = max(1, (bound - start) // step)
    trips = next((n for n in (1, reach, reach + 1) if not holds(start + n * step, bound)), None)
    limits = hlo.semantics.limits(dtype)
    return trips if trips and limits.min <= start + trips * step <= limits.max else None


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
    sign = _SIGNS.get(update.action.opcode)
    if sign is None or update.operands[0] is update.operands[1]:
        return None
    first, second = (
        update.operands[::-1] if sign > 0 and update.operands[1] is carry else update.operands
    )
    step = _integer(second.action) if first is carry and second.action.fill else None
    return step and sign * step


def _integer(fill: Action | None) -> int | None:
    if fill is None or fill.bound is None or fill.shape.dtype[0] not in "su" or not fill.shape.size:
        return None
    return int(hlo.semantics.constant(fill.bound.instruction.operation).flat[0])
