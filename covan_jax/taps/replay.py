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


class Replayed(NamedTuple):
    array: Any
    recomputed: bool = False
    holder: int | None = None  # the final instruction that it was read from


@dataclass(eq=False)
class Block:
    """A jaxpr at one of the places that run it."""

    key: str  # the parameter that holds it
    jaxpr: Any
    constants: Sequence[Any]
    parent: "Statement | None"
    statements: list["Statement"] = field(default_factory=list)
    makers: dict[Any, tuple["Statement", int]] = field(default_factory=dict)


@dataclass(eq=False)
class Statement:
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


def unfold(jaxpr: Any) -> tuple[Block, list[Statement]]:
    """The program's block, and every statement by number."""
    statements: list[Statement] = []

    def block_of(key: str, closed: Any, parent: Statement | None) -> Block:
        block = Block(key, internals.opened(closed), getattr(closed, "consts", ()), parent)
        for equation in block.jaxpr.eqns:
            statements.append(statement := Statement(len(statements), equation, block))
            block.statements.append(statement)
            block.makers.update({var: (statement, k) for k, var in enumerate(equation.outvars)})
            statement.bodies = [block_of(key, body, statement) for key, body in bodies(equation)]
        return block

    return block_of("", jaxpr, None), statements


def _scan_sizes(statement: Statement) -> tuple[int, int]:
    """How many constants and carries a scan has. What is scanned over has one more axis outside."""
    inner, outer = statement.bodies[0].jaxpr, statement.equation

    def unchanged(inside: Sequence[Any], outside: Sequence[Any]) -> int:
        ranks = ([getattr(var.aval, "ndim", 0) for var in side] for side in (inside, outside))
        return sum(a == b for a, b in zip(*ranks))

    carries = unchanged(inner.outvars, outer.outvars)
    return unchanged(inner.invars, outer.invars) - carries, carries


def _received(block: Block) -> tuple[list[int], int, int]:
    """The operands that a body receives, and where in them its carries start and end."""
    assert block.parent
    statement, params = block.parent, block.parent.equation.params
    operands = list(range(len(statement.equation.invars)))
    if statement.kind == "scan":
        constants, carries = _scan_sizes(statement)
        return operands, constants, constants + carries
    if statement.kind == "cond":  # the first operand chooses the branch
        return operands[1:], 0, 0
    if statement.kind != "while":
        return operands, 0, 0
    tests, both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants_ = operands[:tests] if block.key == "cond_jaxpr" else operands[tests:both]
    return constants_ + operands[both:], len(constants_), len(constants_) + len(operands) - both


class ReplayPlan:
    """What must be read or evaluated to know some results, found backwards from them.

    Between calls of `want`, each variable in `needed` is an argument or a constant, or its
    statement is in `read` or in `run`, and all that a statement in `run` takes for it is needed.
    """

    def __init__(self, can_read: Callable[[Statement, int], bool]) -> None:
        self._can_read = can_read
        self.needed: set[tuple[Block, Any]] = set()
        self.read: dict[Statement, list[int]] = {}  # the results that come from elsewhere
        self.run: set[Statement] = set()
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
        statement = block.parent
        if statement is None or statement in self.run:
            return
        self.run.add(statement)
        self._enter(statement.block)
        if statement.kind == "cond":
            self._pending.append((statement.block, statement.equation.invars[0]))
        elif statement.kind == "while":
            test = statement.body("cond_jaxpr")
            self._pending.append((test, test.jaxpr.outvars[0]))

    def _need_result(self, statement: Statement, k: int) -> None:
        if self._can_read(statement, k):
            self.read.setdefault(statement, []).append(k)
        elif statement.kind == "leaf":
            if statement.equation.effects:
                primitive = statement.equation.primitive.name
                raise CovanError(
                    f"the result of {primitive} (equation {statement.number}) is "
                    "needed, and computing it again would repeat its effects"
                )
            self.run.add(statement)
            self._pending += [(statement.block, atom) for atom in statement.equation.invars]
        else:
            for body in (body for body in statement.bodies if body.key != "cond_jaxpr"):
                self._enter(body)
                self._pending.append((body, body.jaxpr.outvars[k]))
                operands, first, end = _received(body)
                if first + k < end:  # a loop may not run at all
                    self._pending.append(
                        (statement.block, statement.equation.invars[operands[first + k]])
                    )

    def _need_parameter(self, block: Block, k: int) -> None:
        assert block.parent
        statement, (operands, first, end) = block.parent, _received(block)
        self._pending.append((statement.block, statement.equation.invars[operands[k]]))
        if first <= k < end:
            body = statement.body("body_jaxpr") if statement.kind == "while" else block
            self._pending.append((body, body.jaxpr.outvars[k - first]))


Results = list[Any]  # each a Replayed, or None where it is not needed
Read = Callable[[Statement, int, "Replay"], Replayed]
Emit = Callable[[Statement, Results, tuple[int, ...]], None]


class Replay:
    """One run of a plan. `emit` is shown each statement's results, and the iterations around it.

    `_iterations` always has one entry for each loop that is running, outermost first.
    """

    def __init__(self, plan: ReplayPlan, read: Read | None, emit: Emit) -> None:
        self.plan, self._read, self._emit = plan, read, emit
        self.entries: dict[Block, int] = {}  # how often each block was started
        self._active: dict[Block, list[Statement]] = {}
        self._iterations: list[int] = []

    def block(self, block: Block, arguments: Results) -> Results:
        self.entries[block] = self.entries.get(block, 0) + 1
        values = dict(zip(block.jaxpr.constvars, map(Replayed, block.constants)))
        values.update(zip(block.jaxpr.invars, arguments))

        def get(atom: Any) -> Replayed | None:
            if internals.is_literal(atom):
                return Replayed(np.asarray(atom.val, atom.aval.dtype))
            return values.get(atom)

        if block not in self._active:
            self._active[block] = [
                s for s in block.statements if s in self.plan.run or s in self.plan.read
            ]
        for statement in self._active[block]:
            results: Results = [None] * len(statement.equation.outvars)
            if statement in self.plan.run:
                results = _RULES[statement.kind](
                    self, statement, list(map(get, statement.equation.invars))
                )
            for k in self.plan.read.get(statement, ()):
                assert self._read
                results[k] = self._read(statement, k, self)
            values.update(zip(statement.equation.outvars, results))
            self._emit(statement, results, tuple(self._iterations))
        return list(map(get, block.jaxpr.outvars))

    def _leaf(self, statement: Statement, operands: Results) -> Results:
        if statement.equation.primitive.name in _IDENTITIES:
            return operands
        results = internals.evaluate(statement.equation, [operand.array for operand in operands])
        return [Replayed(result, recomputed=True) for result in results]

    def _call(self, statement: Statement, operands: Results) -> Results:
        return self.block(statement.bodies[0], operands)

    def _cond(self, statement: Statement, operands: Results) -> Results:
        return self.block(statement.bodies[int(operands[0].array)], operands[1:])

    def _while(self, statement: Statement, operands: Results) -> Results:
        test, body = statement.body("cond_jaxpr"), statement.body("body_jaxpr")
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

    def _scan(self, statement: Statement, operands: Results) -> Results:
        body, params = statement.bodies[0], statement.equation.params
        _, first, end = _received(body)
        wanted = [(body, var) in self.plan.needed for var in body.jaxpr.invars[end:]]
        carries, rows = operands[first:end], []
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        for iteration, at in enumerate(order):
            sliced = [
                Replayed(x.array[at], x.recomputed) if w else None
                for x, w in zip(operands[end:], wanted)
            ]
            self._iterations.append(iteration)
            results = self.block(body, operands[:first] + carries + sliced)
            self._iterations.pop()
            carries = results[: end - first]
            rows.append(results[end - first :])
        stacks = [
            _stacked([row[k] for row in rows][:: order.step], var.aval)
            if (statement.block, var) in self.plan.needed
            and k + end - first not in self.plan.read.get(statement, ())
            else None
            for k, var in enumerate(statement.equation.outvars[end - first :])
        ]
        return carries + stacks


def _where(going: np.ndarray, new: Replayed | None, old: Replayed | None) -> Replayed | None:
    """Under `vmap` a loop's test is an array, and those that have finished keep their state."""
    if new is None or old is None or going.all():
        return new
    mask = going.reshape(going.shape + (1,) * (jnp.ndim(new.array) - going.ndim))
    return Replayed(jnp.where(mask, new.array, old.array), new.recomputed or old.recomputed)


def _stacked(rows: list[Replayed], aval: Any) -> Replayed:
    if not rows:
        return Replayed(jnp.zeros(aval.shape, aval.dtype))
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    stack: Any = jnp.stack if is_key else np.stack
    return Replayed(stack([row.array for row in rows]), any(row.recomputed for row in rows))


_RULES: dict[str, Callable[[Replay, Statement, Results], Results]] = {
    "call": Replay._call,
    "cond": Replay._cond,
    "leaf": Replay._leaf,
    "scan": Replay._scan,
    "while": Replay._while,
}
