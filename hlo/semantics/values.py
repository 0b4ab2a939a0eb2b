"""How tensors are held: floats in float64, complex numbers in complex128, the rest exactly."""

import importlib
import re
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlo.errors import HloError
from hlo.ir import Operation

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = "Array | tuple[Value, ...]"

WIDE_FLOATS = frozenset({"f16", "bf16", "f32", "f64"})
_FAMILIES = {"s": "int", "u": "uint", "f": "float", "bf": "bfloat", "c": "complex"}


class Unsupported(HloError):
    """The value of an instruction cannot be told from its text and its operands."""


def _narrow_types() -> Any:
    """Importing it takes longer than most analyses, and most programs have none of its types."""
    return importlib.import_module("ml_dtypes")


@cache
def storage_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy type with the same values as an HLO type."""
    if dtype in ("pred", "token"):
        return np.dtype(bool)
    if (match := re.fullmatch(r"(s|u|f|bf|c)(\d+)(e\w+)?", dtype)) is not None:
        name = _FAMILIES[match[1]] + match[2] + (f"_{match[3]}" if match[3] else "")
        if (scalar := getattr(np, name, None) or getattr(_narrow_types(), name, None)) is not None:
            return np.dtype(scalar)  # type: ignore[no-any-return]
    raise Unsupported(f"values of type {dtype} cannot be evaluated")


def is_float(dtype: str) -> bool:
    return dtype.startswith(("f", "bf"))


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("s", "u"))


def keeps_value(source: str, target: str) -> bool:
    """Whether a convert between these types changes nothing as values are held here."""
    return source == target or (is_float(source) and target in WIDE_FLOATS)


@cache
def working_dtype(dtype: str) -> np.dtype[Any]:
    """How values of a type are held for evaluation.

    Args:
        dtype: An HLO type, such as "bf16".

    Returns:
        float64 for floats, complex128 for complex numbers, and otherwise the type itself.

    Example:
        >>> working_dtype("bf16")
        dtype('float64')
    """
    storage = storage_dtype(dtype)
    if is_float(dtype):
        return np.dtype(np.float64)
    return np.dtype(np.complex128) if storage.kind == "c" else storage


def limits(dtype: str) -> Any:
    """The range of a numeric type.

    Args:
        dtype: An HLO type, such as "bf16".

    Returns:
        Its `iinfo` or `finfo`.

    Example:
        >>> limits("s8").max
        127
    """
    storage = storage_dtype(dtype)
    library = np if storage.type.__module__ == "numpy" else _narrow_types()
    return (library.iinfo if is_integer(dtype) else library.finfo)(storage)


@cache
def epsilon(dtype: str) -> float:
    """How finely a type rounds.

    Args:
        dtype: An HLO type, such as "bf16".

    Returns:
        The gap between 1 and the next number of the type; 0 for exact types.

    Example:
        >>> epsilon("bf16")
        0.0078125
    """
    if working_dtype(dtype).kind not in "fc":
        return 0.0
    return float(limits(dtype).eps)


@cache
def bit_width(dtype: str) -> int:
    if is_float(dtype) or is_integer(dtype):
        return int(limits(dtype).bits)
    return 8 * storage_dtype(dtype).itemsize


def hold(x: Any, dtype: str) -> Array:
    return np.asarray(x).astype(working_dtype(dtype), copy=False)


def convert(x: Array, dtype: str) -> Array:
    """What HLO's `convert` does.

    Args:
        x: An array, as held for evaluation.
        dtype: An HLO type, such as "bf16".

    Returns:
        The converted array. Floats saturate to integers, and are rounded only for types of 8 bits
        or less.

    Example:
        >>> convert(np.array([1.9, 300.0]), "s8").tolist()
        [1, 127]
    """
    if x.dtype.kind == "V":  # Integers of less than a byte.
        x = x.astype(np.int8)
    if dtype == "pred":
        return np.asarray(x != 0)
    if x.dtype.kind == "c" and not dtype.startswith("c"):
        x = x.real
    if is_float(dtype) and dtype not in WIDE_FLOATS:
        x = x.astype(np.float64).astype(storage_dtype(dtype))
    elif is_integer(dtype) and x.dtype.kind == "f":
        return _saturate(x, dtype)
    return hold(x, dtype)


def _saturate(x: Array, dtype: str) -> Array:
    bounds, storage = limits(dtype), storage_dtype(dtype)
    high = x >= float(bounds.max)  # Kept apart: the largest 64-bit integers are not floats.
    inside = np.where(high | np.isnan(x), 0.0, np.maximum(np.trunc(x), float(bounds.min)))
    return np.where(high, storage.type(bounds.max), inside.astype(storage))


def reinterpret(x: Array, source: str, target: str) -> Array:
    """The same bits as another type, flat, least significant part first."""
    stored = np.ascontiguousarray(x, storage_dtype(source)).reshape(-1)
    old, new = bit_width(source), bit_width(target)
    if min(old, new) < 8:
        bits = np.unpackbits(stored.view(np.uint8)[:, None], 1, min(old, 8), "little")
        stored = np.packbits(bits.reshape(-1, min(new, 8)), 1, "little").reshape(-1)
    return hold(stored.view(storage_dtype(target)), target)


_PUNCTUATION = str.maketrans("{}(),", "     ")


def constant(operation: Operation) -> Array:
    """Read the literal of a constant.

    Args:
        operation: That of a `constant` instruction.

    Returns:
        Its array, rounded through its own type.

    Raises:
        Unsupported: The dump left the literal out, or it does not fit its shape.

    Example:
        >>> root = hlo.parse("e { ROOT c = s32[2] constant({3, 4}) }").entry.root
        >>> constant(root.operation).tolist()
        [3, 4]
    """
    shape, text = operation.shape, operation.literal
    if shape.is_tuple:
        raise Unsupported("a constant that is a tuple cannot be evaluated")
    if "..." in text:
        raise Unsupported("the constant is elided: dump with xla_dump_large_constants")
    text = re.sub(r"/\*.*?\*/|(?<=nan)\(0x\w+\)", "", text)
    words = text.replace("true", "1").replace("false", "0").translate(_PUNCTUATION).split()
    storage, working = storage_dtype(shape.dtype), working_dtype(shape.dtype)
    try:
        if working.kind in "fc":
            numbers = np.array(words, np.float64).view(working)
        else:
            numbers = np.array(words, np.uint64 if shape.dtype == "u64" else np.int64)
        with np.errstate(all="ignore"):
            return hold(numbers.astype(storage), shape.dtype).reshape(shape.dims)
    except (ValueError, OverflowError) as error:
        raise Unsupported(f"the literal {text[:40]!r} does not fit its shape") from error
