from argparse import ArgumentParser, Namespace

from covan_jax import log
from covan_jax.cli import common


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help=common.PROGRAM_HELP)
    common.add_target(parser)
    common.add_output(parser)


def run(options: Namespace) -> int:
    log.info("compiling %s", options.program)
    record = common.trace_program(options.program, options.target, options.devices)
    common.save_and_show(record, options.program, options)
    return 0
