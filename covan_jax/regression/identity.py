"""Whether two modules are one, whatever their names and source positions.

Bisimulation looks through fusions, copies and layouts. Here they count, so this is the test for
"the same HLO".
"""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import hlo
from covan_jax.regression.spelling import settings, spelling
from hlo import opcodes

_OF_THE_MODULE = ("input_output_alias", "buffer_donor", "num_partitions", "replica_count")


class Identity(NamedTuple):
    program: Hashable
    schedule: tuple[int, ...]


class Terms:
    """Numbers each instruction by what it does and what it reads.

    Equal terms have one number, in all the modules that one `Terms` identifies.
    """

    def __init__(self, *, optimised: bool) -> None:
        """Before optimisation, calls are only a way of writing, and dead code does not count."""
        self._optimised = optimised
        self._inlined = () if optimised else ("call",)
        self._numbers: dict[Hashable, int] = {}
        self._operations: dict[hlo.Operation, int] = {}
        # These three are of the module that is being identified.
        self._terms: dict[hlo.CallSite, dict[str, int]] = {}
        self._applied: dict[hlo.Computation, int] = {}
        self._schedule: list[int] = []

    def identify(self, module: hlo.Module, labels: Sequence[Hashable] = ()) -> Identity:
        """The `labels` of the module's parameters stand in place of their numbers."""
        self._terms, self._applied, self._schedule = {}, {}, []
        header = tuple(spelling(key, module.attributes.get(key, "")) for key in _OF_THE_MODULE)
        root = self._apply(hlo.unfold(module), labels)
        return Identity((header, root), tuple(self._schedule))

    def _number(self, term: Hashable) -> int:
        return self._numbers.setdefault(term, len(self._numbers))

    def _apply(self, site: hlo.CallSite, labels: Sequence[Hashable] = ()) -> int:
        """A computation on its own parameters, such as a loop's body."""
        computation = site.computation
        if computation not in self._applied:
            parameters = [
                self._number((labels[k] if labels else k, str(given.shape), settings(given)))
                for k, given in enumerate(computation.parameters)
            ]
            counted: list[int] = []
            root = self._run(site, parameters, counted)
            self._schedule += counted
            self._applied[computation] = self._number(
                (root, *sorted(parameters), _multiset(counted))
            )
        return self._applied[computation]

    def _run(self, site: hlo.CallSite, arguments: Sequence[int], counted: list[int]) -> int:
        """The result. Equal terms have one number, so `counted` keeps how often each occurs."""
        names = (parameter.name for parameter in site.computation.parameters)
        terms = self._terms[site] = dict(zip(names, arguments))
        for instruction in site.computation.instructions:
            name, opcode = instruction.name, instruction.opcode
            if opcode in self._inlined:
                self._run(site.callees[name][0], (), counted)
            elif opcode not in ("get-tuple-element", "parameter"):
                terms[name] = self._term(site, instruction)
                if self._counts(instruction):
                    counted.append(terms[name])
        return self._read(site, site.computation.root.name)

    def _counts(self, instruction: hlo.Instruction) -> bool:
        """Whether it matters even if nothing reads it."""
        if "custom_call_has_side_effect" in instruction.attributes:
            return True
        return self._optimised and instruction.opcode not in ("constant", "tuple")

    def _term(self, site: hlo.CallSite, instruction: hlo.Instruction) -> int:
        operands = [self._read(site, operand) for operand in instruction.operands]
        if instruction.opcode == "tuple":
            return self._number(("tuple", *operands))
        operation, callees = self._operation(instruction), site.callees.get(instruction.name, [])
        if instruction.opcode == "async-start" and _wraps_one(callees[0].computation):
            wrapped = callees[0].computation.root
            operation = self._number(_description(_short_form(instruction, wrapped)))
            callees = callees[0].callees.get(wrapped.name, [])
        if instruction.opcode == "fusion":  # the order of its parameters is of no account
            inside: list[int] = []
            root = self._run(callees[0], operands, inside)
            return self._number((operation, root, _multiset(inside)))
        return self._number((operation, *operands, tuple(map(self._apply, callees))))

    def _operation(self, instruction: hlo.Instruction) -> int:
        operation = instruction.operation
        if operation not in self._operations:
            self._operations[operation] = self._number(_description(instruction))
        return self._operations[operation]

    def _read(self, site: hlo.CallSite, operand: str) -> int:
        if operand in self._terms[site]:
            return self._terms[site][operand]
        maker, path = hlo.resolve(site, operand, calls=self._inlined)
        term = self._terms[maker.site][maker.instruction.name]
        for index in path:
            term = self._number(("element", term, index))
        return term


def _description(instruction: hlo.Instruction) -> Hashable:
    opcode, literal = instruction.opcode, "".join(instruction.operation.literal.split())
    if opcodes.is_continuation(opcode) and opcode not in ("send-done", "recv-done"):
        opcode = opcode.rpartition("-")[2]  # of what, its operand says
    return opcode, str(instruction.shape), literal, settings(instruction)


def _wraps_one(computation: hlo.Computation) -> bool:
    names = tuple(parameter.name for parameter in computation.parameters)
    return computation.root.operands == names and len(computation.instructions) == len(names) + 1


def _short_form(start: hlo.Instruction, wrapped: hlo.Instruction) -> hlo.Instruction:
    """As `as_text()` prints what a dump has as an `async-start` and a computation of its own."""
    attributes = {**wrapped.attributes, **start.attributes}
    inner, outer = (
        hlo.backend_config(each.attributes.get("backend_config", "")) for each in (wrapped, start)
    )
    if not inner.items() <= outer.items():  # the short form has only the start's
        attributes["wrapped_config"] = spelling("backend_config", json.dumps(inner)) or ""
    return replace(
        start, operation=hlo.Operation(f"{wrapped.opcode}-start", start.shape, attributes)
    )


def _multiset(terms: list[int]) -> Hashable:
    return frozenset(Counter(terms).items())
