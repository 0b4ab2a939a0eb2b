"""The types of HLO values: arrays with a layout, tokens and tuples."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from hlo.limits import MAX_RANK
from hlo.scanner import COMMENT, Scanner

_DIMENSION = r"\s*+(?:(?:<=\s*+)?[0-9]{1,19}+|\?)\s*+"
_ARRAY = re.compile(rf"([a-z][a-z0-9]*+)\s*+\[((?:{_DIMENSION}(?:,{_DIMENSION})*+)?)\s*+\]")
# In `-> f32[2] {` the brace opens the computation's body; a layout starts with a digit or colon.
_LAYOUT_START = re.compile(r"\{(?:\s*+[0-9:]|\})")
_ORDER = re.compile(r"\{((?:[0-9]{1,4}(?:,[0-9]{1,4})*+)?)[:}]")
_BLANKS = re.compile(rf"\s+|{COMMENT}")
_WIDTH = re.compile(r"[a-z]+([0-9]{1,3})")
_PACKED_WIDTH = re.compile(r"E\(([0-9]{1,3})\)")


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Shape:
    """Made by `parse_shape`, which gives one object for one text: compare shapes with `is`.

    A bounded dimension `<=8` counts as 8, and an unbounded one `?` as 0.
    """

    dtype: str
    dims: tuple[int, ...]
    minor_to_major: tuple[int, ...]
    layout: str  # As written, with its braces; "" if none is.
    elements: tuple["Shape", ...]
    size: int  # The number of elements; of a tuple, that of all its leaves.
    bytes: int  # Without the padding of tiles or a tuple's table of pointers.
    _text: str

    @property
    def is_tuple(self) -> bool:
        """If so it has `elements`, and no `dims`."""
        return self.dtype == "tuple"

    @property
    def array_type(self) -> str:
        """Of an array: `f32[2,3]`, without the layout."""
        return array_type(self.dtype, self.dims)

    def leaves(self) -> tuple["Shape", ...]:
        """The shapes in it that are not tuples, depth first."""
        if not self.is_tuple:
            return (self,)
        return tuple(leaf for element in self.elements for leaf in element.leaves())

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Shape({self._text})"

    def __reduce__(self) -> tuple[Callable[[str], "Shape"], tuple[str]]:
        return parse_shape, (self._text,)


_SHAPES: WeakValueDictionary[str, Shape] = WeakValueDictionary()


def array_type(dtype: str, dims: Iterable[int]) -> str:
    """The text of an array's type, without a layout.

    Args:
        dtype: The type of its elements.
        dims: Its dimensions.

    Returns:
        What `parse_shape` reads.

    Example:
        >>> array_type("f32", (2, 3))
        'f32[2,3]'
    """
    return f"{dtype}[{','.join(map(str, dims))}]"


def parse_shape(text: str) -> Shape:
    """Read a shape.

    Args:
        text: Such as `f32[2,3]{1,0}` or `(s32[], token[])`.

    Returns:
        The one object for that shape.

    Raises:
        ParseError: The text is no shape.

    Example:
        >>> parse_shape("f32[2,3]{1,0}").bytes
        24
    """
    shape = _SHAPES.get(text)
    if shape is None:
        scanner = Scanner(text)
        shape = read_shape(scanner)
        if not scanner.at_end:
            raise scanner.expected("the end of the shape")
        _SHAPES[text] = shape
    return shape


def read_shape(scanner: Scanner) -> Shape:
    if scanner.accept("("):
        with scanner.nested():
            return _tuple(tuple([read_shape(scanner) for _ in scanner.items(")")]))
    if scanner.accept("b("):
        array = _read_array(scanner)
        scanner.expect(")")
        return _buffer(array)
    return _read_array(scanner)


def _tuple(elements: tuple[Shape, ...]) -> Shape:
    text = f"({', '.join(map(str, elements))})"
    size, length = sum(e.size for e in elements), sum(e.bytes for e in elements)
    return _SHAPES.setdefault(text, Shape("tuple", (), (), "", elements, size, length, text))


def _buffer(array: Shape) -> Shape:
    text = f"b({array})"
    fields = array.dims, array.minor_to_major, array.layout, (), array.size, array.bytes
    return _SHAPES.setdefault(text, Shape(array.dtype, *fields, text))


def _read_array(scanner: Scanner) -> Shape:
    start = scanner.position
    dtype, bounds = scanner.require(_ARRAY, "a shape").groups()
    layout = scanner.group() if scanner.sees(_LAYOUT_START) else ""
    known = _SHAPES.get(scanner.text[start : scanner.end])
    if known:
        return known
    bounds, layout = _BLANKS.sub("", bounds), _BLANKS.sub("", layout)
    if bounds.count(",") >= MAX_RANK:
        raise scanner.error(f"the rank is past the limit of {MAX_RANK}", start)
    dims = tuple(int(bound.strip("<=?") or 0) for bound in bounds.split(",") if bound)
    order = _minor_to_major(layout, len(dims))
    if order is None:
        raise scanner.error("the layout does not list each dimension once", start)
    text, size = f"{dtype}[{bounds}]{layout}", 0 if dtype == "token" else math.prod(dims)
    length = -(-size * _bits(dtype, layout) // 8)
    return _SHAPES.setdefault(text, Shape(dtype, dims, order, layout, (), size, length, text))


def _minor_to_major(layout: str, rank: int) -> tuple[int, ...] | None:
    if not layout:
        return tuple(reversed(range(rank)))
    match = _ORDER.match(layout)
    if not match:
        return None
    order = tuple(int(number) for number in match[1].split(",") if number)
    return order if sorted(order) == list(range(rank)) else None


def _bits(dtype: str, layout: str) -> int:
    """An element narrower than a byte takes a whole one, unless the layout packs it."""
    if packed := _PACKED_WIDTH.search(layout):
        return int(packed[1])
    width = _WIDTH.match(dtype)
    return max(int(width[1]), 8) if width else 8
