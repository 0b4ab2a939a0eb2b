"""Single lines as XLA dumps them, by regular expressions.

Most new lines differ from a known one only in their own name and those of their operands. So the
names are taken out, and the rest, the line's *form*, is read once.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from hlo import grammar
from hlo.errors import ParseError
from hlo.ir import Instruction, Operation
from hlo.limits import MAX_RANK
from hlo.scanner import NAME, STRING, Scanner
from hlo.shapes import parse_shape

_INDEX = re.compile(r"/\*index=[0-9]++\*/")
_OPERAND = rf"{NAME}(?:#[0-9]{{1,9}}+)?+"
_NAMES = re.compile(
    rf"  (ROOT )?+%({NAME}) = "
    rf"(?:([^%]*+)(?<=\()%({_OPERAND}(?:, (?:{_INDEX.pattern})?+%{_OPERAND})*+)(?=\)))?+(.*+)"
)
_FORM = re.compile(
    r"(\(.*?\)|[^ ]++) "
    r"(?:(parameter(?=\((?:0|[1-9][0-9]{0,8})\))|constant)\(([\w.+-]++)\)"
    rf"|(?!parameter\(|constant\()({NAME})\((?P<operands>)\))"
    # These attributes are only delimited here. They are checked once for each operation.
    r"((?:[^,]++|,(?! (?:metadata|calls|to_apply)=))*+)"
    rf"(?:, (calls|to_apply)=%({NAME}))?"
    rf'(?:, metadata=(\{{(?:[^{{}}"/()\[\]]++|{STRING})*+\}}))?'
    r"(.*)"
)
_FLAT_TUPLE = rf"\((?:[\w.:, -]++|\[[0-9,]*+\]|{_INDEX.pattern})*+\)"
_ARRAY = rf"[a-z][a-z0-9]*+\[(?:[0-9]{{1,19}}+(?:,[0-9]{{1,19}}+){{0,{MAX_RANK - 1}}}+)?+\]"
_OPENING = re.compile(rf"(?:ENTRY )?%({NAME}) {_FLAT_TUPLE} -> (?:{_FLAT_TUPLE}|{_ARRAY}) \{{")


class _Form(NamedTuple):
    operation: Operation
    called: tuple[str, ...]
    called_keys: tuple[str, ...]
    metadata: str


@lru_cache(maxsize=16)  # An entry's opening lists every argument, and seldom changes.
def name_in(opening: str) -> str:
    """Empty unless the line is a computation's opening and nothing else."""
    if dumped := _OPENING.fullmatch(opening):
        return dumped[1]
    name = grammar.read_opening(scanner := Scanner(opening))
    return name if scanner.at_end else ""


class LineReader:
    """Reads each distinct line once, and keeps it in the pool."""

    def __init__(self, pool: grammar.Pool) -> None:
        self._pool = pool
        self._forms: dict[tuple[str, str], _Form] = {}  # by the texts around the operands

    def read(self, lines: Iterable[str]) -> list[Instruction]:
        known = self._pool.instructions.get
        return [known(line) or self._new_instruction(line) for line in lines]

    def keep_only(self, live: set[Instruction]) -> None:
        pool, used = self._pool, {instruction.operation for instruction in live}
        pool.instructions = {text: i for text, i in pool.instructions.items() if i in live}
        pool.operations = {key: op for key, op in pool.operations.items() if op in used}
        self._forms = {key: form for key, form in self._forms.items() if form.operation in used}

    def _new_instruction(self, line: str) -> Instruction:
        instruction = self._dumped_instruction(line)
        if instruction is None:
            instruction = grammar.Reader(Scanner(line), self._pool).lone_instruction()
        self._pool.instructions[line] = instruction
        return instruction

    def _dumped_instruction(self, line: str) -> Instruction | None:
        found = _NAMES.match(line)
        if not found:
            return None
        root, name, front, operands, back = found.groups("")
        form = self._forms.get((front, back)) or self._new_form(front, back)
        if form is None:
            return None
        if "/" in operands:
            operands = _INDEX.sub("", operands)
        names = tuple(map(intern, operands.split(", %"))) if operands else ()
        operation, called, keys, metadata = form
        return Instruction(intern(name), operation, names, called, keys, root != "", metadata)

    def _new_form(self, front: str, back: str) -> _Form | None:
        """`front` ends where the operands stood. Without operands, all the text is in `back`."""
        found = _FORM.match(front + back)
        if not found or (front and found.start("operands") != len(front)):
            return None
        shape, leaf, literal, opcode, _, before, key, callee, metadata, after = found.groups("")
        parts = shape, leaf or opcode, literal, before, after
        operation = self._pool.operations.get(parts) or self._new_operation(parts)
        if operation is None:
            return None
        called, called_keys = ((callee,), (intern(key),)) if callee else ((), ())
        form = self._forms[front, back] = _Form(operation, called, called_keys, intern(metadata))
        return form

    def _new_operation(self, parts: tuple[str, str, str, str, str]) -> Operation | None:
        """None if the line was cut in the wrong place, or names more than `_FORM` took out."""
        shape, opcode, literal, *lists = parts
        if "//" in shape:  # The rest of the line is a comment.
            return None
        attributes: dict[str, str] = {}
        try:
            for text in filter(None, lists):
                scanner = Scanner(text)
                more = grammar.read_attributes(scanner)
                if scanner.end != len(text) or more.keys() & (grammar.NAMING_KEYS | {*attributes}):
                    return None
                attributes |= more
            operation = self._pool.operation(
                intern(opcode), parse_shape(shape), attributes, literal
            )
        except ParseError:
            return None
        self._pool.operations[parts] = operation
        return operation
