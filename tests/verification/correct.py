"""Programs that XLA compiles correctly, with the inputs that make a tolerance hard to set."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.random_programs import random_program


def _ordinary(rng, x):
    return x


def _ties(rng, x):
    return np.round(2 * x) / 2


def _subnormals(rng, x):
    return np.where(rng.random(x.shape) < 0.3, x * 3e-39, x)


def _infinities(rng, x):
    return np.where(rng.random(x.shape) < 0.5 / x.size, x * np.inf, x)


def _long_sums(program, seed):
    """Thousands of terms, most of them equal, as in a padded batch."""
    ids = np.random.default_rng(seed).integers(6, size=6000) * (np.arange(6000) % 4 == 0)

    def summed(*arguments):
        others, last = program(*arguments)
        terms = jnp.abs(jnp.resize(last, 6))[ids] + 0.1
        total = [
            lambda: terms.sum(),
            lambda: jax.ops.segment_sum(terms, ids % 3, 3),
            lambda: jnp.cumsum(terms)[::500],
            lambda: jnp.stack([terms, terms * 3]) @ terms,
            lambda: jax.grad(lambda bias: (jnp.tanh(terms[:, None] + bias)).sum())(terms[:4]),
        ]
        return others, total[seed // 10 % len(total)]()

    return summed


KINDS = _ordinary, _ties, _subnormals, _infinities, _long_sums


def strained_program(number, attempt=0):
    """Ten in a row have each kind in float32 and in bfloat16."""
    kind, dtype = KINDS[number % 5], (jnp.float32, jnp.bfloat16)[number // 5 % 2]
    seed = number + 10_000 * attempt
    program, arguments = random_program(seed, steps=10)
    if kind is _long_sums:
        program = _long_sums(program, number)
    else:
        rng = np.random.default_rng(seed)
        arguments = [kind(rng, x) for x in arguments]
    arguments = [x.astype(dtype) for x in arguments]
    try:
        jax.eval_shape(program, *arguments)
    except TypeError:  # a loop's carry or a branch was promoted from bfloat16
        return strained_program(number, attempt + 1)
    return program, arguments


def parts_by_a_nan(fn, args):
    """Whether jit and eager really differ by a NaN or an infinity, which is a true mismatch."""
    with jax.disable_jit():
        eager = fn(*map(jnp.asarray, args))
    pairs = zip(jax.tree.leaves(eager), jax.tree.leaves(jax.jit(fn)(*args)))
    tests = np.isnan, np.isposinf, np.isneginf
    return any(
        (test(np.float32(a)) != test(np.float32(b))).any() for a, b in pairs for test in tests
    )
