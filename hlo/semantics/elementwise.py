"""Opcodes whose result element depends on the same element of each operand."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hlo.semantics import values
from hlo.semantics.rule import Read, Rule, Rules, Site, read_scalar
from hlo.semantics.values import Array, Unsupported, bit_width, is_integer

Function: TypeAlias = Callable[..., Any]


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.complex128)
    result.real, result.imag = real, imag  # real + 1j * imag would turn infinities into NaN.
    return result


def _lexicographic(extreme: np.ufunc, prefer: np.ufunc) -> Function:
    """A maximum or minimum that puts -0 below +0."""

    def choose(x: Array, y: Array) -> Any:
        result = extreme(x, y)
        if result.dtype.kind != "f" or result.all():
            return result
        return np.where(x == y, np.where(prefer(np.signbit(x), np.signbit(y)), x, y), result)

    return choose


_FUNCTIONS: dict[str, Function] = {
    "abs": np.abs,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "add": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "cbrt": np.cbrt,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": _complex,
    "cosh": np.cosh,
    "cosine": np.cos,
    "divide": np.divide,
    "erf": np.frompyfunc(math.erf, 1, 1),
    "exp2": np.exp2,
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "floor": np.floor,
    "fma": lambda x, y, z: x * y + z,
    "imag": np.imag,
    "is-finite": np.isfinite,
    "log": np.log,
    "log-plus-one": np.log1p,
    "log2": np.log2,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "maximum": _lexicographic(np.maximum, np.less),
    "minimum": _lexicographic(np.minimum, np.greater),
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "power": np.power,
    "real": np.real,
    "remainder": np.fmod,
    "round-nearest-afz": _round_away,
    "round-nearest-even": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select": np.where,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "sine": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "tan": np.tan,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}


def _unsigned(bits: int, x: Array) -> Array:
    result = x.view(f"u{x.itemsize}")
    return result & (2**bits - 1) if bits < 8 else result


def _divide(bits: int, x: Array, y: Array) -> Any:
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _power(bits: int, x: Array, y: Array) -> Any:
    negative = y < 0
    return np.where(negative & (np.abs(x) != 1), 0, np.power(x, np.where(negative, y & 1, y)))


def _shift(direction: np.ufunc, bits: int, x: Array, y: Array) -> Any:
    # NumPy, like XLA, shifts everything out when the count is too large.
    return direction(_unsigned(bits, x), _unsigned(bits, y))


def _shift_arithmetic(bits: int, x: Array, y: Array) -> Any:
    spare = 8 * x.itemsize - bits
    signed = x.view(f"i{x.itemsize}") << spare >> spare
    return signed >> np.minimum(_unsigned(bits, y), bits - 1).astype(signed.dtype)


def _leading_zeros(bits: int, x: Array) -> Any:
    smeared = _unsigned(bits, x)
    for step in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> step
    return bits - np.bitwise_count(smeared)


# These take the width of the type first, and win over _FUNCTIONS for integers.
_INTEGER_FUNCTIONS: dict[str, Function] = {
    "count-leading-zeros": _leading_zeros,
    "divide": _divide,
    "mulhi": lambda bits, x, y: x.astype(object) * y.astype(object) >> bits,
    "popcnt": lambda bits, x: np.bitwise_count(_unsigned(bits, x)),
    "power": _power,
    "remainder": lambda bits, x, y: np.where(y == 0, x, np.fmod(x, y)),
    "shift-left": partial(_shift, np.left_shift),
    "shift-right-arithmetic": _shift_arithmetic,
    "shift-right-logical": partial(_shift, np.right_shift),
}

_DIRECTIONS: dict[str, np.ufunc] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def total_order(x: Array) -> Array:
    """Keys that order floats as -NaN < -inf < -0 < 0 < inf < NaN."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(np.int64)
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def _compare(site: Site) -> Function:
    direction = _DIRECTIONS[site.attributes["direction"]]
    # The newest XLA writes the second form.
    if site.attributes.get("type") == "TOTALORDER" or site.attributes.get("order") == "TOTAL":
        return lambda x, y: direction(total_order(x), total_order(y))
    return direction


def _reduce_precision(site: Site) -> Function:
    exponent_bits, mantissa_bits = site.number("exponent_bits"), site.number("mantissa_bits")
    own = values.limits(site.shape.dtype)
    bias = 2 ** (exponent_bits - 1) - 1

    def reduce_precision(x: Array) -> Any:
        unit = np.maximum(np.frexp(x)[1] - 1, own.minexp) - min(mantissa_bits, own.nmant)
        x = np.ldexp(np.rint(np.ldexp(x, -unit)), unit)
        x = np.where(np.abs(x) >= np.ldexp(1.0, min(bias + 1, own.maxexp)), x * np.inf, x)
        if exponent_bits >= own.nexp:
            return x
        return np.where(np.abs(x) < np.ldexp(1.0, 1 - bias), x * 0, x)

    return reduce_precision


_WITH_ATTRIBUTES: dict[str, Callable[[Site], Function]] = {
    "compare": _compare,
    "convert": lambda site: partial(values.convert, dtype=site.shape.dtype),
    "reduce-precision": _reduce_precision,
}

ELEMENTWISE = frozenset({*_FUNCTIONS, *_INTEGER_FUNCTIONS, *_WITH_ATTRIBUTES})


def _function(site: Site) -> Function:
    opcode, dtype = site.opcode, site.shape.dtype
    if opcode in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[opcode](site)
    if opcode in _INTEGER_FUNCTIONS and is_integer(dtype):
        return partial(_INTEGER_FUNCTIONS[opcode], bit_width(dtype))
    if opcode not in _FUNCTIONS or (opcode == "atan2" and dtype.startswith("c")):
        raise Unsupported(f"{opcode} cannot be evaluated on {dtype}")
    return _FUNCTIONS[opcode]


class Elementwise(Rule):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.function = _function(site)
        self.dtype = values.working_dtype(site.shape.dtype)
        self.reads = (1,) * len(site.operands)
        self.sub_byte = any(values.working_dtype(s.dtype).kind == "V" for s in site.operands)

    def compute(self, *operands: Array) -> Array:
        if self.sub_byte:  # NumPy has little arithmetic on these, so work in bytes and wrap.
            operands = tuple(x.astype(np.int8) if x.dtype.kind == "V" else x for x in operands)
        return np.asarray(self.function(*operands)).astype(self.dtype, copy=False)

    def sample(self, index: Array, read: Read) -> Array:
        operands = (
            read(k, index) if shape.dims or not self.site.shape.dims else read_scalar(read, k)
            for k, shape in enumerate(self.site.operands)
        )
        return self.compute(*operands)


RULES: Rules = dict.fromkeys(ELEMENTWISE, Elementwise)
