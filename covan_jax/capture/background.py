"""Run XLA's compiler in a thread of its own. It releases the GIL, so Python can work meanwhile."""

import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from . import internals
from .errors import Terminated

T = TypeVar("T")

# XLA recurses over large graphs, and a thread's default stack can be far below the main thread's.
_STACK_BYTES = 256 * 2**20
_stack_size_lock = threading.Lock()


@contextmanager
def in_background(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Run `work` beside the block, under this thread's JAX settings.

    The block's end waits for it, even after an error or Ctrl-C: XLA cannot be stopped, and would
    write to a folder that has been removed. After `Terminated` the command's parent sees to that.
    """
    future: Future[T] = Future()
    settings = internals.settings()

    def run() -> None:
        try:
            with internals.restored(settings):
                result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="covan-xla")
    if not _start(thread):
        run()
    try:
        yield future
    finally:
        if not isinstance(sys.exception(), Terminated):
            future.exception()


def _start(thread: threading.Thread) -> bool:
    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, or the process may have no more threads
            return False
        finally:
            threading.stack_size(usual)
    return True
