"""The `covan` command. Exit status: 0 fine, 1 a regression or mismatch found, 2 bad input."""

import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from covan_jax import log
from covan_jax.capture import CaptureError
from covan_jax.errors import CovanError
from covan_jax.terminal import printable
from hlo import HloError

# Each is a module here, with `configure(parser)` and `run(options) -> exit status`.
# By name: its purpose, and the arguments of an example.
_COMMANDS = {
    "trace": ("compile a program, and say what became of it", "model.py:program -o step.covan"),
    "analyze": ("do the same for a dump that XLA wrote", "dump/ --module step -o step.covan"),
    "why": ("explain an instruction or a line", "step.covan model.py:42"),
    "run": ("run a script, and trace every function that it jits", "train.py --epochs 1"),
    "report": ("write a page on which to explore a program", "step.covan -o step.html"),
    "profile": ("charge a program's time to its lines", "model.py:program --by function"),
    "memory": ("show the buffers alive at the peak, by line", "model.py:program --target h100"),
    "diff": ("compare two compilations", "old.covan new.covan"),
    "check": (
        "run a program under two versions of JAX, and compare",
        "model.py:program --old 0.9.2 --new 0.10.2",
    ),
    "bisect": (
        "find the first release of JAX in which a program regressed",
        "model.py:program --good 0.8.0 --bad 0.10.2",
    ),
    "verify": ("find the pass or kernel that changed a program's numbers", "model.py:program"),
}
_OUTPUTS = "csv json markdown output perfetto pprof report speedscope".split()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: What follows `covan` on the command line; by default, this process's own.

    Returns:
        The exit status.

    Example:
        >>> main(["report", "step.covan", "-o", "step.html"])
        Wrote step.html (...). Open it in a browser.
        0
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if "--version" in arguments[:1]:
        print("covan", import_module("importlib.metadata").version("covan-jax"))
        return 0
    chosen = next((argument for argument in arguments if not argument.startswith("-")), None)
    options = _parser(chosen).parse_args(arguments or ["--help"])
    try:
        _check_outputs(options)
        with log.to_standard_error() if options.verbose else nullcontext():
            return int(options.run(options))
    except (CovanError, CaptureError, HloError) as error:
        print(f"covan: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser(chosen: str | None) -> ArgumentParser:
    """Only the chosen command gets its options, so that it pays for its own imports alone."""
    parser = ArgumentParser(
        prog="covan",
        description="Relates an optimised XLA program to the JAX code that it came from.",
        epilog=_examples("trace", "why"),
        formatter_class=RawDescriptionHelpFormatter,
    )
    _add_verbose(parser, default=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (purpose, _) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"covan {name}: {purpose}.",
            epilog=_examples(name),
            formatter_class=RawDescriptionHelpFormatter,
        )
        if name == chosen:
            _add_verbose(command, default=SUPPRESS)  # a default would undo `covan -v COMMAND`
            command.add_argument("--json", metavar="PATH", help="also write the answer as JSON")
            module = import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def _add_verbose(parser: ArgumentParser, default: object) -> None:
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        default=default,
        help="log what covan is doing, to standard error",
    )


def _examples(*names: str) -> str:
    return "\n".join(["example:", *(f"  covan {name} {_COMMANDS[name][1]}" for name in names)])


def _check_outputs(options: Namespace) -> None:
    """Before the long work, and before a slip of the hand costs a source file."""
    files = ["json"] if options.command == "run" else _OUTPUTS  # the output of `run` is a folder
    for name in files:
        if written := getattr(options, name, None):
            if Path(written).suffix == ".py":
                raise CovanError(f"will not write over the Python file {written}")
            if not Path(written).parent.is_dir():
                raise CovanError(f"cannot write {written}: its folder does not exist")
