import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from covan_jax import log
from covan_jax.capture import TARGETS
from covan_jax.cli import common
from covan_jax.cli.comparing import add_markdown, add_report, show, write_asked_report
from covan_jax.regression import Comparison
from covan_jax.regression.checking.check import check
from covan_jax.regression.checking.environments import interpreter
from covan_jax.regression.checking.trials import CheckPlan
from covan_jax.regression.checking.workers import Setup

Announce = Callable[[str], None]

_LARGEST = 1e6


def _positive(text: str) -> float:
    value = float(text)
    if math.isnan(value) or not 0 < value <= _LARGEST:
        raise ArgumentTypeError(f"{text} is not above 0 and at most {_LARGEST:,.0f}")
    return value


def add_running_options(parser: ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help=common.PROGRAM_HELP)
    parser.add_argument(
        "--with",
        dest="packages",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="also install this beside a version of jax; may be repeated",
    )
    parser.add_argument(
        "--target", choices=sorted(TARGETS), help="only compile, for a GPU that is not here"
    )
    for name, metavar, purpose in (
        ("threshold", "FRACTION", "the least growth of time or memory that counts"),
        ("budget", "SECONDS", "how long to go on timing while the answer is unclear"),
        ("timeout", "SECONDS", "when a side that loads, compiles or runs is taken to hang"),
    ):
        parser.add_argument(
            f"--{name}",
            type=_positive,
            default=getattr(CheckPlan, name),
            metavar=metavar,
            help=f"{purpose} (default: %(default)s)",
        )
    add_markdown(parser)


@contextmanager
def announcing() -> Iterator[Announce]:
    with common.progress_bar("starting") as progress:

        def announce(doing: str) -> None:
            log.info("%s", doing)
            if progress:
                progress(0, 1, doing)

        yield announce


def check_sides(
    sides: list[tuple[str, str]], threshold: float, options: Namespace, announce: Announce
) -> Comparison:
    """Each side is a Python or a version, with XLA's flags."""
    setups = []
    for side, flags in sides:
        announce(f"preparing {side}")
        setups.append(Setup(interpreter(side, options.packages, gpu=bool(options.target)), flags))
    old, new = setups
    limits = threshold, options.timeout, options.budget
    return check(CheckPlan(options.program, old, new, *limits, options.target), announce)


def configure(parser: ArgumentParser) -> None:
    for side in ("old", "new"):
        parser.add_argument(
            f"--{side}",
            required=True,
            metavar="PYTHON",
            help="an interpreter, an environment's folder, or a jax version to install",
        )
        parser.add_argument(
            f"--{side}-flags",
            default="",
            metavar="FLAGS",
            help=f"more XLA_FLAGS for that side; write it as --{side}-flags=--xla_...",
        )
    add_running_options(parser)
    add_report(parser)


def run(options: Namespace) -> int:
    sides = [(options.old, options.old_flags), (options.new, options.new_flags)]
    with announcing() as announce:
        result = check_sides(sides, options.threshold, options, announce)
    write_asked_report(result, options)
    show(result, options)
    return result.exit_status
