"""The verdict starts from the outputs that the user sees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covan_jax as covan
from covan_jax.capture import capture
from covan_jax.verification import capacity
from tests.taps.lines import line
from tests.verification import correct
from tests.verification.helpers import X, lines_of, magnitude, needs_hook

SIGMA = np.linspace(0.1, 2, 16, dtype="float32")


@pytest.fixture
def fusing():
    if not jax.jit(lambda a, b: a * a - b * b)(SIGMA, SIGMA).any():
        pytest.skip("this machine has no fused multiply-add")


def test_a_nan_on_one_side_is_a_mismatch_and_its_multiply_add_is_named(fusing):
    def f(sigma, raised):
        harmless = sigma * 3 + 1
        gap = raised * raised - sigma * sigma
        return jnp.sqrt(gap) * harmless

    result = covan.verify(f, SIGMA, SIGMA)
    assert (result.verdict, result.first_difference) == ("mismatch", "runtime")
    assert "fused multiply-add" in result.findings[0].message
    assert lines_of(result, "kernel") == [line(f, "gap = ")]
    assert lines_of(result, "non-finite") == [line(f, "jnp.sqrt")]


def test_a_multiply_add_that_moves_an_output_far_is_inconclusive(fusing):
    def f(a, b):
        product = a * b
        return jnp.floor(a * a - product)

    result = covan.verify(f, SIGMA, SIGMA)
    assert result.verdict == "inconclusive"
    assert "fused multiply-add" in result.findings[0].message


def test_a_variance_that_compiling_makes_negative(fusing):
    def f(x):
        variance = (x * x).mean(1) - x.mean(1) ** 2
        return jnp.sqrt(variance)

    result = covan.verify(f, np.repeat(SIGMA[:, None], 7, 1))
    assert result.verdict == "mismatch"
    assert line(f, "variance =") in lines_of(result, result.findings[0].kind)


def test_a_gradient_that_is_zero_but_for_rounding_is_the_same():
    def loss(weights, bias, x):
        return jnp.square(jax.nn.softmax(x @ (x @ weights + bias).T) @ x).sum()

    assert covan.verify(jax.grad(loss, (0, 1)), X / 4, X[0], X).verdict == "same"


def test_tokens_and_the_gradients_of_integers():
    def f(x, at):
        jax.debug.callback(lambda _: None, x, ordered=True)
        return x[at].sum()

    assert covan.verify(jax.grad(f, (0, 1), allow_int=True), X, np.arange(3)).verdict == "same"


def test_a_tolerance_that_proves_nothing_is_inconclusive_and_the_rewrite_is_named():
    def f(x):
        shifted = x + 12582912.0
        return shifted - 12582912.0

    x = np.array([0.3, 1.6, -2.4], "float32")
    if np.array_equal(jax.jit(f)(x), np.round(x)):
        pytest.skip("this XLA no longer adds the constants first")
    result = covan.verify(f, x)
    assert (result.verdict, result.findings[0].pass_name) == ("inconclusive", "algsimp")
    assert lines_of(result, "pass") == [line(f, "x + 125"), line(f, "shifted - 125")]
    assert covan.verify(f, np.round(x)).verdict == "same"  # the tolerance is not needed


TENTHS, IDS = np.full(5000, 0.1, "float32"), np.arange(5000) % 2
ROUNDING_ONLY = {
    "a long scatter": (lambda x, i: jax.ops.segment_sum(x, i, 2), TENTHS, IDS),
    "a scatter that stalls": (
        lambda x, i: jax.ops.segment_sum(x, i, 2),
        TENTHS[:900].astype(jnp.bfloat16),
        IDS[:900],
    ),
    "a long product": (lambda x: jnp.tile(x, (3, 20)) @ jnp.tile(x, 20), TENTHS),
    "a long loop": (lambda x: jax.lax.fori_loop(0, 300, lambda _, y: y / 1.001, x), X),
    "an unstable sort": (lambda x: jnp.argsort(x, stable=False), np.arange(64.0) % 3),
    "subnormal numbers": (lambda x: (1 / x, x > 0, jnp.argsort(x)), X * np.float32(1e-38)),
}


@pytest.mark.parametrize("name", ROUNDING_ONLY)
def test_what_a_machine_is_free_to_do_is_the_same(name):
    assert covan.verify(*ROUNDING_ONLY[name]).verdict == "same"


@needs_hook
def test_it_goes_on_from_the_real_result_of_a_library_call(unsafe_algebra):
    def f(a):
        return magnitude(jnp.linalg.eigvalsh(a))

    result = covan.verify(f, np.diag([3, -2e30]).astype("float32"))
    assert (result.verdict, result.findings[0].pass_name) == ("mismatch", "algsimp")


@needs_hook
def test_a_wrong_operand_of_a_library_call_is_found(unsafe_algebra):
    def f(x):
        return jax.pure_callback(np.isinf, jax.ShapeDtypeStruct((2,), bool), magnitude(x))

    result = covan.verify(f, np.array([3, -2e30], "float32"))
    assert (result.verdict, result.findings[0].pass_name) == ("mismatch", "algsimp")


@needs_hook
def test_each_call_in_a_loop_has_its_own_result():
    rng = np.random.default_rng(0)

    def f(a):
        def step(a, _):
            noise = jax.experimental.io_callback(lambda: rng.random((6, 6), "float32"), X)
            return jnp.linalg.eigh(a @ a.T + noise)[1] / 3, None

        return jax.lax.scan(step, a, length=6)[0]

    result = covan.verify(f, X)
    assert (result.verdict, result.findings) == ("same", [])
    assert result.tallies["outputs of the executable"].agreed == 1
    assert not result.tallies["stages"].unevaluated


def test_an_output_that_cannot_be_evaluated_is_inconclusive(tmp_path):
    capture(lambda a: (a * 2, jnp.linalg.eigvalsh(a)), (X,), {}, tmp_path)
    result = covan.verify(tmp_path)
    assert result.verdict == result.to_dict()["verdict"] == "inconclusive"
    assert "Output 1 could not be compared: the meaning of the custom call" in str(result)


def test_too_large_or_too_long_a_program_is_refused(monkeypatch):
    with pytest.raises(covan.CovanError, match="shorter run of its loops"):
        covan.verify(lambda x: jax.lax.fori_loop(0, 10**9, lambda _, y: jnp.sin(y), x), X)
    monkeypatch.setattr(capacity, "_memory", lambda: 1 << 20)
    with pytest.raises(covan.CovanError, match=r"needs at least .* and there is 1\.0 MiB"):
        covan.verify(jnp.sin, np.ones(1 << 16, "float32"))


NUMBERS = [2, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in (3, 6, 7, 14, 19, 29, 39, 49))]


@pytest.mark.parametrize("number", NUMBERS)
def test_a_correct_program_is_the_same(number):
    fn, args = correct.strained_program(number)
    assert covan.verify(fn, *args).verdict == "same"
