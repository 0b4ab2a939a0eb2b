"""Finds the record of each executable in a trace, and refuses that of another program."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf.message import DecodeError

import hlo
from covan_jax.engine import follow
from covan_jax.errors import CovanError
from covan_jax.profiling.traces.embedded import module_text
from covan_jax.profiling.traces.events import Operation
from covan_jax.record.record import Record
from hlo import opcodes

_COMMAND_BUFFER = re.compile(r"command_buffer[\w.]*")
_REUSED = re.compile(r'deduplicated_name="([^"]+)"')
_ARRAY = re.compile(r"\w+\[[\d,]*\]")
_HEADER = re.compile(r"HloModule ([^\s,]+)")
_PUNCTUATION = re.compile(r"[^A-Za-z0-9]")
# By a part of the name of a library's kernel.
_LIBRARY_KINDS = {"nccl": "collective", "memcpy": "copy", "copybuffer": "copy", "": "custom-call"}

Outline = dict[str, tuple[str, list[str], tuple[str, ...]]]


def module_name(record: Record) -> str:
    found = _HEADER.search(record.tables.final_text)
    return found[1] if found else record.tables.program.name


def _kernel_name(instruction: str) -> str:
    return _PUNCTUATION.sub("_", instruction)


def embedded_module(packed: bytes, name: str) -> tuple[str, hlo.Module]:
    try:
        text = module_text(packed)
        return text, hlo.parse(text)
    except (DecodeError, LookupError, hlo.HloError) as error:
        raise CovanError(f"the trace's HLO of {name} is damaged: {error}") from error


def record_from_text(text: str, name: str) -> Record:
    with TemporaryDirectory(prefix="covan-") as folder:
        file = Path(folder, "embedded.txt")
        file.write_text(text, "utf-8")
        try:
            return follow(file)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            # The parser checks names and structure, but not that shapes and operands fit.
            raise CovanError(f"the trace's HLO of {name} is damaged: it is ill-typed") from error


def _outline(module: hlo.Module) -> Outline:
    """XLA's text has a short form for asynchronous pairs and tuple elements. Its proto has none."""
    every = hlo.instructions_by_name(module)
    wrapped = {name for it in every.values() if opcodes.is_async(it.opcode) for name in it.called}
    return {
        it.name: (
            it.opcode,
            _ARRAY.findall(str(it.shape)),
            tuple(o for o in it.operands if o in every and every[o].opcode != "get-tuple-element"),
        )
        for computation in module.computations
        if computation.name not in wrapped
        for it in computation.instructions
        if not opcodes.is_async(it.opcode) and it.opcode != "get-tuple-element"
    }


def difference(
    record: Record, operations: Collection[Operation], embedded: hlo.Module | None
) -> str | None:
    """What shows that the record is not of the executable that ran, if anything does."""
    shapes = {
        record.name_of(number): row.shape for number, row in enumerate(record.tables.instructions)
    }
    for operation in operations:
        if _in_command_buffer(operation):
            continue
        if operation.name not in shapes:
            return f"the trace runs {operation.name}, which the record does not have"
        own = _ARRAY.findall(shapes[operation.name])
        ran = _ARRAY.findall(operation.text)[: len(own)]
        if ran and ran != own[: len(ran)]:
            return f"{operation.name} is {ran[0]} in the trace and {own[0]} in the record"
    if embedded is None:
        return _never_ran(record, operations)
    theirs, ours = _outline(embedded), _outline(record.final_module)
    for name in theirs | ours:
        if theirs.get(name) != ours.get(name):
            there, here = (_described(it, name) for it in (theirs, ours))
            return f"{name} is {there} in the trace and {here} in the record"
    return None


def _never_ran(record: Record, operations: Collection[Operation]) -> str | None:
    """A trace may start or stop within a step, so a few missing kernels prove nothing."""
    if any(map(_in_command_buffer, operations)):
        return None
    ran, instructions = {it.name for it in operations}, record.tables.instructions
    certain = [it.id for it in instructions if it.role == "fusion" and it.parent is None]
    missing = [name for name in certain if name not in ran]
    if 2 * len(missing) > len(certain):
        return f"most of the record's kernels, such as {missing[0]}, never ran"
    return None


def _described(outline: Outline, name: str) -> str:
    if name not in outline:
        return "absent"
    opcode, shapes, operands = outline[name]
    return f"{' '.join(shapes[:3])} {opcode}({', '.join(operands[:3])})"


def _in_command_buffer(operation: Operation) -> bool:
    """Its event then names the buffer, or only the GPU's kernel."""
    named = operation.name != operation.kernel and not _COMMAND_BUFFER.fullmatch(operation.name)
    return bool(operation.kernel) and not named


class Resolver:
    """The instructions that a trace's operation can be."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._by_name = defaultdict(list)
        for number in range(len(record.tables.instructions)):
            self._by_name[record.name_of(number)].append(number)

    def resolve(self, operations: Sequence[Operation]) -> dict[Operation, list[int]]:
        found = {it: self._by_name.get(it.name, []) for it in operations}
        buffered = [
            it
            for it in operations
            if _in_command_buffer(it) or (it.kernel and self._is_control(found[it]))
        ]
        if buffered:
            named = {number for it in found.keys() - buffered for number in found[it]}
            found |= self._in_buffers(buffered, named)
        return found

    def _is_control(self, numbers: list[int]) -> bool:
        return any(
            self.record.tables.instructions[it].opcode in ("call", "while") for it in numbers
        )

    def _in_buffers(self, buffered: list[Operation], named: set[int]) -> dict[Operation, list[int]]:
        """A generated kernel is named after a fusion, and equal fusions reuse it.

        A library's kernel can be any call of its kind that has no event of its own.
        """
        unseen = [it for it in self.record.kernels if it not in named]
        generated = defaultdict(list)
        launched = {it.kernel for it in buffered}
        for number in unseen:
            parsed = self.record.parsed(number)
            reused = _REUSED.search(parsed.metadata)
            own = _kernel_name(parsed.name)
            name = _kernel_name(reused[1]) if reused and own not in launched else own
            generated[name].append(number)
        kinds = defaultdict(list)
        for kernel, numbers in generated.items():
            if kernel in launched:
                continue
            for number in numbers:
                instruction = self.record.tables.instructions[number]
                collective = instruction.role == "collective"
                kinds["collective" if collective else instruction.opcode].append(number)
        return {it: generated.get(it.kernel) or kinds[_library_kind(it.kernel)] for it in buffered}


def _library_kind(kernel: str) -> str:
    return next(kind for sign, kind in _LIBRARY_KINDS.items() if sign in kernel.lower())
