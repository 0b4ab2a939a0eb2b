"""Jitted functions and their arguments."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src import core

from .lowering import Traced


def is_jitted(fn: object) -> bool:
    # A bound method, or a wrapper made with `functools.wraps`, shows its function's attributes.
    return hasattr(fn, "_jit_info") and hasattr(fn, "_cache_size") and not inspect.ismethod(fn)


def jitted(fn: Callable[..., Any]) -> Any:
    """`fn` if it is jitted, else `jax.jit(fn)`."""
    return fn if is_jitted(fn) else jax.jit(fn)


def without_arrays(traced: Traced, stand_ins: list[Any]) -> Traced:
    """Old releases keep the arguments in a trace. `stand_ins` take their places."""
    holder = next((name for name in ("_lower_callable", "_lfg") if hasattr(traced, name)), None)
    if holder is None:
        return traced
    traced, lower = copy.copy(traced), getattr(traced, holder)
    (arguments,) = lower.args
    arguments = [*arguments[: len(arguments) - len(stand_ins)], *stand_ins]  # after any constants
    setattr(traced, holder, functools.partial(lower.func, arguments, **lower.keywords))
    if holder == "_lower_callable":
        traced._args_flat = arguments
    return traced


def is_transforming() -> bool:
    """Whether this thread is inside `jit`, `grad`, `vmap` or the like."""
    return not core.trace_state_clean()


def is_jit_disabled() -> bool:
    return jax.config.jax_disable_jit


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def type_of(argument: Any) -> Any:
    return core.shaped_abstractify(argument)


def placement(argument: Any) -> Hashable | None:
    """Its sharding and layout, if they bind the compiler.

    JAX is free to move an uncommitted array, and naming its device changes the lowering.
    """
    if isinstance(argument, jax.core.Tracer):
        return None
    if isinstance(argument, jax.ShapeDtypeStruct):
        is_placed = argument.sharding is not None
    else:
        is_placed = getattr(argument, "committed", False)
    if not is_placed:
        return None
    laid_out = getattr(argument, "format" if jax.__version_info__ >= (0, 6, 2) else "layout", None)
    return laid_out or argument.sharding


def stand_in(argument: Any) -> Any:
    """What lowers as `argument` does, and holds no data."""
    if isinstance(argument, jax.ShapeDtypeStruct):
        return argument
    aval = type_of(argument)
    if not isinstance(aval, core.ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=placement(argument), weak_type=aval.weak_type
    )
