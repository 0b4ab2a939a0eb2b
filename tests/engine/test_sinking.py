"""A transpose that XLA moves past elementwise work is still done, and is still its line's."""

import jax.numpy as jnp
import numpy as np
import pytest

import covan_jax as covan


@pytest.mark.parametrize("shape", [(64, 32), (32, 32)])
@pytest.mark.parametrize(
    ("fn", "fates"),
    [
        (lambda x, y: x.T + 1, ["computed"]),
        (lambda x, y: jnp.sin(x.T * 2), ["computed"]),
        (lambda x, y: x.T + y.T, ["computed", "rewritten"]),
        (lambda x, y: (x.T + 1).T, ["no-op", "no-op"]),
    ],
)
def test_the_fate_of_a_moved_transpose(fn, fates, shape):
    x = np.ones(shape, "float32")
    tables = covan.trace(fn, x, x).tables
    own = {k: e.fate for k, e in enumerate(tables.equations) if e.primitive == "transpose"}
    assert list(own.values()) == fates
    left = [set(it.equations) for it in tables.instructions if it.opcode == "transpose"]
    assert left == ([] if "no-op" in fates else [set(own)])
