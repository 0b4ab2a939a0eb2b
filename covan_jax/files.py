"""Writing a file so that a failure leaves what was there."""

import os
from pathlib import Path

from covan_jax import log
from covan_jax.errors import CovanError


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    log.info("writing %s (%d bytes)", path, len(content))
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # a pipe, such as /dev/stdout
            target.write_bytes(content)
            return
        target = target.resolve()
        partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CovanError(f"cannot write {path}: {error.strerror}") from error
