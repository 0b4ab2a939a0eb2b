"""What `diff`, `check` and `verify` report."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Severity = Literal["regression", "worse", "change", "better"]
"""Only a `regression` makes a command's exit status 1."""


class Place(NamedTuple):
    """A line of source, with its text."""

    file: str
    line: int
    source: str
    gone: bool = False  # a line of the old code that has no counterpart

    def __str__(self) -> str:
        line = f"{self.file}:{self.line}"
        return f"{line} (old)" if self.gone else line


@dataclass(frozen=True)
class Involved:
    """What a finding is about in one record, by positions in its tables."""

    instructions: tuple[int, ...] = ()
    equations: tuple[int, ...] = ()


@dataclass
class Finding:
    """One difference: between two compilations, or between a program and its compilation.

    Attributes:
        kind: What differs, such as "copy" or "pass". The docs of each command list its kinds.
        severity: How much it matters. A mismatch that `verify` finds is a "regression".
        message: The difference, in words.
        place: The line to look at, if there is one.
        pass_name: The pass that is answerable, if one was observed.
        count: How many times the program repeats it.
        weight: Orders the findings of one kind; mostly bytes a call.
        old: What it is about in the old record of a comparison.
        new: What it is about in the new record, or in the only one.
        stage: The stage that the pass made, if `verify` evaluated it.
        before: The text of the instructions that the pass replaced there.
        after: The text of those that it made.

    Example:
        >>> finding = covan.diff(record, covan.trace(step, x[:4, :4])).findings[0]
        >>> finding.to_dict()["message"] == finding.message
        True
    """

    kind: str
    severity: Severity
    message: str
    place: Place | None = None
    pass_name: str | None = None
    count: int = 1
    weight: float = 0
    old: Involved = Involved()
    new: Involved = Involved()
    stage: int | None = None
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @property
    def equations(self) -> tuple[int, ...]:
        """Those of `new`."""
        return self.new.equations

    @property
    def instruction(self) -> int | None:
        """The first final instruction of `new`, if it has any."""
        return next(iter(self.new.instructions), None)

    def to_dict(self) -> dict[str, Any]:
        """As the JSON of a comparison has it."""
        return {
            "kind": self.kind,
            "severity": self.severity,
            "file": self.place and self.place.file,
            "line": self.place and self.place.line,
            "in_old_code": bool(self.place and self.place.gone),
            "source": self.place and self.place.source,
            "pass": self.pass_name,
            "message": self.message,
            "count": self.count,
            "old": vars(self.old),
            "new": vars(self.new),
        }
