"""What the kernels of one compilation write, copy, send and hand to libraries."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import hlo
from covan_jax.record.record import Record
from hlo import opcodes

_LIBRARY_FUSION = re.compile(r'"kind":\s*"(__\w+)"')
_IDLE = opcodes.PLUMBING | {"fusion", "reshape"}


class Charge(NamedTuple):
    """The bytes of one instruction, and who pays for them."""

    instruction: int
    what: str  # a type, an opcode or a library's name
    bytes: int  # each time
    equations: tuple[int, ...]


def type_name(arrays: Sequence[hlo.Shape]) -> str:
    return ", ".join(array.array_type for array in arrays[:2])


def total(record: Record, charges: Iterable[Charge]) -> int:
    """The bytes of one call."""
    return sum(charge.bytes * record.runs(charge.instruction) for charge in charges)


def copies(record: Record) -> Iterator[Charge]:
    """The kernels that only copy or transpose."""
    for kernel in record.kernels:
        if _is_copy(record, kernel):
            what = type_name(record.written(kernel))
            yield Charge(kernel, what, record.bytes_of(kernel), record.payers(kernel).equations)


def collectives(record: Record) -> Iterator[Charge]:
    for collective in record.tables.collectives:
        number = collective.instruction
        opcode = opcodes.without_phase(record.tables.instructions[number].opcode)
        yield Charge(number, opcode, record.bytes_of(number), record.payers(number).equations)


def parts(record: Record, collectives: Iterable[Charge]) -> Iterator[Charge]:
    """Each tensor of these, with the lines that pay for it."""
    for whole in collectives:
        for transfer in record.transfers[whole.instruction]:
            yield whole._replace(bytes=transfer.bytes, equations=transfer.payers.equations)


def tensors(record: Record) -> Iterator[Charge]:
    """What the other kernels write to memory."""
    instructions = record.tables.instructions
    for kernel in record.kernels:
        if instructions[kernel].role == "collective" or _is_copy(record, kernel):
            continue
        for result in _results(record, kernel):
            maker = producer(record, result)
            opcode = instructions[maker].opcode
            written = maker if opcode in opcodes.IN_PLACE else result
            payers = record.payers(maker)
            if opcode in opcodes.REARRANGING or payers.borrowed:
                payers = record.payers(kernel)
            what = type_name(record.written(written))
            yield Charge(maker, what, record.bytes_of(written), payers.equations)


def library_calls(record: Record) -> Iterator[Charge]:
    instructions = record.tables.instructions
    for kernel in record.kernels:
        call = record.parsed(kernel)
        if call.opcode == "custom-call":
            name = hlo.string(call.attributes["custom_call_target"])
        elif library := _LIBRARY_FUSION.search(call.attributes.get("backend_config", "")):
            name = library[1]
        else:
            continue
        members = record.members[kernel]
        heavy = (
            member for member in members if instructions[member].opcode in opcodes.ACCUMULATING
        )
        payers = record.payers(next(heavy, kernel))
        yield Charge(kernel, name.lstrip("_"), record.bytes_of(kernel), payers.equations)


def producer(record: Record, number: int) -> int:
    """The nearest instruction in its kernel that does more than rearrange one tensor."""
    instructions = record.tables.instructions
    while instructions[number].opcode in opcodes.REARRANGING:
        operand = instructions[instructions[number].operands[0]]
        if operand.kernel != instructions[number].kernel or operand.opcode == "parameter":
            break
        number = instructions[number].operands[0]
    return number


def _is_copy(record: Record, kernel: int) -> bool:
    instructions = record.tables.instructions
    working = {instructions[member].opcode for member in record.members[kernel]} - _IDLE
    return bool(working) and working <= opcodes.COPIES


def _results(record: Record, kernel: int) -> Sequence[int]:
    """The instructions whose tensors a kernel writes."""
    if record.tables.instructions[kernel].opcode != "fusion":
        return [kernel]
    root = next(child for child in record.children[kernel] if record.parsed(child).is_root)
    instruction = record.tables.instructions[root]
    return instruction.operands if instruction.opcode == "tuple" else [root]
