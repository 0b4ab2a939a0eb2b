"""Split a marked StableHLO listing into its plain text and the marks on each line."""

import math
import re
from typing import NamedTuple

from .marks import MARK

LARGEST_LISTED_CONSTANT = 256
MAX_DUMPED_ELEMENTS = 250_000  # each costs about 11 bytes in each of about 60 stages

_ALIAS = re.compile(r"(#loc\d*) = loc\((.*)\)")
_REFERENCE = re.compile(r"#loc\d*")
_STRING = r'"(?:[^"\\]|\\.)*"'
_LOCATION = re.compile(rf" loc\((?:#loc\d*|unknown|{_STRING}(?:\(#loc\d*\))?)\)")
_ELIDED = re.compile(r"dense_resource<__elided__> : tensor<((?:\d+x)+)")


class Listing(NamedTuple):
    text: str
    marks: list[list[int]]  # for each line, those of the equations around it, outermost first


def read_listing(marked: str) -> Listing:
    aliases: dict[str, list[int]] = {}
    lines: list[str] = []
    places: list[str] = []
    opened: dict[int, int] = {}  # by indentation, the line of an operation with regions
    for line in marked.splitlines():
        if alias := _ALIAS.fullmatch(line):
            inner = [m for name in _REFERENCE.findall(alias[2]) for m in aliases.get(name, ())]
            aliases[alias[1]] = [*map(int, MARK.findall(alias[2])), *inner]
            continue
        code = line.lstrip()
        indentation = len(line) - len(code)
        _, located, place = line.rpartition(" loc(")
        place = place[:-1] if located and _REFERENCE.fullmatch(place[:-1]) else ""
        if code.startswith("}") and place and indentation in opened:
            places[opened.pop(indentation)] = place
        elif code.startswith(("%", '"')) and not place:
            opened[indentation] = len(lines)
        lines.append(_LOCATION.sub("", line))
        places.append("" if code.startswith("}") else place)
    return Listing("\n".join(lines).rstrip() + "\n", [aliases.get(place, []) for place in places])


def elided_elements(text: str) -> int:
    """How many elements the constants hold that the listing leaves out."""
    return sum(math.prod(map(int, shape.split("x")[:-1])) for shape in _ELIDED.findall(text))
