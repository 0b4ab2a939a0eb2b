"""Digests in place of the elements of constants, which may be weights or data.

A withheld literal reads `{...sha256:0f3a}`. Like XLA's own `{...}` it cannot be evaluated, but two
of them can be compared.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache

import hlo

MOST_ELEMENTS = 4  # of a constant that is kept: a few indices, or a random key
ELIDED = "{...}"

_OPENING = re.compile(r"constant\( *(?=[{(])")
_PARENTHESIS = re.compile(r"[()]")
_WITHHELD = "{...sha256:"
_NUMBER = re.compile(r"(?<![\w.=])(?:\d|nan|inf|true|false)")
_VARIABLE_LENGTH = ("s32", "s64", "u32", "u64")


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()[:32]}"


def withheld(digest: str) -> str:
    return f"{{...{digest}}}"


def is_withheld(literal: str) -> bool:
    return literal.startswith(_WITHHELD)


def has_data(literal: str) -> bool:
    """Whether a literal's text has more elements than are kept."""
    return any(count == MOST_ELEMENTS for count, _ in enumerate(_NUMBER.finditer(literal)))


def with_digests(*texts: str) -> list[str]:
    """Some stages of one program, with a digest for each constant that could be data."""
    replace = cache(_digest_literal)
    return [replace_literals(text, replace) for text in texts]


def elided_types(text: str) -> set[str]:
    """Those of the constants that have neither their elements nor a digest."""
    return {array_type(shape) for shape, start, end in literals(text) if text[start:end] == ELIDED}


def equally_elided(texts: list[str]) -> list[str]:
    """A type of constant that one of the texts leaves out is left out of all."""
    unknown = set().union(*map(elided_types, texts))

    def replace(shape: str, literal: str) -> str:
        return ELIDED if array_type(shape) in unknown else literal

    return [replace_literals(text, replace) for text in texts] if unknown else texts


def literals(text: str) -> Iterator[tuple[str, int, int]]:
    """Of each constant that is no plain number: its shape, and its literal's start and end."""
    for opening in _OPENING.finditer(text):
        start = opening.end()
        line = text[text.rfind("\n", 0, start) + 1 : opening.start()]
        shape = line.partition(" = ")[2].strip()
        yield shape, start, _end_of_literal(text, start)


def _end_of_literal(text: str, start: int) -> int:
    depth = 1
    for parenthesis in _PARENTHESIS.finditer(text, start):
        depth += 1 if parenthesis[0] == "(" else -1
        if not depth:
            return parenthesis.start()
    end = text.find("\n", start)  # an event's text may be cut off within the literal
    return len(text) if end < 0 else end


def replace_literals(text: str, replace: Callable[[str, str], str]) -> str:
    """`replace` is given each shape and literal. Every other line keeps its number."""
    parts, done = [], 0
    for shape, start, end in literals(text):
        literal = text[start:end]
        new = replace(shape, literal)
        parts += [text[done:start], new, "\n" * (literal.count("\n") - new.count("\n"))]
        done = end
    return "".join([*parts, text[done:]])


def array_type(shape: str) -> str:
    """Without the layout."""
    return shape.partition("{")[0]


def _digest_literal(shape: str, literal: str) -> str:
    if literal.startswith("{...") or not has_data(literal):
        return literal
    try:
        content = _serialised(hlo.Operation("constant", hlo.parse_shape(shape), {}, literal))
    except hlo.HloError:  # a tuple, or a type that NumPy lacks
        content = "".join(literal.split()).encode()
    return withheld(digest(content))


def _serialised(constant: hlo.Operation) -> bytes:
    """As in XLA's proto, from which capture takes the digests of what the dump leaves out."""
    import numpy as np  # slow to import, and most programs have no such constant

    from hlo.semantics import values

    elements, dtype = values.constant(constant), constant.shape.dtype
    if dtype not in _VARIABLE_LENGTH:
        return elements.astype(values.storage_dtype(dtype)).tobytes()
    rests = elements.astype(np.uint64).reshape(-1, 1) >> np.arange(0, 64, 7, dtype=np.uint64)
    septets = (rests & 127).astype(np.uint8) | (rests > 127).astype(np.uint8) << 7
    needed = (rests > 0) | (np.arange(rests.shape[1]) == 0)
    return bytes(septets[needed].tobytes())
