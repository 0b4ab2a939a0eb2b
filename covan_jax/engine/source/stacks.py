"""The Python stack of an instruction, from its metadata."""

import re
from collections import defaultdict

import hlo
from covan_jax.capture.files import is_machinery
from covan_jax.engine.source.frames import FrameTable
from covan_jax.record.op_names import parse_op_name

Stack = tuple[hlo.Frame, ...]  # outermost first


class Stacks:
    """Undoes two faults of the recorded stacks.

    They go on outside the traced function, and in a function that is called from several places
    they are those of the first call.
    """

    def __init__(self, module: hlo.Module, frames: FrameTable) -> None:
        self._module = module
        self._frames = frames
        self._numbers: dict[tuple[str, str, int | None], int | None] = {}
        self._jaxs_own: dict[hlo.Computation, bool] = {}
        self._traced = _letters(re.sub(r"^p?jit_", "", module.name))
        everything = [i for c in module.computations for i in c.instructions if i.metadata]
        self._outside: set[hlo.Frame] = set()
        for stack in {module.source(instruction).frames for instruction in everything}:
            inside = [k for k, frame in enumerate(stack) if self._is_traced(frame)]
            if inside:
                self._outside.update(stack[inside[-1] + 1 :])
        self._calls: defaultdict[str, set[Stack]] = defaultdict(set)
        for call in everything:
            if call.opcode == "call":
                self._calls[self._function(call)].add(self._stack(call))

    def frame(
        self, site: hlo.CallSite, instruction: hlo.Instruction, call: int | None
    ) -> int | None:
        """The instruction's innermost frame, where `call` is that of the call around it."""
        while site.caller and site.caller.instruction.opcode != "call":
            site = site.caller.site
        function = self._function(site.caller.instruction) if site.caller else ""
        key = instruction.metadata, function, call
        if key not in self._numbers:
            stack = self._stack(instruction)
            if site.caller:
                calls = self._calls[function]
                shared = [k for k in range(len(stack) + 1) if stack[:k] in calls]
                stack = stack[max(shared, default=0) :]
                if self._is_jaxs_own(site.computation, function):
                    stack = ()
            number = None if stack and self._is_traced(stack[0]) else call
            for file, line, name, column in stack:
                number = self._frames.add(file, line, column, name, number)
            self._numbers[key] = number
        return self._numbers[key]

    def _is_jaxs_own(self, computation: hlo.Computation, function: str) -> bool:
        """JAX records none of its own frames, so such a function has one stack: some caller's."""
        if computation not in self._jaxs_own:
            stacks = {self._stack(instruction) for instruction in computation.instructions} - {()}
            names = {_letters(frame.function) for stack in stacks for frame in stack}
            self._jaxs_own[computation] = (
                len(stacks) == 1
                and function not in ("", "closed_call")
                and "" not in names
                and _letters(function) not in names
            )
        return self._jaxs_own[computation]

    def _function(self, call: hlo.Instruction) -> str:
        name = parse_op_name(self._module.source(call).op_name)
        return name.function or name.primitive

    def _stack(self, instruction: hlo.Instruction) -> Stack:
        frames = reversed(self._module.source(instruction).frames)
        return tuple(f for f in frames if f not in self._outside and not is_machinery(f.file))

    def _is_traced(self, frame: hlo.Frame) -> bool:
        return bool(frame.function) and _letters(frame.function) == self._traced


def _letters(name: str) -> str:
    """Of a function's own name: `f.<locals>.<lambda>` is `_lambda` in a module's."""
    return re.sub(r"[\W_]", "", name.rpartition(".")[2])
