"""The model: an instruction costs its operations and the bytes that it moves to and from memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import hlo
from covan_jax.record.record import Record
from hlo import opcodes
from hlo.semantics.library import library_body


class Machine(NamedTuple):
    """Rates per second. To split a measured time, only their ratios matter."""

    operations: float
    matrix_operations: float  # in 32 bits; narrower types run faster in proportion
    bytes: float


# One vectorised core.
CPU = Machine(16e9, 64e9, 16e9)
ACCELERATOR = Machine(33e12, 495e12, 3.35e12)


class Cost(NamedTuple):
    operations: float = 0
    matrix_operations: float = 0
    bytes: float = 0

    def arithmetic(self, machine: Machine) -> float:
        matrix = self.matrix_operations / machine.matrix_operations
        return self.operations / machine.operations + matrix

    def roofline(self, machine: Machine) -> float:
        """The least time, where arithmetic and memory traffic overlap."""
        return max(self.arithmetic(machine), self.bytes / machine.bytes)

    def seconds(self, machine: Machine) -> float:
        return self.arithmetic(machine) + self.bytes / machine.bytes


Shapes = Sequence[hlo.Shape]

# Operations for each element of the result. Any other opcode takes one.
_PER_ELEMENT = {
    **dict.fromkeys(opcodes.INCIDENTAL | {"iota", "parameter"}, 0),
    **dict.fromkeys(("divide", "remainder", "rsqrt", "sqrt"), 4),
    **dict.fromkeys(("exponential", "exponential-minus-one", "log", "log-plus-one"), 16),
    **dict.fromkeys(("erf", "logistic", "tanh"), 16),
    **dict.fromkeys(("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cosh"), 40),
    **dict.fromkeys(("cosine", "power", "sine", "sinh", "tan"), 40),
}


def _products(count: float, operands: Shapes) -> Cost:
    width = operands[0].bytes / max(operands[0].size, 1)
    return Cost(matrix_operations=2 * count * width / 4)


def _dot(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    axes = hlo.ints(instruction.attributes.get("lhs_contracting_dims", "{}"))
    return _products(
        instruction.shape.size * math.prod(operands[0].dims[axis] for axis in axes), operands
    )


def _convolution(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    kernel = instruction.attributes["dim_labels"].partition("_")[2]
    per_result = operands[1].size / max(operands[1].dims[kernel.index("o")], 1)
    return _products(instruction.shape.leaves()[0].size * per_result, operands)


def _reduce_window(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    window = hlo.window(instruction.attributes.get("window", "{}"))
    return Cost(instruction.shape.size * math.prod(dimension.size for dimension in window))


def _n_log_n(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    return Cost(4 * instruction.shape.size * math.log2(max((2, *operands[0].dims))))


def _custom_call(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    if "dim_labels" in instruction.attributes:
        return _convolution(instruction, operands)
    body = library_body(instruction, operands)
    if body is None:
        return Cost(instruction.shape.size)
    shapes = {step.name: step.shape for step in body.entry.instructions}
    steps = (work(step, [shapes[o] for o in step.operands]) for step in body.entry.instructions)
    return total(list(steps))


_RULES: dict[str, Callable[[hlo.Instruction, Shapes], Cost]] = {
    "convolution": _convolution,
    "custom-call": _custom_call,
    "dot": _dot,
    "dynamic-update-slice": lambda _, operands: Cost(operands[1].size),
    "fft": _n_log_n,
    "reduce": lambda _, operands: Cost(sum(shape.size for shape in operands)),
    "reduce-window": _reduce_window,
    "scatter": lambda _, operands: Cost(operands[-1].size),
    "sort": _n_log_n,
}


def work(instruction: hlo.Instruction, operands: Shapes) -> Cost:
    if rule := _RULES.get(instruction.opcode):
        with suppress(LookupError, ValueError, hlo.HloError):  # a variant that it does not know
            return rule(instruction, operands)
    return Cost(_PER_ELEMENT.get(instruction.opcode, 1) * instruction.shape.size)


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


class Costs:
    """The costs of one record's instructions."""

    def __init__(self, record: Record) -> None:
        self.record, self.instructions = record, record.tables.instructions

    def of_kernel(self, kernel: int) -> dict[int, Cost]:
        """By instruction. A read costs its first reader, and a write whatever makes the result."""
        members = [
            number
            for number in self.record.members[kernel]
            if self.instructions[number].role not in ("applied", "fusion", "plumbing")
        ]
        if not members:
            return {kernel: Cost(bytes=2 * self.record.parsed(kernel).shape.bytes)}
        results = range(len(self.record.parsed(kernel).shape.elements) or 1)
        roots = {self.record.root(kernel, (result,)) for result in results}
        costs, read = {}, set()
        for number in members:
            instruction, sources = self.record.parsed(number), self.instructions[number].operands
            operands = [self.record.parsed(operand).shape for operand in sources]
            in_place = instruction.opcode in opcodes.IN_PLACE and len(operands) > 1
            moved = self.record.bytes_of(number) if number in roots else 0
            for position, (operand, shape) in enumerate(zip(sources, operands)):
                source = self._in_memory(operand, kernel)
                if source is None or source in read or (in_place and position == 0):
                    continue
                if instruction.opcode in opcodes.PARTIAL_READS:
                    moved += min(shape.bytes, instruction.shape.bytes)
                else:
                    moved += shape.bytes
                    read.add(source)
            costs[number] = work(instruction, operands)._replace(bytes=moved)
        return costs

    def _in_memory(self, number: int, kernel: int) -> int | None:
        """The instruction outside the kernel that an operand is a view of, if any."""
        while (instruction := self.instructions[number]).kernel == kernel:
            if instruction.opcode not in opcodes.PLUMBING or not instruction.operands:
                return None
            number = instruction.operands[0]
        return number
