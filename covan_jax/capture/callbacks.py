"""What a Python callback computes, as far as its code and the values that it reads can tell.

The HLO of a callback only has its position among the program's others.
"""

import functools
import os
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType

from .files import is_users

_DEEPEST = 64  # references followed from the callback


def contents(value: object, seen: dict[int, object], depth: int = 0) -> Iterator[bytes]:
    """Bytes to take a digest of. They have no position, and no name of the user's functions.

    `seen` has the objects that were described already, and keeps their ids from being reused.
    """
    if isinstance(value, str) and os.path.isabs(value):
        yield os.path.basename(value).encode(errors="replace")
    elif value is None or isinstance(value, bool | int | float | complex | str | bytes):
        yield ascii(value).encode()
    elif hasattr(type(value), "__array__") and hasattr(value, "shape"):
        yield _elements(value)
    elif id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value
        yield b"("
        for part in _parts(value):
            yield from contents(part, seen, depth + 1)
        yield b")"


def _elements(array: object) -> bytes:
    try:
        host = array.__array__()  # type: ignore[attr-defined]
    except Exception:  # deleted, traced, or on other hosts
        return b""
    return b"" if host.dtype.hasobject else f"{host.dtype}{host.shape}".encode() + host.tobytes()


def _parts(value: object) -> list[object]:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return [*sorted(ascii(item) for item in value if isinstance(item, str | int | float))]
    if isinstance(value, dict):
        return [(key, value[key]) for key in sorted(value, key=str)]
    if isinstance(value, ModuleType | type):
        return [value.__name__]
    fields, methods = _fields(value), _users_methods(type(value))
    if methods:
        return [fields, *methods]
    # A wrapper has the name of the function that it wraps.
    wrapped = _wrapped(fields.values())
    return [type(value).__name__, *wrapped] if wrapped else [getattr(value, "__name__", None)]


def _fields(value: object) -> dict[str, object]:
    slots = {
        name: getattr(value, name, None)
        for cls in type(value).__mro__
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    }
    return slots | dict(getattr(value, "__dict__", {}))


def _function_parts(function: FunctionType) -> list[object]:
    code, scope = function.__code__, function.__globals__
    closure = [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
    if not is_users(code.co_filename):
        return [code.co_qualname, function.__module__, *_wrapped(closure)]
    names = list(_names(code))
    read = [*closure, *(scope[name] for name in names if name in scope)]
    for module in [value for value in read if isinstance(value, ModuleType)]:
        if is_users(getattr(module, "__file__", None) or "<frozen >"):
            read += [vars(module)[name] for name in names if name in vars(module)]
    return [code, function.__defaults__, function.__kwdefaults__, *read]


def _wrapped(values: Iterable[object]) -> list[object]:
    """Of what a library keeps, only functions count: the rest has tracebacks, caches and locks."""
    return list(filter(callable, values))


def _is_set(cell: CellType) -> bool:
    return cell != CellType()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _users_methods(cls: type) -> list[FunctionType]:
    """Not those that `dataclass` writes, which have no file."""
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    return [
        member
        for member in members
        if isinstance(member, FunctionType)
        and member.__code__.co_filename != "<string>"
        and is_users(member.__code__.co_filename)
    ]
