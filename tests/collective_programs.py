"""Sharded programs in which one thing forces a collective, and a way to leave that thing out.

Run as a script, it saves a record of each in the folder that it is given.
"""

import sys

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import covan_jax as covan
from tests.sharded_programs import Devices

READERS = {
    "cumsum": lambda h, start: jnp.cumsum(h, 0),
    "top_k": lambda h, start: lax.top_k(h.T, 2)[0],
    "cholesky": lambda h, start: lax.linalg.cholesky(h, symmetrize_input=False),
    "fft": lambda h, start: jnp.fft.fft(h, axis=0),
    "dynamic_slice": lambda h, start: lax.dynamic_slice_in_dim(h, start, 8),
    "dot_general": lambda h, start: h @ h,
    "none": lambda h, start: h,
}


def reading(name):
    d = Devices(data=8, spare=1)

    def forward(x, start):
        made = jnp.tanh(x)
        return READERS[name](made, start)

    return forward, (d.normal((32, 32), "data"), d.integers(9, ()))


def layer(*spec, gate=()):
    """With a constraint on its result, unless there is no spec."""
    d = Devices(data=4, model=2)

    def forward(params, x):
        h = x @ params["gate"]
        h = jnp.tanh(h)
        if spec:
            h = lax.with_sharding_constraint(h, d.on(*spec))
        return h * 2

    return forward, ({"gate": d.normal((16, 24), *gate)}, d.normal((64, 16), "data"))


def split_then_summed(constrained):
    d = Devices(data=8)

    def forward(x):
        h = jnp.sin(x)
        if constrained:
            h = lax.with_sharding_constraint(h, d.on("data"))
        return jnp.cumsum(jnp.tanh(h), 0)

    return forward, (d.normal((32, 8)),)


def experts(constrained):
    d = Devices(expert=8)

    def forward(x, w):
        h = jnp.einsum("egd,edh->egh", x, w)
        if constrained:
            h = lax.with_sharding_constraint(h, d.on(None, "expert"))
        return h + 1

    return forward, (d.normal((8, 16, 32), "expert"), d.normal((8, 32, 4), "expert"))


def by_hand(*spec):
    d = Devices(data=8)

    def forward(x):
        return d.manual(P(*spec), P(*spec))(jnp.sin)(x)

    return forward, (d.normal((16, 8), "data"),)


def combined(own=True):
    """XLA sums the product and the user's `psum` in one all-reduce."""
    d = Devices(data=8)

    def forward(x, y):
        product = x.T @ y
        if not own:
            return product, x
        total = d.manual(P("data"), P())(lambda block: lax.psum(block, "data"))(x)
        return product, total

    return forward, (d.normal((16, 32), "data"), d.normal((16, 64), "data"))


def scanned():
    d = Devices(data=4, model=2)

    def forward(weights, x):
        def step(h, pair):
            return jnp.tanh(h @ pair[0]) @ pair[1], None

        return lax.scan(step, x, weights)[0]

    weights = d.normal((3, 16, 8), None, "data", "model"), d.normal((3, 8, 16), None, "model")
    return forward, (weights, d.normal((64, 16), "data"))


PROGRAMS = {
    **{name: lambda name=name: reading(name) for name in READERS},
    "free": layer,
    "moved": lambda: layer(None, "data"),
    "replicated": lambda: layer(None),
    "fsdp": lambda: layer(gate=("data", "model")),
    "fsdp_repeated": lambda: layer("data", "model", gate=("data", "model")),
    "split": lambda: split_then_summed(True),
    "unsplit": lambda: split_then_summed(False),
    "experts": lambda: experts(True),
    "free_experts": lambda: experts(False),
    "by_columns": lambda: by_hand(None, "data"),
    "by_rows": lambda: by_hand("data"),
    "combined": combined,
    "product": lambda: combined(own=False),
    "scanned": scanned,
}

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for name, program in PROGRAMS.items():
        function, arguments = program()
        covan.trace(function, *arguments).save(f"{sys.argv[1]}/{name}.covan")
