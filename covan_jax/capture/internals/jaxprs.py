"""Reading and copying jaxprs and their equations."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from jax._src import core, source_info_util
from jax._src.interpreters import partial_eval
from jax._src.lib import xla_client
from jax.extend.core import ClosedJaxpr
from jax.extend.core import Jaxpr as Open

from .rules import without_interpreters

Jaxpr = Any  # open or closed; newer releases have one class for both

TRACING_FUNCTIONS = ("trace_to_jaxpr", "trace_to_subjaxpr")
"""How the names of JAX's functions start, that call a Python function to make its jaxpr."""


def is_jaxpr(value: object) -> bool:
    return isinstance(value, Open | ClosedJaxpr)


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Open) else jaxpr.jaxpr


def is_literal(atom: object) -> bool:
    return isinstance(atom, core.Literal)


def type_name(variable: Any) -> str:
    """Such as `f32[3,4]`."""
    aval = variable.aval
    if not isinstance(aval, core.ShapedArray):
        return str(aval)
    return _array_type_name(aval.shape, aval.dtype)


@functools.lru_cache(4096)
def _array_type_name(shape: tuple[int, ...], dtype: Any) -> str:
    return str(core.ShapedArray(shape, dtype).str_short(short_dtypes=True))


def with_equations(jaxpr: Jaxpr, equations: list[Any]) -> Jaxpr:
    """A new jaxpr. JAX's caches go by identity, so none of them knows it."""
    changed = opened(jaxpr).replace(eqns=equations)
    return changed if jaxpr is opened(jaxpr) else jaxpr.replace(jaxpr=changed)


def with_scope(equation: Any, scope: str, params: dict[str, Any]) -> Any:
    """A copy of the equation, with no traceback and with `scope` as its only name."""
    names = source_info_util.new_name_stack(scope)
    return equation.replace(params=params, source_info=source_info_util.SourceInfo(None, names))


def scope(equation: Any) -> str:
    """Its name stack. Old releases would leave out a transformation with no name inside it."""
    parts: list[str] = []
    for entry in reversed(equation.source_info.name_stack.stack):
        if isinstance(entry, source_info_util.Transform):
            parts.append(f"{entry.name}({parts.pop() if parts else ''})")
        else:
            parts.append(entry.name)
    return "/".join(reversed(parts))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    inner = opened(jaxpr)
    return partial_eval.dce_jaxpr(inner, [True] * len(inner.outvars))[0]


def stack(equation: Any) -> Iterator[tuple[CodeType, int]]:
    """The code and the bytecode offset of each frame that made the equation, innermost first."""
    traceback = equation.source_info.traceback
    return without_interpreters(*traceback.raw_frames()) if traceback else iter(())


def position(code: CodeType, offset: int) -> tuple[int, int]:
    line, column, _, _ = xla_client.Traceback.code_addr2location(code, offset)
    return line, column


def definition(jaxpr: Jaxpr) -> str:
    """`file:line` of the Python function that the jaxpr was traced from, if JAX knows it."""
    return str(opened(jaxpr).debug_info.func_src_info or "").partition(" at ")[2]


def has_side_effects(equation: Any) -> bool:
    """JAX also counts the use of a mesh axis as an effect."""
    return not all(isinstance(effect, core.NamedAxisEffect) for effect in equation.effects)


def manual_axes(equation: Any) -> dict[str, int]:
    """The sizes of the axes that a `shard_map` maps over, in the order of its mesh."""
    params = equation.params
    manual = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
    return {name: size for name, size in params["mesh"].shape.items() if name in manual}


def evaluate(equation: Any, operands: list[Any]) -> list[Any]:
    """Run one equation eagerly."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*functions, *operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]
