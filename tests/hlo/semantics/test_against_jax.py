"""Each program runs before and after optimisation, and each instruction is also sampled."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.hlo.semantics.oracle import agrees_with_jax, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SPECIAL = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 7.3, np.inf, -np.inf, np.nan], "f4")


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def test_unary_floats():
    names = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf exp expm1 floor is_finite
        log log1p logistic neg round rsqrt sign sin sinh sqrt tan tanh""".split()
    agrees_with_jax(lambda x: [jnp.rint(x), *(getattr(lax, n)(x) for n in names)], SPECIAL)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="needs an XLA with these opcodes")
def test_the_opcodes_of_newer_releases():
    agrees_with_jax(lambda x: [jnp.exp2(x), jnp.log2(x)], SPECIAL)
    agrees_with_jax(lax.fma, *normal(3, 9))


def test_binary_floats():
    operations = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.pow, lax.atan2, lax.max, lax.min]
    operations += [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
    agrees_with_jax(lambda x, y: [f(x, y) for f in operations], *pairs(SPECIAL))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers(dtype):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max, limits.min]
    values += [-1, -7] if limits.min else [limits.max - 6]
    operations = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.lt, lax.bitwise_xor]
    operations += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.clz, lax.population_count, lax.bitwise_not, lax.neg, lax.sign]
    with jax.enable_x64():
        agrees_with_jax(
            lambda x, y: [f(x, y) for f in operations] + [f(x) for f in unary],
            *pairs(np.array(values, dtype)),
        )


def test_converts():
    types = "bool int4 uint4 int8 uint8 int32 uint32 int64 uint64 float8_e4m3fn float8_e5m2"
    x = np.concatenate([SPECIAL, np.array([300, -300, 3e9, -3e9, 1e19, 1e30], "f4")])
    with jax.enable_x64():
        agrees_with_jax(lambda x: [x.astype(getattr(jnp, t)) for t in types.split()], x)


def test_reduce_precision():
    x = np.concatenate([SPECIAL, normal(200) * 10 ** np.linspace(-8, 8, 200, dtype="f4")])
    formats = [(5, 10), (8, 7), (4, 3), (2, 1), (8, 23)]
    agrees_with_jax(lambda x: [lax.reduce_precision(x, *f) for f in formats], x, tolerance=0)


def convolve(lhs, rhs, strides, padding, labels=("NHWC", "HWIO", "NHWC"), **options):
    def function(x, w):
        def forward(x, w):
            return lax.conv_general_dilated(
                x, w, strides, padding, dimension_numbers=labels, **options
            )

        y, back = jax.vjp(forward, x, w)
        return y, back(jnp.sin(y))

    return function, normal(*lhs), normal(*rhs, seed=1)


def pooled(x):
    pool = lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), "SAME")  # noqa: E731
    return pool(x), jax.grad(lambda x: (pool(x) ** 2).sum())(x)


def solves(a, b):
    flags = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
    choices = itertools.product([False, True], repeat=len(flags))
    return [lax.linalg.triangular_solve(a, b, **dict(zip(flags, each))) for each in choices]


INDICES = np.array([[3, -9], [0, 4], [3, 40]], np.int32)
TIES = np.round(normal(3, 37) * 2)

PROGRAMS = {
    "complex": (
        lambda z, x: (jnp.exp(z) / z, abs(z), z.real, z.imag, lax.complex(x, x), jnp.sign(z)),
        normal(5, dtype="c8"),
        normal(5),
    ),
    "clamp and select": (
        lambda x, p: (lax.clamp(-0.5, x, 0.7), lax.select(p, x, -x)),
        normal(4, 3),
        np.array(False),
    ),
    "layout": (
        lambda x: (x.transpose(2, 0, 1).reshape(10, 6) + 1, x[::-1, 1::2, 1:4], x[:, None] * x),
        normal(3, 4, 5),
    ),
    "pad": (
        lambda x: [lax.pad(x, 7.0, p) for p in ([(1, 2, 1), (-1, 0, 2)], [(-3, 1, 0), (2, -3, 1)])],
        normal(3, 4),
    ),
    "concatenate": (
        lambda x, y: jnp.concatenate([x, y, x[:, :1]], 1) * jnp.arange(5.0),
        normal(2, 3, 5),
        normal(2, 4, 5),
    ),
    "dynamic slices": (
        lambda x, i: [
            (lax.dynamic_slice(x, (a, b), (2, 3)), lax.dynamic_update_slice(x, x[:2, :3], (a, b)))
            for a, b in i
        ],
        normal(6, 8),
        INDICES,
    ),
    "bitcast-convert": (
        lambda x: [lax.bitcast_convert_type(x, t) for t in (jnp.int32, jnp.uint8, jnp.uint16)],
        normal(3, 2),
    ),
    "random": (lambda seed: jax.random.uniform(jax.random.key(seed), (3, 5)), np.int32(3)),
    "dots": (
        lambda x, y: (
            jnp.einsum("abcd,dbec->bae", x, y),
            jnp.einsum("abcd,dbec->cdbea", x, y),
            jnp.outer(x[0, 0, 0], y[0, 0, 0]),
        ),
        normal(2, 3, 4, 5),
        normal(5, 3, 6, 4),
    ),
    "integer dot": (
        lambda x: (x @ x.T, jnp.dot(x, x.T, preferred_element_type=jnp.int32)),
        (normal(3, 9) * 40).astype("i1"),
    ),
    "convolution": convolve((2, 7, 6, 3), (3, 2, 3, 4), (2, 1), "SAME"),
    "dilated convolution": convolve(
        (2, 3, 7, 6),
        (4, 3, 2, 3),
        (1, 2),
        [(2, -1), (0, 3)],
        ("NCHW", "OIHW", "NHWC"),
        lhs_dilation=(2, 3),
        rhs_dilation=(3, 1),
    ),
    "feature groups": convolve((2, 5, 5, 6), (2, 2, 2, 9), (1, 1), "SAME", feature_group_count=3),
    "batch groups": convolve((6, 5, 5, 2), (2, 2, 2, 9), (1, 1), "VALID", batch_group_count=3),
    "reductions": (
        lambda x: (
            x.sum((0, 2)),
            x.max(1),
            x.prod(2),
            (x > 0).any(0),
            (x > -2).all(),
            x[:0].sum(0),
        ),
        normal(3, 40, 5),
    ),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0)), TIES),
    "own combiner": (
        lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (1,)),
        normal(3, 7) / 3,
    ),
    "cumulative": (lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True)), normal(4, 37)),
    "dilated window": (
        lambda x: lax.reduce_window(
            x, 0.0, lax.add, (2, 3), (2, 1), [(1, 2), (0, 1)], (2, 1), (1, 2)
        ),
        normal(5, 8),
    ),
    "pooling": (pooled, np.round(normal(7, 6) * 2)),
    "gather": (
        lambda x, i: (
            x.at[i].get(mode="clip"),
            x.at[i[:, 0], :, i[:, 1]].get(mode="fill"),
            jax.vmap(lambda x, i: lax.dynamic_slice(x, i, (2, 3)), (1, 0), 1)(x, i),
        ),
        normal(5, 3, 6),
        INDICES,
    ),
    "scatter": (
        lambda x, i: (
            x.at[i[:, 0]].add(x[:3]),
            x.at[i[:, 1], :, i[:, 0]].set(x[:3, :, 0]),
            x.at[i].mul(2.0),
            x.at[i[:, 0]].apply(jnp.sin),
            jax.vmap(lambda x, i: x.at[i].max(x[:2]), (1, 0))(x, i),
        ),
        normal(5, 3, 6),
        INDICES,
    ),
    "sort": (
        lambda x: (x.sort(0), x.argsort(), x.argsort(descending=True), jnp.lexsort(x)),
        TIES,
    ),
    "sort of special values": (lambda x: (jnp.argsort(x), lax.top_k(x, 9)), SPECIAL),
    "top-k": (lambda x: lax.top_k(x, 5), TIES),
    "fft": (
        lambda x: (jnp.fft.fft2(x), jnp.fft.ifft(x), jnp.fft.irfft2(jnp.fft.rfft2(x), (4, 5))),
        normal(2, 4, 5),
    ),
    "triangular solves": (
        solves,
        normal(2, 3, 3, dtype="c8") + 4 * np.eye(3, dtype="c8"),
        normal(2, 3, 3, seed=1, dtype="c8"),
    ),
    "factorisations": (
        lambda a: (jnp.linalg.cholesky(a @ a.mT + jnp.eye(4)), lax.linalg.lu(a[:, :3])),
        normal(2, 4, 4),
    ),
    "control flow": (
        lambda x, i: (
            lax.scan(lambda c, r: (c * 0.5 + r, c.sum()), x[0], x, reverse=True),
            lax.while_loop(lambda v: v.sum() < 99, lambda v: v * 2, abs(x)),
            [lax.cond(p, jnp.sin, jnp.cos, x) for p in (i > 0, i < 0)],
            lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], lax.optimization_barrier(x)),
        ),
        normal(4, 3),
        np.int32(1),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    agrees_with_jax(*PROGRAMS[name])


def test_a_wrong_value_is_noticed():
    with pytest.raises(AssertionError):  # Floats are held unrounded, so this differs from JAX.
        agrees_with_jax(lambda x: x.astype(jnp.bfloat16), normal(9))
