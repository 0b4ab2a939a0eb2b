"""Steps under `eqx.filter_jit` work as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import covan_jax as covan
from covan_jax.profiling.recording import profile_call
from tests.capture.helpers import assert_same, primitives

eqx = pytest.importorskip("equinox")

X = np.array([[-2.0, 1.1]], "float32")


def test_what_is_no_array_stays_static_under_filter_jit():
    power = eqx.filter_jit(lambda x, n, label="": (x**n, label))
    tracked = covan.track(power)
    for n, primitive in [(70, "integer_pow"), (np.array(2.0), "pow")] * 2:
        assert_same(tracked(X, n, label="a"), power(X, n, label="a"))
        assert primitive in primitives(tracked.provenance())
    assert tracked.__wrapped__ is power.__wrapped__


def test_a_shape_stands_for_an_array_under_filter_jit():
    power = eqx.filter_jit(lambda x, n: x**n)
    shape = jax.ShapeDtypeStruct((7,), "float32")
    for record in covan.trace(power, shape, 3), covan.track(power).provenance(shape, 3):
        (equation,) = record.tables.equations
        assert (equation.primitive, equation.results) == ("integer_pow", ("f32[7]",))


class Scaled(eqx.Module):
    scale: jax.Array
    activation: object

    @eqx.filter_jit
    def apply(self, x):
        return checkpoint_name(self.activation(x), "hidden") * self.scale


def test_a_method_of_an_equinox_module_is_tapped_profiled_and_verified():
    model = Scaled(jnp.array(3.0), lambda x: jnp.tanh(x))
    outputs, taps = covan.track(model.apply).tap("hidden")(X)
    assert_same((outputs, taps["hidden"]), (model.apply(X), [jnp.tanh(X)]))
    assert profile_call(Scaled.apply, (model, X), 2)[0].steps == {"jit_apply": 2}
    assert covan.verify(covan.track(Scaled.apply), model, X).verdict == "same"


def test_filter_jit_donates_what_it_would():
    tracked = covan.track(eqx.filter_jit(lambda x, y: x + y, donate="all-except-first"))
    x, y = jnp.ones(3), jnp.ones(3)
    tracked(x, y)
    assert (x.is_deleted(), y.is_deleted()) == (False, True)
    assert primitives(tracked.provenance()) == ["add"]
