"""`track` and `trace`: the provenance of a function, from inside the program that calls it."""

import functools
import inspect
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covan_jax.capture import CaptureError, capture, internals
from covan_jax.capture.calls import Call, Signature
from covan_jax.errors import CovanError

if TYPE_CHECKING:
    from covan_jax.provenance import Provenance
    from covan_jax.record.tables import Direction
    from covan_jax.taps import Location, Selector
    from covan_jax.taps.tapping import Tapped

_tracked: "weakref.WeakSet[Tracked]" = weakref.WeakSet()
_watchers: list[dict["Tracked", Call]] = []
_lock = threading.Lock()  # for those two, and for deciding that a function is settled


class Tracked:
    """A jitted function that remembers the shapes, but not the arrays, of its latest call."""

    def __init__(self, jitted: Any) -> None:
        functools.update_wrapper(self, jitted.__wrapped__, updated=())
        self.jitted = jitted
        self.latest: Call | None = None
        self._signature_count = internals.signature_counter(jitted)
        self._settled = False  # `latest` is the one signature in JAX's cache
        self._calls: dict[object, Call] = {}
        self._results: dict[Hashable, Provenance] = {}
        self._analysing = threading.Lock()
        with _lock:
            _tracked.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Reading the arguments would cost a tiny call a third more. While JAX's cache holds one
        # signature both before a call and after it, they are those of the call before.
        count = self._signature_count
        if self._settled and count() == 1:
            result = self.jitted(*args, **kwargs)
            if count() == 1:
                return result
        else:
            self._settled = False
            result = self.jitted(*args, **kwargs)
        self._remember(args, kwargs)
        return result

    def provenance(
        self, /, *args: Any, target: str | None = None, devices: int | None = None, **kwargs: Any
    ) -> "Provenance":
        """That of a call with these arguments, which is not run; without any, of the latest call.

        `target` is a GPU to compile for, such as "h100", which need not be there.
        """
        call = self.latest
        if args or kwargs or (call is None and _needs_no_arguments(self)):
            try:
                call = self._call(Signature(self.jitted, args, kwargs))
            except TypeError as error:
                raise CovanError(f"these are not arguments for {self!r}: {error}") from error
        if call is None:
            raise CovanError(
                f"{self!r} has not been called yet: call it, or give provenance() its arguments"
            )
        key = call, target, devices
        with self._analysing:
            if key not in self._results:
                with call.arguments() as (args, kwargs):
                    self._results[key] = _explain(self.jitted, args, kwargs, target, devices, None)
            return self._results[key]

    def locate(
        self,
        selector: "Selector",
        *,
        direction: "Direction | None" = None,
        target: str | None = None,
        devices: int | None = None,
    ) -> "Location":
        """Where the tensors of a line, an equation or a name are in the latest call's program."""
        from covan_jax.taps import locate

        return locate(self.provenance(target=target, devices=devices), selector, direction)

    def tap(self, *selectors: "Selector", **options: Any) -> "Tapped":
        """A function that runs the optimised program and returns `(outputs, taps)`."""
        return self._untapped.tap(*selectors, **options)

    def postprocess(
        self, selector: "Selector", function: Callable[[Any], Any], **options: Any
    ) -> "Tapped":
        """Like `tap`, but with `function(tensor)` in place of each tensor."""
        return self._untapped.postprocess(selector, function, **options)

    @functools.cached_property
    def _untapped(self) -> "Tapped":
        from covan_jax.taps.tapping import Compilations, Tapped

        return Tapped(Compilations(self.jitted))

    def _remember(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with suppress(TypeError):  # with jit disabled, an argument may be anything
            signature = Signature(self.jitted, args, kwargs)
            if signature.traced and self.latest:
                return  # under `grad` or another `jit`, this function's executable does not run
            call = self._call(signature)
            with _lock:
                self.latest = call
                for ran in _watchers if not signature.traced else ():
                    ran[self] = call
                self._settled = not (signature.traced or _watchers) and self._signature_count() == 1

    def _call(self, signature: Signature) -> Call:
        return self._calls.get(signature.key) or self._calls.setdefault(
            signature.key, signature.call()
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.jitted, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return track, (self.jitted,)

    def __repr__(self) -> str:
        return f"<tracked function {getattr(self, '__qualname__', self.jitted)}>"


def track(fn: Callable[..., Any]) -> Tracked:
    """Add `.provenance()` to a jitted function. A plain function is jitted first."""
    if isinstance(fn, Tracked):
        return fn
    if not callable(fn):
        raise CovanError(f"track needs a function, not a value of type {type(fn).__name__}")
    try:
        return Tracked(internals.jitted(fn))
    except CaptureError as error:
        raise CovanError(str(error)) from None


def trace(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    devices: int | None = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> "Provenance":
    """The provenance of `fn(*args)`, which is compiled but not run. `fn` may be jitted or not."""
    return _explain(fn, args, {}, target, devices, compiler_options)


@contextmanager
def watch() -> Iterator[dict[Tracked, Call]]:
    """Collect the tracked functions that run in the block, in any thread, with their last calls."""
    ran: dict[Tracked, Call] = {}
    with _lock:
        _watchers.append(ran)
        for function in _tracked:
            function._settled = False
    try:
        yield ran
    finally:
        with _lock:
            _watchers[:] = [other for other in _watchers if other is not ran]


def _needs_no_arguments(fn: Callable[..., Any]) -> bool:
    return not inspect.signature(fn).parameters


def _explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str | None,
    devices: int | None,
    options: Mapping[str, Any] | None,
) -> "Provenance":
    from covan_jax.provenance import analyze

    with tempfile.TemporaryDirectory(prefix="covan-") as folder:
        try:
            capture(
                fn, args, kwargs, folder, target=target, devices=devices, compiler_options=options
            )
        except CaptureError as error:
            raise CovanError(str(error)) from error.__cause__
        return analyze(Path(folder))
