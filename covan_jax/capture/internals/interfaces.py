"""How a function's arguments and results map to those of its lowering."""

from typing import Any

from .jaxprs import Jaxpr, opened
from .lowering import Lowered


def parameters(lowered: Lowered) -> tuple[list[Any], list[int]]:
    """The constants that are passed as parameters, and the positions of the arguments that are."""
    hoisted = list(getattr(lowered._lowering, "const_args", ()))
    kept = sorted(lowered._lowering.compile_args["kept_var_idx"])
    return hoisted, [position - len(hoisted) for position in kept if position >= len(hoisted)]


def leaf_names(jaxpr: Jaxpr) -> tuple[list[str], list[str]]:
    """Of the arguments and the results, such as `state['params']`; "" where JAX knows none."""
    jaxpr = opened(jaxpr)
    arguments = jaxpr.debug_info.safe_arg_names(len(jaxpr.invars))
    results = jaxpr.debug_info.safe_result_paths(len(jaxpr.outvars))
    return [name or "" for name in arguments], [name or "" for name in results]
