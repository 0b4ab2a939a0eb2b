"""Digests in place of what a custom call carries: a kernel's code, an array, or opaque bytes.

A Pallas kernel is MLIR bytecode with the path and line of each operation. Its digest is that of
the operations alone, so it changes only with the kernel's body.
"""

import base64
import importlib
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import hlo
from covan_jax.record.constants import digest, has_data
from covan_jax.record.paths import without_paths
from hlo.scanner import STRING

KERNEL = "kernel-"  # stands before the digest of a kernel's code

_LONGEST_STRING = 64
_BYTECODE = b"ML\xefR"
_BYTECODE_IN_BASE_64 = "TUzvU"
_CONFIG = re.compile(r"backend_config ?= ?(.{64,})")
_LITERAL = re.compile(r", literal=([^\s{]*(?:\{[^{}]*\})? )(\{.*?\})(?=, [a-z_]+=|$)", re.M)
_LOCATIONS = re.compile(r', ?"debug_locations": ?"[^"]*"')  # newer releases keep a TPU's apart
_STRING = re.compile(STRING)
_ARRAYS = (
    re.compile(r'(dense<)(\[[^<>]*\]|\\?"0x\w*\\?")(?=>)'),
    re.compile(r"(array<\w+: )([^<>]*)(?=>)"),
)
_SETTINGS = re.compile(r"> : tensor<\d+xindex>")  # a layout
_OF_THE_PROGRAM = "replica_groups = ", "source_target_pairs = ", "padding = ", "device_ids = "
_MLIR_ESCAPE = re.compile(rb'\\([0-9A-F]{2}|[\\"])')
_SYMBOL = re.compile(r'sym_name = "([^"]+)"')
# Each release of jaxlib has some of these.
_UPSTREAM_DIALECTS = "_jax_mlir_ext", "register_jax_dialects"
_KERNEL_DIALECTS = "_triton_ext", "_tpu_ext", "_mosaic_gpu_ext"


def with_digests(text: str) -> str:
    """HLO or StableHLO, with each line where it was."""
    # A stage can be large, and is not copied for nothing.
    if any(_config(match) != match[0] for match in _CONFIG.finditer(text)):
        text = _CONFIG.sub(_config, text)
    if ", literal=" in text:
        text = _LITERAL.sub(_literal, text)
    for pattern in _ARRAYS:
        text = pattern.sub(_array, text)
    return text


def _literal(match: re.Match[str]) -> str:
    if match[2].startswith("{...") or not has_data(match[2]):
        return match[0]
    return f", literal={match[1]}{{...{digest(match[2].encode())}}}"


def _array(match: re.Match[str]) -> str:
    start, elements = match.groups()
    # StableHLO has dimensions and layouts in these forms too.
    dimensions = start == "array<i64: " or _SETTINGS.match(match.string, match.end())
    if dimensions and elements.count(",") < 16:
        return match[0]
    if match.string.endswith(_OF_THE_PROGRAM, 0, match.start()):
        return match[0]
    if '"0x' not in elements and not has_data(elements):
        return match[0]
    return f"{start}...{digest(elements.encode())}"


def _config(match: re.Match[str]) -> str:
    """The match is of the rest of the line."""
    config = match[1]
    if config.startswith('"') and (settings := hlo.backend_config(config)):
        config = json.dumps(settings, separators=(",", ":"))  # old releases quote their JSON
    config = _LOCATIONS.sub("", config)
    read = _json_bytes if config.startswith('{"') else _mlir_bytes

    def replace(string: re.Match[str]) -> str:
        written = string[0][1:-1]
        if len(written) <= _LONGEST_STRING or _is_settings(read(written)):
            return string[0]
        return f'"{_payload_digest(read(written))}"'

    return match[0].removesuffix(match[1]) + _STRING.sub(replace, config)


def _is_settings(content: bytes) -> bool:
    """Such as the cost that a kernel declares: JSON with no list or long string in it."""
    with suppress(ValueError, RecursionError):
        settings = json.loads(content)
        return isinstance(settings, dict) and all(
            value is None or isinstance(value, int | float) for value in settings.values()
        )
    return False


def _json_bytes(written: str) -> bytes:
    if written.startswith(_BYTECODE_IN_BASE_64):
        with suppress(ValueError):
            return base64.b64decode(written)
    return written.encode()


def _mlir_bytes(written: str) -> bytes:
    if written.startswith(r"ML\357R"):  # C's escapes, where the string is the whole setting
        return written.encode().decode("unicode_escape").encode("latin-1")
    return _MLIR_ESCAPE.sub(
        lambda escape: bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1],
        written.encode(),
    )


@lru_cache(64)  # a kernel is in each stage, and in each layer
def _payload_digest(content: bytes) -> str:
    if content.startswith(_BYTECODE) and (operations := _operations(content)):
        return KERNEL + digest(operations.encode())
    return digest(content)


def _operations(bytecode: bytes) -> str | None:
    """Without locations and the names of functions. None if this jaxlib cannot read them."""
    ir = importlib.import_module("jaxlib.mlir.ir")
    try:
        text = ir.Module.parse(bytecode, _context(ir)).operation.get_asm(print_generic_op_form=True)
    except ir.MLIRError:
        return None
    numbers = {name: str(number) for number, name in enumerate(_SYMBOL.findall(text))}
    names = re.compile(r'(sym_name = "|@"?)([\w.$-]+)')
    return without_paths(names.sub(lambda name: name[1] + numbers.get(name[2], name[2]), text))


def _context(ir: Any) -> Any:
    registry, context = ir.DialectRegistry(), ir.Context()
    for name in _UPSTREAM_DIALECTS:
        with suppress(ImportError):
            importlib.import_module(f"jaxlib.mlir._mlir_libs.{name}").register_dialects(registry)
    context.append_dialect_registry(registry)
    for name in _KERNEL_DIALECTS:
        with suppress(ImportError):
            importlib.import_module(f"jaxlib.mlir._mlir_libs.{name}").register_dialect(context)
    context.allow_unregistered_dialects = True
    return context
