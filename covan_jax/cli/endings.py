"""How a command ends other than with its answer: one message, and a status other than 1."""

import errno
import os
import signal
import sys
import traceback
from contextlib import suppress

from covan_jax.capture.errors import CaptureError, Terminated
from covan_jax.errors import CovanError
from covan_jax.terminal import printable

BAD_INPUT, FAILURE, CLOSED_PIPE = 2, 3, 128 + signal.SIGPIPE

_EXHAUSTED = {errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENOMEM, errno.ENOSPC}
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED", "failed to map segment"  # as XLA and the linker put it


def explain(error: BaseException, verbose: bool) -> int:
    """Say what went wrong, and give the exit status."""
    causes = _causes(error)
    hlo = sys.modules.get("hlo")  # importing it takes NumPy, which may be what has failed
    expected = isinstance(error, (CovanError, CaptureError, hlo.HloError if hlo else CovanError))
    if any(isinstance(cause, BrokenPipeError) for cause in causes):  # as under `| head`
        message, status = "the output was closed before its end", CLOSED_PIPE
    elif any(isinstance(cause, MemoryError) for cause in causes):
        message, status = "out of memory", FAILURE
    elif expected:
        message, status = str(error), FAILURE if any(map(_is_exhaustion, causes)) else BAD_INPUT
    elif isinstance(error, OSError):
        message, status = str(error), FAILURE
    else:
        last_line = str(error).strip().rpartition("\n")[2]
        message = f"failed with {type(error).__name__}: {last_line}. -v shows where"
        status = FAILURE
    with suppress(OSError):
        if verbose and not expected:
            traceback.print_exception(error)
        print(f"covan: {printable(message)}", file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # or Python reports it once more as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


def explain_death(code: int) -> int:
    """Likewise for a command that native code ended, with this status or minus this signal."""
    how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
    with suppress(OSError):
        message = f"covan: XLA or other native code ended {how}, as it does when memory runs out"
        print(message, file=sys.stderr, flush=True)
    return FAILURE


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__)]


def _is_exhaustion(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _EXHAUSTED
    return isinstance(error, ImportError | RuntimeError) and any(
        words in str(error) for words in _OUT_OF_MEMORY
    )


def termination(error: BaseException | None) -> Terminated | None:
    """The signal that this error is, or in whose clean-up it was raised."""
    while error is not None and not isinstance(error, Terminated):
        error = error.__context__
    return error
