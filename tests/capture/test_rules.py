"""The equations of a custom rule are on the rule's lines, wherever its function is called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import covan_jax as covan

X = np.ones((4, 2), "float32")


def with_vjp():
    act = jax.custom_vjp(lambda x: lax.sin(x))
    act.defvjp(
        lambda x: (act(x), lax.cosh(x)),
        lambda saved, g: (g * jnp.tanh(saved),),
    )
    return act, jax.grad


def with_jvp():
    act = jax.custom_jvp(lambda x: lax.sin(x))
    act.defjvps(lambda t, _, x: t * jnp.tanh(lax.cosh(x)))
    return act, jax.grad


def with_vmap():
    act = jax.custom_batching.custom_vmap(lambda x: lax.sin(x))
    act.def_vmap(lambda size, batched, x: (jnp.tanh(lax.cosh(x)), True))
    return act, jax.vmap


AROUND = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda carry, _: (f(carry), None), x, None, 3)[0],
}


def stack(record, primitive):
    """The text of its lines, innermost first."""
    tables = record.tables
    frame = next(it.frame for it in tables.equations if it.primitive == primitive)
    with open(__file__, encoding="utf-8") as file:
        lines = file.readlines()
    while frame is not None:
        yield lines[tables.frames[frame].line - 1].strip()
        frame = tables.frames[frame].caller


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("make", [with_vjp, with_jvp, with_vmap])
def test_a_rule_has_its_own_lines(make, around):
    act, transform = make()
    act = AROUND[around](act)

    def loss(x):
        return act(x).sum()

    record = covan.trace(transform(loss), X)
    for primitive in "cosh", "tanh":
        innermost, *callers = stack(record, primitive)
        assert f".{primitive}(" in innermost
        if jax.__version_info__ >= (0, 10):
            assert callers.count("return act(x).sum()") == 1


def test_a_tracked_call_notes_them_and_leaves_the_derivative_of_a_line_on_that_line():
    act, _ = with_vjp()

    def loss(x):
        y = jax.nn.relu(lax.sinh(x))
        return act(y).sum()

    step = covan.track(jax.grad(loss))
    step(X)
    assert "jnp.tanh(saved)" in next(stack(step.provenance(), "tanh"))
    assert next(stack(step.provenance(), "select_n")) == "y = jax.nn.relu(lax.sinh(x))"
