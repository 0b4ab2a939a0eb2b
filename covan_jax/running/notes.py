"""What covan's process and the script's tell each other."""

from dataclasses import dataclass

VARIABLE = "COVAN_RUN"  # holds the `WatchSettings` as JSON, until the script's Python has started
NOTE = "note.json"


@dataclass(frozen=True)
class WatchSettings:
    folder: str  # gets a subfolder for each compilation
    most: int  # compilations to capture of one function
    target: str | None


@dataclass(frozen=True)
class Note:
    """Of one compilation. It is written last, so a capture that was cut short has none."""

    function: str
    arguments: str
    transformed: bool  # the call was under `grad`, `vmap` or a loop, and in no other `jit`
    problem: str | None
