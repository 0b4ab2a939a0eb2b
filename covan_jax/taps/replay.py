"""Walks a jaxpr in the order of execution, and evaluates only what cannot be read elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from covan_jax.capture import internals
from covan_jax.capture.marks import bodies
from covan_jax.errors import CovanError
from covan_jax.record.tables import Shard
from covan_jax.taps import manual
from covan_jax.taps.manual import Axes
from covan_jax.taps.selection import CONTROL, IDENTITIES


class Replayed(NamedTuple):
    array: Any
    recomputed: bool = False
    holder: int | None = None  # the final instruction that it was read from
    shard: Shard | None = None  # how that held it
    summed: bool = False  # on the host, from the devices' partial sums


def _made_of(array: Any, *parts: Replayed) -> Replayed:
    recomputed, summed = any(x.recomputed for x in parts), any(x.summed for x in parts)
    return Replayed(array, recomputed, summed=summed)


@dataclass(eq=False)
class Block:
    """A jaxpr at one of the places that run it."""

    key: str  # the parameter that holds it
    jaxpr: Any
    constants: Sequence[Any]
    parent: "Statement | None"
    statements: list["Statement"] = field(default_factory=list)
    makers: dict[Any, tuple["Statement", int]] = field(default_factory=dict)
    manual: Axes = field(default_factory=dict)  # of the `shard_map`s around it

    @property
    def path(self) -> list["Block"]:
        """Those around it and itself, outermost first, without the program."""
        return [*self.parent.block.path, self] if self.parent else []


@dataclass(eq=False)
class Statement:
    """An equation, with the number that the record gives it."""

    number: int
    equation: Any
    block: Block
    bodies: list[Block] = field(default_factory=list)

    @property
    def kind(self) -> str:
        """One of CONTROL, "call", "shard_map", or "leaf" for what is evaluated as a whole."""
        equation = self.equation
        if equation.primitive.name in CONTROL:
            return str(equation.primitive.name)
        if self.bodies and self.bodies[0].manual != self.block.manual:
            return "shard_map"
        if len(self.bodies) != 1 or not {"mesh", "axis_name"}.isdisjoint(equation.params):
            return "leaf"
        inner = self.bodies[0].jaxpr
        fits = (len(inner.invars), len(inner.outvars)) == (
            len(equation.invars),
            len(equation.outvars),
        )
        return "call" if fits else "leaf"

    def body(self, key: str) -> Block:
        return next(block for block in self.bodies if block.key == key)


def unfold(jaxpr: Any, enters_shard_maps: bool = False) -> tuple[Block, list[Statement]]:
    """The program's block, and every statement by number."""
    statements: list[Statement] = []

    def block_of(key: str, closed: Any, parent: Statement | None) -> Block:
        block = Block(key, internals.opened(closed), getattr(closed, "consts", ()), parent)
        if parent:
            block.manual = dict(parent.block.manual)
            if enters_shard_maps and parent.equation.primitive.name == "shard_map":
                block.manual |= internals.manual_axes(parent.equation)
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
            if internals.has_side_effects(statement.equation):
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
Evaluate = Callable[[Statement, list[Any]], list[Any]]
Emit = Callable[[Statement, Results, tuple[int, ...]], None]


def _eagerly(statement: Statement, operands: list[Any]) -> list[Any]:
    return internals.evaluate(statement.equation, operands)


class Replay:
    """One run of a plan. `emit` is shown each statement's results, and the iterations around it.

    `_iterations` always has one entry for each loop that is running, outermost first. In a
    `shard_map`, devices go in lockstep, and `running` says which of them take this branch or
    iteration. It has the shape of the manual axes, as have `entries` and the start of each value.
    """

    def __init__(
        self, plan: ReplayPlan, read: Read | None, emit: Emit, evaluate: Evaluate = _eagerly
    ) -> None:
        self.plan, self._read, self._emit, self._evaluate = plan, read, emit, evaluate
        self.entries: dict[Block, Any] = {}  # how often each block was started
        self.running = np.ones((), bool)
        self._active: dict[Block, list[Statement]] = {}
        self._iterations: list[int] = []

    def _block_on(self, running: np.ndarray, block: Block, arguments: Results) -> Results:
        before, self.running = self.running, running
        results = self.block(block, arguments)
        self.running = before
        return results

    def block(self, block: Block, arguments: Results) -> Results:
        self.entries[block] = self.entries.get(block, 0) + self.running
        constants = (Replayed(manual.repeated(x, block.manual)) for x in block.constants)
        values = dict(zip(block.jaxpr.constvars, constants))
        values.update(zip(block.jaxpr.invars, arguments))

        def get(atom: Any) -> Replayed | None:
            if internals.is_literal(atom):
                literal = np.asarray(atom.val, atom.aval.dtype)
                return Replayed(manual.repeated(literal, block.manual))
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
        if statement.equation.primitive.name in IDENTITIES:
            return operands
        results = self._evaluate(statement, [operand.array for operand in operands])
        return [Replayed(result, recomputed=True) for result in results]

    def _call(self, statement: Statement, operands: Results) -> Results:
        return self.block(statement.bodies[0], operands)

    def _cond(self, statement: Statement, operands: Results) -> Results:
        index, results = np.asarray(operands[0].array), None
        for k in np.unique(index[self.running]):
            taking = self.running & (index == k)
            own = self._block_on(taking, statement.bodies[k], operands[1:])
            results = [_where(taking, *pair) for pair in zip(own, results)] if results else own
        return results or []

    def _shard_map(self, statement: Statement, operands: Results) -> Results:
        body, equation = statement.bodies[0], statement.equation
        outer, inner = statement.block.manual, body.manual
        arguments = [
            _made_of(manual.entered(x.array, spec, outer, inner), x)
            if (body, var) in self.plan.needed
            else None
            for x, spec, var in zip(operands, equation.params["in_specs"], body.jaxpr.invars)
        ]
        running = self.running.reshape(*outer.values(), *[1] * (len(inner) - len(outer)))
        results = self._block_on(np.broadcast_to(running, [*inner.values()]), body, arguments)
        return [
            x
            and x._replace(
                array=manual.left(x.array, spec, outer, inner, var.aval.shape),
                shard=None,
                summed=x.summed or bool(spec.unreduced),
            )
            for x, spec, var in zip(results, equation.params["out_specs"], equation.outvars)
        ]

    def _while(self, statement: Statement, operands: Results) -> Results:
        test, body = statement.body("cond_jaxpr"), statement.body("body_jaxpr")
        (tested, carry_start, _), (taken, first, _) = _received(test), _received(body)
        carries = [operands[k] for k in taken[first:]]
        constants, running = [operands[k] for k in tested[:carry_start]], self.running
        for iteration in count():
            self._iterations.append(iteration)
            (goes_on,) = self._block_on(running, test, constants + carries)
            going = manual.where(running, goes_on.array, False)
            running = going.any(tuple(range(running.ndim, going.ndim)))
            if going.any():
                updated = self._block_on(
                    running, body, [operands[k] for k in taken[:first]] + carries
                )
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
        axes, stacks = body.manual, [x if w else None for x, w in zip(operands[end:], wanted)]
        scanned = [x and _made_of(manual.gathered(x.array), x) for x in stacks]
        leading = (slice(None),) * len(axes)
        order = range(params["length"])[:: -1 if params["reverse"] else 1]
        for iteration, at in enumerate(order):
            sliced = [x and _made_of(x.array[(*leading, at, ...)], x) for x in scanned]
            self._iterations.append(iteration)
            results = self.block(body, operands[:first] + carries + sliced)
            self._iterations.pop()
            carries = results[: end - first]
            rows.append(results[end - first :])
        stacks = [
            _stacked([row[k] for row in rows][:: order.step], var.aval, axes)
            if (statement.block, var) in self.plan.needed
            and k + end - first not in self.plan.read.get(statement, ())
            else None
            for k, var in enumerate(statement.equation.outvars[end - first :])
        ]
        return carries + stacks


def _where(going: np.ndarray, new: Replayed | None, old: Replayed | None) -> Replayed | None:
    """Under `vmap` or `shard_map` a test is an array. Where it fails, the old value stays."""
    if new is None or old is None or going.all():
        return new
    return _made_of(manual.where(going, new.array, old.array), new, old)


def _stacked(rows: list[Replayed], aval: Any, axes: Axes) -> Replayed:
    if not rows:
        return Replayed(manual.repeated(jnp.zeros(aval.shape, aval.dtype), axes))
    arrays = [manual.gathered(row.array) for row in rows]
    return _made_of(manual.library(arrays[0]).stack(arrays, len(axes)), *rows)


_RULES: dict[str, Callable[[Replay, Statement, Results], Results]] = {
    "call": Replay._call,
    "cond": Replay._cond,
    "leaf": Replay._leaf,
    "scan": Replay._scan,
    "shard_map": Replay._shard_map,
    "while": Replay._while,
}
