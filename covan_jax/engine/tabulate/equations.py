"""What became of each equation, from what became of its instructions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from covan_jax.record.tables import Equation, Instruction, Origin
from hlo.opcodes import is_continuation

_LIVELINESS = "computed", "merged", "rewritten", "folded", "no-op", "dead", "unknown", None
_WORKED = _LIVELINESS[:3]

Fated = TypeVar("Fated", Equation, Origin)


def _liveliest(parts: Iterable[Fated]) -> Fated:
    return min(parts, key=lambda part: _LIVELINESS.index(part.fate))


def settle_fates(
    equations: Sequence[Equation],
    origins: Sequence[Origin],
    incidental: Sequence[set[int]],
    merged_into: Mapping[int, int],
) -> None:
    """The `incidental` kinds of origin speak for an equation only where it has no other."""
    parts = defaultdict(list)
    for number, origin in enumerate(origins):
        if origin.equation is not None and origin.fate is not None:
            parts[origin.equation].append(number)
    for number, own in parts.items():
        for kind in incidental:
            own = [part for part in own if part not in kind] or own
        # Its last instruction makes its result, unless only the last step of several vanished.
        last = own[-1] if origins[own[-1]].fate in _WORKED and len(own) > 1 else None
        several = len(equations[number].results) > 1
        best = origins[last] if last and not several else _liveliest(origins[it] for it in own)
        equation = equations[number]
        equation.fate, equation.decided_by = best.fate, best.decided_by
        twins = [origins[merged_into[it]].equation for it in own if it in merged_into]
        if equation.fate == "merged" and twins[-1] != number:
            equation.same_as = twins[-1]


def settle_kernels(equations: Sequence[Equation], instructions: Sequence[Instruction]) -> None:
    """A jit, a loop or a branch has the kernels of all inside it, and the liveliest fate."""
    kernels = _kernels(instructions)
    _credit_collectives(equations, instructions, kernels)
    children: dict[int, list[Equation]] = defaultdict(list)
    for number in reversed(range(len(equations))):
        equation, inside = equations[number], children[number]
        found = kernels[number].union(*(child.kernels for child in inside))
        if equation.fate == "merged" and equation.same_as is not None and not found:
            found = kernels[equation.same_as]
        equation.kernels = tuple(sorted(found))
        if inside and equation.fate != "merged" and equation.decided_by != "jax-dce":
            best = _liveliest([equation, *inside])
            equation.fate, equation.decided_by = best.fate, best.decided_by
        if equation.fate is None:  # it was lowered to nothing but tuples
            equation.fate, equation.decided_by = "no-op", "stablehlo-export"
        if equation.parent is not None:
            children[equation.parent].append(equation)


def _credit_collectives(
    equations: Sequence[Equation], instructions: Sequence[Instruction], kernels: dict[int, set[int]]
) -> None:
    """A constraint leaves no instruction, but one that forces a collective is not a no-op."""
    forced = defaultdict(list)
    for instruction in instructions:
        if instruction.role == "collective" and not is_continuation(instruction.opcode):
            for number in instruction.caused_by:
                forced[number].append(instruction)
    for number, collectives in forced.items():
        equation = equations[number]
        if equation.fate == "no-op":
            equation.fate, equation.decided_by = "rewritten", collectives[0].created_by
            kernels[number] = {collective.kernel for collective in collectives}


def _kernels(instructions: Sequence[Instruction]) -> dict[int, set[int]]:
    """A bitcast costs nothing, and counts only for an equation that is nothing else."""
    kernels: dict[int, set[int]] = defaultdict(set)
    idle: dict[int, set[int]] = defaultdict(set)
    for instruction in instructions:
        if instruction.role == "applied" or instruction.opcode in ("call", "fusion"):
            continue
        for equation in instruction.equations:
            if instruction.role != "plumbing":
                kernels[equation].add(instruction.kernel)
            elif instruction.opcode in ("bitcast", "opt-barrier") and not instruction.added:
                idle[equation].add(instruction.kernel)
    return defaultdict(set, idle | kernels)
