"""Pair the instructions of two exports of one program, the second of them marked.

They differ in names, in how shardings are written, and in which functions are spelled out: a GPU's
compiler takes `cosh` whole where the other export has its formula.
"""

from collections import defaultdict, deque
from collections.abc import Callable

import hlo
from covan_jax.record.op_names import parse_op_name

Pairs = dict[hlo.Instruction, hlo.Instruction]


def pair(module: hlo.Module, twin: hlo.Module) -> Pairs:
    """For the instructions of `module`, those at the same place in the data flow of `twin`."""
    pairs: Pairs = {}
    pending = [(module.entry, twin.entry)]
    seen = {module.entry.name}
    while pending:
        ours, theirs = pending.pop()
        found = _pair_graphs(_Graph(module, ours), _Graph(twin, theirs))
        pairs.update(found)
        for instruction, other in found.items():
            if instruction.called and instruction.opcode == other.opcode:
                for name, other_name in zip(instruction.called, other.called):
                    if name not in seen:
                        seen.add(name)
                        pending.append((module[name], twin[other_name]))
    return pairs


class _Graph:
    """A computation without its `get-tuple-element`s, which some printers leave out."""

    def __init__(self, module: hlo.Module, computation: hlo.Computation) -> None:
        self.parameters = computation.parameters
        self.operands: dict[hlo.Instruction, tuple[hlo.Instruction, ...]] = {}
        self.tuple_of: Pairs = {}
        self._module = module
        nodes: dict[str, hlo.Instruction] = {}
        for instruction in computation.instructions:
            operands = tuple([nodes[name.partition("#")[0]] for name in instruction.operands])
            if instruction.opcode == "get-tuple-element":
                nodes[instruction.name] = self.tuple_of[instruction] = operands[0]
            else:
                nodes[instruction.name] = instruction
                self.operands[instruction] = operands
        self.root = nodes[computation.root.name]

    def region(
        self, last: hlo.Instruction, belongs: Callable[[hlo.Instruction], bool]
    ) -> tuple[list[hlo.Instruction], list[hlo.Instruction]]:
        """`last` with what leads to it and belongs to it, and the tensors that they read."""
        members, seen = [last], {last}
        inputs: list[hlo.Instruction] = []
        for member in members:
            for operand in self.operands[member]:
                if operand not in seen:
                    seen.add(operand)
                    inside = operand.opcode != "parameter" and belongs(operand)
                    (members if inside else inputs).append(operand)
        return members, inputs

    def role(self, instruction: hlo.Instruction) -> object:
        """What an input of a region is known by in both exports."""
        primitive = parse_op_name(self._module.source(instruction).op_name).primitive
        number = instruction.operation.literal if instruction.opcode == "parameter" else None
        return instruction.shape.dtype, instruction.shape.dims, number or primitive


def _pair_graphs(ours: _Graph, theirs: _Graph) -> Pairs:
    pairs: Pairs = dict(zip(ours.parameters, theirs.parameters))
    pending = [(ours.root, theirs.root)]
    while pending:
        instruction, other = pending.pop()
        if instruction in pairs:
            continue
        if _kind(instruction) == _kind(other):
            pairs[instruction] = other
            pending += zip(ours.operands[instruction], theirs.operands[other])
        elif _annotates(other):
            pending.append((instruction, theirs.operands[other][0]))
        elif _annotates(instruction):
            pending.append((ours.operands[instruction][0], other))
        elif instruction.metadata and other.metadata and other.opcode != "parameter":
            members, inputs = _spelled_otherwise(ours, theirs, instruction, other)
            pairs.update({member: other for member in members if member not in pairs})
            pending += inputs
    if len(pairs) < len(ours.operands):
        _pair_forwards(ours, theirs, pairs)
    pairs.update({part: pairs[whole] for part, whole in ours.tuple_of.items() if whole in pairs})
    return pairs


def _spelled_otherwise(
    ours: _Graph, theirs: _Graph, last: hlo.Instruction, other: hlo.Instruction
) -> tuple[list[hlo.Instruction], list[tuple[hlo.Instruction, hlo.Instruction]]]:
    """Two forms of one equation end here. Gives our form, and the pairs of their inputs."""
    formula, their_inputs = theirs.region(other, lambda i: i.metadata == other.metadata)
    # Only marks tell two equations of one line apart, so take no more of ours than needed.
    whole = len(formula) > 1 and all(step.opcode != last.opcode for step in formula)
    members, our_inputs = ours.region(last, lambda i: not whole and i.metadata == last.metadata)
    waiting: defaultdict[object, deque[hlo.Instruction]] = defaultdict(deque)
    for operand in their_inputs:
        waiting[theirs.role(operand)].append(operand)
    inputs = [(i, alike.popleft()) for i in our_inputs if (alike := waiting[ours.role(i)])]
    return members, inputs


def _pair_forwards(ours: _Graph, theirs: _Graph, pairs: Pairs) -> None:
    """Pair what the root does not lead to, such as effects, by its operands and then its order."""
    taken = set(pairs.values())
    free: defaultdict[object, deque[hlo.Instruction]] = defaultdict(deque)
    for other, operands in theirs.operands.items():
        if other not in taken:
            free[_kind(other), other.operation.literal, operands].append(other)
    for instruction, operands in ours.operands.items():
        if instruction not in pairs:
            twins = tuple(map(pairs.get, operands))
            if waiting := free[_kind(instruction), instruction.operation.literal, twins]:
                pairs[instruction] = waiting.popleft()


def _kind(instruction: hlo.Instruction) -> object:
    operation = instruction.operation
    target = operation.attributes.get("custom_call_target")
    shape = operation.shape
    return operation.opcode, shape.dtype, shape.dims, len(instruction.operands), target


def _annotates(instruction: hlo.Instruction) -> bool:
    """Shardings reach the compiler as attributes or as custom calls, by the route of the export."""
    target = instruction.attributes.get("custom_call_target", "")
    return len(instruction.operands) == 1 and "Sharding" in target
