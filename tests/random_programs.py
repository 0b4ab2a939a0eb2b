"""A seeded generator of JAX programs, leaning towards what XLA likes to rewrite."""

import random
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SHAPES = [(6, 6), (6, 6), (4, 6), (6, 40), (6,), (2, 3, 6), (6, 4, 6)]
CONSTANTS = [0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 7.0, 0.1, 1e-3]


def _fit(x, shape):
    """Any tensor in any shape, by the plainest steps that get it there."""
    if x.shape == shape:
        return x
    if x.ndim <= len(shape) and x.shape == shape[len(shape) - x.ndim :]:
        return jnp.broadcast_to(x, shape)
    size, flat = int(np.prod(shape)), x.reshape(-1)
    return jnp.tile(flat, -(-size // flat.size))[:size].reshape(shape)


def _unary(rng, x, y):
    return rng.choice([
        jnp.sin, jnp.tanh, jnp.abs, jnp.negative, jnp.square, jax.nn.relu, jax.nn.sigmoid,
        lambda x: jnp.exp(jnp.tanh(x)), lambda x: jnp.log(jnp.exp(jnp.sin(x))),
        lambda x: jnp.sqrt(x * x), lambda x: 1 / jnp.sqrt(x * x + 1), lambda x: jnp.cos(x) ** 3,
        lambda x: jnp.clip(x, -0.5, 0.7), lambda x: x.astype("bfloat16").astype("float32"),
    ])(x)  # fmt: skip


def _with_constant(rng, x, y):
    c, d = rng.choice(CONSTANTS), rng.choice(CONSTANTS[1:])
    return rng.choice([
        lambda: x + c, lambda: x * d, lambda: x / d, lambda: c - x, lambda: (x + c) + d,
        lambda: (x * d) * 3, lambda: jnp.maximum(x, c), lambda: x * c + y.mean(),
        lambda: x + _fit(jnp.cos(jnp.arange(6.0) * d), x.shape),
    ])()  # fmt: skip


def _binary(rng, x, y):
    return rng.choice([
        jnp.add, jnp.subtract, jnp.subtract, jnp.multiply, jnp.maximum,
        lambda x, y: x / (2 + y * y), lambda x, y: jnp.where(x > y, jnp.sin(x), y),
        lambda x, y: jnp.exp(jnp.sin(x)) * jnp.exp(jnp.cos(y)), lambda x, y: x / (2 + y * y) / 3,
    ])(x, _fit(y, x.shape))  # fmt: skip


def _layout(rng, x, y):
    x = jnp.atleast_1d(x)
    axis = rng.randrange(x.ndim)
    widths = [(rng.randrange(2), 2) if d == axis else (0, 0) for d in range(x.ndim)]
    return rng.choice([
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.reshape(-1),
        lambda: jnp.flip(x, axis),
        lambda: jnp.roll(x, 1, axis),
        lambda: jnp.pad(x, widths),
        lambda: lax.slice_in_dim(x, x.shape[axis] // 3, None, axis=axis),
        lambda: jnp.concatenate([x, _fit(y, x.shape)], axis),
        lambda: jnp.stack([x, x], axis) if x.ndim < 3 else x,
        lambda: jnp.take(x, jnp.array([0, x.shape[axis] - 1, 0]), axis),
        lambda: x.at[0].add(_fit(y, x.shape[1:])),
    ])()  # fmt: skip


def _reduction(rng, x, y):
    x = jnp.atleast_1d(x)
    axis, keepdims = rng.randrange(x.ndim), rng.random() < 0.3
    return rng.choice([
        lambda: x.mean(axis, keepdims=keepdims), lambda: x.max(axis, keepdims=keepdims),
        lambda: x - x.mean(axis, keepdims=True), lambda: jax.nn.softmax(x, axis),
        lambda: x.sum(axis).sum() / x.size, lambda: jnp.cumsum(x, axis) / x.shape[axis],
    ])()  # fmt: skip


def _dot(rng, x, y):
    x = jnp.atleast_1d(x)
    n = x.shape[-1]
    return rng.choice([
        lambda: x @ _fit(y, (n, 6)), lambda: x @ _fit(y, (6, n)).T, lambda: x @ _fit(y, (n,)),
        lambda: (x * 2) @ _fit(y, (n, 4)),
        lambda: jnp.einsum("...i,...i->...", x, _fit(y, x.shape)),
    ])() / n  # fmt: skip


def _control(rng, x, y):
    first, second, length = rng.random(), rng.random(), rng.choice([1, 2, 3])

    def body(seed):
        return lambda h: _fit(_grow(random.Random(seed), [h, y], 2, _FLAT)[-1], x.shape)

    return rng.choice([
        lambda: lax.fori_loop(0, length, lambda i, h: jnp.tanh(body(first)(h) + i), x),
        lambda: lax.scan(lambda h, _: (jnp.sin(body(first)(h)), h), x, length=length)[1].mean(0),
        lambda: lax.cond(y.sum() > 0, body(first), body(second), x),
        lambda: jax.grad(lambda x: jnp.sin(jax.checkpoint(body(first))(x)).sum())(x),
        lambda: jax.jit(body(first))(x),
    ])()  # fmt: skip


_FLAT = [_unary, _with_constant, _binary, _binary, _layout, _reduction, _dot]


def _grow(rng, values, steps, kinds):
    for _ in range(steps):
        x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
        made = rng.choice(kinds)(rng, x, rng.choice(values))
        values.append(made if made.size < 3000 else made.reshape(-1)[:240])
    return values


def random_program(seed, steps=14):
    shapes = random.Random(seed).choices(SHAPES, k=3)

    def program(*arguments):
        values = _grow(random.Random(seed), list(arguments), steps, [*_FLAT, _control])
        return values[len(arguments) :: 4], values[-1]

    rng = np.random.default_rng(seed)
    return program, tuple(rng.normal(size=shape).astype("float32") for shape in shapes)


MESHES = [(8,), (2, 4), (4, 2), (2, 2, 2), (4, 1, 2)]
SHARDED_SHAPES = [(8, 8), (16, 6), (8, 12), (24,), (4, 8, 6), (12, 16)]


def _spec(rng, mesh, shape, even):
    """Most axes of the mesh split some dimension; with `even`, only one that they divide."""
    dims = [[] for _ in shape]
    for name in rng.sample(mesh.axis_names, len(mesh.axis_names)):
        if shape and rng.random() < 0.8:
            axis = rng.randrange(len(shape))
            if not even or shape[axis] % prod(mesh.shape[n] for n in [*dims[axis], name]) == 0:
                dims[axis].append(name)
    return P(*(tuple(names) or None for names in dims))


def _index(rng, y, size, shape=()):
    """Indices that are known only at run time, some out of range, and that no rounding moves."""
    chosen = np.array([rng.randrange(-2, size + 3) for _ in range(prod(shape))]).reshape(shape)
    return jnp.where(jnp.isnan(y.reshape(-1)[0]), 0, chosen)


def _indexing(rng, x, y):
    x = jnp.atleast_1d(x)
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    length = rng.choice([1, rng.randint(1, size)])
    start, rows = _index(rng, y, size), (*[slice(None)] * axis, _index(rng, y, size, (5,)))
    update = _fit(y, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
    return rng.choice([
        lambda: lax.dynamic_slice_in_dim(x, start, length, axis),
        lambda: lax.dynamic_update_slice_in_dim(x, update, start, axis),
        lambda: lax.dynamic_update_slice_in_dim(x, update, rng.randrange(size + 2), axis),
        lambda: x.at[rows].get(mode=rng.choice(["clip", "fill"]), fill_value=2),
        lambda: x.at[rows].add(_fit(y, x[rows].shape), mode=rng.choice(["clip", "drop"])),
        lambda: x.at[rows].max(_fit(y, x[rows].shape)),
        lambda: jnp.take_along_axis(x, _index(rng, y, size, update.shape), axis, mode="clip"),
        lambda: jnp.sort(x, axis),
        lambda: lax.top_k(x, min(2, x.shape[-1]))[0],
    ])()  # fmt: skip


def _neighbours(rng, x, y):
    x = jnp.atleast_1d(x)
    axis = rng.randrange(x.ndim)
    size, width, stride = x.shape[axis], rng.randint(1, 4), rng.randint(1, 3)
    # XLA's partitioner aborts on negative low padding with dilation, which a gradient can make.
    start, pads = rng.randrange(size), (min(rng.randrange(4), width - 1), width - 1)
    least = -1 if size > 1 and stride == 1 else 0

    def along(value, others):
        return [value if d == axis else others for d in range(x.ndim)]

    window = along(width, 1), along(stride, 1), along(pads, (0, 0))

    def convolve(x):
        kernel, dilation = _fit(y, (1, 1, *window[0])), along(rng.randint(1, 2), 1)
        return lax.conv_general_dilated(x[None, None], kernel, *window[1:], dilation)[0, 0]

    return rng.choice([
        lambda: lax.slice_in_dim(x, start, rng.randint(start + 1, size), stride, axis),
        lambda: lax.pad(x, 1.5, along((rng.randint(least, 5), width, stride - 1), (0, 0, 0))),
        lambda: jnp.roll(x, start, axis),
        lambda: lax.reduce_window(x, 0.0, lax.add, *window),
        lambda: lax.reduce_window(x, -9.0, lax.max, *window),
        lambda: convolve(x),
        lambda: jax.grad(lambda x: jnp.sin(convolve(x)).sum())(x),
        lambda: lax.cummax(x, axis, reverse=rng.random() < 0.5),
    ])()  # fmt: skip


def _manual(mesh, rng, x, y):
    names = tuple(rng.sample(mesh.axis_names, rng.randint(1, len(mesh.axis_names))))
    count, name = prod(mesh.shape[n] for n in names), names[0]
    pairs = list(enumerate(rng.sample(range(mesh.shape[name]), mesh.shape[name])))
    shift = partial(lax.ppermute, axis_name=name, perm=pairs[rng.randrange(2) :])
    body = rng.choice([
        lambda x: lax.psum(x, names) / count - lax.pmax(x, name),
        lambda x: lax.all_gather(x, names, axis=1, tiled=True)[:, ::3],
        lambda x: lax.psum_scatter(x, names, scatter_dimension=1, tiled=True),
        lambda x: lax.all_to_all(x, names, 1, 0, tiled=True),
        lambda x: shift(x) + lax.axis_index(names),
        lambda x: lax.fori_loop(0, 3, lambda _, h: jnp.sin(shift(h)) + x, x),
        lambda x: lax.cond(lax.axis_index(name) == 0, jnp.sin, jnp.cos, x),
    ])  # fmt: skip
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P(names), out_specs=P(names), check_vma=False)
    return mapped(_fit(x, (2 * count, 8)))


def sharded_program(seed, steps=6, manual=True):
    """A program on 8 devices. Without `manual` it has no `shard_map`."""
    rng = random.Random(seed)
    sizes = rng.choice(MESHES)
    mesh = Mesh(np.array(jax.devices()[:8]).reshape(sizes), tuple("abc"[: len(sizes)]))
    shapes = rng.choices(SHARDED_SHAPES, k=2)
    kinds = [_binary, _layout, _reduction, _dot, _control, *[_indexing, _neighbours] * 2]
    if manual:
        kinds += [partial(_manual, mesh)] * 2

    def constrained(rng, x, y):
        x = rng.choice(kinds)(rng, x, y)
        sharding = NamedSharding(mesh, _spec(rng, mesh, x.shape, even=False))
        return lax.with_sharding_constraint(x, sharding) if rng.random() < 0.6 else x

    def program(*arguments):
        values = _grow(random.Random(seed), list(arguments), steps, [constrained])
        return values[len(arguments) :: 2], values[-1]

    arrays = [np.random.default_rng([seed, k]).normal(size=shape) for k, shape in enumerate(shapes)]
    shardings = [NamedSharding(mesh, _spec(rng, mesh, shape, even=True)) for shape in shapes]
    return program, tuple(jax.device_put([x.astype("float32") for x in arrays], shardings))
