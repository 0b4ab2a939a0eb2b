from argparse import ArgumentParser, Namespace

from covan_jax.cli import common
from covan_jax.explain.answers import why


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("subject", metavar="FILE|DUMP|PROGRAM", help=common.SUBJECT_HELP)
    parser.add_argument("question", metavar="NAME|file.py:LINE", help="an instruction or a line")
    common.add_module(parser)
    common.add_target(parser)


def run(options: Namespace) -> int:
    common.show(why(common.open_subject(options.subject, options), options.question), options)
    return 0
