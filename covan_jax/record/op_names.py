"""What JAX's `op_name` says of an instruction: its primitive, its scope and its direction."""

import functools
import re
from typing import NamedTuple

from covan_jax.record.tables import Direction

_PARAMETERS = re.compile(r"(?<=\w)\[.*\]$", re.S)  # old releases print the equation's
_PROGRAM = re.compile(r"p?(?:jit|map)\([^/]*\)/(?:jit\(main\)/)?")
_JIT = re.compile(r"\bp?jit\(([^()]*)\)")
_RENAMED = {"pjit": "jit", "remat2": "checkpoint"}
# In `transpose(rematted_computation)` the transformation is the later one.
_DIRECTIONS = re.compile(r"transpose\(|(?<![^/])rematted_computation(?![^/])")


class OpName(NamedTuple):
    primitive: str
    scope: str
    absolute: bool  # starts at the program, not at the function that holds it
    function: str  # that it calls, if it is a `jit`

    def scope_within(self, call: str | None) -> str:
        """Its scope at the call site whose scope is `call`."""
        if call is None:
            return self.scope
        own = self.scope
        if self.absolute:  # and so through the first call site that was lowered
            parts = own.split("/")
            inner = [k for k, part in enumerate(parts) if _JIT.search(part)]
            inner = inner[:-1] if self.function else inner
            own = "/".join(parts[inner[-1] + 1 :] if inner else parts[call.count("/") + 1 :])
        return "/".join(filter(None, (call, own)))


@functools.lru_cache(2**14)
def parse_op_name(op_name: str) -> OpName:
    name = _PARAMETERS.sub("", op_name.partition(";")[0])
    program = _PROGRAM.match(name)
    name = name[program.end() :] if program else name
    scope, _, last = name.rpartition("/")
    if call := _JIT.search(last):
        return OpName("jit", name, bool(program), call[1])
    return OpName(_RENAMED.get(last, last), scope, bool(program), "")


def direction(scope: str) -> Direction:
    """Which pass of differentiation JAX's name stack puts an equation in."""
    marks = _DIRECTIONS.findall(scope)
    if not marks:
        return "forward"
    return "backward" if marks[-1] == "transpose(" else "recompute"
