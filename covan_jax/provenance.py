"""The public face of a record."""

import os
from typing import TYPE_CHECKING

from covan_jax.display import Displayed
from covan_jax.record import storage
from covan_jax.record.record import Record

if TYPE_CHECKING:
    from rich.console import RenderableType

    from covan_jax.engine import Progress
    from covan_jax.explain.answers import Answer
    from covan_jax.profiling import Profile


class Provenance(Record, Displayed):
    """Where each instruction of one compiled program came from, and what became of each line."""

    def why(self, subject: str) -> "Answer":
        """Explain an instruction, such as "fusion.12", or a line, such as "model.py:42"."""
        from covan_jax.explain.answers import why

        return why(self, subject)

    def report(
        self,
        path: str | os.PathLike[str],
        profile: "Profile | None" = None,
        source: bool = True,
    ) -> None:
        """Write one HTML file that works offline. Without `source` it holds no Python text."""
        from covan_jax.report import write_report

        write_report(self, path, profile=profile, source=source)

    def __rich__(self) -> "RenderableType":
        from covan_jax.explain.summary import summary

        return summary(self)


def analyze(
    folder: str | os.PathLike[str],
    module: str | int | None = None,
    progress: "Progress | None" = None,
) -> Provenance:
    """The provenance of the compilation that XLA dumped in a folder."""
    from covan_jax.engine import follow

    return Provenance(follow(folder, module, progress).tables)


def load(path: str | os.PathLike[str]) -> Provenance:
    """Read a `.covan` file."""
    return Provenance(storage.load(path))
