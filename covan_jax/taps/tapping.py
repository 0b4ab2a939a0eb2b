"""`tap` and `postprocess`: a function that also returns tensors from inside itself."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
from rich.console import RenderableType

from covan_jax.capture.calls import Call, Signature
from covan_jax.capture.errors import CaptureError, explained
from covan_jax.capture.history import History
from covan_jax.capture.wrappers import Wrapper
from covan_jax.errors import CovanError
from covan_jax.explain.phrases import cut_table
from covan_jax.record.tables import Direction
from covan_jax.taps.executables import Compilation, require_hook
from covan_jax.taps.reading import Reading, TapReader
from covan_jax.taps.selection import (
    Selector,
    SourceTensor,
    check_direction,
    check_selector,
    describe,
    select,
)
from covan_jax.terminal import plain_text

_PLATFORMS = {
    "cpu": {"cpu"},
    "cuda": {"cuda"},
    "gpu": {"cuda", "rocm"},
    "rocm": {"rocm"},
    "tpu": {"tpu"},
}


@dataclass(frozen=True)
class About(SourceTensor):
    """Which tensor a tap gave, and how it was come by."""

    iteration: tuple[int, ...]  # of each loop around it, outermost first
    recomputed: bool  # from its surviving neighbours, as no instruction holds it
    instruction: str | None  # that it was read from
    summed: bool = False  # on the host, as the devices hold only partial sums
    manual_axes: tuple[str, ...] = ()  # in a `shard_map`: the mesh axes that lead the array
    absent: tuple[tuple[int, ...], ...] = ()  # places along those that did not make it


class Taps(dict[Selector, list[Any]]):
    """By selector, its tensors in the order of execution. `about` has an entry for each."""

    def __init__(self, tensors: Any = (), about: Mapping[Selector, Sequence[About]] = {}) -> None:
        super().__init__(tensors)
        self.about = {selector: list(rows) for selector, rows in about.items()}

    def to_dict(self) -> dict[str, Any]:
        """`about` as plain data, without the tensors."""
        return {str(key): list(map(asdict, rows)) for key, rows in self.about.items()}

    def __rich__(self) -> RenderableType:
        rows = [
            (
                selector,
                about.equation,
                f"{about.primitive} {about.type}"
                + (f" by {', '.join(about.manual_axes)}" if about.manual_axes else ""),
                about.direction,
                ",".join(map(str, about.iteration)),
                _source(about),
            )
            for selector, rows in self.about.items()
            for about in rows
        ]
        columns = ["selector", ">equation", "tensor", "direction", ">iteration", "read from"]
        return cut_table(columns, rows)

    def __str__(self) -> str:
        return plain_text(self)


def _source(about: About) -> str:
    if about.recomputed:
        return "recomputed"
    source = about.instruction or "its neighbours"
    return f"{source}, summed" if about.summed else source


jax.tree_util.register_pytree_node(
    Taps,
    lambda taps: (list(taps.values()), tuple((key, tuple(taps.about[key])) for key in taps)),
    lambda about, tensors: Taps(zip(dict(about), tensors), dict(about)),
)


class Compilations:
    """Those of one tracked function, which all its taps share. Each lasts as long as its call."""

    def __init__(self, wrapper: Wrapper, history: History) -> None:
        self.wrapper, self.history = wrapper, history
        self.lock = threading.RLock()
        self._known: WeakKeyDictionary[Call, Compilation] = WeakKeyDictionary()

    def of(self, call: Call, leaves: Sequence[Any]) -> Compilation:
        """Of the very trace that the function runs for this call."""
        with self.lock:
            if call.traced is None:
                try:
                    with explained("tracing the tapped function"):
                        call.keep_trace(self.wrapper.jitted, leaves)
                except CaptureError as error:
                    raise CovanError(str(error)) from error.__cause__
            if call not in self._known:
                assert call.traced is not None
                with TemporaryDirectory(prefix="covan-") as folder:
                    self._known[call] = Compilation(call.traced, (), {}, Path(folder))
            return self._known[call]


@dataclass(frozen=True)
class _Attachment:
    selector: Selector
    direction: Direction | None
    function: Callable[[Any], Any] | None = None
    platform: str | None = None


class _Prepared(NamedTuple):
    reader: TapReader
    attachments: list[tuple[_Attachment, set[int]]]  # each with its equations


class Tapped:
    """Runs the optimised program, and returns `(outputs, taps)`."""

    def __init__(
        self,
        compilations: Compilations,
        attachments: tuple[_Attachment, ...] = (),
        max_iterations: int | None = None,
    ) -> None:
        require_hook()
        self._compilations, self._attachments = compilations, attachments
        self._max_iterations = max_iterations
        self._prepared: WeakKeyDictionary[Call, _Prepared] = WeakKeyDictionary()

    def tap(
        self,
        *selectors: Selector,
        direction: Direction | None = None,
        max_iterations: int | None = None,
    ) -> "Tapped":
        """One more function, which also returns the tensors of these selectors.

        Args:
            *selectors: Each a line such as "model.py:42", the number of an equation, or a
                `checkpoint_name`.
            direction: Keeps only the "forward", "backward" or "recompute" tensors.
            max_iterations: Fixes the room for tensors made in loops of unknown length. Without it
                the room grows, and the program runs again.

        Returns:
            A function of the same arguments, which returns `(outputs, taps)`.

        Example:
            >>> outputs, taps = covan.track(step).tap("model.py:5").tap("model.py:6")(x)
            >>> list(taps)
            ['model.py:5', 'model.py:6']
        """
        if not selectors:
            raise CovanError('tap needs a selector, such as "model.py:42"')
        return self._with(
            [_Attachment(selector, direction) for selector in selectors], max_iterations
        )

    def postprocess(
        self,
        selector: Selector,
        function: Callable[[Any], Any],
        *,
        platform: str | None = None,
        direction: Direction | None = None,
        max_iterations: int | None = None,
    ) -> "Tapped":
        """One more function, which also returns `function(tensor)` for each tensor of a selector.

        Args:
            selector: A line such as "model.py:42", the number of an equation, or a
                `checkpoint_name`.
            function: Is given each tensor, after the program has run.
            platform: "cpu", "cuda", "gpu", "rocm" or "tpu". The function then applies only there,
                in place of one that is attached for all platforms.
            direction: Keeps only the "forward", "backward" or "recompute" tensors.
            max_iterations: Fixes the room for tensors made in loops of unknown length. Without it
                the room grows, and the program runs again.

        Returns:
            A function of the same arguments, which returns `(outputs, taps)`.

        Example:
            >>> tapped = covan.track(step).tap("model.py:6").postprocess("model.py:5", jnp.shape)
            >>> tapped(x)[1]["model.py:5"]
            [(64, 64), (64, 64)]
        """
        if not callable(function):
            raise CovanError(
                f"postprocess needs a function, not a value of type {type(function).__name__}"
            )
        if platform is not None and platform not in _PLATFORMS:
            raise CovanError(f"{platform!r} is no platform: choose {', '.join(_PLATFORMS)}")
        return self._with([_Attachment(selector, direction, function, platform)], max_iterations)

    def _with(self, added: list[_Attachment], max_iterations: int | None) -> "Tapped":
        if max_iterations is not None and not (
            isinstance(max_iterations, int) and max_iterations > 0
        ):
            raise CovanError(f"max_iterations must be a positive integer, not {max_iterations!r}")
        for attachment in added:
            check_selector(attachment.selector)
            check_direction(attachment.direction)
            for old in self._attachments:
                if (old.selector, old.platform) == (attachment.selector, attachment.platform):
                    raise CovanError(
                        f"{attachment.selector} is attached to already: let one function do both"
                    )
        attachments = (*self._attachments, *added)
        return Tapped(self._compilations, attachments, max_iterations or self._max_iterations)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Taps]:
        runs: list[tuple[_Prepared, list[Reading]]] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            signature = Signature(self._compilations.wrapper.jitted, args, kwargs)
            prepared = self._prepared_for(signature)
            outputs, readings = prepared.reader(signature.leaves)
            runs.append((prepared, readings))
            return outputs

        outputs = self._compilations.wrapper.around(run)(*args, **kwargs)
        (reader, attachments), readings = runs.pop()
        taps = Taps()
        for attachment, equations in attachments:
            own = [reading for reading in readings if reading.equation in equations]
            tensors = reader.arrays(own)
            taps[attachment.selector] = (
                list(map(attachment.function, tensors)) if attachment.function else tensors
            )
            taps.about[attachment.selector] = [_about(reader, reading) for reading in own]
        return outputs, taps

    def _prepared_for(self, signature: Signature) -> _Prepared:
        if signature.traced:
            raise CovanError(
                "a tapped function runs a finished executable, so jit, grad and vmap cannot go "
                "around it: track and tap the transformed function"
            )
        call = self._compilations.history.call_of(signature)
        with self._compilations.lock:
            if call not in self._prepared:
                self._prepared[call] = self._prepare(self._compilations.of(call, signature.leaves))
            return self._prepared[call]

    def _prepare(self, compilation: Compilation) -> _Prepared:
        record = compilation.record
        platform, chosen = record.tables.program.platform, {}
        for attachment in self._attachments:
            # One for this platform takes the place of one for all.
            applies = (
                platform in _PLATFORMS[attachment.platform]
                if attachment.platform
                else attachment.selector not in chosen
            )
            if applies:
                chosen[attachment.selector] = (
                    attachment,
                    select(record, attachment.selector, attachment.direction),
                )
        numbers = {number for _, equations in chosen.values() for number in equations}
        reader = TapReader(compilation, numbers, self._max_iterations)
        attachments = []
        for attachment, equations in chosen.values():
            statements = [
                statement for statement in map(reader.stand_ins.__getitem__, equations) if statement
            ]
            if not statements:
                closed = "a custom solve"
                if not reader.devices.are_local:
                    closed += " or a shard_map over several processes"
                raise CovanError(
                    f"{attachment.selector} is inside {closed}, where "
                    "nothing can be tapped: tap the line that calls it"
                )
            attachments.append((attachment, {statement.number for statement in statements}))
        return _Prepared(reader, attachments)


def _about(reader: TapReader, reading: Reading) -> About:
    record, value = reader.compilation.record, reading.value
    return About(
        *describe(record, reading.equation, reading.result),
        reading.iteration,
        value.recomputed,
        None if value.holder is None else record.tables.instructions[value.holder].id,
        value.summed,
        tuple(reader.statements[reading.equation].block.manual),
        reading.absent,
    )
