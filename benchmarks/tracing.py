"""`covan trace`, as a whole process, against a process that only lowers and compiles the program.

    python benchmarks/tracing.py PROGRAM

The two take turns, so that both meet the same noise. Exits with 1 if the median ratio is over the
target.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

TARGET = 1.25

# It imports nothing of covan's.
COMPILE = """
import os, runpy, sys
file, name = sys.argv[1].rsplit(":", 1)
sys.path.insert(0, os.path.dirname(file))
fn, args = runpy.run_path(file)[name]()
import jax
(fn if hasattr(fn, "lower") else jax.jit(fn)).lower(*args).compile()
"""


def timed(*arguments):
    """The seconds that a Python process takes, on the clock and on all cores together."""
    before, start = os.times(), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    seconds, after = time.perf_counter() - start, os.times()
    if done.returncode:
        sys.exit(done.stderr)
    user = after.children_user - before.children_user
    return seconds, user + after.children_system - before.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("--rounds", type=int, default=5, help="the median is taken")
    options, ratios = parser.parse_args(), []
    for _ in range(options.rounds):
        bare, bare_cpu = timed("-c", COMPILE, options.program)
        traced, traced_cpu = timed("-m", "covan_jax", "trace", options.program)
        ratios.append(traced / bare)
        print(
            f"traced in {traced:.1f} s ({traced_cpu:.1f} s of CPU), "
            f"compiled in {bare:.1f} s ({bare_cpu:.1f} s of CPU): ratio {ratios[-1]:.2f}",
            flush=True,
        )
    print(f"{options.program}: median ratio {statistics.median(ratios):.2f}")
    return statistics.median(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
