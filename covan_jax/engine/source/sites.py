"""The first stage with its calls unfolded, and the data flow through them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import hlo

_CALLS = ("call", "fusion")


@dataclass(eq=False, slots=True)
class Site:
    """A computation at one of the places that run it."""

    computation: hlo.Computation
    by_name: dict[str, hlo.Instruction]
    caller: "Placed | None"
    prefix: str  # of its instructions' ids
    callees: dict[str, list["Site"]] = field(default_factory=dict)  # by the instruction's name
    equation_of: dict[str, int | None] = field(default_factory=dict)  # likewise

    def walk(self) -> Iterator["Site"]:
        """This site and all below it, callers first."""
        pending = [self]
        while pending:
            site = pending.pop()
            yield site
            for callees in site.callees.values():
                pending += callees


class Placed(NamedTuple):
    site: Site
    instruction: hlo.Instruction

    @property
    def equation(self) -> int | None:
        return self.site.equation_of.get(self.instruction.name)


def unfold(module: hlo.Module) -> Site:
    by_name = {c.name: {i.name: i for i in c.instructions} for c in module.computations}
    callers = {c.name: [i for i in c.instructions if i.called] for c in module.computations}
    entry = Site(module.entry, by_name[module.entry.name], None, "")
    for site in entry.walk():
        for instruction in callers[site.computation.name]:
            step = f"{instruction.name}/" if instruction.opcode == "call" else ""
            site.callees[instruction.name] = [
                Site(module[name], by_name[name], Placed(site, instruction), site.prefix + step)
                for name in instruction.called
            ]
    return entry


def equation_ids(entry: Site) -> dict[str, int]:
    return {
        site.prefix + name: equation
        for site in entry.walk()
        for name, equation in site.equation_of.items()
        if equation is not None
    }


def producers(
    site: Site, names: tuple[str, ...], passes_on: Callable[[Placed], bool] | None = None
) -> Iterator[Placed]:
    """What makes the tensors of these instructions, seen through tuples, calls and barriers.

    `passes_on` names more instructions whose result is their only operand.
    """
    pending: list[tuple[Site, str, tuple[int, ...]]] = [(site, n, ()) for n in reversed(names)]
    seen = set()
    while pending:
        state = pending.pop()
        if state in seen:
            continue
        seen.add(state)
        site, name, path = state
        if "#" in name:
            name, *indices = name.split("#")
            path = (*map(int, indices), *path)
        instruction = site.by_name[name]
        opcode, operands = instruction.operation.opcode, instruction.operands
        if opcode == "get-tuple-element" and operands:
            pending.append((site, operands[0], (int(instruction.attributes["index"]), *path)))
        elif opcode == "tuple":
            chosen = operands[path[0] : path[0] + 1] if path else operands[::-1]
            pending += [(site, operand, path[1:]) for operand in chosen]
        elif opcode in _CALLS and instruction.called:
            callee = site.callees[instruction.name][0]
            pending.append((callee, callee.computation.root.name, path))
        elif opcode == "parameter" and site.caller and site.caller.instruction.opcode in _CALLS:
            number = int(instruction.operation.literal)
            passed = site.caller.instruction.operands[number : number + 1]
            pending += [(site.caller.site, operand, path) for operand in passed]
        elif len(operands) == 1 and (
            opcode == "opt-barrier" or (passes_on and passes_on(Placed(site, instruction)))
        ):
            pending.append((site, operands[0], path))
        else:
            yield Placed(site, instruction)
