"""Have XLA dump one compilation, and see to it that the dump is whole."""

import re
import tempfile
from pathlib import Path
from typing import Any

import jax

from . import internals
from .errors import CaptureError
from .schema import LONGEST_MODULE_NAME

_LEAST_ROOM = 2**16


def compile_and_dump(
    lowered: internals.Lowered, folder: Path, options: dict[str, Any]
) -> jax.stages.Compiled:
    _check_room(folder, _LEAST_ROOM)
    # XLA puts an underscore for each byte that is not plain ASCII.
    name = re.sub(rb"[^\w.-]", b"_", internals.module_name(lowered).encode()).decode()
    if len(name) > LONGEST_MODULE_NAME:
        name = name[:LONGEST_MODULE_NAME]
        internals.rename_module(lowered, name)
    pattern = re.sub(r"\W", ".", name)
    dump = {
        "xla_dump_to": str(folder),
        "xla_dump_hlo_as_text": True,
        "xla_dump_hlo_pass_re": ".*",
        # A GPU's compiler also compiles small modules of its own.
        "xla_dump_hlo_module_re": f"^{pattern}$",
    }
    with internals.past_persistent_cache(lowered):
        compiled: jax.stages.Compiled = lowered.compile(options | dump)
    _check_room(folder, max((file.stat().st_size for file in folder.iterdir()), default=0))
    return compiled


def _check_room(folder: Path, size: int) -> None:
    """That a file there can grow past `size`. If XLA cannot write one, it goes on without it."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.seek(size)
            probe.write(b"\0")
    except OSError as error:
        raise no_room(folder, error) from error


def no_room(folder: Path, error: OSError) -> CaptureError:
    return CaptureError(
        f"cannot write XLA's dump to {folder}: {error.strerror}. TMPDIR moves the temporary folder"
    )
