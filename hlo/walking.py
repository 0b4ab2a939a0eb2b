"""Walking through a module's tuples and calls."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from hlo.shapes import Shape


@lru_cache(2**14)
def split_operand(operand: str) -> tuple[str, tuple[int, ...]]:
    """`state#2#0` as the instruction's name and the path into its tuple: ("state", (2, 0))."""
    name, *path = operand.split("#")
    return name, tuple(map(int, path))


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples hold, depth first."""
    if isinstance(value, tuple):
        for element in value:
            yield from leaves(element)
    else:
        yield value


def shaped_like(shape: Shape, items: Iterator[Any]) -> Any:
    """Nested tuples with the structure of `shape`, and the next items as their leaves."""
    if shape.is_tuple:
        return tuple(shaped_like(element, items) for element in shape.elements)
    return next(items)
