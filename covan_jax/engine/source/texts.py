"""The text of the files that a dump without `capture.json` names, if it is still what ran."""

import ast
import tokenize
import warnings
from collections.abc import Iterable
from pathlib import Path

_MAX_SOURCE_BYTES = 2**22

Place = tuple[int, int, str]  # line, column and function; a dump may lack the last two


def text_that_ran(file: Path, places: Iterable[Place], dumped: float) -> str | None:
    """None if the file has changed since the time `dumped`, and "" if it cannot be read.

    A dump may name any file at all, and the record is meant to be passed on.
    """
    try:
        if file.suffix != ".py" or not file.is_file() or file.stat().st_size > _MAX_SOURCE_BYTES:
            return ""
        if file.stat().st_mtime > dumped:
            return None
        with tokenize.open(file) as source, warnings.catch_warnings(action="ignore"):
            text = source.read()
            tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError):
        return ""
    # A dump that has been copied is younger than any edit.
    return text if _has_places(tree, places) else None


def _has_places(tree: ast.Module, places: Iterable[Place]) -> bool:
    starts: set[tuple[int, int]] = set()
    attribute_lines: set[int | None] = set()  # a method's call starts at its name, if wrapped
    functions: list[tuple[str, range]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.expr | ast.stmt):
            starts.update([(node.lineno, node.col_offset), (node.lineno, 0)])
        if isinstance(node, ast.Attribute) and node.end_lineno != node.lineno:
            attribute_lines.add(node.end_lineno)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            functions.append((node.name, range(first, (node.end_lineno or first) + 1)))
    for line, column, function in set(places):
        if (line, column) not in starts and line not in attribute_lines:
            return False
        own = function.rpartition(".")[2]
        if own.isidentifier() and not any(own == n and line in lines for n, lines in functions):
            return False
    return True
