from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from covan_jax import terminal
from covan_jax.capture import TARGETS
from covan_jax.cli import common
from covan_jax.errors import CovanError
from covan_jax.running.folder import RecordFolder
from covan_jax.running.notes import WatchSettings
from covan_jax.running.outcome import RunResult
from covan_jax.running.process import end_as, run_python, terminating_as_interrupt


def configure(parser: ArgumentParser) -> None:
    parser.allow_abbrev = False  # or a script's `--o` could be taken for a mistake
    parser.usage = "covan run [OPTIONS] SCRIPT.py [ARGS]"
    parser.add_argument(
        "script", nargs=REMAINDER, metavar="SCRIPT.py [ARGS]", help="all after it is the script's"
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module, as for `python -m`")
    parser.add_argument(
        "-o", "--output", metavar="FOLDER", help="for the records (default: covan-records/SCRIPT)"
    )
    parser.add_argument(
        "--most", type=int, default=4, metavar="N", help="records of one function (default: 4)"
    )
    parser.add_argument(
        "--target", choices=sorted(TARGETS), help="make the records for a GPU that is not here"
    )


def run(options: Namespace) -> int:
    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not command:
        raise CovanError("run needs a script: covan run [OPTIONS] SCRIPT.py [ARGS]")
    script = command[0]
    if not options.m and not Path(script).exists():
        hint = ". A PROGRAM (file.py:name) is for `covan trace`" if ".py:" in script else ""
        raise CovanError(f"there is no file {script}{hint}")
    if options.most < 1:
        raise CovanError(f"--most must be at least 1, not {options.most}")
    name = script if options.m else Path(script).stem
    records = RecordFolder(Path(options.output or Path("covan-records", name)))

    with (
        terminating_as_interrupt(),
        TemporaryDirectory(prefix="covan-", ignore_cleanup_errors=True) as folder,
    ):
        settings = WatchSettings(folder, options.most, options.target)
        outcome = RunResult(script, run_python(["-m" if options.m else "--", *command], settings))
        with common.progress_bar("reading") as progress:
            outcome.collect(Path(folder), records, progress)
    _show(outcome, options)
    return end_as(outcome.exit_status)


def _show(outcome: RunResult, options: Namespace) -> None:
    """On standard error. A failure here does not change the exit status, which is the script's."""
    console = terminal.console(stderr=True)
    with console.capture() as captured:
        console.print(outcome)
        try:
            common.write_json(outcome, options)
        except CovanError as error:
            console.print(terminal.text(f"covan: {error}"))
    with suppress(OSError):
        print(captured.get(), end="", file=console.file, flush=True)
