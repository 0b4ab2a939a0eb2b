"""What covan is doing, logged through absl.

Importing `absl.logging` takes as long as analysing a small program, and its own `info` installs a
root handler in the user's process. So this logs to absl's logger, once anything has imported it.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def is_on() -> bool:
    """Whether absl's logger takes such messages, as `-v` and `set_verbosity` make it."""
    absl = sys.modules.get("absl.logging")
    return absl is not None and bool(
        absl.get_absl_logger().isEnabledFor(absl.converter.STANDARD_INFO)
    )


def info(message: str, *arguments: object) -> None:
    """As `absl.logging.info`."""
    if is_on():
        logger = sys.modules["absl.logging"].get_absl_logger()
        logger.register_frame_to_skip(__file__, "info")
        logger.info(message, *arguments)


@contextmanager
def to_standard_error() -> Iterator[None]:
    """Show the log within the block. Other libraries' loggers stay as they are."""
    import logging

    from absl import logging as absl

    from covan_jax.terminal import printable

    class Formatter(absl.PythonFormatter):
        def format(self, record: logging.LogRecord) -> str:
            return printable(super().format(record))

    logger, handler = absl.get_absl_logger(), logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter())
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
