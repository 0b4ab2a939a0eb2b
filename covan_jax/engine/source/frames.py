"""The record's tree of Python frames."""

from covan_jax.capture.files import is_users
from covan_jax.record.paths import Paths
from covan_jax.record.tables import Frame


class FrameTable:
    """No two `rows` are equal, and a caller comes before the frames that it calls."""

    def __init__(self, paths: Paths) -> None:
        self.rows: list[Frame] = []
        self._paths = paths
        self._numbers: dict[tuple[str, int, int, str, int | None], int] = {}

    def places(self, file: str) -> list[tuple[int, int, str]]:
        """The line, column and function of each frame in the file."""
        return [key[1:4] for key in self._numbers if key[0] == file]

    def add(self, file: str, line: int, column: int, function: str, caller: int | None) -> int:
        key = file, line, column, function, caller
        if key not in self._numbers:
            self._numbers[key] = len(self.rows)
            name = self._paths.name(file)
            self.rows.append(Frame(name, line, function, is_users(file), caller, column))
        return self._numbers[key]
