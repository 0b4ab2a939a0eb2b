"""A sharded program for 512 H100s: tracing against compiling, and the analysis against that for 8.

    python -m benchmarks.devices [PROGRAM]

PROGRAM makes its mesh of all the devices that it finds. Each figure is of whole processes, which
take turns. Exits with 1 if a median ratio is over its target.
"""

import argparse
import resource
import statistics
import sys
from tempfile import TemporaryDirectory

from benchmarks.tracing import timed

MOST_FOR_TRACING, MOST_FOR_MANY = 2.0, 1.5

# Of covan it uses only the stand-ins for absent GPUs.
COMPILE = """
import sys
from covan_jax.capture import load_program
fn, args = load_program(sys.argv[1], target="h100", devices=512)
from covan_jax.capture import internals, targets
with targets.standing_in("h100"):
    lowered = fn.trace(*args).lower(lowering_platforms=("cuda",))
    internals.move_to(lowered, targets.absent_devices("h100", 512))
    lowered.compile(targets.compiler_defaults())
"""


def on(devices):
    return "--target", "h100", "--devices", str(devices)


def median_ratio(what, first, second, rounds):
    ratios = []
    for _ in range(rounds):
        (seconds, _), (beside, _) = timed(*first), timed(*second)
        ratios.append(seconds / beside)
        print(f"{what}: {seconds:.1f} s beside {beside:.1f} s, ratio {ratios[-1]:.2f}", flush=True)
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", nargs="?", default="benchmarks/decoder.py:program")
    parser.add_argument("--rounds", type=int, default=3, help="the median is taken")
    options = parser.parse_args()
    program, covan = options.program, ("-m", "covan_jax")
    sides = (*covan, "trace", program, *on(512)), ("-c", COMPILE, program)
    tracing = median_ratio("traced, and only compiled", *sides, options.rounds)
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    with TemporaryDirectory() as folder:
        for devices in 8, 512:
            timed("covan_jax/capture", program, f"{folder}/{devices}", *on(devices))
        sides = (*covan, "analyze", f"{folder}/512"), (*covan, "analyze", f"{folder}/8")
        many = median_ratio("analysed for 512, and for 8", *sides, options.rounds)
    print(f"median ratios {tracing:.2f} and {many:.2f}; the largest process had {gigabytes:.2f} GB")
    return tracing > MOST_FOR_TRACING or many > MOST_FOR_MANY


if __name__ == "__main__":
    sys.exit(main())
