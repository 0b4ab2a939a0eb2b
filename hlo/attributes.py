"""Typed readers of the raw text that `Operation.attributes` holds."""

import codecs
import json
import re
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from hlo.errors import HloError
from hlo.meshes import AXES, MESH, Mesh, device_order

_NUMBER = r"-?[0-9]{1,20}"
_INTS = re.compile(rf"(?:[\s,{{}}]++|{_NUMBER}(?![0-9]))*+")
_SLICE = re.compile(rf"\[\s*({_NUMBER})\s*:\s*({_NUMBER})\s*(?::\s*({_NUMBER})\s*)?\]")
_PADDING = re.compile(rf"({_NUMBER})_({_NUMBER})(?:_({_NUMBER}))?")
_LABELS = re.compile(r"([bf0-9?]+)_([io0-9?]+)->([bf0-9?]+)")
_ESCAPE = re.compile(rb"\\(?:[0-3][0-7]{2}|[0-7]{1,2}|x[0-9a-fA-F]{2}|[abfnrtv\\'\"])")
_IOTA_GROUPS = re.compile(r"\[([\d,]+)\](<=\[[\d,]+\](?:T\([\d,]+\))?)")
_MESH_GROUPS = re.compile(rf"{MESH} (?P<axes>{AXES})")
_WINDOW_DEFAULTS = {
    "size": "1",
    "stride": "1",
    "pad": "0_0",
    "lhs_dilate": "1",
    "rhs_dilate": "1",
    "rhs_reversal": "0",
}

Numbers = tuple[int, ...]


class WindowDim(NamedTuple):
    """One dimension of the window of a convolution or a reduction. `low` and `high` are padding."""

    size: int
    stride: int
    low: int
    high: int
    lhs_dilate: int
    rhs_dilate: int
    reversed: bool


def ints(text: str) -> Numbers:
    """Read a list of integers.

    Args:
        text: Such as `{1,0}` or `3`. It may be empty.

    Returns:
        The integers, with nested lists flattened.

    Raises:
        HloError: The text has another form.

    Example:
        >>> ints("{1,0}")
        (1, 0)
    """
    if not _INTS.fullmatch(text):
        raise _malformed("a list of integers", text)
    return tuple(map(int, re.findall(_NUMBER, text)))


def slices(text: str) -> tuple[tuple[int, int, int], ...]:
    """Read the bounds of a slice.

    Args:
        text: Its `slice` attribute.

    Returns:
        (start, limit, stride) for each dimension.

    Raises:
        HloError: The text has another form.

    Example:
        >>> slices("{[0:4], [1:9:2]}")
        ((0, 4, 1), (1, 9, 2))
    """
    if _SLICE.sub("", text).strip("{}, \t\r\n"):
        raise _malformed("a slice", text)
    return tuple((int(a), int(b), int(step or 1)) for a, b, step in _SLICE.findall(text))


def padding(text: str) -> tuple[tuple[int, int, int], ...]:
    """Read the amounts of a pad.

    Args:
        text: Its `padding` attribute.

    Returns:
        (low, high, interior) for each dimension.

    Raises:
        HloError: The text has another form.

    Example:
        >>> padding("0_0x1_-2_3")
        ((0, 0, 0), (1, -2, 3))
    """
    if not text:
        return ()
    dimensions = []
    for part in text.split("x"):
        match = _PADDING.fullmatch(part)
        if not match:
            raise _malformed("a padding", text)
        dimensions.append((int(match[1]), int(match[2]), int(match[3] or 0)))
    return tuple(dimensions)


def window(text: str) -> tuple[WindowDim, ...]:
    """Read the window of a convolution or a reduction.

    Args:
        text: Its `window` attribute.

    Returns:
        Each dimension, with XLA's defaults for the fields left out.

    Raises:
        HloError: The text has another form.

    Example:
        >>> [(dim.size, dim.stride, dim.high) for dim in window("{size=3x3 pad=0_1x0_1}")]
        [(3, 1, 1), (3, 1, 1)]
    """
    fields = {key: value.split("x") for key, value in re.findall(r"(\w+)\s*=\s*([\w-]+)", text)}
    rank = len(fields.get("size", ()))
    if any(key not in _WINDOW_DEFAULTS or len(fields[key]) != rank for key in fields):
        raise _malformed("a window", text)
    columns = [fields.get(key, [default] * rank) for key, default in _WINDOW_DEFAULTS.items()]
    try:
        return tuple(
            WindowDim(int(size), int(stride), *padding(pad)[0][:2], int(lhs), int(rhs), flip == "1")
            for size, stride, pad, lhs, rhs, flip in zip(*columns)
        )
    except (ValueError, IndexError):
        raise _malformed("a window", text) from None


def convolution_labels(text: str) -> tuple[Numbers, Numbers, Numbers]:
    """Read which dimension of a convolution is which.

    Args:
        text: Its `dim_labels` attribute.

    Returns:
        Dimension numbers for the input, the kernel and the output. The order is (batch, feature,
        spatial...), and for the kernel (output feature, input feature, spatial...).

    Raises:
        HloError: The text has another form.

    Example:
        >>> convolution_labels("b01f_01io->b01f")
        ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
    """
    match = _LABELS.fullmatch(text)
    if not match:
        raise _malformed("convolution labels", text)

    def numbers(labels: str, leading: str) -> Numbers:
        wanted = leading + "0123456789"[: sum(map(str.isdigit, labels))]
        if sorted(labels.replace("?", "")) != sorted(wanted):
            raise _malformed("convolution labels", text)
        return tuple(map(labels.index, wanted))

    return numbers(match[1], "bf"), numbers(match[2], "oi"), numbers(match[3], "bf")


@lru_cache(maxsize=1024)
def replica_groups(text: str) -> tuple[Numbers, ...]:
    """Read the groups of a collective.

    Args:
        text: In any of XLA's forms: `{{0,2},{1,3}}`, `[2,2]<=[2,2]T(1,0)` or `mesh['x'=2,'y'=2]
            {'x'}`.

    Returns:
        The numbers in each group. `device_groups` says which devices they stand for.

    Raises:
        HloError: The text has another form.

    Example:
        >>> replica_groups("[2,2]<=[2,2]T(1,0)")
        ((0, 2), (1, 3))
    """
    if re.fullmatch(r"[{}\d,\s]*", text):
        return tuple(map(ints, re.findall(r"\{([\d,\s]+)\}", text)))
    try:
        if match := _IOTA_GROUPS.fullmatch(text):
            dims = ints(match[1])
            groups = device_order(match[2], prod(dims)).reshape(-1, dims[-1])
        elif match := _MESH_GROUPS.fullmatch(text):
            groups = Mesh.read(match).arranged([match["axes"]]).T
        else:
            raise _malformed("replica groups", text)
    except (ValueError, IndexError):
        raise _malformed("replica groups", text) from None
    return tuple(map(tuple, groups.tolist()))


def string(text: str) -> str:
    """Read a quoted string with C escapes.

    Args:
        text: An attribute's value.

    Returns:
        Its content. Text without quotes stays as it is.

    Example:
        >>> string('"Sharding"')
        'Sharding'
    """
    if len(text) < 2 or text[0] != '"' or text[-1] != '"':
        return text
    if "\\" not in text:
        return text[1:-1]
    # XLA escapes each byte of a UTF-8 character separately.
    return _ESCAPE.sub(_unescape, text[1:-1].encode(errors="replace")).decode(errors="replace")


def backend_config(text: str) -> dict[str, Any]:
    """Read an instruction's settings for its backend.

    Args:
        text: Its `backend_config` attribute, quoted or not.

    Returns:
        The JSON object; {} for a configuration of any other kind.

    Example:
        >>> backend_config('{"known_trip_count":{"n":"4"}}')
        {'known_trip_count': {'n': '4'}}
    """
    try:
        config = json.loads(string(text))
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _unescape(escape: re.Match[bytes]) -> bytes:
    return codecs.decode(escape[0], "unicode_escape").encode("latin-1")


def _malformed(what: str, text: str) -> HloError:
    return HloError(f"expected {what}, found {text[:80]!r}")
