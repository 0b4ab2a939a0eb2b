"""Jit a plain function for `track`, which must not change what it computes."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from covan_jax.capture.wrappers import is_jitted
from covan_jax.errors import CovanError


def jitted(fn: Callable[..., Any]) -> Any:
    """`fn` if it is jitted, by JAX or through a wrapper, else a `jax.jit` that loses no update."""
    if is_jitted(fn):
        return fn
    if "flax.nnx" not in sys.modules:
        return jax.jit(fn)
    made: Any = jax.jit(_refusing_lost_updates(fn, sys.modules["flax.nnx"].Variable))
    made.__wrapped__ = fn
    return made


def _refusing_lost_updates(fn: Callable[..., Any], variable: type) -> Callable[..., Any]:
    """`jax.jit` gives a function copies of NNX's variables, and drops what it does not return."""
    if type(fn) is functools.partial:
        return functools.partial(_refusing_lost_updates(fn.func, variable), *fn.args, **fn.keywords)
    if not inspect.isroutine(fn):  # JAX would name the check in its place
        return fn

    @functools.wraps(fn)
    def checked(*args: Any, **kwargs: Any) -> Any:
        nodes = jax.tree.leaves((args, kwargs), is_leaf=lambda node: isinstance(node, variable))
        before = jax.tree.leaves(nodes)
        result = fn(*args, **kwargs)
        kept = set(map(id, [*before, *jax.tree.leaves(result)]))
        if not kept.issuperset(map(id, jax.tree.leaves(nodes))):
            raise CovanError(
                f"{fn.__name__} updates an NNX model, which jax.jit would lose: "
                "put it under nnx.jit"
            )
        return result

    return checked
