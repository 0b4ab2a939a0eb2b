"""What taps need of a compiled program, to run it with more results."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

from typing import Any

import jax
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

from .lowering import Lowered, Traced, lower_afresh


def kept_arguments(compiled: jax.stages.Compiled, leaves: list[Any]) -> list[Any]:
    """The flattened arguments that are the executable's parameters."""
    given = [*getattr(compiled._params, "const_args", ()), *leaves]
    return [given[k] for k in sorted(compiled._executable._kept_var_idx)]


def takes_references(compiled: Any) -> bool:
    return bool(compiled._executable.unsafe_call.mut)


def whole_text(compiled: Any) -> str:
    """The optimised module, with every constant written out."""
    from jaxlib import _hlo  # as new as the hook that taps need

    options = _hlo.HloPrintOptions()
    options.print_large_constants, options.print_metadata = True, False
    return compiled.runtime_executable().hlo_modules()[0].to_string(options)


def serialized_hlo(text: str) -> bytes:
    from jaxlib import _hlo

    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def hollow_lowering(traced: Traced, name: str, added: list[tuple[tuple[int, ...], Any]]) -> Lowered:
    """A lowering with no body, that is called as `traced` is and returns a longer, flat list.

    `added` has a shape and a type for each new result.
    """
    lowered = lower_afresh(traced, None)
    lowering, avals = lowered._lowering, [core.ShapedArray(*each) for each in added]
    with lowering._hlo.context, ir.Location.unknown():
        types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in avals]
        main = ir.SymbolTable(lowering._hlo.operation)["main"]
        lowering._hlo = ir.Module.parse(_hollow_module(main, name, types))
    arguments = lowering.compile_args
    more: dict[str, list[Any]] = {
        "global_out_avals": avals,
        "out_layouts": [None] * len(added),
        "out_shardings": [sharding_impls.UNSPECIFIED] * len(added),
    }
    arguments.update({key: (*arguments[key], *values) for key, values in more.items()})
    if mutation := arguments["mut"]:
        arguments["mut"] = mutation._replace(out_mut=[*mutation.out_mut, *[None] * len(added)])
    lowered.out_tree = jax.tree.structure([0] * (lowered.out_tree.num_leaves + len(added)))
    return lowered


def _hollow_module(main: Any, name: str, added: list[Any]) -> str:
    def placement(side: str, k: int) -> str:
        listed = main.attributes[side] if side in main.attributes else ()  # noqa: SIM401 (no dict)
        own: Any = listed[k] if k < len(listed) else ()
        kept = ("mhlo.layout_mode", "mhlo.memory_kind")
        return ", ".join(f"{key} = {own[key]}" for key in kept if key in own)

    inputs = list(map(str, main.type.inputs))
    results = list(map(str, [*main.type.results, *added]))
    takes = (f"%a{k}: {it} {{{placement('arg_attrs', k)}}}" for k, it in enumerate(inputs))
    gives = (f"{it} {{{placement('res_attrs', k)}}}" for k, it in enumerate(results))
    made = ", ".join(f"%r{k}" for k in range(len(results)))
    types = ", ".join(results)
    return f"""module @{name} {{
      func.func public @main({", ".join(takes)}) -> ({", ".join(gives)}) {{
        {made} = stablehlo.custom_call @{name}() : () -> ({types})
        return {made} : {types}
      }}
    }}"""
