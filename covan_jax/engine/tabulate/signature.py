"""Adds what `capture.json` knows of a program's arguments and of the constants left out."""

from collections import defaultdict, deque
from pathlib import Path

import msgspec

from covan_jax.errors import CovanError
from covan_jax.record import constants
from covan_jax.record.tables import Signature, Tables


class _Captured(msgspec.Struct):
    signature: Signature | None = None
    constants: dict[str, str] = {}  # digests, by the names in `marked_hlo`
    marked_hlo: str = ""


def add_signature(tables: Tables, folder: Path) -> None:
    file = folder / "capture.json"
    if not file.is_file():
        return
    try:
        captured = msgspec.json.decode(file.read_bytes(), type=_Captured)
    except msgspec.DecodeError as error:
        raise CovanError(f"{file} is damaged, or from another version: {error}") from None
    tables.program.signature = captured.signature
    if captured.constants:
        tables.first_text = _with_digests(tables.first_text, captured)


def _with_digests(first: str, captured: _Captured) -> str:
    """The two texts are exports of one program, and XLA prints a program in the order of its graph.

    So the constants of a type are the same, in order. Where the counts differ they stay unknown.
    """
    theirs, ours = _elided(captured.marked_hlo), _elided(first)
    digests = {
        shape: deque(captured.constants[name] for name in names)
        for shape, names in theirs.items()
        if len(names) == len(ours[shape]) and captured.constants.keys() >= set(names)
    }

    def replace(shape: str, literal: str) -> str:
        waiting = digests.get(constants.array_type(shape))
        if waiting and literal == constants.ELIDED:
            return constants.withheld(waiting.popleft())
        return literal

    return constants.replace_literals(first, replace)


def _elided(text: str) -> defaultdict[str, list[str]]:
    """By type: the names of the constants that are printed without their elements."""
    names = defaultdict(list)
    for shape, start, end in constants.literals(text):
        if text[start:end] == constants.ELIDED:
            line = text[text.rfind("\n", 0, start) : start]
            names[constants.array_type(shape)].append(
                line.partition(" = ")[0].split()[-1].lstrip("%")
            )
    return names
