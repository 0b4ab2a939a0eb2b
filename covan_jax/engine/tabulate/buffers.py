"""Reads XLA's buffer assignment into the record."""

import re
import sys

import hlo
from covan_jax.errors import CovanError
from covan_jax.record.tables import Allocation, AllocationKind, Buffer, Tables
from hlo.buffers import ALLOCATION_ROW

_NUMBER = r"(\d{1,18})"
_INDEX = r"\{([\d,]{0,99})\}"
_ROW = re.compile(
    rf"{ALLOCATION_ROW}"
    rf"|^ value: <\d+ ([^\s{{]+) ?(?:{_INDEX})?( \(phi\))?(?: @\d+)?> "
    rf"\(size={_NUMBER},offset={_NUMBER}\): (.*)",
    re.M,
)
_SPACE = re.compile(rf", color {_NUMBER}")
_TOTAL = re.compile(rf"^Total bytes used: {_NUMBER}", re.M)
_STEP = re.compile(r"^    \d+:(\S+)$", re.M)
_LIFETIME = re.compile(rf"^    ([^\s{{]+){_INDEX}:{_NUMBER}-{_NUMBER}$", re.M)

# The first that an allocation's description has decides.
_KINDS: dict[str, AllocationKind] = {
    ", parameter ": "argument",
    ", constant": "constant",
    ", thread-local": "thread-local",
    ", maybe-live-out": "output",
    "": "temporary",
}


def add_buffers(tables: Tables, dump: hlo.Dump) -> None:
    if dump.buffer_assignment is None:
        return
    assignment = hlo.read_text(dump.buffer_assignment)
    # Older releases write one file, and newer ones three.
    ranges = _report(dump, "-live-range.txt") or assignment.partition("\nHloLiveRange")[2]
    ranges = ranges.partition("\n  Live ranges at ")[0]
    numbers = {it.id.rpartition("/")[2]: n for n, it in enumerate(tables.instructions)}
    lifetimes = {
        (name, index): (int(start), int(end))
        for name, index, start, end in _LIFETIME.findall(ranges)
    }
    tables.schedule = [numbers.get(name) for name in _STEP.findall(ranges)]
    for row in _ROW.finditer(assignment):
        total, description, name, index, carried, size, offset, shape = row.groups("")
        if total:
            tables.allocations.append(_allocation(int(total), description))
        elif tables.allocations:
            tables.buffers.append(
                Buffer(
                    instruction=numbers.get(name),
                    index=tuple(int(part) for part in index.split(",") if part),
                    shape="tuple" if shape.startswith("(") else sys.intern(shape),
                    allocation=len(tables.allocations) - 1,
                    offset=int(offset),
                    bytes=int(size),
                    lifetime=lifetimes.get((name, index)),
                    carried=bool(carried),
                )
            )
    stated = _TOTAL.search(assignment) or _TOTAL.search(_report(dump, "-assignment-values.txt"))
    listed = sum(allocation.bytes for allocation in tables.allocations)
    if stated and int(stated[1]) != listed:
        raise CovanError(
            f"{dump.buffer_assignment} is cut off or damaged: it lists {listed:,} bytes, "
            f"and XLA's total is {int(stated[1]):,}"
        )


def _report(dump: hlo.Dump, ending: str) -> str:
    files = (file for file in dump.files if file.name.removesuffix(".gz").endswith(ending))
    return next(map(hlo.read_text, files), "")


def _allocation(size: int, description: str) -> Allocation:
    kind = next(kind for sign, kind in _KINDS.items() if sign in description)
    space = _SPACE.search(description)
    return Allocation(size, kind, int(space[1]) if space else 0, ", maybe-live-out" in description)
