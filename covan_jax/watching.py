"""Which tracked functions run in a block. `tracking` registers them, and `profiling` asks."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol


class Watchable(Protocol):
    @property
    def _runs(self) -> int:
        """A count that grows whenever the function's executable runs."""

    def provenance(self) -> Any: ...


_functions: "weakref.WeakSet[Watchable]" = weakref.WeakSet()
# For each open block, the counts at its start. It keeps its functions alive until its end.
_blocks: list[dict[Watchable, int]] = []
_lock = threading.Lock()  # for both


def register(function: Watchable) -> None:
    """Call this before a function's count first grows. It is not kept alive."""
    with _lock:
        _functions.add(function)
        for counts in _blocks:
            counts.setdefault(function, 0)


@contextmanager
def watch() -> Iterator[list[Watchable]]:
    """Gives a list that, after the block, has the tracked functions that ran, in any thread."""
    ran: list[Watchable] = []
    with _lock:
        counts = {function: function._runs for function in _functions}
        _blocks.append(counts)
    try:
        yield ran
    finally:
        with _lock:
            _blocks[:] = [other for other in _blocks if other is not counts]
        ran.extend(function for function, runs in counts.items() if function._runs != runs)
