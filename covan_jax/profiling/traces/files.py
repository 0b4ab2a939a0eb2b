"""Finds the trace files that a path means, and reads them as one trace."""

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

from covan_jax import log
from covan_jax.errors import CovanError
from covan_jax.profiling.traces.chrome import read_chrome
from covan_jax.profiling.traces.events import Trace
from covan_jax.profiling.traces.xplane import read_xplane

MAX_BYTES = 2**31 - 1  # of one file, unpacked: the most that a protobuf message can have

_READERS = {".pb": read_xplane, ".json": read_chrome}
_IN_A_FOLDER = "*.xplane.pb", "*.trace.json.gz", "*.trace.json", "perfetto_trace.json.gz"


def read_trace(paths: Sequence[Path]) -> Trace:
    """Each file is taken for one process of a job."""
    trace = Trace()
    files = {file.resolve(): file for path in paths for file in _files(path, trace)}
    for trace.process, file in enumerate(files.values()):
        reader = _READERS.get(Path(file.name.removesuffix(".gz")).suffix)
        if reader is None:
            raise CovanError(f"{file} is not a trace: give an .xplane.pb or a .trace.json.gz")
        log.info("reading the trace %s", file)
        before = len(trace)
        try:
            reader(_content(file), file, trace)
        except OverflowError as error:
            raise CovanError(f"{file} is damaged: an event's time is out of range") from error
        if len(trace) == before:
            raise CovanError(f"{file} has no event of an XLA operation: nothing compiled ran in it")
    events = trace.events()
    if (events.returned < events.start).any():
        raise CovanError("the trace is damaged: an event ends before it starts")
    return trace


def _files(path: Path, trace: Trace) -> list[Path]:
    """In a log folder, each host's latest trace. They are in `plugins/profile/DATE/HOST.*`."""
    if not path.exists():
        raise CovanError(f"there is no file or folder {path}")
    if not path.is_dir():
        return [path]
    traces = next(filter(None, (sorted(path.rglob(pattern)) for pattern in _IN_A_FOLDER)), None)
    if traces is None:
        raise CovanError(
            f"{path} holds no trace: no file in it ends in .xplane.pb or .trace.json.gz"
        )
    latest = {(_log_folder(file), file.name): file for file in traces}
    if len(latest) < len(traces):
        chosen = ", ".join(str(file.relative_to(path)) for file in latest.values())
        trace.warnings.append(f"The folder also holds older traces. Only {chosen} was read.")
    return list(latest.values())


def _log_folder(file: Path) -> Path:
    return file.parent.parent if file.parent.parent.name == "profile" else file.parent


def _content(file: Path) -> bytes:
    try:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as opened:
            # Seeking unpacks without keeping anything.
            size = opened.seek(MAX_BYTES + 1) if file.suffix == ".gz" else file.stat().st_size
            if size > MAX_BYTES:
                raise CovanError(f"{file} is past the limit of 2 GiB for one trace file")
            opened.seek(0)
            return bytes(opened.read())
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CovanError(f"{file} is cut off, or is not a trace: {error}") from error
    except OSError as error:
        raise CovanError(f"cannot read {file}: {error.strerror}") from error
