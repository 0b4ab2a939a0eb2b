"""Tuples, and opcodes that run other computations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo.ir import Instruction
from hlo.semantics.rule import Rule, Rules, Site, Watch, as_list, from_list, function
from hlo.semantics.values import Array, Unsupported, Value, working_dtype
from hlo.shapes import Shape

MAX_TRIPS = 1_000_000


def zeros(shape: Shape) -> Value:
    if shape.is_tuple:
        return tuple(map(zeros, shape.elements))
    return np.broadcast_to(np.zeros((), working_dtype(shape.dtype)), shape.dims)


class Caller(Rule):
    """Runs computations whose instructions a watcher sees."""

    def compute(self, *operands: Value) -> Any:
        return self.watched(operands, None)


class Fusion(Caller):
    def watched(self, operands: Sequence[Value], watch: Watch | None) -> Any:
        return self.site.called[0].run(operands, watch)


class Call(Caller):
    def watched(self, operands: Sequence[Value], watch: Watch | None) -> Any:
        def inside(name: str, instruction: Instruction, xs: Sequence[Value], value: Value) -> None:
            if watch is not None:
                watch(f"{self.site.instruction.name}/{name}", instruction, xs, value)

        return self.site.called[0].run(operands, watch and inside)


class While(Caller):
    def watched(self, operands: Sequence[Value], watch: Watch | None) -> Any:
        condition, body = self.site.called
        (state,) = operands
        for _ in range(MAX_TRIPS + 1):
            if not condition.run([state], watch):
                return state
            state = body.run([state], watch)
        raise Unsupported(f"{self.site.instruction.name} loops more than {MAX_TRIPS:,} times")


def branch_taken(choice: Any, count: int) -> int:
    if not choice:  # Asked first, so that a stand-in for an unknown value can object.
        return int(choice.dtype == bool)
    branch = 0 if choice.dtype == bool else int(choice)
    return branch if 0 <= branch < count else count - 1


class Conditional(Caller):
    def watched(self, operands: Sequence[Any], watch: Watch | None) -> Any:
        branch = branch_taken(operands[0], len(self.site.called))
        return self.site.called[branch].run([operands[1 + branch]], watch)


def _scan(site: Site, *operands: Array) -> Value:
    (axis,), count = site.ints("dimensions"), site.number("num_carries", 0)
    inputs, carries = operands[: len(operands) - count], list(operands[len(operands) - count :])
    shapes = site.shape.elements if site.shape.is_tuple else [site.shape]
    outputs = [np.empty(s.dims, working_dtype(s.dtype)) for s in shapes[: len(shapes) - count]]
    steps = range((inputs or outputs)[0].shape[axis])
    if site.flag("is_reverse"):
        steps = steps[::-1]
    for step in steps:
        at: Any = (*[slice(None)] * axis, step, ...)
        results = as_list(site.called[0].run([x[at] for x in inputs] + carries))
        for output, result in zip(outputs, results):
            output[at] = result
        carries = results[len(outputs) :]
    return tuple(outputs + carries) if site.shape.is_tuple else from_list(outputs + carries)


_first = function(lambda site, x, *_: x)
_token = function(lambda site, *_: zeros(site.shape))

RULES: Rules = {
    "add-dependency": _first,
    "after-all": _token,
    "async": Fusion,
    "call": Call,
    "conditional": Conditional,
    "copy": _first,
    "copy-done": function(lambda site, started: started[0]),
    "copy-start": function(lambda site, x: (x, x, zeros(site.shape.elements[2]))),
    "domain": _first,
    "fusion": Fusion,
    "get-tuple-element": function(lambda site, x: x[site.number("index")]),
    "map": function(lambda site, *operands: site.called[0].map(operands)),
    "opt-barrier": _first,
    "scan": function(_scan),
    "tuple": function(lambda site, *operands: operands),
    "while": While,
}
