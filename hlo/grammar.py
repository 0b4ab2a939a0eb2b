"""HLO's grammar, token by token: the path for all text that is not laid out as XLA dumps it."""

import re
from collections import Counter
from collections.abc import Container, Hashable
from dataclasses import dataclass, field

from hlo.inference import infer_shape
from hlo.ir import CALL_KEYS, CALL_LIST_KEYS, Computation, Instruction, Operation
from hlo.linking import LinkError, link_computation
from hlo.scanner import NAME, SPACE, STRING, Scanner
from hlo.shapes import Shape, read_shape
from hlo.source import TABLE_TITLES

ENTRY = re.compile(r"ENTRY(?![\w.-])")
NAMING_KEYS = frozenset({*CALL_KEYS, "control-predecessors", "metadata"})

_MODULE = re.compile(r"HloModule(?![\w.-])")
_MLIR = re.compile(r"#\w++ = |module (?:@|attributes )|func\.func ")
_ROOT = re.compile(r"ROOT(?![\w.-])")
_KEY = re.compile(rf",{SPACE}({NAME}){SPACE}=")
_OPCODE = re.compile(rf"({NAME}){SPACE}(?=\()")
_OPERAND = re.compile(rf"%?({NAME}(?:#[0-9]{{1,9}}+)*+)")
_SHAPE_START = re.compile(r"\(|b\(|[a-z][a-z0-9]*+\s*+\[")
_NUMBER = re.compile(r"[0-9]{1,9}+")
_TABLES = re.compile(
    rf"(?:\s*+(?:{TABLE_TITLES})(?![\w.-])(?:\s++[0-9]++\s++(?:{STRING}|\{{[^}}]*+\}}))*+)++"
)


@dataclass
class Pool:
    """One object for each distinct operation and each distinct text of an instruction."""

    operations: dict[Hashable, Operation] = field(default_factory=dict)
    instructions: dict[str, Instruction] = field(default_factory=dict)

    def operation(
        self, opcode: str, shape: Shape, attributes: dict[str, str], literal: str
    ) -> Operation:
        key = opcode, shape, literal, *attributes.items()
        return self.operations.setdefault(key, Operation(opcode, shape, attributes, literal))


def read_header(scanner: Scanner) -> tuple[str, dict[str, str]]:
    """The module's name and attributes; "" and none where there is no `HloModule` line."""
    if scanner.sees(_MLIR):
        raise scanner.error("this is StableHLO or other MLIR, not HLO text")
    if not scanner.match(_MODULE):
        return "", {}
    return scanner.name("the module's name"), read_attributes(scanner)


def read_tables(scanner: Scanner) -> str:
    match = scanner.match(_TABLES)
    return match[0] if match else ""


def read_opening(scanner: Scanner) -> str:
    """A computation's name. Steps over all up to its first instruction."""
    scanner.match(ENTRY)
    name = scanner.name("a computation")
    if scanner.at("("):  # The signature repeats what the parameters and the root say.
        scanner.group()
        scanner.expect("->")
        if scanner.at("("):
            scanner.group()
        else:
            read_shape(scanner)
    scanner.expect("{")
    return name


def read_attributes(scanner: Scanner) -> dict[str, str]:
    attributes: dict[str, str] = {}
    while key := _read_key(scanner, attributes):
        attributes[key] = scanner.value()
    return attributes


@dataclass
class _Body:
    """The instructions of one computation so far, and where each starts."""

    instructions: list[Instruction] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)

    def add(self, instruction: Instruction, position: int) -> None:
        self.instructions.append(instruction)
        self.positions.append(position)
        shape = instruction.shape
        if instruction.opcode == "recv-done":  # XLA ignores the shape that is written there.
            shape = infer_shape(instruction.opcode, instruction.operands, {}, self.shapes) or shape
        self.shapes[instruction.name] = shape


class Reader:
    """Reads computations and instructions, with XLA's three shorthands.

    An operand can be an instruction, a callee can be a body in braces, and a shape can be left
    out. Text with a shorthand does not stand alone, so nothing may be cached by it.
    """

    def __init__(self, scanner: Scanner, pool: Pool):
        self.shorthands = 0
        self.inline_computations: list[tuple[Computation, int]] = []
        self._scanner = scanner
        self._pool = pool
        self._anonymous: Counter[str] = Counter()

    def computation(self) -> Computation:
        name, body = read_opening(self._scanner), self._body()
        return self._link(name, body, read_attributes(self._scanner))

    def lone_instruction(self) -> Instruction:
        """The instruction that is the whole text."""
        instruction = self._instruction(_Body())
        if self.shorthands or not self._scanner.at_end:
            raise self._scanner.expected("one instruction")
        return instruction

    def _body(self) -> _Body:
        scanner, body = self._scanner, _Body()
        while not (body.instructions and scanner.accept("}")):
            start, shorthands = scanner.position, self.shorthands
            instruction = self._instruction(body)
            if self.shorthands == shorthands:
                # With XLA's indentation, this is the key under which a dumped line is found.
                text = "  " + scanner.text[start : scanner.end]
                instruction = self._pool.instructions.setdefault(text, instruction)
            body.add(instruction, start)
        return body

    def _link(self, name: str, body: _Body, attributes: dict[str, str]) -> Computation:
        try:
            return link_computation(name, body.instructions, attributes)
        except LinkError as error:
            raise self._scanner.error(str(error), body.positions[error.index]) from None

    def _instruction(self, body: _Body) -> Instruction:
        is_root = self._scanner.match(_ROOT) is not None
        name = self._scanner.name("an instruction")
        self._scanner.expect("=")
        return self._definition(body, name, self._optional_shape(), is_root)

    def _definition(
        self, body: _Body, name: str, shape: Shape | None, is_root: bool = False
    ) -> Instruction:
        """From the opcode on. Without a name it is an operand, and commas separate operands."""
        scanner, start = self._scanner, self._scanner.position
        opcode = scanner.require(_OPCODE, "an opcode and '('" if shape else "a shape")[1]
        literal, operands = self._parentheses(body, opcode)
        attributes, names = self._attributes() if name else ({}, {})
        metadata = attributes.pop("metadata", "")
        if shape is None:
            self.shorthands += 1
            shape = infer_shape(opcode, operands, attributes, body.shapes)
        if shape is None:
            raise scanner.error(f"cannot infer the shape of this {opcode}: write it out", start)
        return Instruction(
            name or self._fresh_name(f"{opcode}.anon"),
            self._pool.operation(opcode, shape, attributes, literal),
            operands,
            called=tuple([callee for key in CALL_KEYS for callee in names.get(key, ())]),
            called_keys=tuple([key for key in CALL_KEYS for _ in names.get(key, ())]),
            is_root=is_root,
            metadata=metadata,
            control_predecessors=names.get("control-predecessors", ()),
        )

    def _optional_shape(self) -> Shape | None:
        return read_shape(self._scanner) if self._scanner.sees(_SHAPE_START) else None

    def _parentheses(self, body: _Body, opcode: str) -> tuple[str, tuple[str, ...]]:
        scanner = self._scanner
        if opcode == "constant":
            return scanner.group()[1:-1].strip(" "), ()
        scanner.expect("(")
        if opcode == "parameter":
            number = scanner.require(_NUMBER, "the parameter's number")[0]
            scanner.expect(")")
            return str(int(number)), ()
        return "", tuple([self._operand(body) for _ in scanner.items(")")])

    def _operand(self, body: _Body) -> str:
        scanner, start = self._scanner, self._scanner.position
        shape = self._optional_shape()
        if not scanner.sees(_OPCODE):
            return self._reference()
        with scanner.nested():
            instruction = self._definition(body, "", shape)
        body.add(instruction, start)
        return instruction.name

    def _reference(self) -> str:
        return self._scanner.require(_OPERAND, "the name of an instruction")[1]

    def _attributes(self) -> tuple[dict[str, str], dict[str, tuple[str, ...]]]:
        """Those that are kept as text, and those that hold names."""
        scanner = self._scanner
        attributes: dict[str, str] = {}
        names: dict[str, tuple[str, ...]] = {}
        while key := _read_key(scanner, attributes, names):
            if key == "control-predecessors":
                scanner.expect("{")
                names[key] = tuple([self._reference() for _ in scanner.items("}")])
            elif key in CALL_LIST_KEYS:
                scanner.expect("{")
                names[key] = tuple([self._callee() for _ in scanner.items("}")])
            elif key in CALL_KEYS:
                names[key] = (self._callee(),)
            else:
                attributes[key] = scanner.value()
        return attributes, names

    def _callee(self) -> str:
        scanner, start = self._scanner, self._scanner.position
        if not scanner.accept("{"):
            return scanner.name("the name of a computation")
        with scanner.nested():
            body = self._body()
        computation = self._link(self._fresh_name("_"), body, {})
        self.inline_computations.append((computation, start))
        return computation.name

    def _fresh_name(self, stem: str) -> str:
        """The name that XLA gives to what is written inline."""
        self.shorthands += 1
        count = self._anonymous[stem]
        self._anonymous[stem] += 1
        return f"{stem}.{count}" if count else stem


def _read_key(scanner: Scanner, *seen: Container[str]) -> str:
    """The key of the next attribute, or "" after the last."""
    if not scanner.at(","):
        return ""
    match = scanner.require(_KEY, "an attribute, as in ', key=value'")
    if any(match[1] in keys for keys in seen):
        raise scanner.error(f"the attribute '{match[1]}' is given twice", match.start(1))
    return match[1]
