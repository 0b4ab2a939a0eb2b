"""The files that `--xla_dump_to` leaves, as compilations with ordered stages."""

import gzip
import os
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hlo.errors import DumpError
from hlo.limits import MAX_FILE_BYTES

_MODULE_FILE = re.compile(r"(?:[0-9]+\.)?module_([0-9]+)\.(.+)")
_STAGE_FILE = re.compile(
    r"(?P<name>.+?)(?:\.cl_[0-9]+)?\.(?:"
    r"(?P<first>before_optimizations)"
    r"|(?P<last>(?:cpu_|(?:sm_[0-9.]+[a-z]?_|[^.]+_)?gpu_)?after_optimizations)"
    r"|(?P<partitioned>after_spmd_partitioner)"
    r"|(?P<step>[0-9]{4,})\.(?P<pipeline>(?![0-9]+\.).+?)(?=\.after_|\.before_)"
    r"(?:\.after_(?P<after>.+?))?(?:\.before_(?P<before>.+))?"
    r")\.(?:txt|hlo)(?:\.gz)?"
)
_BUFFER_ASSIGNMENT = re.compile(r"after_optimizations-buffer-assignment\.txt(?:\.gz)?$")


@dataclass(frozen=True)
class Stage:
    """The module at one point of its compilation."""

    path: Path
    pass_name: str  # The pass that made this stage's changes; "" for the first stage.
    pipeline: str = ""
    leap: bool = False  # Passes that were not dumped lie between the stage before and this.

    def read(self) -> str:
        """The module's text, as `read_text` gives it."""
        return read_text(self.path)


@dataclass(frozen=True)
class Dump:
    """One compilation of one module."""

    name: str
    numbers: tuple[int, ...]  # XLA's module numbers. A TPU compilation can take several.
    stages: tuple[Stage, ...]
    has_first: bool  # The first stage is `before_optimizations`.
    has_last: bool  # The last stage is `after_optimizations`.
    buffer_assignment: Path | None
    files: tuple[Path, ...]

    @property
    def platform(self) -> str:
        """As JAX calls it, where the name of the last file tells."""
        found = re.search(r"\.(cpu|sm|gfx)[\w.]*_after_optimizations", self.stages[-1].path.name)
        return {"cpu": "cpu", "sm": "cuda", "gfx": "rocm"}[found[1]] if found else ""

    def __str__(self) -> str:
        return f"module_{self.numbers[0]:04}.{self.name}" if self.numbers else self.name


def find_dumps(path: str | os.PathLike[str]) -> list[Dump]:
    """Find all the compilations at a path. No stage is read yet.

    Args:
        path: The folder of `--xla_dump_to`, or a single HLO file.

    Returns:
        Them, oldest first, without those that XLA compiles for itself, as when it autotunes.

    Raises:
        DumpError: The path cannot be read.

    Example:
        >>> [dump.name for dump in find_dumps("dump")]
        ['jit_step']
    """
    return _without_helpers(_all_dumps(Path(path)))


def open_dump(path: str | os.PathLike[str], module: str | int | None = None) -> Dump:
    """Find one compilation. No stage is read yet.

    Args:
        path: The folder of `--xla_dump_to`, or a single HLO file.
        module: The compilation's name or number, if there are several.

    Returns:
        The compilation, with its stages in order.

    Raises:
        DumpError: The path cannot be read, or not exactly one compilation fits.

    Example:
        >>> dump = open_dump("dump", "step")
        >>> dump.name, dump.has_first, dump.has_last
        ('jit_step', True, True)
    """
    everything = _all_dumps(Path(path))
    dumps = _without_helpers(everything)
    if not dumps:
        raise DumpError(
            f"{path} holds no HLO dump: no file is named like "
            "module_0001.jit_f.before_optimizations.txt. To write one, run the program with "
            "XLA_FLAGS='--xla_dump_to=FOLDER --xla_dump_hlo_pass_re=.*'"
        )
    chosen = dumps if module is None else _named(everything, str(module))
    if len(chosen) == 1:
        return chosen[0]
    if not chosen:
        problem = f"no module '{module}'. It holds"
    elif module is None:
        problem = f"{len(chosen)} modules. Choose one by its name or number (--module)"
    else:
        problem = f"{len(chosen)} compilations of '{module}'. Choose one by its number"
    raise DumpError(f"{path} holds {problem}:" + "".join(f"\n  {d}" for d in chosen or dumps))


def read_text(path: Path) -> str:
    """Read a dumped file.

    Args:
        path: It is gunzipped if its name ends in `.gz`.

    Returns:
        Its text, with Unix line ends.

    Raises:
        DumpError: It cannot be read as UTF-8, or is past the limit for one file.

    Example:
        >>> read_text(open_dump("dump").stages[0].path)[:18]
        'HloModule jit_step'
    """
    try:
        if _size(path) > MAX_FILE_BYTES:
            raise DumpError(f"{path} is past the limit of {MAX_FILE_BYTES:,} bytes for one file")
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "rb") as file:  # Text mode takes twice as long.
            text: str = file.read().decode().removeprefix("\ufeff")
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise DumpError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _size(path: Path) -> int:
    """Counts what gzip holds without keeping it, and stops once past the limit."""
    if path.suffix != ".gz":
        return path.stat().st_size
    with gzip.open(path) as file:
        return file.seek(MAX_FILE_BYTES + 1)


def _all_dumps(path: Path) -> list[Dump]:
    try:
        if path.is_file():
            return [_single_file(path)]
        with os.scandir(path) as entries:
            names = sorted(entry.name for entry in entries if entry.is_file())
    except OSError as error:
        raise DumpError(f"cannot read {path}: {error.strerror}") from None
    return [compilation.dump() for compilation in _compilations([path / name for name in names])]


def _without_helpers(dumps: list[Dump]) -> list[Dump]:
    """XLA names its own modules after a fusion, and mostly dumps neither end of them."""
    from_jax = [dump for dump in dumps if dump.name.startswith(("jit_", "pjit_", "pmap_"))]
    return from_jax or [dump for dump in dumps if dump.has_first or dump.has_last] or dumps


def _named(dumps: list[Dump], module: str) -> list[Dump]:
    if number := re.fullmatch(r"(?:module_)?([0-9]{1,18})", module):
        return [dump for dump in dumps if int(number[1]) in dump.numbers]
    exact = [dump for dump in dumps if module in (dump.name, str(dump))]
    return exact or [dump for dump in dumps if dump.name == f"jit_{module}"]


def _single_file(path: Path) -> Dump:
    """A file that XLA did not name is taken for a compiled module."""
    for compilation in _compilations([path]):
        return compilation.dump()
    name = path.name.partition(".")[0]
    return Dump(name, (), (Stage(path, ""),), False, True, None, (path,))


class _Step(NamedTuple):
    """A file named `NNNN.pipeline.after_A.before_B.txt`. Inner dumps have only A or only B."""

    path: Path
    pipeline: str
    after: str
    before: str


@dataclass
class _Compilation:
    name: str
    numbers: list[int]
    files: list[Path] = field(default_factory=list)
    first: Path | None = None
    last: Path | None = None
    partitioned: Path | None = None
    steps: dict[tuple[int, int], _Step] = field(default_factory=dict)

    def add(self, number: int, path: Path, kind: re.Match[str]) -> None:
        if kind["first"]:
            self.first = self.first or path
        elif kind["last"]:
            self.last = self.last or path
        elif kind["partitioned"]:
            self.partitioned = self.partitioned or path
        else:
            step = _Step(path, kind["pipeline"], kind["after"] or "", kind["before"] or "")
            self.steps.setdefault((number, int(kind["step"])), step)

    def dump(self) -> Dump:
        stages = [Stage(self.first, "")] if self.first else []
        steps = [self.steps[key] for key in sorted(self.steps)]
        complete = bool(steps) and not _is_filtered(steps, self.files)
        if steps:
            stages += _pass_stages(steps) if complete else _filtered_stages(steps)
        elif self.partitioned:
            stages.append(Stage(self.partitioned, "spmd-partitioning", leap=True))
        if self.last:
            stages.append(Stage(self.last, "optimizations", leap=not complete))
        stages[0] = replace(stages[0], pass_name="")
        buffers = next((f for f in self.files if _BUFFER_ASSIGNMENT.search(f.name)), None)
        ends = self.first is not None, self.last is not None
        return Dump(self.name, (*self.numbers,), (*stages,), *ends, buffers, (*self.files,))


def _compilations(files: list[Path]) -> list[_Compilation]:
    by_number: defaultdict[int, list[tuple[Path, str]]] = defaultdict(list)
    for path in files:
        if found := _MODULE_FILE.fullmatch(path.name):
            by_number[int(found[1])].append((path, found[2]))
    compilations: list[_Compilation] = []
    latest: dict[str, _Compilation] = {}
    for number, paths in sorted(by_number.items()):
        # Processes that share a folder reuse numbers, so a number can have several names.
        by_name: defaultdict[str, list[tuple[Path, re.Match[str]]]] = defaultdict(list)
        for path, rest in paths:
            if kind := _STAGE_FILE.fullmatch(rest):
                by_name[kind["name"]].append((path, kind))
        for name, stages in by_name.items():
            compilation = latest.get(name)
            starts = any(kind["first"] for _, kind in stages)
            # The TPU compiler clones a module midway, and the clone has a new number.
            if starts or not compilation or not compilation.first or compilation.last:
                compilations.append(compilation := _Compilation(name, []))
                latest[name] = compilation
            compilation.numbers.append(number)
            compilation.files += [path for path, rest in paths if rest.startswith(f"{name}.")]
            for path, kind in stages:
                compilation.add(number, path, kind)
    return compilations


def _is_filtered(steps: list[_Step], files: list[Path]) -> bool:
    """Whether only some passes were asked for. XLA then dumps on both sides of each of them."""
    if options := next((file for file in files if file.suffix == ".debug_options"), None):
        return re.search(r'xla_dump_hlo_pass_re: "(?!\.[*+]")', read_text(options)) is not None
    joined = [False, *(a.before == b.after for a, b in pairwise(steps)), False]
    return not all(joined[1:-1]) and all(map(any, pairwise(joined)))


def _filtered_stages(steps: list[_Step]) -> list[Stage]:
    """A stage is one pass's work only if the stage before it was dumped just before that pass."""
    stages = []
    for earlier, step in zip([None, *steps], steps):
        if earlier and (earlier.before == step.after or not step.before):
            stages.append(
                Stage(step.path, step.after if step.before else step.pipeline, step.pipeline)
            )
        else:
            name = f"passes before {step.before or step.pipeline}"
            stages.append(Stage(step.path, name, step.pipeline, leap=True))
    return stages


def _pass_stages(steps: list[_Step]) -> list[Stage]:
    """XLA dumps after each pass that changed something, and when a pipeline starts."""
    stages = []
    outer = None
    for index, step in enumerate(steps):
        if step.after not in ("", "pipeline-start"):
            # A pass that dumps its own steps puts its name where the pipeline's goes.
            name = step.after if step.before else step.pipeline
        elif outer and outer.before != "pipeline-end":
            name = _enclosing_pass(outer, steps[index:])
        else:
            name = step.pipeline
        stages.append(Stage(step.path, name, step.pipeline))
        if step.after and step.before:
            outer = step
    return stages


def _enclosing_pass(outer: _Step, later: list[_Step]) -> str:
    """The pass that is running when an inner pipeline starts: what has changed is its work.

    `outer` names the next pass, which may have changed nothing and left no file. The one that
    did is named when the outer pipeline dumps again.
    """
    resumed = next((step for step in later if step.pipeline == outer.pipeline), None)
    return resumed.after if resumed and resumed.after != "pipeline-start" else outer.before
