"""Failures of the user's program, as one message each."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .files import is_users


class CaptureError(Exception):
    """A program could not be loaded, traced or compiled. The message names the cause."""


class Terminated(KeyboardInterrupt):
    """A signal ends the `covan` command, which does not wait for XLA to finish."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def explained(activity: str) -> Iterator[None]:
    """Turn whatever the block raises into a `CaptureError` that shows the user's line."""
    try:
        yield
    except CaptureError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".strip(": \n")
        raise CaptureError(f"{activity} failed{_place(error)}\n{cause}") from error


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if is_users(frame.filename):
            return f" at {frame.filename}:{frame.lineno}\n    {frame.line}"
    return ""
