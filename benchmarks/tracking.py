"""What `@covan.track` adds to a call: `python benchmarks/tracking.py`.

The bare and the tracked function take turns in short rounds, so that both meet the same noise.
Exits with 1 if a median ratio is over the target.
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp

from covan_jax.tracking import track

TARGET = 1.15
ROUNDS = 200


def seconds_per_call(fn, arguments):
    start = time.perf_counter()
    for argument in arguments:
        result = fn(argument)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / len(arguments)


def compare(label, function, signatures, calls):
    """`signatures` are compiled first. `calls` are the arguments of one round."""
    bare, tracked = jax.jit(lambda x: function(x)), track(lambda x: function(x))
    for argument in signatures:
        bare(argument), tracked(argument)
    rounds = [
        (seconds_per_call(bare, calls), seconds_per_call(tracked, calls)) for _ in range(ROUNDS)
    ]
    ratio = statistics.median(with_covan / without for without, with_covan in rounds)
    bare_time = statistics.median(without for without, _ in rounds)
    print(f"{label}: {ratio:.2f} times the bare call of {bare_time * 1e6:.1f} us", flush=True)
    return ratio


def tiny(x):
    return x + 1


def reads_all(arrays):
    """One result, so that the call's time is that of its arguments."""
    return jnp.concatenate(arrays).sum()


def with_effect(arrays):
    jax.debug.callback(lambda: None, ordered=True)
    return reads_all(arrays)


def main():
    a, b = jnp.ones(1), jnp.ones(2)
    many_a, many_b = ([jnp.full(size, float(k)) for k in range(500)] for size in (1, 2))
    many = [many_a, many_b]
    print(f"jax {jax.__version__}")
    ratios = [
        compare("tiny, one signature", tiny, [a], [a] * 300),
        compare("tiny, two signatures, alternating", tiny, [a, b], [a, b] * 150),
        compare("500 arrays, two signatures, repeated", reads_all, many, [many_a] * 10),
        compare("500 arrays, two signatures, alternating", reads_all, many, many * 5),
    ]
    # JAX serves such a call in Python, so it cannot say which of its entries ran.
    compare("500 arrays and an ordered effect (no target)", with_effect, many, many)
    return max(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
