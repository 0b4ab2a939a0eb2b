"""Markdown in which a user's text is shown and not obeyed."""

import re
from collections.abc import Iterable, Sequence

from covan_jax.terminal import printable

_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#@!]|:(?=//)")


def escaped(content: str) -> str:
    """On GitHub a backslash stops no mention or link, but a space of no width does."""
    line = " ".join(printable(content).split())
    return _SPECIAL.sub(lambda special: _escape(special[0]), line)


def _escape(character: str) -> str:
    return f"{character}&#8203;" if character in "@#:" else f"\\{character}"


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        [name.removeprefix(">") for name in columns],
        ["---:" if name.startswith(">") else "---" for name in columns],
        *([escaped(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if lines[2:] else ""
