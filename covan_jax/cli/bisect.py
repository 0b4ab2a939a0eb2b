from argparse import ArgumentParser, ArgumentTypeError, Namespace

from covan_jax.cli.check import add_running_options, announcing, check_sides
from covan_jax.cli.comparing import show
from covan_jax.regression import Comparison
from covan_jax.regression.checking.bisection import bisect
from covan_jax.regression.checking.environments import releases, version_in


def _version(text: str) -> str:
    if version := version_in(text):
        return version
    raise ArgumentTypeError(f"{text} is not a version of jax, such as 0.9.2")


def configure(parser: ArgumentParser) -> None:
    for end, purpose in (
        ("good", "a release without the regression"),
        ("bad", "a later one with it"),
    ):
        parser.add_argument(
            f"--{end}", required=True, type=_version, metavar="VERSION", help=purpose
        )
    add_running_options(parser)


def run(options: Namespace) -> int:
    with announcing() as announce:

        def check(old: str, new: str, threshold: float) -> Comparison:
            sides = [(old, ""), (new, "")]
            return check_sides(
                sides, threshold, options, lambda doing: announce(f"jax {new}: {doing}")
            )

        announce("listing the releases")
        result = bisect(options.good, releases(options.good, options.bad), check, options.threshold)
    show(result, options)
    return result.exit_status
