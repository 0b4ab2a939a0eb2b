"""Writing a file so that a failure leaves what was there."""

import os
from collections.abc import Iterable
from pathlib import Path

from covan_jax import log
from covan_jax.errors import CovanError


def write_atomically(path: str | os.PathLike[str], content: bytes | Iterable[bytes]) -> None:
    log.info("writing %s", path)
    target, chunks = Path(path), [content] if isinstance(content, bytes) else content
    try:
        if target.exists() and not target.is_file():  # a pipe, such as /dev/stdout
            _write(target, chunks)
            return
        target = target.resolve()
        partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            _write(partial, chunks)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CovanError(f"cannot write {path}: {error.strerror}") from error


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
