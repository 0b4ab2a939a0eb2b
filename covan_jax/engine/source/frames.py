"""The record's tree of Python frames."""

import re

from covan_jax.capture.files import is_users
from covan_jax.engine.source.paths import Paths
from covan_jax.record.tables import Direction, Frame

# In `transpose(rematted_computation)` the transformation is the later one.
_PASSES = re.compile(r"transpose\(|(?<![^/])rematted_computation(?![^/])")


class FrameTable:
    def __init__(self, paths: Paths) -> None:
        self.rows: list[Frame] = []
        self._paths = paths
        self._numbers: dict[tuple[str, int, int, str, int | None], int] = {}

    def add(self, file: str, line: int, column: int, function: str, caller: int | None) -> int:
        key = file, line, column, function, caller
        if key not in self._numbers:
            self._numbers[key] = len(self.rows)
            name = self._paths.name(file)
            self.rows.append(Frame(name, line, function, is_users(file), caller, column))
        return self._numbers[key]


def direction(scope: str) -> Direction:
    """Which pass of differentiation JAX's name stack puts an equation in."""
    passes = _PASSES.findall(scope)
    if not passes:
        return "forward"
    return "backward" if passes[-1] == "transpose(" else "recompute"
