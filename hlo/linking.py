"""Checks that names resolve, and puts definitions before their uses."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from hlo.ir import Computation, Instruction
from hlo.walking import split_operand

Named = TypeVar("Named", Instruction, Computation)


class LinkError(Exception):
    """A fault in one of several definitions. The parser turns `index` into a line."""

    def __init__(self, reason: str, index: int):
        super().__init__(reason)
        self.index = index


def link_computation(
    name: str, instructions: Sequence[Instruction], attributes: Mapping[str, str]
) -> Computation:
    """Without a ROOT, the last instruction is the root."""
    roots = [instruction for instruction in instructions if instruction.is_root]
    if len(roots) > 1:
        raise LinkError(f"computation '{name}' has a second ROOT", instructions.index(roots[1]))
    if not roots:
        roots = [replace(instructions[-1], is_root=True)]
        instructions = [*instructions[:-1], *roots]
    parameters = _parameters(instructions)
    if not _plainly_ordered(instructions):
        instructions = _ordered(instructions, _inputs, "instruction")
    callers = tuple([instruction for instruction in instructions if instruction.called])
    called = tuple({callee: None for caller in callers for callee in caller.called})
    return Computation(name, tuple(instructions), roots[0], parameters, called, attributes, callers)


def link_module(computations: Sequence[Computation]) -> tuple[Computation, ...]:
    defined: set[str] = set()
    for computation in computations:
        if computation.name in defined or not defined.issuperset(computation.called):
            break
        defined.add(computation.name)
    else:  # as XLA dumps them
        return tuple(computations)
    return tuple(_ordered(computations, lambda computation: computation.called, "computation"))


def _parameters(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
    found = [i for i in instructions if not i.operands and i.operation.opcode == "parameter"]
    by_number = {parameter.operation.literal: parameter for parameter in found}
    try:
        return tuple([by_number[str(number)] for number in range(len(found))])
    except KeyError as missing:
        reason = f"parameter({missing.args[0]}) is missing: numbers run from 0, each used once"
        raise LinkError(reason, instructions.index(found[-1])) from None


def _plainly_ordered(instructions: Sequence[Instruction]) -> bool:
    """The quick test that nearly every dumped computation passes."""
    defined: set[str] = set()
    for instruction in instructions:
        is_plain = defined.issuperset(instruction.operands) and not instruction.control_predecessors
        if not is_plain and not defined.issuperset(_inputs(instruction)):
            return False
        defined.add(instruction.name)
    return len(defined) == len(instructions)


def _inputs(instruction: Instruction) -> list[str]:
    inputs = instruction.operands + instruction.control_predecessors
    return [split_operand(name)[0] for name in inputs]


def _ordered(
    items: Sequence[Named], uses: Callable[[Named], Iterable[str]], kind: str
) -> list[Named]:
    """A depth-first topological sort, which keeps an order that is already right."""
    index_of: dict[str, int] = {}
    for index, item in enumerate(items):
        if index_of.setdefault(item.name, index) != index:
            raise LinkError(f"{kind} '{item.name}' is defined twice", index)
    done: dict[str, Named] = {}
    for start in items:
        path: dict[str, Iterator[str]] = {start.name: iter(uses(start))}
        stack = [start.name]
        while stack:
            user = stack[-1]
            for used in path[user]:
                if used in done:
                    continue
                if used not in index_of:
                    reason = f"'{user}' uses the {kind} '{used}', which is not defined"
                    raise LinkError(reason, index_of[user])
                if used in path:
                    raise LinkError(f"{kind} '{used}' is part of a cycle", index_of[used])
                path[used] = iter(uses(items[index_of[used]]))
                stack.append(used)
                break
            else:
                done[stack.pop()] = items[index_of[user]]
    return list(done.values())
