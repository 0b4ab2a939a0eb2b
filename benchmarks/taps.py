"""The cost of a tap, and verify's record on planted faults.

python -m benchmarks.taps tap       exits with 1 if a stored tensor's tap adds over 10%
python -m benchmarks.taps faults    exits with 1 unless all 100 are traced to their pass
"""

import shutil
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

import covan_jax as covan
from covan_jax.capture import capture, load_program
from tests.verification import faults

EXAMPLE = "examples/transformer.py"
STORED = 'hidden = x @ layer["up"]', 'scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys)'
TARGET = 1.10
ROUNDS, TRIALS = 150, 100


def seconds(fn, args):
    start = time.perf_counter()
    jax.block_until_ready(fn(*args))
    return time.perf_counter() - start


def tap():
    """The plain and the tapped step take turns, so that both meet the same noise."""
    fn, args = load_program(f"{EXAMPLE}:program")
    step, args = covan.track(fn), jax.device_put(args)
    source, ratios = Path(EXAMPLE).read_text().splitlines(), []
    for text in STORED:
        selector = f"{EXAMPLE}:{[line.strip() for line in source].index(text) + 1}"
        tapped = step.tap(selector, direction="forward")
        (_, taps), _ = tapped(*args), step(*args)
        assert all(it.places[0].stored for it in step.locate(selector, direction="forward").tensors)
        rounds = [(seconds(step.jitted, args), seconds(tapped, args)) for _ in range(ROUNDS)]
        ratios.append(statistics.median(with_tap / without for without, with_tap in rounds))
        plain = statistics.median(without for without, _ in rounds)
        size = sum(x.nbytes for x in taps[selector]) / 2**20
        print(f"{text} ({size:.0f} MiB): {ratios[-1]:.3f} times the step of {plain * 1e3:.1f} ms")
    return max(ratios) > TARGET


def planted():
    fn, args = faults.program()
    traced = 0
    with TemporaryDirectory() as scratch:
        clean, faulty = Path(scratch, "clean"), Path(scratch, "faulty")
        capture(fn, args, {}, clean)
        for seed in range(TRIALS):
            name, number, instruction = faults.plant(clean, faulty, args, seed)
            found = [(it.pass_name, it.stage) for it in covan.verify(faulty).findings[:1]]
            traced += found == [(name, number)]
            if found != [(name, number)]:
                print(f"seed {seed}: {instruction} was planted in {name}, {number}; found {found}")
            shutil.rmtree(faulty)
    print(f"{traced} of {TRIALS} planted faults were traced to their pass")
    return traced < TRIALS


if __name__ == "__main__":
    sys.exit({"tap": tap, "faults": planted}[sys.argv[1]]())
