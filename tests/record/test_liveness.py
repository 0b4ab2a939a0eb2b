import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import covan_jax as covan
from covan_jax.record.liveness import Liveness, live_ranges
from covan_jax.record.tables import Allocation, Buffer

STEPS = 12


def held_at(tables, step):
    """The oracle: each byte goes to the first live tensor that covers it, one step at a time."""
    held = []
    for number, allocation in enumerate(tables.allocations):
        tensors = [t for t in live_ranges(tables) if t.buffer.allocation == number]
        if not tensors:
            continue
        if allocation.kind == "argument":
            held.append((number, allocation.bytes, True))
            continue
        alive = [
            t.buffer for t in tensors if not t.lifetime or t.lifetime[0] <= step <= t.lifetime[1]
        ]
        free = set(range(allocation.bytes))
        for buffer in sorted(alive, key=lambda buffer: (buffer.offset, -buffer.bytes)):
            own = free.intersection(range(buffer.offset, buffer.offset + buffer.bytes))
            free -= own
            if own:
                held.append((number, len(own), True))
        if free and allocation.kind != "temporary":
            held.append((number, len(free), False))
    return sorted(held)


def random_tables(seed):
    rng = random.Random(seed)
    allocations = [Allocation(40, kind, 0, False) for kind in ("argument", "output", "temporary")]
    buffers = []
    for _ in range(rng.randrange(1, 25)):
        lifetime = (
            tuple(sorted(rng.choices(range(STEPS + 1), k=2))) if rng.random() < 0.95 else None
        )
        place = rng.randrange(3), rng.randrange(0, 40, 4), rng.randrange(0, 24, 4)
        buffers.append(Buffer(None, (), "u8[]", *place, lifetime, rng.random() < 0.1))
    return SimpleNamespace(allocations=allocations, buffers=buffers, schedule=[None] * STEPS)


def assert_agrees_with_the_oracle(tables):
    liveness, temporaries = Liveness(tables), []
    for step in range(len(tables.schedule) + 1):
        expected = held_at(tables, step)
        spans = liveness.at(step)
        assert sorted((s.tensor.buffer.allocation, s.bytes, s.alive) for s in spans) == expected
        temporaries.append(
            sum(size for n, size, _ in expected if tables.allocations[n].kind == "temporary")
        )
    assert temporaries[liveness.peak_step] == max(temporaries)
    return temporaries


def test_overlapping_buffers_hold_each_byte_once():
    for seed in range(300):
        assert_agrees_with_the_oracle(random_tables(seed))


def _recurrent(w, xs):
    def cell(h, x):
        return jnp.tanh(h @ w + x), h

    return (jax.lax.scan(cell, xs[0], xs)[1] ** 2).sum()


def test_a_loop_with_a_donated_argument_agrees_with_the_oracle():
    step = jax.jit(jax.grad(_recurrent), donate_argnums=0)
    tables = covan.trace(step, jnp.ones((8, 8)), jnp.ones((6, 4, 8))).tables
    assert len(set(assert_agrees_with_the_oracle(tables))) > 5


@pytest.mark.parametrize("lifetime", [(5, 2), (0, 10**17)])
def test_a_lifetime_outside_the_schedule_costs_no_time(lifetime):
    buffer = Buffer(None, (), "u8[8]", 0, 0, 8, lifetime, False)
    allocations = [Allocation(8, "temporary", 0, False)]
    tables = SimpleNamespace(allocations=allocations, buffers=[buffer], schedule=[None] * STEPS)
    assert len(Liveness(tables).at(3)) == (lifetime[0] <= 3)
