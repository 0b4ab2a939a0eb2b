"""Where XLA's metadata says that an instruction came from."""

import re
from functools import cached_property
from typing import NamedTuple

from hlo.attributes import string
from hlo.scanner import STRING

TABLE_TITLES = "FileNames|FunctionNames|FileLocations|StackFrames"

_FIELD = re.compile(rf"\b(\w++)\s*+=\s*+({STRING}|[\w.+-]++)|{STRING}")
_TITLE_OR_ROW = re.compile(rf"({TABLE_TITLES})|\b([0-9]++)\s++({STRING}|\{{[^{{}}]*+\}})")


class Frame(NamedTuple):
    """A place in a Python stack, as XLA's metadata has it."""

    file: str
    line: int
    function: str = ""  # Inline metadata does not name it.
    column: int = 0


class Source(NamedTuple):
    """An instruction's metadata."""

    op_name: str
    frames: tuple[Frame, ...]  # Innermost first.


class FrameTables:
    """The tables at the top of a module that `stack_frame_id` points into, read on first use."""

    def __init__(self, text: str = ""):
        self.text = text
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._sources: dict[str, Source] = {}

    def source(self, metadata: str) -> Source:
        source = self._sources.get(metadata)
        if source is None:
            fields = _fields(metadata)
            frames = self._stack(_number(fields, "stack_frame_id")) or _inline_frames(fields)
            source = self._sources[metadata] = Source(string(fields.get("op_name", "")), frames)
        return source

    def _stack(self, innermost: int) -> tuple[Frame, ...]:
        if innermost not in self._stacks:
            frames: dict[int, Frame] = {}
            number = innermost
            while number not in frames and (row := _fields(self._row("StackFrames", number))):
                frames[number] = self._frame(_number(row, "file_location_id"))
                # XLA prints the parent's id one too high.
                number = _number(row, "parent_frame_id") - 1
            self._stacks[innermost] = tuple(frames.values())
        return self._stacks[innermost]

    def _frame(self, location: int) -> Frame:
        row = _fields(self._row("FileLocations", location))
        file = string(self._row("FileNames", _number(row, "file_name_id")))
        function = string(self._row("FunctionNames", _number(row, "function_name_id")))
        return Frame(file, _number(row, "line"), function, _number(row, "column"))

    def _row(self, table: str, number: int) -> str:
        return self._rows.get((table, str(number)), "")

    @cached_property
    def _rows(self) -> dict[tuple[str, str], str]:
        rows, table = {}, ""
        for title, number, row in _TITLE_OR_ROW.findall(self.text):
            if title:
                table = title
            else:
                rows[table, number] = row
        return rows


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(text))


def _number(fields: dict[str, str], key: str) -> int:
    text = fields.get(key, "")
    return int(text) if text.isdecimal() and len(text) < 20 else 0


def _inline_frames(fields: dict[str, str]) -> tuple[Frame, ...]:
    file = string(fields.get("source_file", ""))
    if not file:
        return ()
    return (Frame(file, _number(fields, "source_line"), column=_number(fields, "source_column")),)
