"""Compile a function and follow its dump, both at once.

XLA's passes end well before its code generation does, and the dump is whole by then.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from covan_jax import log
from covan_jax.capture import CaptureError, internals
from covan_jax.capture.compilation import Executable, capturing, trace_call
from covan_jax.errors import CovanError
from covan_jax.garbage import no_garbage_collection

if TYPE_CHECKING:
    from covan_jax.engine import Progress
    from covan_jax.record.record import Record

_POLL_SECONDS = 0.01


class Followed(NamedTuple):
    record: "Record"
    compiled: jax.stages.Compiled  # with a target, it can be read but not run


class _FileState(NamedTuple):
    size: int
    modified: int


def compile_and_follow(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> Followed:
    """Trace `fn(*args, **kwargs)`, jitted or not, and go on as `follow_traced` with `options`."""
    with _as_covan_error(), no_garbage_collection():
        return follow_traced(trace_call(fn, args, kwargs), **options)


def follow_traced(
    traced: internals.Traced,
    *,
    target: str | None = None,
    devices: int | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    folder: Path | None = None,
    progress: "Progress | None" = None,
) -> Followed:
    """Compile once, and give the record and the executable.

    The dump is removed afterwards, unless there is a `folder` to keep it in.
    """
    with _as_covan_error(), no_garbage_collection(), TemporaryDirectory(prefix="covan-") as scratch:
        dump = folder or Path(scratch)
        with capturing(traced, dump, target, devices, compiler_options) as executable:
            from covan_jax.engine import follow  # only now, when XLA is busy

            _wait_for_passes(dump, executable)
            states, record = _file_states(dump), None
            if not executable.done():
                log.info("following the dump while XLA generates code")
                with suppress(CovanError):  # a file may be half written; else it comes again below
                    record = follow(dump, None, progress)
        # A real accelerator's executable can replace the last stage.
        if record is None or states != _file_states(dump):
            log.info("following the finished dump")
            record = follow(dump, None, progress)
    compiled, record.tables.program.memory = executable.result()
    return Followed(record, compiled)


def _wait_for_passes(dump: Path, executable: Future[Executable]) -> None:
    while not (executable.done() or _passes_ended(dump)):
        wait([executable], _POLL_SECONDS)


def _passes_ended(dump: Path) -> bool:
    """XLA writes its options at the start, and again after the last stage and its reports."""
    names = os.listdir(dump)
    for ending in ("after_optimizations.txt", "buffer-assignment.txt"):
        if not any(name.endswith(ending) for name in names):
            return False
    states = _file_states(dump)
    newest = max(state.modified for state in states.values())
    options = [state for name, state in states.items() if name.endswith(".debug_options")]
    return any(state.size and state.modified == newest for state in options)


def _file_states(dump: Path) -> dict[str, _FileState]:
    """Of each file that the engine may read, by name."""
    states = {}
    for file in dump.iterdir():
        if file.suffix in (".txt", ".debug_options"):
            with suppress(FileNotFoundError):
                status = file.stat()
                states[file.name] = _FileState(status.st_size, status.st_mtime_ns)
    return states


@contextmanager
def _as_covan_error() -> Iterator[None]:
    try:
        yield
    except CaptureError as error:
        raise CovanError(str(error)) from error.__cause__
