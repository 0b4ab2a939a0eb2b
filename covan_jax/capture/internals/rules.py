"""Give the equations of a custom rule the rule's own lines.

While JAX differentiates or batches an equation, all that is staged gets that equation's stack, even
if the user's code stages it, as the rules of `custom_vjp`, `custom_jvp` and `custom_vmap` do. Only
the stack at that moment has the rule's lines, so they must be noted while the function is traced.
"""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

import functools
import itertools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from jax._src import source_info_util
from jax._src.lib import _jax

from ..files import is_users

_Frame = tuple[CodeType, int]

_JOINS_STACKS = hasattr(_jax.Traceback, "__add__")  # in old releases a rule has no callers
_is_users = functools.lru_cache(4096)(is_users)
_interpreters: set[CodeType] = set()  # the functions that have lent an equation's stack
_lock = threading.Lock()


class _Lenders(threading.local):
    """The frames that are lending a stack, innermost last. None unless this thread notes rules."""

    frames: list[FrameType | None] | None = None


_lenders = _Lenders()


@contextmanager
def noting_rules() -> Iterator[None]:
    """In this block and thread, a rule's equations get its frames on top of the lent stack."""
    with _lock:
        _install()
    before = _lenders.frames
    _lenders.frames = [] if before is None else before
    try:
        yield
    finally:
        _lenders.frames = before


@functools.cache
def _install() -> None:
    lending, current = source_info_util.UserContextManager, source_info_util.current
    enter, leave = lending.__enter__, lending.__exit__

    def entering(self: Any) -> None:
        enter(self)
        if _lenders.frames is not None:
            _lenders.frames.append(None if self.traceback is None else sys._getframe(1))

    def leaving(self: Any, *error: Any) -> None:
        if _lenders.frames:
            _lenders.frames.pop()
        leave(self, *error)

    def with_rule() -> Any:
        info = current()
        lender = next(filter(None, reversed(_lenders.frames or ())), None)
        if not lender or not source_info_util._source_info_context.context.traceback:
            return info
        if not _runs_users_code(lender):
            return info
        _interpreters.add(lender.f_code)
        stack = _jax.Traceback.get_traceback()
        if stack and _JOINS_STACKS:
            stack = stack + _boundary() + info.traceback
        return info.replace(traceback=stack)

    source_info_util.register_exclusion(__file__)
    lending.__enter__, lending.__exit__ = entering, leaving  # type: ignore[method-assign]
    source_info_util.current = with_rule


def _runs_users_code(lender: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    found = False
    while frame and frame is not lender:
        found = found or _is_users(frame.f_code.co_filename)
        frame = frame.f_back
    return found and frame is lender


@functools.cache
def _boundary() -> Any:
    """A stack of one frame, which has the code `RULE_BOUNDARY`."""
    with _jax.TracebackScope():
        return _boundary_frame()


def _boundary_frame() -> Any:
    return _jax.Traceback.get_traceback()


RULE_BOUNDARY = _boundary_frame.__code__
"""In a stack, it parts the frames of a rule from those of the call that the rule is for."""


def without_interpreters(codes: list[CodeType], offsets: list[int]) -> Iterator[_Frame]:
    """Leave out what lies around each rule: the call of `grad`, and not that of the function."""
    frames = zip(codes, offsets)
    if not _interpreters:
        yield from frames
        return
    segment: list[_Frame] = []
    for frame in frames:
        if frame[0] is RULE_BOUNDARY:
            yield from _inside_interpreter(segment)
            segment = []
        segment.append(frame)
    yield from segment if _JOINS_STACKS else _inside_interpreter(segment)


def _inside_interpreter(frames: list[_Frame]) -> Iterator[_Frame]:
    return itertools.takewhile(lambda frame: frame[0] not in _interpreters, frames)
