"""Walks a jaxpr in the order of execution, and evaluates only what cannot be read elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covan_jax.capture import internals
from covan_jax.capture.marks import bodies
from covan_jax.errors import CovanError
from covan_jax.taps.selection import CONTROL

_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stop_gradient"})


class Value(NamedTuple):
    array: Any
    recomputed: bool = False
    holder: int | None = None  # the final instruction that it was read from


@dataclass(eq=False)
class Block:
    """A jaxpr at one of the places that run it."""

    key: str  # the parameter that holds it
    jaxpr: Any
    constants: Sequence[Any]
    parent: "Step | None"
    steps: list["Step"] = field(default_factory=list)
    makers: dict[Any, tuple["Step", int]] = field(default_factory=dict)


@dataclass(eq=False)
class Step:
    """An equation, with the number that the record gives it."""

    number: int
    equation: Any
    block: Block
    bodies: list[Block] = field(default_factory=list)

    @property
    def kind(self) -> str:
        """One of CONTROL, "call", or "leaf" for what is evaluated as a whole."""
        equation = self.equation
        if equation.primitive.name in CONTROL:
            return str(equation.primitive.name)
        if len(self.bodies) != 1 or not {"mesh", "axis_name"}.isdisjoint(equation.params):
            return "leaf"
        inner = self.bodies[0].jaxpr
        fits = (len(inner.invars), len(inner.outvars)) == (
            len(equation.invars),
            len(equation.outvars),
        )
        return "call" if fits else "leaf"

    @property
    def blocks_around(self) -> list[Block]:
        """Outermost first, without the program itself."""
        parent = self.block.parent
        return [*parent.blocks_around, self.block] if parent else []

    def body(self, key: str) -> Block:
        return next(block for block in self.bodies if block.key == key)


def unfold(jaxpr: Any) -> tuple[Block, list[Step]]:
    """The program's block, and every step by number."""
    steps: list[Step] = []

    def block_of(key: str, closed: Any, parent: Step | None) -> Block:
        block = Block(key, internals.opened(closed), getattr(closed, "consts", ()), parent)
        for equation in block.jaxpr.eqns:
            steps.append(step := Step(len(steps), equation, block))
            block.steps.append(step)
            block.makers.update({var: (step, k) for k, var in enumerate(equation.outvars)})
            step.bodies = [block_of(key, body, step) for key, body in bodies(equation)]
        return block

    return block_of("", jaxpr, None), steps


def _scan_sizes(step: Step) -> tuple[int, int]:
    """How many constants and carries a scan has. What is scanned over has one more axis outside."""
    inner, outer = step.bodies[0].jaxpr, step.equation

    def unchanged(inside: Sequence[Any], outside: Sequence[Any]) -> int:
        ranks = ([getattr(var.aval, "ndim", 0) for var in side] for side in (inside, outside))
        return sum(a == b for a, b in zip(*ranks))

    carries = unchanged(inner.outvars, outer.outvars)
    return unchanged(inner.invars, outer.invars) - carries, carries


def _received(block: Block) -> tuple[list[int], int, int]:
    """The operands that a body receives, and where in them its carries start and end."""
    assert block.parent
    step, params = block.parent, block.parent.equation.params
    operands = list(range(len(step.equation.invars)))
    if step.kind == "scan":
        constants, carries = _scan_sizes(step)
        return operands, constants, constants + carries
    if step.kind != "while":
        return operands[step.kind == "cond" :], 0, 0
    tests, both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants_ = operands[:tests] if block.key == "cond_jaxpr" else operands[tests:both]
    return constants_ + operands[both:], len(constants_), len(constants_) + len(operands) - both


class Plan:
    """What must be read or evaluated to know some results, found backwards from them."""

    def __init__(self, can_read: Callable[[Step, int], bool]) -> None:
        self._can_read = can_read
        self.needed: set[tuple[Block, Any]] = set()
        self.read: dict[Step, list[int]] = {}  # the results that come from elsewhere
        self.run: set[Step] = set()
        self._pending: list[tuple[Block, Any]] = []

    def want(self, block: Block, atoms: Sequence[Any]) -> None:
        self._enter(block)
        self._pending += [(block, atom) for atom in atoms]
        while self._pending:
            block, atom = self._pending.pop()
            if not internals.is_literal(atom) and (block, atom) not in self.needed:
                self.needed.add((block, atom))
                if atom in block.makers:
                    self._need_result(*block.makers[atom])
                elif block.parent and atom in block.jaxpr.invars:
                    self._need_parameter(block, block.jaxpr.invars.index(atom))

    def _enter(self, block: Block) -> None:
        """To know how often a block runs, the decisions around it are needed."""
        step = block.parent
        if step is None or step in self.run:
            return
        self.run.add(step)
        self._enter(step.block)
        if step.kind == "cond":
            self._pending.append((step.block, step.equation.invars[0]))
        elif step.kind == "while":
            test = step.body("cond_jaxpr")
            self._pending.append((test, test.jaxpr.outvars[0]))

    def _need_result(self, step: Step, k: int) -> None:
        if self._can_read(step, k):
            self.read.setdefault(step, []).append(k)
        elif step.kind == "leaf":
            if step.equation.effects:
                raise CovanError(
                    f"the result of {step.equation.primitive.name} (equation {step.number}) is "
                    "needed, and computing it again would repeat its effects"
                )
            self.run.add(step)
            self._pending += [(step.block, atom) for atom in step.equation.invars]
        else:
            for body in (body for body in step.bodies if body.key != "cond_jaxpr"):
                self._enter(body)
                self._pending.append((body, body.jaxpr.outvars[k]))
                operands, first, end = _received(body)
                if first + k < end:  # a loop may not run at all
                    self._pending.append((step.block, step.equation.invars[operands[first + k]]))

    def _need_parameter(self, block: Block, k: int) -> None:
        assert block.parent
        step, (operands, first, end) = block.parent, _received(block)
        self._pending.append((step.block, step.equation.invars[operands[k]]))
        if first <= k < end:
            body = step.body("body_jaxpr") if step.kind == "while" else block
            self._pending.append((body, body.jaxpr.outvars[k - first]))


Values = list[Any]  # each a Value, or None where it is not needed
Read = Callable[[Step, int, "Replay"], Value]
Emit = Callable[[Step, Values, tuple[int, ...]], None]


class Replay:
    """One run of a plan. `emit` is shown the results of each step, and the iterations around it."""

    def __init__(self, plan: Plan, read: Read | None, emit: Emit) -> None:
        self.plan, self._read, self._emit = plan, read, emit
        self.entries: dict[Block, int] = {}  # how often each block was started
        self._active: dict[Block, list[Step]] = {}
        self._iterations: list[int] = []

    def block(self, block: Block, arguments: Values) -> Values:
        self.entries[block] = self.entries.get(block, 0) + 1
        values = dict(zip(block.jaxpr.constvars, map(Value, block.constants)))
        values.update(zip(block.jaxpr.invars, arguments))

        def get(atom: Any) -> Value | None:
            if internals.is_literal(atom):
                return Value(np.asarray(atom.val, atom.aval.dtype))
            return values.get(atom)

        if block not in self._active:
            self._active[block] = [
                s for s in block.steps if s in self.plan.run or s in self.plan.read
            ]
        for step in self._active[block]:
            results: Values = [None] * len(step.equation.outvars)
            if step in self.plan.run:
                results = _RULES[step.kind](self, step, list(map(get, step.equation.invars)))
            for k in self.plan.read.get(step, ()):
                assert self._read
                results[k] = self._read(step, k, self)
            values.update(zip(step.equation.outvars, results))
            self._emit(step, results, tuple(self._iterations))
        return list(map(get, block.jaxpr.outvars))

    def _leaf(self, step: Step, operands: Values) -> Values:
        if step.equation.primitive.name in _IDENTITIES:
            return operands
        results = internals.evaluate(step.equation, [operand.array for operand in operands])
        return [Value(result, recomputed=True) for result in results]

    def _call(self, step: Step, operands: Values) -> Values:
        return self.block(step.bodies[0], operands)

    def _cond(self, step: Step, operands: Values) -> Values:
        return self.block(step.bodies[int(operands[0].array)], operands[1:])

    def _while(self, step: Step, operands: Values) -> Values:
        test, body = step.body("cond_jaxpr"), step.body("body_jaxpr")
        (tested, carry_start, _), (taken, first, _) = _received(test), _received(body)
        carries = [operands[k] for k in taken[first:]]
        for iteration in count():
            self._iterations.append(iteration)
            (goes_on,) = self.block(test, [operands[k] for k in tested[:carry_start]] + carries)
            going = np.asarray(goes_on.array)
            if going.any():
                updated = self.block(body, [operands[k] for k in taken[:first]] + carries)
                carries = [_where(going, *pair) for pair in zip(updated, carries)]
            self._iterations.pop()
            if not going.any():
                break
        return carries

    def _scan(self, step: Step, operands: Values) -> Values:
        body, params = step.bodies[0], step.equation.params
        _, first, end = _received(body)
        wanted = [(body, var) in self.plan.needed for var in body.jaxpr.invars[end:]]
        carries, rows = operands[first:end], []
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        for iteration, at in enumerate(order):
            sliced = [
                Value(x.array[at], x.recomputed) if w else None
                for x, w in zip(operands[end:], wanted)
            ]
            self._iterations.append(iteration)
            results = self.block(body, operands[:first] + carries + sliced)
            self._iterations.pop()
            carries = results[: end - first]
            rows.append(results[end - first :])
        stacks = [
            _stacked([row[k] for row in rows][:: order.step], var.aval)
            if (step.block, var) in self.plan.needed
            and k + end - first not in self.plan.read.get(step, ())
            else None
            for k, var in enumerate(step.equation.outvars[end - first :])
        ]
        return carries + stacks


def _where(going: np.ndarray, new: Value | None, old: Value | None) -> Value | None:
    """Under `vmap` a loop's test is an array, and those that have finished keep their state."""
    if new is None or old is None or going.all():
        return new
    mask = going.reshape(going.shape + (1,) * (jnp.ndim(new.array) - going.ndim))
    return Value(jnp.where(mask, new.array, old.array), new.recomputed or old.recomputed)


def _stacked(rows: list[Value], aval: Any) -> Value:
    if not rows:
        return Value(jnp.zeros(aval.shape, aval.dtype))
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    stack: Any = jnp.stack if is_key else np.stack
    return Value(stack([row.array for row in rows]), any(row.recomputed for row in rows))


_RULES: dict[str, Callable[[Replay, Step, Values], Values]] = {
    "call": Replay._call,
    "cond": Replay._cond,
    "leaf": Replay._leaf,
    "scan": Replay._scan,
    "while": Replay._while,
}
