"""Tables and text for the terminal. Whatever a user's text contains, it is shown and not obeyed."""

import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDTH_OF_A_FILE = 160
_TIME_UNITS = (1.0, "s"), (1e-3, "ms"), (1e-6, "µs")


def printable(content: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], content)


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style)


def heading(content: str) -> Text:
    return text(f"\n{content}", "bold")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    """A column whose name starts with ">" is set to the right. "source" is the one that is cut."""
    grid = Table(box=None, header_style="dim", pad_edge=False, show_header=any(columns))
    for name in columns:
        right = name.startswith(">")
        grid.add_column(
            text(name.removeprefix(">")), justify="right" if right else "left", overflow="fold"
        )
    for row in rows:
        cells = [cell if isinstance(cell, Text) else text(cell) for cell in row]
        for name, cell in zip(columns, cells):
            if name == "source":
                cell.truncate(60, overflow="ellipsis")
                cell.no_wrap, cell.overflow, cell.style = True, "ellipsis", "dim"
        grid.add_row(*cells)
    return Padding(grid, (0, 0, 0, 2), expand=False)


def listed(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(count: float) -> str:
    units = "B", "KiB", "MiB", "GiB", "TiB"
    power = min(max(int(abs(count)).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.{1 if power else 0}f} {units[power]}"


def duration(seconds: float) -> str:
    scale, unit = next((entry for entry in _TIME_UNITS if seconds >= entry[0]), (1e-9, "ns"))
    value = seconds / scale
    return f"{value:,.{2 if value < 10 else 1}f} {unit}" if seconds else "-"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which is the status of a finding


def console(stderr: bool = False) -> Console:
    made = _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _WIDTH_OF_A_FILE
    return made


def plain_text(shown: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=_WIDTH_OF_A_FILE, color_system=None, force_jupyter=False).print(
        shown
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
