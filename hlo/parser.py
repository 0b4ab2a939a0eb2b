"""Text to `Module`, at the cost of what changed since the last text.

Neighbouring stages of a dump share most computations and nearly all lines, so both are looked up
by their text. A new line as XLA dumps it takes one regular expression. Whatever that does not
cover goes to `hlo.grammar`, which also words every error.
"""

import re
from collections.abc import Sequence
from sys import intern
from typing import NamedTuple

from hlo import grammar
from hlo.errors import ParseError
from hlo.ir import Computation, Instruction, Module, Operation
from hlo.limits import MAX_FILE_BYTES
from hlo.linking import LinkError, link_computation, link_module
from hlo.scanner import NAME, STRING, Scanner
from hlo.shapes import parse_shape
from hlo.source import FrameTables

_FLAT_BRACES = rf'\{{(?:[^{{}}"/()\[\]]++|{STRING})*+\}}'
_LINE = re.compile(
    rf"  (ROOT )?%({NAME}) = (\(.*?\)|[^ ]++) "
    rf"(?:(parameter(?=\((?:0|[1-9][0-9]{{0,8}})\))|constant)\(([\w.+-]++)\)"
    rf"|(?!parameter\(|constant\()({NAME})"
    rf"\(((?:%{NAME}(?:#[0-9]{{1,9}})?(?:, (?:/\*index=[0-9]++\*/)?(?=%)|(?=\))))*+)\))"
    # These attributes are only delimited here. They are checked once for each operation.
    r"((?:[^,]++|,(?! (?:metadata|calls|to_apply)=))*+)"
    rf"(?:, (calls|to_apply)=%({NAME}))?"
    rf"(?:, metadata=({_FLAT_BRACES}))?"
    r"(.*)"
)
_FLAT_TUPLE = r"\((?:[\w.:, -]++|\[[0-9,]*+\]|/\*index=[0-9]++\*/)*+\)"
_OPENING = re.compile(
    rf"(?:ENTRY )?%({NAME}) {_FLAT_TUPLE} -> (?:{_FLAT_TUPLE}|(\w++\[[0-9,]*+\])) \{{"
)
_OPERANDS = re.compile(r"%([^,]++)")
_END = re.compile(r"\n(?!\s*+[,/])")  # of a computation: no attribute or comment follows
_CLOSING = re.compile(rf'\n\}}(?:, execution_thread=("[\w.-]*+"))?{_END.pattern}')
_CALL_KEYS = {"calls": ("calls",), "to_apply": ("to_apply",)}
_SLACK = 1.25  # Pruning costs a sweep, so it waits until the pool has grown by this factor.


class _Known(NamedTuple):
    text: str
    computation: Computation


def parse(text: str, origin: str = "<text>") -> Module:
    """The module in `text`. `origin` names the text in errors."""
    return Parser().parse(text, origin)


class Parser:
    """Parses the stages of one dump in order, and shares the objects whose text is unchanged."""

    def __init__(self) -> None:
        self._pool = grammar.Pool()
        self._pruned_size = 0
        self._latest: dict[str, _Known] = {}  # by their first lines
        self._previous: list[Computation] = []
        self._head = ""
        self._header: tuple[str, dict[str, str], FrameTables] = "", {}, FrameTables()

    def parse(self, text: str, origin: str = "<text>") -> Module:
        if len(text) > MAX_FILE_BYTES:
            raise ParseError(
                f"the text is past the limit of {MAX_FILE_BYTES:,} bytes", "", 0, origin
            )
        scanner = Scanner(text, origin)
        scanner.accept("\ufeff")
        if scanner.at_end:
            raise scanner.error("the text is empty")
        name, attributes, tables = self._read_head(scanner)
        computations, positions = zip(*self._read_computations(scanner))
        entry = computations[_entry_index(scanner, positions, attributes)]
        try:
            ordered = link_module(computations)
        except LinkError as error:
            raise scanner.error(str(error), positions[error.index]) from None
        return Module(name or f"module_{entry.name}", attributes, ordered, entry, tables)

    def _read_head(self, scanner: Scanner) -> tuple[str, dict[str, str], FrameTables]:
        """All that stands before the first computation. It seldom changes between stages."""
        start, after = scanner.position, scanner.position + len(self._head)
        if self._head and scanner.at(self._head) and scanner.text.startswith("\n\n%", after):
            scanner.move_to(after)
            return self._header
        name, attributes = grammar.read_header(scanner)
        text, tables = grammar.read_tables(scanner), self._header[2]
        self._header = name, attributes, tables if text == tables.text else FrameTables(text)
        self._head = scanner.text[start : scanner.end].rstrip()
        return self._header

    def _read_computations(self, scanner: Scanner) -> list[tuple[Computation, int]]:
        """Each computation and where it starts. The last one in the text comes last."""
        text, reader = scanner.text, grammar.Reader(scanner, self._pool)
        found: list[tuple[Computation, int]] = []
        used: dict[str, _Known] = {}
        searched = 0  # No text is searched twice, however few of its computations close as dumped.
        while not found or not scanner.at_end:
            start, shorthands, opening, read = scanner.position, reader.shorthands, "", None
            if start >= searched:
                opening = text[start : text.find("\n", start)]
                read = self._unchanged(text, start, opening)
            if start >= searched and not read:
                closing = _CLOSING.search(text, start)
                searched = closing.end() if closing else len(text)
                if closing:
                    read = self._dumped_computation(text[start : searched - 1], closing[1])
            if read:
                scanner.move_to(start + len(read.text))
            else:
                computation = reader.computation()
                read = _Known(text[start : scanner.end], computation)
                opening = read.text.partition("\n")[0]
                known = self._latest.get(opening)
                if known and known.text == read.text and reader.shorthands == shorthands:
                    read = known
            if reader.shorthands == shorthands:
                used[opening] = read
            found.append((read.computation, start))
        self._previous = [known.computation for known in self._latest.values()]
        self._latest = used
        self._prune()
        return reader.inline_computations + found

    def _unchanged(self, text: str, start: int, opening: str) -> _Known | None:
        known = self._latest.get(opening)
        if known and text.startswith(known.text, start):
            return known if _END.match(text, start + len(known.text)) else None
        return None

    def _dumped_computation(self, chunk: str, thread: str | None) -> _Known | None:
        """The computation, if it is a valid one with one instruction a line."""
        first, *lines, _ = chunk.split("\n")
        known, new = self._pool.instructions.get, self._new_instruction
        try:
            if not lines or not (name := self._name_in(first)):
                return None
            instructions = [known(line) or new(line) for line in lines]
            attributes = {"execution_thread": thread} if thread else {}
            return _Known(chunk, link_computation(name, instructions, attributes))
        except (ParseError, LinkError):
            return None

    def _name_in(self, opening: str) -> str:
        """Empty unless the line is a computation's opening and nothing else."""
        if dumped := _OPENING.fullmatch(opening):
            parse_shape(dumped[2] or "()")  # for its errors
            return dumped[1]
        name = grammar.read_opening(scanner := Scanner(opening))
        return name if scanner.at_end else ""

    def _new_instruction(self, line: str) -> Instruction:
        instruction = self._dumped_instruction(line)
        if instruction is None:
            instruction = grammar.Reader(Scanner(line), self._pool).lone_instruction()
        self._pool.instructions[line] = instruction
        return instruction

    def _dumped_instruction(self, line: str) -> Instruction | None:
        found = _LINE.match(line)
        if not found:
            return None
        root, name, shape, leaf, literal, opcode, operands, before, key, callee, metadata, after = (
            found.groups("")
        )
        parts = shape, leaf or opcode, literal, before, after
        operation = self._pool.operations.get(parts) or self._new_operation(parts)
        if operation is None:
            return None
        return Instruction(
            intern(name),
            operation,
            tuple(map(intern, _OPERANDS.findall(operands))) if operands else (),
            (callee,) if callee else (),
            _CALL_KEYS[key] if key else (),
            root != "",
            intern(metadata),
        )

    def _new_operation(self, parts: tuple[str, str, str, str, str]) -> Operation | None:
        """None if the line was cut in the wrong place, or names more than `_LINE` took out."""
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
            operation = self._pool.operation(opcode, parse_shape(shape), attributes, literal)
        except ParseError:
            return None
        self._pool.operations[parts] = operation
        return operation

    def _prune(self) -> None:
        """Forget what the last two stages did not use."""
        pool = self._pool
        if len(pool.instructions) <= _SLACK * self._pruned_size:
            return
        live: set[Instruction] = set()
        for computation in {
            *self._previous,
            *(known.computation for known in self._latest.values()),
        }:
            live.update(computation.instructions)
        used = {instruction.operation for instruction in live}
        pool.instructions = {text: i for text, i in pool.instructions.items() if i in live}
        pool.operations = {key: op for key, op in pool.operations.items() if op in used}
        self._pruned_size = len(pool.instructions)


def _entry_index(scanner: Scanner, positions: Sequence[int], attributes: dict[str, str]) -> int:
    """People may leave ENTRY out, and mean the last computation. XLA never does."""
    text = scanner.text
    entries = [i for i, position in enumerate(positions) if grammar.ENTRY.match(text, position)]
    if len(entries) > 1:
        raise scanner.error("the module has a second ENTRY", positions[entries[1]])
    if not entries and "entry_computation_layout" in attributes and text[positions[-1]] == "%":
        raise scanner.expected("the ENTRY computation")
    return entries[0] if entries else -1
