"""Writes a trace's `HloProto` as HLO text, with its structure, dimensions and metadata."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import hlo
from covan_jax.profiling.traces.schema import HloProto

_TYPES = dict(
    enumerate(
        """invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128
        f8e5m2 f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1
        f4e2m1fn f8e8m0fnu""".split()
    )
)
# In the order of `called_computation_ids`.
_CALLEES = {
    "while": ("body", "condition"),
    "select-and-scatter": ("select", "scatter"),
    **dict.fromkeys(("fusion", "async-start"), ("calls",)),
    **dict.fromkeys(("async-update", "async-done"), ()),
}
_CALLEE_LISTS = {"conditional": "branch_computations", "custom-call": "called_computations"}
_WITH_DIMENSIONS = "broadcast", "concatenate", "reduce", "reverse", "sort", "transpose"
_WINDOW = {
    "size": "{0.size}",
    "stride": "{0.stride}",
    "pad": "{0.low}_{0.high}",
    "lhs_dilate": "{0.lhs_dilate}",
    "rhs_dilate": "{0.rhs_dilate}",
}
_ESCAPED = re.compile(rb'[^ -~]|["\\]')

Attributes = dict[str, str | int]


def module_text(packed: bytes) -> str:
    module = HloProto.FromString(packed).module
    callees = {computation.id: f"%{computation.name}" for computation in module.computations}
    lines = [f"HloModule {module.name}", *_frame_tables(module.stack_frame_index)]
    for computation in module.computations:
        names = {instruction.id: f"%{instruction.name}" for instruction in computation.instructions}
        # Newer releases put the computation's id in the upper half of some ids and not of others.
        names |= {number % 2**32: name for number, name in names.items()}
        entry = "ENTRY " if computation.id == module.entry_computation_id else ""
        lines.append(f"\n{entry}%{computation.name} {{")
        for instruction in computation.instructions:
            root = "ROOT " if names[instruction.id] == names[computation.root_id] else ""
            operands = ", ".join(names[operand] for operand in instruction.operand_ids)
            inside = {"parameter": instruction.parameter_number, "constant": "{...}"}.get(
                instruction.opcode, operands
            )
            fields = (
                *_attributes(instruction),
                *_calls(instruction, callees),
                *_metadata(instruction.metadata),
            )
            call = ", ".join((f"{instruction.opcode}({inside})", *fields))
            lines.append(f"  {root}%{instruction.name} = {_shape(instruction.shape)} {call}")
        lines.append("}")
    return "\n".join(lines) + "\n"


def _quoted(text: str | bytes) -> str:
    content = text.encode() if isinstance(text, str) else text
    return '"' + _ESCAPED.sub(lambda match: b"\\%03o" % match[0][0], content).decode() + '"'


def _braced(items: Iterable[object]) -> str:
    return "{" + ",".join(map(str, items)) + "}"


def _shape(shape: Any) -> str:
    dtype = _TYPES.get(shape.element_type, "opaque")
    if dtype == "tuple":
        return f"({', '.join(map(_shape, shape.tuple_shapes))})"
    order = shape.layout.minor_to_major
    return hlo.array_type(dtype, shape.dimensions) + (_braced(order) if order else "")


def _fields(message: Any) -> Attributes:
    """The schema names these as the text does."""
    values = ((field.name, getattr(message, field.name)) for field in message.DESCRIPTOR.fields)
    return {name: value if isinstance(value, int) else _braced(value) for name, value in values}


def _window(instruction: Any) -> Attributes:
    def each(form: str) -> str:
        return "x".join(form.format(dimension) for dimension in instruction.window.dimensions)

    fields = [
        f"{key}={each(form)}" for key, form in _WINDOW.items() if instruction.window.dimensions
    ]
    return {"window": "{" + " ".join(fields) + "}"}


def _convolution(instruction: Any) -> Attributes:
    return _window(instruction) | {
        "dim_labels": _convolution_labels(instruction.convolution),
        "feature_group_count": instruction.feature_group_count or 1,
        "batch_group_count": instruction.batch_group_count or 1,
    }


def _custom_call(instruction: Any) -> Attributes:
    named = {"custom_call_target": _quoted(instruction.custom_call_target), **_config(instruction)}
    return named | (_convolution(instruction) if instruction.HasField("convolution") else {})


def _config(instruction: Any) -> Attributes:
    return {"backend_config": _quoted(instruction.backend_config)}


def _pad(instruction: Any) -> Attributes:
    return {
        "padding": "x".join(
            f"{d.low}_{d.high}_{d.interior}" for d in instruction.padding.dimensions
        )
    }


def _slice(instruction: Any) -> Attributes:
    return {
        "slice": _braced(f"[{d.start}:{d.limit}:{d.stride}]" for d in instruction.slice_dimensions)
    }


_ATTRIBUTES: dict[str, Callable[[Any], Attributes]] = {
    **dict.fromkeys(
        _WITH_DIMENSIONS, lambda instruction: {"dimensions": _braced(instruction.dimensions)}
    ),
    "convolution": _convolution,
    "custom-call": _custom_call,
    "dot": lambda instruction: _fields(instruction.dot),
    "dynamic-slice": lambda instruction: {
        "dynamic_slice_sizes": _braced(instruction.dynamic_slice_sizes)
    },
    "fusion": lambda instruction: {"kind": instruction.fusion_kind},
    "gather": lambda instruction: (
        _fields(instruction.gather) | {"slice_sizes": _braced(instruction.slice_sizes)}
    ),
    "get-tuple-element": lambda instruction: {"index": instruction.tuple_index},
    "iota": lambda instruction: {"iota_dimension": instruction.dimensions[0]},
    "pad": _pad,
    "reduce-window": _window,
    "scatter": lambda instruction: _fields(instruction.scatter),
    "select-and-scatter": _window,
    "slice": _slice,
    "while": _config,
}


def _attributes(instruction: Any) -> list[str]:
    attributes = (
        _ATTRIBUTES[instruction.opcode](instruction) if instruction.opcode in _ATTRIBUTES else {}
    )
    return [f"{key}={value}" for key, value in attributes.items()]


def _convolution_labels(axes: Any) -> str:
    def labels(named: dict[int, str], spatial: Iterable[int]) -> str:
        named |= {axis: str(number) for number, axis in enumerate(spatial)}
        return "".join(label for _, label in sorted(named.items()))

    operand = labels({axes.input_batch: "b", axes.input_feature: "f"}, axes.input_spatial)
    kernel = labels(
        {axes.kernel_input_feature: "i", axes.kernel_output_feature: "o"}, axes.kernel_spatial
    )
    result = labels({axes.output_batch: "b", axes.output_feature: "f"}, axes.output_spatial)
    return f"{operand}_{kernel}->{result}"


def _calls(instruction: Any, names: dict[int, str]) -> list[str]:
    callees = [names[number] for number in instruction.called_computation_ids]
    if callees and instruction.opcode in _CALLEE_LISTS:
        return [f"{_CALLEE_LISTS[instruction.opcode]}={_braced(callees)}"]
    return [
        f"{key}={name}"
        for key, name in zip(_CALLEES.get(instruction.opcode, ("to_apply",)), callees)
    ]


def _metadata(metadata: Any) -> list[str]:
    fields = [
        f"{field.name}={value if isinstance(value, int) else _quoted(value)}"
        for field, value in metadata.ListFields()
    ]
    return [f"metadata={{{' '.join(fields)}}}"] if fields else []


def _frame_tables(index: Any) -> Iterator[str]:
    if not index.stack_frames:
        return
    tables = {
        "FileNames": map(_quoted, index.file_names),
        "FunctionNames": map(_quoted, index.function_names),
        "FileLocations": (
            f"{{file_name_id={location.file_name_id} function_name_id={location.function_name_id} "
            f"line={location.line} column={location.column}}}"
            for location in index.file_locations
        ),
        "StackFrames": (  # XLA's text has the parent's id one higher than the proto
            f"{{file_location_id={frame.file_location_id} "
            f"parent_frame_id={frame.parent_frame_id + 1}}}"
            for frame in index.stack_frames
        ),
    }
    for title, rows in tables.items():
        yield f"\n{title}"
        yield from (f"{number} {row}" for number, row in enumerate(rows, 1))
