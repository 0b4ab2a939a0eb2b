"""From a traced function to StableHLO and HLO, past JAX's caches."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

import copy
import functools
import math
import re
import uuid
from contextlib import AbstractContextManager
from typing import Any

from jax._src import config
from jax._src.lib.mlir import ir

from .jaxprs import Jaxpr, opened, with_equations

Traced = Any
Lowered = Any


def traced_jaxpr(traced: Traced) -> Jaxpr:
    return traced.lojax.jaxpr if hasattr(traced, "lojax") else traced.jaxpr


def lower(traced: Traced, jaxpr: Jaxpr, platform: str | None) -> Lowered:
    """Lower `jaxpr` in place of the traced one, with the same arguments and options."""
    traced = copy.copy(traced)
    if hasattr(traced, "lojax"):
        low = copy.copy(traced.lojax)
        low._params = dict(low._params, jaxpr=jaxpr)
        if hasattr(low, "_finalized"):
            low._finalized = None  # it holds the jaxpr of an earlier lowering
        traced._lojax = low
    elif hasattr(traced, "_params"):
        traced._params = dict(traced._params, jaxpr=jaxpr)
    else:
        traced._lower_callable = functools.partial(traced._lower_callable, jaxpr=jaxpr)
    return traced.lower(lowering_platforms=(platform,) if platform else None)


def lower_afresh(traced: Traced, platform: str | None) -> Lowered:
    """A lowering like the one that runs, but in none of JAX's caches, so it may be changed."""
    jaxpr = traced_jaxpr(traced)
    return lower(traced, with_equations(jaxpr, list(opened(jaxpr).eqns)), platform)


def module_name(lowered: Lowered) -> str:
    return str(ir.StringAttr(lowered.compiler_ir().operation.attributes["sym_name"]).value)


def rename_module(lowered: Lowered, name: str) -> None:
    module = lowered.compiler_ir()
    module.operation.attributes["sym_name"] = ir.StringAttr.get(name, context=module.context)


def stablehlo_text(lowered: Lowered, largest_constant: int, *, locations: bool = True) -> str:
    operation = lowered.compiler_ir().operation
    return str(
        operation.get_asm(enable_debug_info=locations, large_elements_limit=largest_constant)
    )


def hlo_text(lowered: Lowered, mark: re.Pattern[str]) -> str:
    """Old releases export no metadata for calls, so each gets its marks as an attribute."""
    module = lowered.compiler_ir()

    def label(operation: Any) -> Any:
        if operation.name == "func.call":
            place = ir.StringAttr.get(
                "/".join(m[0] for m in mark.finditer(str(operation.location)))
            )
            operation.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"place": place})
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(label)
    return str(lowered.compiler_ir("hlo").as_hlo_module().to_string())


def device_count(lowered: Lowered) -> int:
    return int(lowered._lowering.compile_args["num_devices"])


def platform(lowered: Lowered) -> str:
    return str(lowered._lowering._platforms[0])


def past_persistent_cache(lowered: Lowered) -> AbstractContextManager[object]:
    """Make compiling `lowered` miss the cache, as a hit dumps nothing, and not write to it.

    Turning the cache off would work only once, or for good. This changes the lowering's module.
    """
    module = lowered.compiler_ir()
    unique = ir.StringAttr.get(uuid.uuid4().hex, context=module.context)
    module.operation.attributes["covan.capture"] = unique
    return config.persistent_cache_min_compile_time_secs(math.inf)
