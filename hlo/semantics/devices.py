"""Runs computations on several devices in lockstep: each instruction on all, then the next.

Devices whose operands are the same objects share one result. So a replicated tensor is computed
once, and stays replicated under the noise of `Rounding`.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hlo import opcodes
from hlo.borders import is_border
from hlo.errors import HloError
from hlo.groups import device_groups
from hlo.ir import Instruction
from hlo.semantics import control, manual
from hlo.semantics.collectives import EXCHANGES, Exchange
from hlo.semantics.interpreter import MISFITS, Bound, Program, operand_in
from hlo.semantics.values import Unsupported, Value

DeviceWatch: TypeAlias = Callable[[int, str, Instruction, Sequence[Value], Value], None]
Operands: TypeAlias = Mapping[int, Sequence[Any]]  # of each device that runs an instruction
Results: TypeAlias = dict[int, Any]

_NOT_LOCAL = opcodes.PER_DEVICE | opcodes.COMMUNICATION


def is_local(instruction: Instruction) -> bool:
    """Whether a device needs only its own operands for it, whatever it calls."""
    opcode = opcodes.without_phase(instruction.opcode)
    return opcode not in _NOT_LOCAL and not is_border(instruction)


class Lockstep:
    """One run on a set of devices. `module` holds the module's attributes."""

    def __init__(self, partitions: int, replicas: int, module: Mapping[str, str]) -> None:
        self._partitions, self._replicas, self._module = partitions, replicas, module
        self._local: dict[Bound, bool] = {}
        self._exchanges: dict[Bound, Exchange] = {}
        # What was sent and not yet received, by channel, source and target.
        self._in_flight: dict[Hashable, deque[Value]] = defaultdict(deque)

    def run(self, program: Program, arguments: Operands, watch: DeviceWatch | None) -> Results:
        values = {device: program.parameters(given) for device, given in arguments.items()}
        around = program.computation.instructions
        for bound, dead in program.steps:
            instruction, name = bound.instruction, bound.instruction.name
            operands = {
                device: [operand_in(table, operand) for operand in instruction.operands]
                for device, table in values.items()
            }
            if instruction.opcode != "parameter":
                for device, x in self.compute(bound, around, operands, watch).items():
                    values[device][name] = x
            for device, table in values.items():
                if watch is not None:
                    watch(device, name, instruction, operands[device], table[name])
                for unneeded in dead:
                    del table[unneeded]
        return {device: table[program.computation.root.name] for device, table in values.items()}

    def compute(
        self,
        bound: Bound,
        around: Sequence[Instruction],
        operands: Operands,
        watch: DeviceWatch | None,
    ) -> Results:
        opcode = bound.instruction.opcode
        if self._is_local(bound):
            return _locally(bound, operands, watch)
        if opcode == "while":
            return self._while(bound, operands, watch)
        if opcode == "conditional":
            return self._conditional(bound, operands, watch)
        if opcodes.without_phase(opcode) in ("send", "recv"):
            return self._transfer(bound, operands)
        if opcodes.is_continuation(opcode):
            finishes = opcode.endswith("-done") and opcode != "all-reduce-done"
            return {device: xs[0][1] if finishes else xs[0] for device, xs in operands.items()}
        if opcode in opcodes.WRAPPERS:
            inside = _prefixed(watch, bound) if watch and opcode.startswith("call") else watch
            results = self.run(bound.called[0], operands, inside)
        else:
            results = self._exchange(bound, around, operands)
        shape = bound.instruction.shape
        if opcodes.result_shape(opcode, shape) is shape:
            return results
        context = [control.zeros(element) for element in shape.elements[2:]]
        return {
            device: (tuple(xs) if shape.elements[0].is_tuple else xs[0], results[device], *context)
            for device, xs in operands.items()
        }

    def _is_local(self, bound: Bound) -> bool:
        if bound not in self._local:
            inner = (it for called in bound.computations.values() for it in called.instructions)
            self._local[bound] = is_local(bound.instruction) and all(map(is_local, inner))
        return self._local[bound]

    def _while(self, bound: Bound, states: Operands, watch: DeviceWatch | None) -> Results:
        condition, body = bound.called
        results: Results = {}
        for _ in range(control.MAX_TRIPS + 1):
            goes_on = self.run(condition, states, watch)
            results |= {device: xs[0] for device, xs in states.items() if not goes_on[device]}
            states = {device: xs for device, xs in states.items() if device not in results}
            if not states:
                return results
            states = {device: [x] for device, x in self.run(body, states, watch).items()}
        raise Unsupported(f"{bound.instruction.name} loops more than {control.MAX_TRIPS:,} times")

    def _conditional(self, bound: Bound, operands: Operands, watch: DeviceWatch | None) -> Results:
        takers: dict[int, Results] = defaultdict(dict)
        for device, xs in operands.items():
            branch = control.branch_taken(xs[0], len(bound.called))
            takers[branch][device] = [xs[1 + branch]]
        results: Results = {}
        for branch, arguments in takers.items():
            results |= self.run(bound.called[branch], arguments, watch)
        return results

    def _exchange(self, bound: Bound, around: Sequence[Instruction], operands: Operands) -> Results:
        instruction = bound.instruction
        if bound not in self._exchanges:
            self._exchanges[bound] = self._meaning(bound, around)
        exchange, count = self._exchanges[bound], len(instruction.operands)

        def compute(part: Hashable, flat: Sequence[Value]) -> Value:
            inputs = [flat[start : start + count] for start in range(0, len(flat), count or 1)]
            try:
                return exchange.compute(part, inputs)
            except MISFITS as error:
                raise Unsupported(f"{instruction} is malformed: {error!r}") from error

        results: Results = {}
        shared: dict[Hashable, Value] = {}
        for device in operands:
            sources, part = exchange.sources(device), exchange.part(device)
            if absent := [source for source in sources if source not in operands]:
                raise Unsupported(f"{instruction.name} waits for device {absent[0]} for ever")
            flat = [x for source in sources for x in operands[source]]
            key = part, *map(id, flat)
            if key not in shared:
                meaning = partial(compute, part)
                step = bound.step
                shared[key] = step(exchange.bound, flat, meaning) if step else meaning(flat)
            results[device] = shared[key]
        return results

    def _meaning(self, bound: Bound, around: Sequence[Instruction]) -> Exchange:
        instruction = bound.instruction
        opcode = opcodes.without_phase(instruction.opcode)
        if is_local(instruction):
            raise Unsupported(f"what {instruction.name} applies depends on the device")
        try:
            if is_border(instruction):
                return manual.border(bound, around, self._module, self._partitions)
            if opcode != instruction.opcode:  # A start does the work at once.
                shape = opcodes.result_shape(instruction.opcode, instruction.shape)
                operation = replace(instruction.operation, opcode=opcode, shape=shape)
                whole = replace(instruction, operation=operation)
                bound = Bound(whole, bound.operand_shapes, bound.computations, bound.step)
            return EXCHANGES[opcode](bound, self._partitions, self._replicas)
        except Unsupported:
            raise
        except (HloError, *MISFITS) as error:
            raise Unsupported(f"{instruction} is malformed: {error!r}") from error

    def _transfer(self, bound: Bound, operands: Operands) -> Results:
        """A `recv` notes its source plus one as its context, and its done takes the message."""
        instruction = bound.instruction
        opcode, channel = instruction.opcode, instruction.attributes.get("channel_id")
        if instruction.attributes.get("is_host_transfer") == "true":
            raise Unsupported(f"{instruction.name} exchanges data with the host")
        empty: Any = control.zeros(instruction.shape)
        results = dict.fromkeys(operands, empty)
        if opcode == "recv-done":
            for device, ((_, context, token),) in operands.items():
                waiting = self._in_flight[channel, int(context) - 1, device]
                if context and not waiting:
                    raise Unsupported(f"{instruction.name} waits for a send for ever")
                if context:
                    results[device] = waiting.popleft(), token
        elif opcode != "send-done":
            try:
                pairs = device_groups(instruction, self._partitions, self._replicas)
            except HloError as error:
                raise Unsupported(str(error)) from error
            for source, target in pairs:
                if opcode == "send" and source in operands:
                    self._in_flight[channel, source, target].append(operands[source][0])
                elif opcode == "recv" and target in operands:
                    results[target] = empty[0], np.array(source + 1, np.uint32), empty[2]
        return results


def _locally(bound: Bound, operands: Operands, watch: DeviceWatch | None) -> Results:
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for device, xs in operands.items():
        alike[tuple(map(id, xs))].append(device)
    results: Results = {}
    for devices in alike.values():
        inside = partial(_show, watch, devices) if watch else None
        results |= dict.fromkeys(devices, bound.stepped(operands[devices[0]], inside))
    return results


def _show(watch: DeviceWatch, devices: Sequence[int], *seen: Any) -> None:
    for device in devices:
        watch(device, *seen)


def _prefixed(watch: DeviceWatch, call: Bound) -> DeviceWatch:
    return lambda device, name, *rest: watch(device, f"{call.instruction.name}/{name}", *rest)
