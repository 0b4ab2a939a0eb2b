"""One spelling for the attributes that XLA prints in several ways."""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import hlo
from covan_jax.record.payloads import KERNEL
from hlo.scanner import STRING

# What these hold is a name, a hash of names, or the compiler's notes on the rest.
_LABELS = frozenset({"channel_id", "origin", "statistics"})
_NAMES = frozenset({"fingerprint_before_lhs", "scheduling_name"})
_KERNEL_NAMES = _NAMES | {"name", "kernel_name", "kernel_hash"}  # the hash is of positions too

_COMMENT = re.compile(r"/\*index=\d+\*/")
_PIECE = re.compile(rf"{STRING}|->|[^\"]")


def settings(instruction: hlo.Instruction) -> tuple[tuple[str, str], ...]:
    """Its attributes, without those that only label it."""
    kept = (item for item in instruction.attributes.items() if item[0] not in _LABELS)
    spelt = ((key, spelling(key, value)) for key, value in kept)
    return tuple(sorted((key, value) for key, value in spelt if value is not None))


@lru_cache(4096)
def spelling(key: str, value: str) -> str | None:
    """None for a table of settings that has none."""
    if key in ("backend_config", "frontend_attributes"):
        return _table(value)
    if key == "replica_groups":
        with suppress(hlo.HloError):
            return str(hlo.replica_groups(value))
    return value if '"' in value else "".join(_COMMENT.sub("", value).split())


def _table(text: str) -> str | None:
    """JSON, or `{key = value, ...}` as XLA and MLIR write it."""
    names = _KERNEL_NAMES if f'"{KERNEL}' in text else _NAMES
    if config := hlo.backend_config(text):
        stated = _stated(config, names)
        return json.dumps(stated, sort_keys=True) if stated else None
    if not (text.startswith("{") and text.endswith("}")):
        return text
    entries = [entry for entry in _entries(text) if entry.partition("=")[0].strip() not in names]
    return ",".join(sorted(entries)) or None


def _stated(value: Any, names: frozenset[str]) -> Any:
    """Without the empty lists, which one printer writes and another leaves out."""
    if isinstance(value, list):
        return [_stated(item, names) for item in value]
    if isinstance(value, dict):
        return {k: _stated(v, names) for k, v in value.items() if k not in names and v != []}
    return value


def _entries(text: str) -> list[str]:
    entries, depth = [""], 0
    for piece in _PIECE.findall(text[1:-1]):
        depth += (piece in ("{", "[", "(", "<")) - (piece in ("}", "]", ")", ">"))
        if piece == "," and not depth:
            entries.append("")
        else:
            entries[-1] += piece
    return [entry.strip() for entry in entries if entry.strip()]
