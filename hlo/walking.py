"""Walking through a module's tuples and calls.

`unfold` gives each computation once for every place that runs it. `resolve` and `producers` then
follow an operand back through the tuples and the calls, to what computes it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hlo import opcodes
from hlo.ir import Computation, Instruction, Module
from hlo.shapes import Shape

TuplePath = tuple[int, ...]
"""Indices into nested tuples, outermost first."""


def split_operand(operand: str) -> tuple[str, TuplePath]:
    """Take apart an operand that names an element of a tuple.

    Args:
        operand: As in `Instruction.operands`.

    Returns:
        The instruction's name, and the path into its tuple; () for all of it.

    Example:
        >>> split_operand("state#2#0")
        ('state', (2, 0))
    """
    if "#" not in operand:
        return operand, ()
    name, *path = operand.split("#")
    return name, tuple(map(int, path))


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples hold.

    Args:
        value: A tuple, or one leaf.

    Yields:
        Each leaf, depth first.

    Example:
        >>> list(leaves((1, (2, 3))))
        [1, 2, 3]
    """
    elements = value if isinstance(value, tuple) else (value,)
    for element in elements:
        if isinstance(element, tuple):
            yield from leaves(element)
        else:
            yield element


def shaped_like(shape: Shape, items: Iterator[Any]) -> Any:
    """The inverse of `leaves`.

    Args:
        shape: Gives the nesting.
        items: One is taken for each array of the shape.

    Returns:
        Nested tuples of those items.

    Example:
        >>> shaped_like(hlo.parse_shape("(f32[], (s32[], s32[]))"), iter("abc"))
        ('a', ('b', 'c'))
    """
    if shape.is_tuple:
        return tuple(shaped_like(element, items) for element in shape.elements)
    return next(items)


def instructions_by_name(module: Module) -> dict[str, Instruction]:
    """The instructions of all of a module's computations.

    Args:
        module: In what XLA prints, no two instructions have one name. Otherwise the last counts.

    Returns:
        Each by its name.

    Example:
        >>> instructions_by_name(module)["y"].opcode
        'negate'
    """
    return {
        instruction.name: instruction
        for computation in module.computations
        for instruction in computation.instructions
    }


@dataclass(eq=False, slots=True)
class CallSite:
    """A computation at one of the places that run it. Nothing changes it after `unfold`."""

    computation: Computation
    by_name: dict[str, Instruction]
    caller: "Instance | None"  # none for the entry
    prefix: str  # the names of the `call`s around it, each with a slash
    callees: dict[str, list["CallSite"]] = field(default_factory=dict)  # by the caller's name

    def walk(self) -> Iterator["CallSite"]:
        """This site and all below it, callers first."""
        pending = [self]
        while pending:
            site = pending.pop()
            yield site
            for callees in site.callees.values():
                pending += callees

    def instances(self) -> list["Instance"]:
        """Its own instructions, operands first."""
        return [Instance(self, instruction) for instruction in self.computation.instructions]


class Instance(NamedTuple):
    """An instruction at one call site."""

    site: CallSite
    instruction: Instruction

    @property
    def id(self) -> str:
        """Its name after those of the `call`s around it, such as `call.3/add.1`."""
        return self.site.prefix + self.instruction.name

    @property
    def callees(self) -> list[CallSite]:
        """In the order of `Instruction.called`."""
        return self.site.callees.get(self.instruction.name, [])


def unfold(module: Module) -> CallSite:
    """The tree of a module's call sites.

    Args:
        module: Any module. The tree has a site for each path of calls, so bound the size of one
            that is not trusted.

    Returns:
        The site of the entry computation.

    Example:
        >>> [instance.id for site in unfold(module).walk() for instance in site.instances()]
        ['x', 'y', 'pair']
    """
    by_name = {c.name: {i.name: i for i in c.instructions} for c in module.computations}
    entry = CallSite(module.entry, by_name[module.entry.name], None, "")
    for site in entry.walk():
        for instruction in site.computation.callers:
            caller = Instance(site, instruction)
            prefix = f"{caller.id}/" if instruction.opcode == "call" else site.prefix
            site.callees[instruction.name] = [
                CallSite(module[name], by_name[name], caller, prefix) for name in instruction.called
            ]
    return entry


def resolve(
    site: CallSite, operand: str, path: TuplePath = (), calls: Collection[str] = opcodes.CALLS
) -> tuple[Instance, TuplePath]:
    """Follow an operand back through tuples, and into and out of calls.

    Args:
        site: Where the operand is read.
        operand: A name, or an element such as `state#1`.
        path: The part of the operand that is wanted, if it is a tuple.
        calls: The opcodes to see through. A loop or a branch always ends the walk.

    Returns:
        The instruction that makes the value, and the path to the value in its result. It is a
        `tuple` only if that whole tuple was asked for.

    Example:
        >>> maker, path = resolve(unfold(module), "pair#1")
        >>> maker.id, path
        ('y', ())
    """
    while True:
        name, own_path = split_operand(operand)
        path = own_path + path
        instruction = site.by_name[name]
        opcode, operands = instruction.operation.opcode, instruction.operands
        if opcode == "get-tuple-element" and operands:
            operand, path = operands[0], (int(instruction.attributes["index"]), *path)
        elif opcode == "tuple" and path and path[0] < len(operands):
            operand, path = operands[path[0]], path[1:]
        elif opcode in calls and instruction.called:
            site = site.callees[name][0]
            operand = site.computation.root.name
        elif opcode == "parameter" and site.caller and site.caller.instruction.opcode in calls:
            passed, number = site.caller.instruction.operands, int(instruction.operation.literal)
            if number >= len(passed):  # the parser checks no types
                return Instance(site, instruction), path
            site, operand = site.caller.site, passed[number]
        else:
            return Instance(site, instruction), path


def producers(
    site: CallSite, operands: Iterable[str], passes_on: Callable[[Instance], bool] | None = None
) -> Iterator[Instance]:
    """What makes the tensors of some operands, seen through tuples, calls and barriers.

    Args:
        site: Where the operands are read.
        operands: Names, or elements such as `state#1`. A tuple stands for all that it holds.
        passes_on: Picks out more instructions whose result is their only operand.

    Yields:
        Each producer, in the order of the operands, once for each of its results that is read.

    Example:
        >>> [maker.id for maker in producers(unfold(module), ["pair"])]
        ['x', 'y']
    """
    pending = [resolve(site, operand) for operand in operands][::-1]
    seen = set()
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        maker, path = value
        opcode, inputs = maker.instruction.operation.opcode, maker.instruction.operands
        if opcode == "tuple":
            pending += [resolve(maker.site, element) for element in reversed(inputs)]
        elif len(inputs) == 1 and (opcode == "opt-barrier" or (passes_on and passes_on(maker))):
            pending.append(resolve(maker.site, inputs[0], path))
        else:
            yield maker
