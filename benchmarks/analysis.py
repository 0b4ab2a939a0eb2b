"""`covan analyze`, as a whole process, against XLA's compile of the same program with no dump.

    python benchmarks/analysis.py PROGRAM [PROGRAM ...]

With several programs it also compares their time for each megabyte of dump with the first's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

import hlo
from covan_jax.capture import load_program


def compiling(fn, args, **options):
    jax.clear_caches()
    lowered = jax.jit(fn).lower(*args)
    start = time.perf_counter()
    lowered.compile(compiler_options=options)
    return time.perf_counter() - start


def memory(pid, figure):
    """In bytes, from the kernel's status of a process; 0 once that has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{figure}:")[1].split()[0]) * 1024
    return 0


def analysing(folder):
    """Its seconds, and the peak in bytes of its memory and that of the processes it starts."""
    command = [sys.executable, "-m", "covan_jax", "analyze", folder, "--json", folder / "out.json"]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    peak = 0
    # The kernel's own figure for a child starts from the size of its parent.
    while os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        together = sum(memory(pid, "VmRSS") for pid in [process.pid, *children])
        peak = max(peak, together, memory(process.pid, "VmHWM"))
        time.sleep(0.02)
    seconds = time.perf_counter() - start
    if process.wait():
        sys.exit("covan analyze failed")
    return seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", metavar="PROGRAM", nargs="+")
    parser.add_argument("--rounds", type=int, default=3, help="the median is taken")
    options, rates = parser.parse_args(), []
    for program in options.programs:
        fn, args = load_program(program)
        with TemporaryDirectory() as name:
            compiling(fn, args, xla_dump_to=name, xla_dump_hlo_pass_re=".*")
            megabytes = sum(it.path.stat().st_size for it in hlo.open_dump(name).stages) / 1e6
            rounds = [(compiling(fn, args), *analysing(Path(name))) for _ in range(options.rounds)]
        xla, covan, peak = map(statistics.median, zip(*rounds))
        rates.append(covan / megabytes)
        print(
            f"{program}: {megabytes:.0f} MB of dump, analysed in {covan:.1f} s and "
            f"{peak / 1e9:.2f} GB, compiled in {xla:.1f} s: ratio {covan / xla:.2f}, "
            f"{rates[-1] / rates[0]:.2f} times the first's time a megabyte",
            flush=True,
        )


if __name__ == "__main__":
    main()
