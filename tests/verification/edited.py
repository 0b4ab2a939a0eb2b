"""Random programs against edits of themselves.

`python -m tests.verification.edited plain|sharded FIRST END` counts the verdicts for some seeds.
"""

import random
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import covan_jax as covan
from tests import random_programs


def _through_a_scan(x):
    return lax.scan(lambda _, row: (None, row * 7 / 7), None, jnp.atleast_1d(x))[1].reshape(x.shape)


def _summed_over_devices(x):
    def body(x):
        share = (1 + lax.axis_index(("a", "b"))) / 36
        return lax.psum(x * share, ("a", "b"))

    mesh = Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("a", "b"))
    return jax.shard_map(body, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(x)


CORRECT = [
    lambda x: x * 3 * (1 / 3),
    lambda x: 0.3 * x + 0.7 * x,
    lambda x: (x + 1.5) - 1.5,
    lambda x: jax.nn.relu(x) - jax.nn.relu(-x),
    lambda x: jnp.stack([x, x, x]).mean(0),
    lambda x: (x[..., None] @ jnp.full((1, 5), 0.2)).sum(-1),
    lambda x: jnp.flip(jnp.flip(x.T) * 5).T / 5,
    _through_a_scan,
]
WRONG = [
    lambda x: x * 8,
    lambda x: x * 1.002,
    lambda x: x + 0.01,
    lambda x: -x,
    lambda x: jnp.tanh(x),
    lambda x: jnp.flip(x),
    lambda x: jnp.roll(x, 1),
    lambda x: x.T.reshape(x.shape),
    lambda x: x.ravel().at[0].add(0.5).reshape(x.shape),
]


def edited(fn, edits):
    """`edits` has a function for some steps, which is applied to what that step makes."""

    def program(*arguments):
        grow = random_programs._grow

        def grow_with_edits(rng, values, steps, kinds):
            random_programs._grow = grow  # for the bodies of loops
            for step in range(steps):
                grow(rng, values, 1, kinds)
                values[-1] = edits.get(step, lambda x: x)(values[-1])
            return values

        random_programs._grow = grow_with_edits
        return fn(*arguments)

    return program


def trial(seed, is_sharded=False):
    """What is said of a correct edit, and of one with a wrong step too."""
    rng, steps = random.Random(seed), 5 if is_sharded else 10
    make = random_programs.sharded_program if is_sharded else random_programs.random_program
    fn, args = make(seed, steps)
    choices = [*CORRECT, *[_summed_over_devices] * 3] if is_sharded else CORRECT
    *places, place = rng.sample(range(steps), 3)
    edits = {step: rng.choice(choices) for step in places}
    yield "correct", covan.verify_against((edited(fn, edits), args), (fn, args)).verdict

    fault = rng.choice(WRONG)
    wrong = edited(fn, edits | {place: fault})
    outputs = (jax.tree.leaves(jax.jit(f)(*args)) for f in (wrong, edited(fn, edits)))
    if all(np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(*outputs)):
        return
    result = covan.verify_against((wrong, args), (fn, args))
    place = result.findings[0].place if result.findings else None
    line = "edited.py", fault.__code__.co_firstlineno
    is_at_fault = place and (Path(place.file).name, place.line) == line
    yield "wrong", result.verdict + (" at its line" if is_at_fault else "")


def main(kind, first, end):
    jax.config.update("jax_num_cpu_devices", 8)
    counts = Counter()
    for seed in range(int(first), int(end)):
        for outcome in trial(seed, kind == "sharded"):
            counts[outcome] += 1
            print("seed", seed, *outcome, flush=True)
    for (edit, verdict), count in sorted(counts.items()):
        print(f"{edit} edits: {count} {verdict}")
    return counts["correct", "mismatch"] + counts["wrong", "same"]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
