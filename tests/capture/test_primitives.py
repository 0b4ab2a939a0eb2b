"""Primitives from other libraries, which keep jaxprs anywhere in their parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

import covan_jax as covan

X = np.ones(3, "float32")


class Solver(NamedTuple):
    solve: object
    steps: int


# By name: the parameter, how it holds the jaxpr, and whether that is a body of the equation.
HOLDERS = {
    "alone": ("body", lambda jaxpr: jaxpr, True),
    "branches": ("branches", lambda jaxpr: (jaxpr,), True),
    "named as a loop's": ("cond_jaxpr", lambda jaxpr: jaxpr, True),
    "named as a solve's": ("jaxprs", lambda jaxpr: (jaxpr,), True),
    "among other things": ("static", lambda jaxpr: (object(), jaxpr, 3), False),
    "nested": ("params", lambda jaxpr: (("static", (jaxpr,)),), False),
    "in a named tuple": ("jaxprs", lambda jaxpr: Solver(jaxpr, 2), False),
}


def primitive_that(runs):
    primitive = Primitive("foreign")
    primitive.def_abstract_eval(lambda x, **params: x)
    mlir.register_lowering(primitive, mlir.lower_fun(runs, multiple_results=False))
    return primitive


def held(params):
    (jaxpr,) = (leaf for leaf in jax.tree.leaves(params) if hasattr(leaf, "eqns"))
    return jaxpr_as_fun(jaxpr)


def makers(tables, opcode):
    (instruction,) = (it for it in tables.instructions if it.opcode == opcode)
    return [tables.equations[number].primitive for number in instruction.equations]


@pytest.mark.parametrize(("key", "hold", "is_body"), HOLDERS.values(), ids=HOLDERS)
def test_a_jaxpr_anywhere_in_the_parameters(key, hold, is_body):
    foreign = primitive_that(lambda x, **params: held(params)(x)[0])
    params = {key: hold(jax.make_jaxpr(jax.lax.sin)(X))}
    tables = covan.trace(lambda x: jnp.exp(foreign.bind(x, **params)), X).tables
    assert makers(tables, "sine") == ["sin" if is_body else "foreign"]
    assert makers(tables, "exponential") == ["exp"]


def test_a_body_that_takes_more_than_the_operands():
    foreign = primitive_that(lambda x, **params: held(params)(x, jnp.cos(x))[0])
    body = jax.make_jaxpr(lambda x, y: (jax.lax.atan2(x, y), x, y))(X, X)
    tables = covan.trace(lambda x: foreign.bind(x, body=body), X).tables
    assert makers(tables, "atan2") == ["atan2"]
    assert makers(tables, "cosine") == ["foreign"]
