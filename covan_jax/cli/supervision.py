"""A command runs in a child process, so that however it ends, its parent can clean up and say why.

XLA cannot be stopped while it writes a dump. When memory runs out it aborts or is killed, and other
native code exits with 1, which is the status of a finding.
"""

import fcntl
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from covan_jax.capture.errors import Terminated
from covan_jax.cli import endings

_ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_GRACE_SECONDS = 3  # for a child to unwind after a signal, which native code may keep it from


def supervised(command: Callable[[], int]) -> int:
    """Gives the status in the child. The parent does not return.

    The child sends a note of each temporary folder, and one of its status if it gets that far.
    """
    parents, childs = socket.socketpair()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)  # until both have handlers
    if child := os.fork():
        childs.close()
        _supervise(child, parents, mask)
    parents.close()

    def note(text: str) -> None:
        with suppress(OSError):
            childs.sendall(os.fsencode(text) + b"\0")

    _note_temporary_folders(note)
    _handle(_ENDING_SIGNALS | {signal.SIGIO}, _terminate)
    # This sends SIGIO if the parent is killed.
    fcntl.fcntl(childs, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(childs, fcntl.F_SETFL, os.O_ASYNC)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = command()
    except SystemExit as error:  # as after --help
        status = int(error.code or 0)
    except BaseException as error:
        if ending := endings.termination(error):
            os._exit(128 + ending.number)  # Python would wait for XLA
        raise
    note(str(status))
    return status


def _note_temporary_folders(note: Callable[[str], None]) -> None:
    """covan's own, and none that the user's program makes."""
    make = tempfile.mkdtemp

    def making(*args: Any, **kwargs: Any) -> Any:
        folder = make(*args, **kwargs)
        if isinstance(folder, str) and os.path.basename(folder).startswith("covan-"):
            note(os.path.abspath(folder))
        return folder

    tempfile.mkdtemp = making


def _handle(numbers: set[signal.Signals], handler: Callable[[int, Any], None]) -> None:
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(number, handler)


def _terminate(number: int, _: object) -> None:
    if not endings.termination(sys.exception()):  # a second must not cut the clean-up short
        raise Terminated(number)


def _supervise(child: int, channel: socket.socket, mask: set[int | signal.Signals]) -> NoReturn:
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        signal.alarm(_GRACE_SECONDS)
        os.kill(child, number)

    _handle(_ENDING_SIGNALS, pass_on)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _handle(_ENDING_SIGNALS | {signal.SIGALRM}, lambda *_: None)

    sent = b""
    with suppress(BlockingIOError):  # a process that the program forked may hold the other end
        while chunk := channel.recv(2**16, socket.MSG_DONTWAIT):
            sent += chunk
    notes = [os.fsdecode(note) for note in sent.split(b"\0")[:-1]]
    if notes and notes[-1].isdecimal():
        os._exit(int(notes[-1]))
    for folder in notes:
        shutil.rmtree(folder, ignore_errors=True)
    if received:
        os._exit(128 + received[0])
    os._exit(code if code - 128 in _ENDING_SIGNALS else endings.explain_death(code))
