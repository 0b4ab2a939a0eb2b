"""How often verify is wrong, and how it grows with the job.

python -m benchmarks.verify correct [NAME...]  exits with 1 on a false mismatch, or 5% inconclusive
python -m benchmarks.verify arguments          exits with 1 if 10 times as many take over 12 times
python -m benchmarks.verify memory             exits with 1 if it needs over 8 times its input
"""

import resource
import sys
import time
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import covan_jax as covan
from tests import library_programs, real_programs, workloads
from tests.verification.correct import parts_by_a_nan, strained_program

RANDOM_PROGRAMS = 200
REAL = "linen_bf16 nnx_convolutions equinox_recurrent control_flow sampling indexing spectral"
REAL += " linear_algebra callbacks"
LIBRARIES = "diffrax_training diffrax_stiff diffrax_stochastic numpyro_svi blackjax_nuts"
LIBRARIES += " optimistix_least_squares optimistix_bfgs optimistix_newton"


def correct(*names):
    """A number names a random program."""
    makers = {str(n): partial(strained_program, n) for n in range(RANDOM_PROGRAMS)}
    makers |= {name: getattr(workloads, name) for name in workloads.NAMES}
    makers |= {name: getattr(real_programs, name) for name in REAL.split()}
    makers |= {name: getattr(library_programs, name) for name in LIBRARIES.split()}
    verdicts = Counter()
    for name in names or makers:
        try:
            fn, args = makers[name]()
        except ImportError as error:
            print(f"{name} is left out: {error}")
            continue
        result = covan.verify(fn, *args)
        verdict = result.verdict
        if verdict == "mismatch" and parts_by_a_nan(fn, args):
            verdict = "true mismatch"
        if verdict != "same":
            print(f"{name}: {verdict}. {result.findings[0].message}", flush=True)
        verdicts[verdict] += 1
    print(f"of {verdicts.total()} programs: {dict(verdicts)}")
    return verdicts["mismatch"] > 0 or verdicts["inconclusive"] > 0.05 * verdicts.total()


def arguments():
    def seconds(count):
        xs = list(np.random.default_rng(0).normal(size=(count, 8)).astype("float32"))
        start = time.process_time()
        assert covan.verify(lambda xs: [jnp.tanh(x) * 0.9 + 1 for x in xs], xs).verdict == "same"
        return time.process_time() - start

    seconds(1)
    few, many = seconds(100), seconds(1000)
    print(f"100 arguments: {few:.1f} s; 1,000: {many:.1f} s, {many / few:.1f} times as long")
    return many / few > 12


def memory():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def f(x):
        return jax.nn.gelu(x) * 2

    covan.verify(f, np.ones(8, "float32"))
    before = peak()
    x = np.random.default_rng(0).standard_normal(30_000_000, "float32")
    assert covan.verify(f, x).verdict == "same"
    ratio = (peak() - before) / x.nbytes
    print(f"{ratio:.1f} times the input's {x.nbytes >> 20} MiB, with the input itself")
    return ratio > 8


if __name__ == "__main__":
    commands = {"correct": correct, "arguments": arguments, "memory": memory}
    sys.exit(commands[sys.argv[1]](*sys.argv[2:]))
