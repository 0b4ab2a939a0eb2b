"""Equations from XLA's metadata alone, for a dump that came without `capture.json`."""

import re
from collections import defaultdict

import hlo
from covan_jax.engine.source.frames import FrameTable
from covan_jax.engine.source.labels import Labels, labels_by_id
from covan_jax.engine.source.stacks import Stacks
from covan_jax.record.op_names import OpName, direction, parse_op_name
from covan_jax.record.tables import Equation, Program
from hlo import opcodes

_REPEATING = {"integer_pow"}
_JAX_TYPES = {"pred": "bool"} | {f"s{bits}": f"i{bits}" for bits in (2, 4, 8, 16, 32, 64)}


def header(module: hlo.Module) -> Program:
    partitions, replicas = hlo.device_counts(module)
    name = re.sub(r"^p?jit_", "", module.name)
    return Program(name=name, devices=partitions * replicas)


def read_equations(module: hlo.Module, frames: FrameTable) -> tuple[list[Equation], dict[str, int]]:
    """The equations, and by the id of an instruction the number of its own."""
    entry = hlo.unfold(module)
    reader = _EquationReader(module, frames)
    reader.read(entry, None, None)
    return reader.equations, labels_by_id(entry, reader.labels)


class _EquationReader:
    """Reads operands before their users, so an equation's inputs are labelled before it is."""

    def __init__(self, module: hlo.Module, frames: FrameTable) -> None:
        self.equations: list[Equation] = []
        self.labels: Labels = {}
        self._module = module
        self._stacks = Stacks(module, frames)
        self._groups: dict[str, dict[str, hlo.Instruction]] = {}

    def read(self, site: hlo.CallSite, around: int | None, call: int | None) -> None:
        """`around` is the equation that runs the site, and `call` the innermost call of those."""
        name = site.computation.name
        if name not in self._groups:
            self._groups[name] = self._group(site)
        last_of = self._groups[name]
        numbers: dict[hlo.Instruction, int] = {}
        for instance in site.instances():
            instruction = instance.instruction
            last = last_of.get(instruction.name)
            if instruction.opcode == "fusion" and instruction.called:
                self.read(instance.callees[0], around, call)
                if (inner := self._named_after(instance)) is not None:
                    self.labels[instance] = inner
                    continue
            if last is None or self._is_part_of_caller(site, last):
                number = around
            else:
                if last not in numbers:
                    numbers[last] = self._add(site, last, around, call)
                number = numbers[last]
                self._add_inputs(number, site, instruction)
            if number is not None:
                self.labels[instance] = number
            if instruction.called and instruction.opcode != "fusion":
                self._read_callees(instance, number, call)

    def _read_callees(self, caller: hlo.Instance, number: int | None, call: int | None) -> None:
        opcode = caller.instruction.opcode
        for callee in caller.callees:
            if opcode in opcodes.NESTING:
                self.read(callee, number, number if opcode == "call" else call)
            elif number is not None:  # a scalar function is part of what applies it
                for site in callee.walk():
                    self.labels.update(dict.fromkeys(site.instances(), number))

    def _named_after(self, fusion: hlo.Instance) -> int | None:
        """The equation inside a fusion whose metadata the fusion took."""
        metadata = fusion.instruction.metadata
        if not metadata:
            return None
        for instance in reversed(fusion.callees[0].instances()):
            if instance.instruction.metadata == metadata:
                return self.labels.get(instance)
        return None

    def _is_part_of_caller(self, site: hlo.CallSite, instruction: hlo.Instruction) -> bool:
        if site.caller is None or site.caller.instruction.opcode == "fusion":
            return False
        return instruction.metadata == site.caller.instruction.metadata

    def _op_name(self, instruction: hlo.Instruction) -> OpName:
        return parse_op_name(self._module.source(instruction).op_name)

    def _group(self, site: hlo.CallSite) -> dict[str, hlo.Instruction]:
        """For each labelled instruction, the last one of its equation."""
        last_of: dict[str, hlo.Instruction] = {}
        users: defaultdict[str, set[hlo.Instruction | None]] = defaultdict(set)
        splits: dict[object, hlo.Instruction] = {}
        elements = []
        for instruction in reversed(site.computation.instructions):
            opcode, last = instruction.opcode, None
            if opcode == "get-tuple-element":
                elements.append(instruction)
            elif instruction.metadata and opcode != "parameter":
                primitive = self._op_name(instruction).primitive
                last = instruction if primitive else None
                user, *others = users.get(instruction.name) or (None,)
                if user and not others and user.metadata == instruction.metadata:
                    # Most equations lower to no two instructions of their last opcode.
                    repeats = opcode in opcodes.INCIDENTAL or primitive in _REPEATING
                    if opcode != user.opcode or repeats:
                        last = user
                elif primitive == "split":
                    key = instruction.metadata, instruction.operands
                    last = splits.setdefault(key, instruction)
            if last:
                last_of[instruction.name] = last
            for operand in instruction.operands:
                name, path = hlo.split_operand(operand)
                users[name].add(None if path else last)
        for part in reversed(elements):
            if part.operands and part.operands[0] in last_of:
                last_of[part.name] = last_of[part.operands[0]]
        return last_of

    def _add(
        self, site: hlo.CallSite, last: hlo.Instruction, around: int | None, call: int | None
    ) -> int:
        name = self._op_name(last)
        caller = None if call is None else self.equations[call]
        scope = name.scope_within(caller.scope if caller else None)
        frame = self._stacks.frame(site, last, caller.frame if caller else None)
        if frame is None and around is not None:
            frame = self.equations[around].frame
        results = tuple(
            hlo.array_type(_JAX_TYPES.get(leaf.dtype, leaf.dtype), leaf.dims)
            for leaf in last.shape.leaves()
        )
        self.equations.append(
            Equation(name.primitive, frame, scope, direction(scope), around, results=results)
        )
        return len(self.equations) - 1

    def _add_inputs(self, number: int, site: hlo.CallSite, instruction: hlo.Instruction) -> None:
        equation = self.equations[number]
        for producer in hlo.producers(site, instruction.operands):
            maker = self.labels.get(producer)
            if maker is not None and maker not in (number, equation.parent, *equation.inputs):
                equation.inputs += (maker,)
