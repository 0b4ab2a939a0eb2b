"""Library calls, spelt in plain opcodes as a JAX program would write them."""

import math
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hlo import attributes
from hlo.ir import Instruction, Module, Operation
from hlo.semantics import cudnn
from hlo.semantics.builder import Builder, Node, array, braces
from hlo.semantics.values import Unsupported
from hlo.shapes import Shape, parse_shape


def _config(call: Operation) -> dict[str, Any]:
    return attributes.backend_config(call.attributes.get("backend_config", ""))


def _fields(call: Operation) -> dict[str, str]:
    """The fields of a configuration in MLIR's syntax, such as `{uplo = 76 : ui8}`."""
    return dict(re.findall(r"(\w+) = (\w+)", call.attributes.get("backend_config", "")))


def _gelu(b: Builder, x: Node) -> Node:
    cube = b.apply("multiply", b.apply("multiply", x, x), x)
    inner = b.scale(b.apply("add", x, b.scale(cube, 0.044715)), math.sqrt(2 / math.pi))
    return b.apply("multiply", x, b.scale(b.apply("add", b.apply("tanh", inner), 1), 0.5))


def _silu(b: Builder, x: Node) -> Node:
    denominator = b.apply("add", b.apply("exponential", b.apply("negate", x)), 1)
    return b.apply("multiply", x, b.apply("divide", 1, denominator))


_ACTIVATIONS: dict[str, Callable[[Builder, Node], Node]] = {
    "": lambda b, x: x,
    "GELU": _gelu,
    "RELU": lambda b, x: b.apply("maximum", x, 0),
    "SILU": _silu,
}


def _gemm(b: Builder, call: Operation) -> list[Node]:
    config, out = _config(call), call.shape.leaves()[0]
    config = config.get("gemm_backend_config", config)
    epilogue = re.fullmatch(
        r"(?:DEFAULT|(BIAS)?_?(GELU|RELU|SILU)?(_AUX)?)", config.get("epilogue", "DEFAULT")
    )
    beta = float(config.get("beta", 0))
    if epilogue is None or "dot_dimension_numbers" not in config:
        raise Unsupported("an unknown kind of matrix product")
    biased, activation, auxiliary = epilogue.groups("")
    lhs, rhs, *rest = b.parameters
    if len(rest) != bool(beta) + bool(biased):
        raise Unsupported("a matrix product with scales")
    numbers = {
        key.replace("dimensions", "dims"): braces(axes)
        for key, axes in config["dot_dimension_numbers"].items()
        if axes
    }
    alpha = complex(float(config.get("alpha_real", 0)), float(config.get("alpha_imag", 0)))
    x = b.scale(b.emit("dot", out, lhs, rhs, **numbers), alpha)
    if beta:
        x = b.apply("add", x, b.scale(rest[0], beta))
    if biased:
        x = _add_row(b, x, rest[-1])
    return [_ACTIVATIONS[activation](b, x), *([x] if auxiliary else [])]


def _add_row(b: Builder, x: Node, bias: Node) -> Node:
    """cuBLASLt adds its bias along the axis that is minor in memory."""
    axis = x.shape.minor_to_major[0]
    dtype, (length,), width = bias.shape.dtype, bias.shape.dims, x.shape.dims[axis]
    if length > width:
        raise Unsupported("a bias that is longer than the minor axis")
    if length < width:  # XLA pads the matrices but not the bias, and slices the excess off again.
        padding = f"0_{width - length}"
        bias = b.emit("pad", array(dtype, [width]), bias, b.scalar(dtype, 0), padding=padding)
    return b.add_bias(x, bias, axis)


def _solve(
    b: Builder, call: Operation, left: bool, lower: bool, unit: bool, transpose: str
) -> list[Node]:
    if len(b.parameters) != 2:
        raise Unsupported("a triangular solve with a scale")
    flags = {"left_side": left, "lower": lower, "unit_diagonal": unit}
    options = {name: "true" for name, flag in flags.items() if flag}
    out = call.shape.leaves()[0]
    return [b.emit("triangular-solve", out, *b.parameters, **options, transpose_a=transpose)]


def _cublas_solve(b: Builder, call: Operation) -> list[Node]:
    config = _config(call)
    left, lower, unit = (config.get(key, False) for key in ("left_side", "lower", "unit_diagonal"))
    return _solve(b, call, left, lower, unit, config["transpose_a"])


def _lapack_solve(b: Builder, call: Operation) -> list[Node]:
    fields = _fields(call)
    side, uplo, diag, trans = (chr(int(fields[k])) for k in ("side", "uplo", "diag", "trans_x"))
    transpose = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[trans]
    return _solve(b, call, side == "L", uplo == "L", diag == "U", transpose)


def _elements(b: Builder, x: Node) -> list[Node]:
    return [b.emit("get-tuple-element", s, x, index=k) for k, s in enumerate(x.shape.elements)]


def _top_k(b: Builder, call: Operation) -> list[Node]:
    (x,), k = b.parameters, call.shape.elements[0].dims[-1]
    return _elements(b, b.emit("topk", call.shape, x, k=k, largest="true"))


def _radix_sort(b: Builder, call: Operation) -> list[Node]:
    descending = _config(call).get("descending") or _fields(call).get("descending") == "true"
    scalars = [array(x.shape.dtype, ()) for x in b.parameters for _ in range(2)]
    b.callees += [
        "%before {",
        *(f"%p{k} = {shape} parameter({k})" for k, shape in enumerate(scalars)),
        f"ROOT %before = pred[] compare(%p0, %p1), direction={'GT' if descending else 'LT'}",
        "}",
    ]
    shapes = call.shape.elements[: len(b.parameters)]
    shape = shapes[0] if len(shapes) == 1 else parse_shape(f"({', '.join(map(str, shapes))})")
    axis = braces([len(shapes[0].dims) - 1])
    x = b.emit("sort", shape, *b.parameters, dimensions=axis, is_stable="true", to_apply="%before")
    return _elements(b, x) or [x]


def _identity(b: Builder, call: Operation) -> list[Node]:
    (x,) = b.parameters
    kinds = [[(leaf.dtype, leaf.dims) for leaf in s.leaves()] for s in (x.shape, call.shape)]
    if kinds[0] != kinds[1]:
        raise Unsupported("an annotation that changes the shape")
    x = x if x.shape is call.shape else b.emit("copy", call.shape, x)
    return _elements(b, x) if x.shape.is_tuple else [x]


_ANNOTATIONS = (
    "AssumeGatherIndicesInBound",
    "LayoutConstraint",
    "MoveToDevice",
    "MoveToHost",
    "Sharding",
    "annotate_device_placement",
    "xla.sdy.FuncResultSharding",
    "xla.sdy.PropagationBarrier",
    "xla.sdy.ShardingConstraint",
)


def is_annotation(instruction: Instruction) -> bool:
    """Whether it is a custom call that gives its operand back."""
    return attributes.string(instruction.attributes.get("custom_call_target", "")) in _ANNOTATIONS


_BODIES: dict[str, Callable[[Builder, Operation], list[Node]]] = {
    **dict.fromkeys(_ANNOTATIONS, _identity),
    **{f"lapack_{kind}trsm_ffi": _lapack_solve for kind in "sdcz"},
    **cudnn.BODIES,
    "TopK": _top_k,
    "__cub$DeviceRadixSort": _radix_sort,
    "__cub$DeviceRadixSortUnassignedScratchSize": _radix_sort,
    "__cublas$gemm": _gemm,
    "__cublas$lt$matmul": _gemm,
    "__cublas$triangularSolve": _cublas_solve,
    "__gpu$TopK": _top_k,
    "xla.gpu.ext.cub_sort_keys": _radix_sort,
    "xla.gpu.ext.cub_sort_pairs": _radix_sort,
    "xla.gpu.ext.cub_sort_unassigned_scratch_size": _radix_sort,
}


@lru_cache(maxsize=4096)
def _body(call: Operation, operand_shapes: tuple[Shape, ...]) -> Module | None:
    write = _BODIES.get(attributes.string(call.attributes.get("custom_call_target", "")))
    if write is None:
        return None
    builder = Builder(operand_shapes)
    try:
        return builder.finish(call.shape, write(builder, call))
    except (Unsupported, LookupError, ValueError):  # A variant whose fields or operands differ.
        return None


def library_body(instruction: Instruction, operand_shapes: Sequence[Shape]) -> Module | None:
    """What a call of a library computes.

    Args:
        instruction: A `custom-call`.
        operand_shapes: Those of its operands.

    Returns:
        A module that computes the same from the same operands; None if the meaning is not known.

    Example:
        >>> library_body(module.entry.root, []) is None
        True
    """
    if instruction.opcode != "custom-call":
        return None
    return _body(instruction.operation, tuple(operand_shapes))
