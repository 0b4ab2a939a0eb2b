"""Which call of a jitted function ran last. JAX's dispatcher tells, at next to no cost."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import internals, log
from .calls import Call, Signature
from .sources import remember_sources


@dataclass(slots=True)
class Latest:
    """What JAX's cache entries write to. It must not lead back to the function or its history:
    Python's collector cannot see through those entries, and would never free the cycle.
    """

    call: Call | None = None
    runs: int = 0  # grows whenever the executable runs; racing threads may count as one

    def reporter(self, call: Call | None) -> Callable[[], None]:
        def report() -> None:
            self.call = call
            self.runs += 1

        return report


class History:
    """The calls of one jitted function that go through its `dispatcher()`.

    `_calls` has one `Call` for each signature since JAX last cleared the function's cache, and is
    emptied together with the dispatcher. While it has any, `_sentinel` is alive. `latest` outlasts
    a clearing, since that call is still the one that ran last.
    """

    def __init__(self, jitted: Any, on_first_call: Callable[[], None]) -> None:
        remember_sources()
        self.jitted = jitted
        self.latest = Latest()
        self._on_first_call = on_first_call
        self._calls: dict[object, Call] = {}
        self._dispatcher: weakref.ref[Any] | None = None  # it holds this history
        self._sentinel: weakref.ref[Any] | None = None

    def dispatcher(self) -> Callable[..., Any]:
        """What to call in place of the function. Ask once, and keep it."""
        if not internals.is_dispatcher(self.jitted):
            return lambda *args, **kwargs: self._observe(self.jitted, args, kwargs)[0]
        dispatcher = internals.reporting_dispatcher(self.jitted, self._observe)
        self._dispatcher = weakref.ref(dispatcher)
        return dispatcher

    def call_of(self, signature: Signature) -> Call:
        """The same object for equal signatures, until JAX's cache is cleared."""
        if call := self._calls.get(signature.key):
            return call
        self._watch_cache()
        remember_sources()
        return self._calls.setdefault(signature.key, signature.call())

    def _observe(
        self, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[[], None]]:
        """Make a call that JAX has to serve in Python. Gives its result, and what reports it."""
        call, leaves = None, []
        with suppress(Exception):  # it is for JAX to refuse bad arguments, in its own words
            signature = Signature(self.jitted, args, kwargs)
            call, leaves = self.call_of(signature), signature.leaves
        with internals.noting_rules():
            result = proceed(*args, **kwargs)

        if self.latest.call is None:
            self._on_first_call()
        report = self.latest.reporter(call)
        if internals.is_transforming():  # then the function's own executable did not run
            if call and not self.latest.runs:
                self.latest.call = call
            return result, report
        if call and call.traced is None and not internals.is_jit_disabled():
            try:
                call.keep_trace(self.jitted, leaves)
            except Exception as error:  # the user's call has succeeded
                log.info("cannot keep the trace of %r, so will trace again: %r", self.jitted, error)
        report()
        return result, report

    def _watch_cache(self) -> None:
        """Make sure that the next clearing is noticed."""
        if self._dispatcher is None or (self._sentinel and self._sentinel()):
            return
        forget = weakref.WeakMethod(self._forget)

        def cleared() -> None:
            if method := forget():
                method()

        self._sentinel = internals.watch_cache(self.jitted, cleared)

    def _forget(self) -> None:
        self._calls = {}
        if self._dispatcher and (dispatcher := self._dispatcher()):
            internals.clear_dispatcher(dispatcher)
