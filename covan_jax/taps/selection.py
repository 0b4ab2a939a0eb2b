"""Which equations a selector names."""

from dataclasses import dataclass
from typing import get_args

from covan_jax.errors import CovanError
from covan_jax.record.record import Line, Record
from covan_jax.record.tables import Direction
from covan_jax.terminal import listed

Selector = str | int
"""A line such as "model.py:42", the number of an equation, or a `checkpoint_name`."""

CONTROL = frozenset({"cond", "scan", "while"})
IDENTITIES = frozenset(
    {"copy", "name", "optimization_barrier", "stop_gradient"}
    | {"reshard", "sharding_constraint"}
    | {"preduced", "pvary", "reduced_vary_cast", "vary_unreduced_cast"}  # these change only a type
)


@dataclass(frozen=True)
class SourceTensor:
    """One result of one equation."""

    equation: int
    result: int
    primitive: str
    line: str
    direction: str
    type: str


def describe(record: Record, equation: int, result: int) -> tuple[int, int, str, str, str, str]:
    """The fields of a `SourceTensor`. A dump does not tell an equation's types."""
    row, line = record.tables.equations[equation], str(record.line_of(equation) or "")
    return (
        equation,
        result,
        row.primitive,
        line,
        row.direction,
        row.results[result] if row.results else "",
    )


def check_selector(selector: object) -> None:
    if isinstance(selector, bool) or not isinstance(selector, Selector):
        raise CovanError(
            f'a selector is "file.py:LINE", the number of an equation or a checkpoint_name, '
            f"not a value of type {type(selector).__name__}"
        )


def check_direction(direction: object) -> None:
    if direction is not None and direction not in get_args(Direction):
        raise CovanError(f"{direction!r} is no direction: choose {', '.join(get_args(Direction))}")


def select(record: Record, selector: Selector, direction: Direction | None = None) -> list[int]:
    check_selector(selector)
    check_direction(direction)
    equations = record.tables.equations
    selected = (
        _numbered(record, selector) if isinstance(selector, int) else _named(record, selector)
    )
    kept = [n for n in selected if direction in (None, equations[n].direction)]
    if not kept:
        there = " and ".join(sorted({equations[n].direction for n in selected}))
        raise CovanError(f"{selector} has no {direction} tensor, only {there} ones")
    return kept


def _numbered(record: Record, number: int) -> list[int]:
    count = len(record.tables.equations)
    if not 0 <= number < count:
        raise CovanError(f"there is no equation {number}: the program has {count}, counted from 0")
    return [number]


def _named(record: Record, name: str) -> list[int]:
    equations = record.tables.equations
    if named := [
        n for n, equation in enumerate(equations) if equation.name and equation.name == name
    ]:
        return named
    if line := record.find_line(name):
        return _on_line(record, line)
    names = sorted({equation.name for equation in equations if equation.name})
    known = f"Its names are {listed(names, 10)}" if names else "It has none"
    raise CovanError(
        f"the program has no checkpoint_name {name!r}. {known}. A line is written as file.py:42"
    )


def _on_line(record: Record, line: Line) -> list[int]:
    """The line's own work, or else what the functions that it calls give back."""
    equations = record.tables.equations
    own, called = record.equations_at(line)
    opened = {equations[n].parent for n in own}
    selected = [n for n in own if n not in opened or not is_call(record, n)]
    selected = selected or leaving(record, called)
    return [n for n in selected if equations[n].decided_by != "jax-dce"] or selected


def leaving(record: Record, group: list[int]) -> list[int]:
    """The equations whose tensors leave a group. Calls are seen through, loops and maps not."""
    equations, members = record.tables.equations, set(group)
    inside: set[int] = set()
    outside: set[int] = set()
    for number, user in enumerate(equations):
        if user.fate != "dead":
            makers = (n for n in user.inputs if equations[n].direction == user.direction)
            (inside if number in members else outside).update(makers)
    return [
        n
        for n in group
        if (n in outside or n not in inside)
        and not is_call(record, n)
        and all(is_call(record, outer) for outer in members.intersection(around(record, n)))
    ]


def is_call(record: Record, equation: int) -> bool:
    primitive = record.tables.equations[equation].primitive
    return equation in record.containers and primitive not in CONTROL | {"shard_map"}


def around(record: Record, equation: int) -> list[int]:
    """The calls, loops and branches that an equation is in, outermost first."""
    parents = []
    while (parent := record.tables.equations[equation].parent) is not None:
        parents.append(equation := parent)
    return parents[::-1]


def controls_around(record: Record, equation: int) -> list[int]:
    equations = record.tables.equations
    return [n for n in around(record, equation) if equations[n].primitive in CONTROL]
