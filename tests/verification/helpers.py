import jax.numpy as jnp
import numpy as np
import pytest

from covan_jax.taps import executables

X = np.random.default_rng(0).normal(size=(6, 6)).astype("float32")
needs_hook = pytest.mark.skipif(not executables.has_hook(), reason="needs jax 0.10.2")


def lines_of(result, kind):
    rows = [row for row in result.to_dict()["findings"] if row["kind"] == kind]
    return [f"{row['file'].rpartition('/')[2]}:{row['line']}" for row in rows]


def magnitude(x):
    power = x * x
    return jnp.sqrt(power)
