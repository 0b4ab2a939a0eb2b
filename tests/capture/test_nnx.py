"""Steps under `nnx.jit` work as they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import covan_jax as covan
from covan_jax.profiling.recording import profile_call
from tests.capture.helpers import assert_same, primitives

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag JAX

X = np.array([[-2.0, 1.1]], "float32")


class Counter(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(jnp.zeros((1, 2)))
        self.training = True


def count(model, x):
    model.total[...] += checkpoint_name(jnp.sin(x) if model.training else jnp.cos(x), "added")
    return model.total[...].sum()


BINDINGS = {
    "partial": lambda model: functools.partial(nnx.jit(count), model),
    "graph": lambda model: functools.partial(nnx.jit(count, graph=True), model),
    "tree": lambda model: functools.partial(nnx.jit(count, graph=False), model),
    "donated": lambda model: functools.partial(nnx.jit(count, donate_argnums=0), model),
    "cached": lambda model: nnx.cached_partial(
        nnx.jit(count, graph=True, graph_updates=True), model, graph=True, graph_updates=True
    ),
    "jit_partial": lambda model: nnx.jit_partial(count, model, graph=False),
}


@pytest.mark.parametrize("binding", BINDINGS)
def test_calls_and_taps_update_an_nnx_model_and_descriptions_do_not(binding):
    model, reference = Counter(), Counter()
    tracked, bare = covan.track(BINDINGS[binding](model)), BINDINGS[binding](reference)
    assert "sin" in primitives(tracked.provenance(X))
    assert_same([tracked(X), tracked(X)], [bare(X), bare(X)])
    outputs, taps = tracked.tap("added")(X)
    assert_same((outputs, taps["added"]), (bare(X), [jnp.sin(X)]))
    assert_same(model.total[...], reference.total[...])


def test_the_latest_call_follows_the_mode_of_an_nnx_model():
    model, tracked = Counter(), covan.track(nnx.jit(count))
    for model.training in (True, False, True):
        tracked(model, X)
        jax.clear_caches()
        assert ("sin" in primitives(tracked.provenance())) == model.training


def test_an_nnx_step_is_profiled_and_verified_without_a_change_to_its_model():
    model, step = Counter(), nnx.jit(count, donate_argnums=0)
    assert profile_call(step, (model, X), 2)[0].steps == {"jit_count": 2}
    assert covan.verify(step, model, X).verdict == "same"
    assert not model.total[...].any()


def test_a_plain_function_may_read_or_return_a_model_and_may_not_lose_its_updates():
    assert covan.track(lambda model: model.total[...].sum())(Counter()) == 0
    _, model = covan.track(lambda model: (count(model, X), model))(Counter())
    assert_same(model.total[...], jnp.sin(X))
    with pytest.raises(covan.CovanError, match=r"count updates an NNX model.* nnx\.jit"):
        covan.track(count)(model, X)
