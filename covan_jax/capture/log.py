"""What capture is doing, logged to absl's logger without importing absl."""

import logging
import sys


def info(message: str, *arguments: object) -> None:
    # Asking for the logger before absl does would make it of the wrong class, and break absl.
    if "absl.logging" in sys.modules:
        logging.getLogger("absl").info(message, *arguments, stacklevel=2)
