"""The script's process: plain `python SCRIPT`, with the same streams and the same signals."""

import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from covan_jax import log
from covan_jax.running.notes import VARIABLE, WatchSettings

_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)

# Started with those signals blocked. Given one's number, it answers whether it has had that too.
_BYSTANDER = """
import os, signal
while asked := os.read(0, 1):
    had = asked[0] in signal.sigpending() and signal.sigwait(asked)
    os.write(1, b"y" if had else b"n")
"""


def run_python(arguments: Sequence[str], settings: WatchSettings) -> int:
    """The exit status, or minus the signal that ended it."""
    paths = [str(Path(__file__).with_name("startup"))]
    paths += [os.environ["PYTHONPATH"]] if "PYTHONPATH" in os.environ else []
    variables = {"PYTHONPATH": os.pathsep.join(paths), VARIABLE: json.dumps(vars(settings))}
    command = [sys.executable, *arguments]
    log.info("running the script, with its compilations going to %s", settings.folder)
    with (
        _bystander() as reached_the_group,
        subprocess.Popen(command, env=os.environ | variables, close_fds=False) as script,
    ):

        def pass_on(number: int, _: object) -> None:
            if not reached_the_group(number):
                script.send_signal(number)

        before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
        try:
            return script.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def _bystander() -> Iterator[Callable[[int], bool]]:
    """Tells a signal to the whole process group, such as Ctrl-C, from one to covan alone.

    The script has had the first kind already, and a second would cut its clean-up short.
    """
    command, pipe = [sys.executable, "-I", "-S", "-c", _BYSTANDER], subprocess.PIPE
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as process:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def had(number: int) -> bool:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(bytes([number]))
            return process.stdout.read(1) == b"y"

        yield had


@contextmanager
def terminating_as_interrupt() -> Iterator[None]:
    """In the block, SIGTERM and SIGHUP unwind as Ctrl-C does, and so leave no dump behind."""
    fatal = [n for n in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def end_as(status: int) -> int:
    """End by the signal that ended the script, if one did, so that a shell sees what it would."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the script's core is the one to keep
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
