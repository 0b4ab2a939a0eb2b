"""The user's own part of JAX's name stack."""

import re
from functools import cache

_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap)\(([^()]*)\)")
_STRUCTURE = re.compile(
    r"p?jit\(.*|while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation|"
)


@cache
def named_scope(name_stack: str) -> str:
    """The names that the user gave, without those of JAX's transformations and control flow."""
    changed = 1
    while changed:
        name_stack, changed = _TRANSFORM.subn(r"\1", name_stack)
    return "/".join(part for part in name_stack.split("/") if not _STRUCTURE.fullmatch(part))
