"""Keep notes of XLA's off the terminal that only repeat what covan says, or are no news."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

# A process of its own, so that XLA's last words still arrive if it aborts this one.
_LOG_FILTER = r"""
import os, re, sys
noise = re.compile(rb"^(?:%s).*\n" % sys.argv[1].encode(), re.M)
while chunk := os.read(0, 2**20):  # a line of the log is written at once; a progress bar has no end
    sys.stderr.buffer.write(noise.sub(b"", chunk))
    sys.stderr.flush()
"""
_stderr_lock = threading.RLock()


def quiet_plugin() -> AbstractContextManager[None]:
    """Without the CUDA plugin's notes about missing drivers. It heeds no setting for its log."""
    return _filtered(r"[IW]\d{4} |[-\d]+ [\d:.]+: [IW] |WARNING: All log |.*cuInit")


def quiet_dump() -> AbstractContextManager[None]:
    """Without XLA's lines for each file that a full disk refuses, and the stack of an abort."""
    return _filtered(
        r"WARNING: All log |.*\] Could not (?:write XLA debug data|create directory)"
        r"|=== Source Location Trace.*\n(?:.+\n)*|\*\*\* Check failure stack| +@ +(?:0x|\.\.\. )"
    )


@contextmanager
def _filtered(noise: str) -> Iterator[None]:
    """Take the lines that start with this pattern out of the standard error stream."""
    command = [sys.executable, "-I", "-S", "-c", _LOG_FILTER, noise]
    with _stderr_lock:
        sys.stderr.flush()
        log = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        assert log.stdin
        terminal = os.dup(2)
        os.dup2(log.stdin.fileno(), 2)
        log.stdin.close()
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            # A process that another thread started meanwhile holds the pipe open.
            with suppress(subprocess.TimeoutExpired):
                log.wait(1)
