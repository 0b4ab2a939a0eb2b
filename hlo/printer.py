"""The IR as text that XLA reads."""

import re
from collections.abc import Mapping, Sequence

from hlo.ir import CALL_LIST_KEYS, Computation, Instruction, Module
from hlo.scanner import NAME

_LINE = re.compile(rf"(?:[^\S\n]*+(?:ROOT[^\S\n]++)?%?({NAME}) = )?+.*+\n?")  # with what it defines


def to_text(module: Module) -> str:
    """Print a module.

    Args:
        module: Any module.

    Returns:
        Text that XLA reads as the same module.

    Example:
        >>> to_text(hlo.parse(to_text(module))) == to_text(module)
        True
    """
    parts = [
        f"HloModule {module.name}{_listed(module.attributes)}",
        module.frame_tables.text,
        *(_computation_text(c, is_entry=c is module.entry) for c in module.computations),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def instruction_text(instruction: Instruction, metadata: bool = True) -> str:
    """Print one instruction.

    Args:
        instruction: Any instruction.
        metadata: Whether to print its `metadata`.

    Returns:
        Its line, without indentation.

    Example:
        >>> instruction_text(module.entry.root)
        'ROOT %pair = (f32[2], f32[2]) tuple(%x, %y)'
    """
    operation = instruction.operation
    attributes = {**operation.attributes}
    if instruction.called:
        attributes |= _call_attributes(instruction)
    if instruction.control_predecessors:
        attributes["control-predecessors"] = f"{{{_names(instruction.control_predecessors)}}}"
    if metadata and instruction.metadata:
        attributes["metadata"] = instruction.metadata
    if "backend_config" in attributes:  # Last, as XLA has it: it can be very long.
        attributes["backend_config"] = attributes.pop("backend_config")
    inside = operation.literal or _names(instruction.operands)
    return (
        f"{'ROOT ' if instruction.is_root else ''}%{instruction.name} = "
        f"{operation.shape!s} {operation.opcode}({inside}){_listed(attributes)}"
    )


def instruction_lines(text: str) -> dict[str, int]:
    """Find the instructions in a module's text, without parsing it.

    Args:
        text: A module that was dumped or printed.

    Returns:
        By name: the line, counted from 1, on which the instruction starts.

    Example:
        >>> instruction_lines(to_text(module))
        {'x': 4, 'y': 5, 'pair': 6}
    """
    return {name: number for number, name in enumerate(_LINE.findall(text), 1) if name}


def _computation_text(computation: Computation, is_entry: bool) -> str:
    parameters = ", ".join(f"{p.name}: {p.shape}" for p in computation.parameters)
    opening = f"%{computation.name} ({parameters}) -> {computation.root.shape} {{\n"
    body = "".join(f"  {instruction_text(i)}\n" for i in computation.instructions)
    return f"{'ENTRY ' if is_entry else ''}{opening}{body}}}{_listed(computation.attributes)}"


def _call_attributes(instruction: Instruction) -> dict[str, str]:
    by_key: dict[str, list[str]] = {}
    for key, callee in zip(instruction.called_keys, instruction.called):
        by_key.setdefault(key, []).append(callee)
    return {
        key: f"{{{_names(callees)}}}" if key in CALL_LIST_KEYS else _names(callees)
        for key, callees in by_key.items()
    }


def _names(names: Sequence[str]) -> str:
    return "%" + ", %".join(names) if names else ""


def _listed(attributes: Mapping[str, str]) -> str:
    text = ""
    for key, value in attributes.items():
        text += f", {key}={value}"
    return text
