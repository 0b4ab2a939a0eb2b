"""Programs that reach many of JAX's lowering rules. Each returns `(fn, args)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SQUARE = np.linspace(0.1, 0.9, 16, dtype="float32").reshape(4, 4)


def special_functions():
    def fn(x):
        z = lax.complex(x, x * 2)
        for _ in range(2):
            x = jnp.arcsinh(jnp.cosh(jnp.cosh(x) / 2))
        return (
            lax.erf(x) + jnp.arcsin(x) + jnp.cosh(x) + lax.lgamma(x) + jnp.arctanh(x),
            lax.top_k(x, 2),
            jnp.sqrt(z) + jnp.log1p(z) + jnp.exp(z),
            jnp.nextafter(x, 1.0) + jax.nn.sigmoid(x) + jnp.square(x),
        )

    return fn, (SQUARE,)


def indexing():
    def fn(x, at):
        noise = jax.random.normal(jax.random.key(at[0]), x.shape)
        spread = x.at[at].add(noise[at]).at[0].max(1.0)
        return (
            jnp.sort(spread),
            jnp.cumsum(x, 0) + jnp.cumsum(spread, 0),
            x.argmax(),
            jnp.fft.rfft(x),
        )

    return fn, (SQUARE, np.array([1, 3], "int32"))


def control_flow():
    @jax.custom_vjp
    def clipped(x):
        return x * 1.0

    clipped.defvjp(lambda x: (clipped(x), None), lambda _, g: (jnp.clip(g, -1, 1),))

    def layer(x, w):
        inner = lax.scan(lambda c, row: (jnp.sin(c) + row, None), x[0], w)[0]
        chosen = lax.switch(jnp.int32(x[0, 0]), [jnp.tanh, jnp.tanh, jax.nn.relu], x @ w)
        return clipped(chosen + inner), None

    def fn(x, ws):
        grads = jax.grad(lambda ws: lax.scan(jax.checkpoint(layer), x, ws)[0].var())(ws)
        return lax.while_loop(lambda g: g.max() > 1, lambda g: g / 2, grads)

    return fn, (SQUARE, np.stack([SQUARE] * 3))


def effects():
    def fn(x):
        jax.debug.print("{}", x.sum())
        doubled = jax.pure_callback(lambda v: v * 2, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return jnp.linalg.solve(doubled, x) + jnp.linalg.cholesky(x)

    return fn, (SQUARE,)


def sharded():
    mesh = Mesh(np.array(jax.devices()[::-1]), "rows")
    rows, whole = PartitionSpec("rows"), PartitionSpec()

    def fn(x, w):
        y = lax.with_sharding_constraint(jnp.tanh(x @ w), NamedSharding(mesh, rows))
        total = jax.shard_map(
            lambda part: lax.psum(part * 1.0, "rows"), mesh=mesh, in_specs=rows, out_specs=whole
        )
        return total(y) + y.sum()

    x = jax.device_put(np.ones((8 * mesh.size, 4), "float32"), NamedSharding(mesh, rows))
    return jax.jit(fn, out_shardings=NamedSharding(mesh, whole)), (x, SQUARE)
