"""Where does my NaN come from?"""

import jax
import jax.numpy as jnp
import numpy as np

import covan_jax as covan
from tests.taps.lines import line
from tests.verification.helpers import X, lines_of


def heading(result):
    return " ".join(str(result).partition("\n\n")[0].split())


def test_a_nan_is_followed_past_a_harmless_one_to_the_derivative_that_made_it():
    def energy(points, present):
        share = jax.nn.softmax(points[:, 0] + jnp.log(present))
        squares = ((points[:, None] - points[None]) ** 2).sum(-1)
        distance = jnp.sqrt(squares)
        return share @ points[:, 1] + jnp.where(jnp.eye(6, dtype=bool), 0, distance).sum()

    result = covan.verify(jax.grad(energy), X, np.array([1, 1, 1, 1, 1, 0], "float32"))
    assert result.verdict == "same"
    assert lines_of(result, "non-finite") == [line(energy, "jnp.sqrt")]
    assert heading(result).startswith("same, but the output has NaNs, from the derivative of")
    assert heading(result).endswith("multiply(0, inf), after divide(0.5, 0)")


def test_elements_of_one_tensor_keep_their_own_causes():
    def f(x):
        roots = jnp.sqrt(x)
        logs = jnp.log(x + 1)
        both = jnp.concatenate([roots, logs])
        return jax.lax.scan(lambda total, y: (total + y, None), 0.0, both[2:])[0]

    result = covan.verify(f, np.array([2, -3], "float32"))
    assert lines_of(result, "non-finite") == [line(f, "jnp.log")]
    assert heading(result).endswith("log(-2)") and "derivative" not in heading(result)


def test_the_infinity_behind_a_nan_is_named_after_it():
    def f(x):
        grown = jnp.exp(x)
        return grown / grown.sum()

    result = covan.verify(f, np.array([1, 100], "float32"))
    assert lines_of(result, "non-finite") == [line(f, "grown.sum"), line(f, "jnp.exp")]
    assert "divide(inf, inf), after exponential(100) in " in heading(result)


def test_a_nan_that_is_filled_in_or_passed_in():
    def f(x, at):
        return jnp.take(x, at) * 2

    assert lines_of(covan.verify(f, X[0], np.array([1, 9])), "non-finite") == [line(f, "jnp.take")]
    given = covan.verify(f, np.array([0, np.nan], "float32"), np.array([1]))
    assert heading(given).endswith("from a NaN in an argument")


def test_a_masked_nan_and_a_meant_infinity_are_no_finding():
    result = covan.verify(lambda x: (jnp.nansum(jnp.log(x)), jnp.where(x > 0, x, -jnp.inf)), X)
    assert (result.verdict, result.findings) == ("same", [])
