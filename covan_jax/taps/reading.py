"""Reads the tensors of some equations out of one compilation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from covan_jax import log
from covan_jax.capture import internals
from covan_jax.errors import CovanError
from covan_jax.taps import manual
from covan_jax.taps.devices import Devices
from covan_jax.taps.executables import Compilation, Log, Probed, reduced, same_bits
from covan_jax.taps.holders import Holder
from covan_jax.taps.probes import Probe
from covan_jax.taps.replay import Block, Replay, Replayed, ReplayPlan, Results, Statement, unfold
from covan_jax.taps.selection import CONTROL
from covan_jax.taps.shards import Assembly

FIRST_CAPACITY = 32  # of a log in a loop of unknown length
MAX_LOG_BYTES = 4 << 30


class Reading(NamedTuple):
    """One tensor of one run."""

    equation: int
    result: int
    iteration: tuple[int, ...]  # of each loop around it, counted in the order of execution
    value: Replayed
    absent: tuple[tuple[int, ...], ...]  # places along the manual axes at which it was not made


class _Readout(NamedTuple):
    holder: Holder
    name: str
    scope: Block  # the holder runs once each time this block does
    executions: int | None
    assembly: Assembly


class TapReader:
    """Runs a compilation with probes, and replays what they cannot read.

    `probed` always has a probe for each of `readouts`, with room for `capacity` executions in a
    loop of unknown length. `is_checked` is of that executable.
    """

    def __init__(
        self, compilation: Compilation, equations: Iterable[int], max_iterations: int | None
    ) -> None:
        self.compilation, self.holders = compilation, compilation.holders
        self.devices = Devices(compilation)
        self.program, self.statements = unfold(compilation.jaxpr, self.devices.are_local)
        self.readouts: dict[tuple[Statement, int], _Readout] = {}
        self.plan = ReplayPlan(self._choose_readout)
        self.stand_ins = {number: self._reachable(self.statements[number]) for number in equations}
        self.wanted = {statement for statement in self.stand_ins.values() if statement}
        for statement in sorted(self.wanted, key=lambda statement: statement.number):
            self.plan.want(statement.block, statement.equation.outvars)
        self.may_grow = max_iterations is None and not compilation.has_effects
        self._compile(max_iterations or FIRST_CAPACITY)

    def _reachable(self, statement: Statement) -> Statement | None:
        """A custom solve is not entered. Its results stand for its line."""
        record = self.compilation.record
        for block in statement.block.path:
            if block.parent and block.parent.kind == "leaf":
                same_line = record.line_of(block.parent.number) == record.line_of(statement.number)
                is_named = statement.equation.primitive.name == "name"
                return block.parent if same_line and not is_named else None
        return statement

    def _choose_readout(self, statement: Statement, result: int) -> bool:
        if not self.devices.are_local or statement.kind == "call":
            return False
        controls = [b for b in statement.block.path if b.parent and b.parent.kind in CONTROL]
        origins = self.holders.result_origins(statement.number, result)
        if len(origins) != 1 or any(map(_is_unrolled, [*controls, *statement.bodies])):
            return False
        dims = statement.equation.outvars[result].aval.shape
        for holder in self.holders.ranked(origins[0], result):
            instruction = self.holders.tables.instructions[holder.instruction]
            name, scope = (
                self.holders.record.name_of(holder.instruction),
                self._scope(holder, controls),
            )
            if not (scope and self.compilation.outline.can_probe(name, holder.link.result)):
                continue
            assembly = Assembly(holder.link.shard, dims, self.devices.places(statement.block))
            if assembly.is_complete:
                self.readouts[statement, result] = _Readout(
                    holder, name, scope, instruction.executions, assembly
                )
                return True
        return False

    def _scope(self, holder: Holder, controls: list[Block]) -> Block | None:
        """The source's block that runs together with the holder, which XLA may have hoisted."""
        instructions = self.holders.tables.instructions
        scope, blocks = self.program, (block for block in controls if not _runs_once(block))
        for control in self.holders.record.controls(holder.instruction):
            block = next(blocks, None)
            if not (
                block and block.parent and self.holders.continues(control, block.parent.number)
            ):
                return None
            # Another branch may compute the same tensor, but not when this one runs.
            own = holder.link.origin in instructions[holder.instruction].origins
            if block.key == "cond_jaxpr" or (block.parent.kind == "cond" and not own):
                return None
            scope = block
        return scope

    def _compile(self, capacity: int) -> None:
        self.capacity, self.is_checked = capacity, self.compilation.has_effects
        probes = list(dict.fromkeys(map(self._probe, self.readouts.values())))
        outputs = (shape for probe in probes for shape in self.compilation.outline.outputs(probe))
        if (needed := len(self.devices) * sum(shape.bytes for shape in outputs)) > MAX_LOG_BYTES:
            raise CovanError(
                f"these taps would take {needed:,} bytes, past the limit of {MAX_LOG_BYTES:,}: "
                "select fewer tensors"
            )
        log.info("compiling with %d taps of %d bytes in all", len(probes), needed)
        self.probed = Probed(self.compilation, probes) if probes else None

    def _probe(self, readout: _Readout) -> Probe:
        capacity = self.capacity if readout.executions is None else max(readout.executions, 1)
        return Probe(readout.name, readout.holder.link.result, capacity)

    def __call__(self, leaves: Sequence[Any]) -> tuple[Any, list[Reading]]:
        """The program's outputs, and the tensors in the order of execution."""
        if self.probed is None:
            return self.compilation.call(leaves), self._replay(leaves, {})
        outputs, logs = self.probed.on_devices(leaves)
        longest = max(
            probe_log.count if probe_log.count > probe.capacity else 0
            for probe, by_device in logs.items()
            for probe_log in by_device
        )
        if longest and not (self.may_grow and longest > self.capacity):
            raise CovanError(
                f"a tapped tensor was made {longest:,} times, and there is room for "
                f"{self.capacity:,}: give max_iterations={longest} or more"
            )
        if longest:
            self._compile(2 * longest)
            return self(leaves)
        if not self.is_checked:
            self._check(outputs, leaves)
        return outputs, self._replay(leaves, logs)

    def arrays(self, readings: Sequence[Reading]) -> list[Any]:
        """Their tensors, on the program's devices."""
        if not self.devices.are_local:
            return [jax.numpy.asarray(reading.value.array) for reading in readings]
        shardings = [
            self.devices.sharding(reading.value, self.statements[reading.equation], reading.result)
            for reading in readings
        ]
        return list(jax.device_put([reading.value.array for reading in readings], shardings))

    def _check(self, outputs: Any, leaves: Sequence[Any]) -> None:
        """Once for each executable. A program that does not repeat itself gives no evidence."""
        plain = self.compilation.call(leaves)
        if not same_bits(outputs, plain) and same_bits(plain, self.compilation.call(leaves)):
            raise CovanError(
                "with these taps the program's outputs are not bit-identical to its own, "
                "so none are returned. Tap a neighbouring tensor"
            )
        self.is_checked = True

    def _replay(self, leaves: Sequence[Any], logs: dict[Probe, list[Log]]) -> list[Reading]:
        readings: list[Reading] = []

        def read(statement: Statement, result: int, replay: Replay) -> Replayed:
            readout = self.readouts[statement, result]
            holder, dtype = readout.holder, statement.equation.outvars[result].aval.dtype
            array = _latest(readout, logs[self._probe(readout)], replay).astype(dtype, copy=False)
            return Replayed(
                array, False, holder.instruction, holder.link.shard, holder.is_partial_sum
            )

        def emit(statement: Statement, results: Results, iteration: tuple[int, ...]) -> None:
            if statement not in self.wanted:
                return
            absent = tuple(map(tuple, np.argwhere(~replay.running).tolist()))
            for k, x in enumerate(results):
                if absent:
                    zero = jax.numpy.zeros((), x.array.dtype)
                    x = x._replace(array=manual.where(replay.running, x.array, zero))
                readings.append(Reading(statement.number, k, iteration, x, absent))

        replay = Replay(self.plan, read, emit, self.devices.evaluate)
        leaves = internals.lowered_arguments(self.compilation.compiled, leaves)
        replay.block(self.program, arguments(self.program, self.plan, leaves))
        for readout in self.readouts.values():
            for probe_log, runs in zip(logs[self._probe(readout)], _runs(readout, replay)):
                if probe_log.count != runs:
                    raise _out_of_step(readout, probe_log)
        return readings


def _runs(readout: _Readout, replay: Replay) -> list[int]:
    """By device: how often the source has run the holder so far."""
    entries, places = replay.entries.get(readout.scope), readout.assembly.places
    return [0 if entries is None else int(entries[place[: entries.ndim]]) for place in places]


def _latest(readout: _Readout, logs: list[Log], replay: Replay) -> np.ndarray:
    """The tensor as it was last made. A device that is not running has something stale."""
    assembly, held = readout.assembly, []
    for probe_log, runs in zip(logs, _runs(readout, replay)):
        if runs > probe_log.count:
            raise _out_of_step(readout, probe_log)
        held.append(readout.holder.arranged(probe_log.values[runs - 1, ...], assembly.block_dims))
    if not replay.running.ndim:
        return assembly.whole((), held)
    wholes = [assembly.whole(place, held) for place in np.ndindex(replay.running.shape)]
    return np.reshape(wholes, (*replay.running.shape, *assembly.dims))


def _out_of_step(readout: _Readout, probe_log: Log) -> CovanError:
    return CovanError(
        f"{readout.name} ran {probe_log.count} times, which is not what the source's loops and "
        "branches say, so its tensors cannot be matched with iterations"
    )


def arguments(program: Block, plan: ReplayPlan, leaves: Sequence[Any]) -> Results:
    """The needed ones, in the types that the jaxpr gives them."""
    return [
        Replayed(
            reduced(leaf)
            if isinstance(leaf, jax.Array)
            else jax.numpy.asarray(leaf, var.aval.dtype)
        )
        if (program, var) in plan.needed
        else None
        for var, leaf in zip(program.jaxpr.invars, leaves, strict=True)
    ]


def _runs_once(block: Block) -> bool:
    assert block.parent
    return bool(block.parent.kind == "scan" and block.parent.equation.params["length"] == 1)


def _is_unrolled(block: Block) -> bool:
    assert block.parent
    return block.parent.equation.params.get("unroll", 1) != 1 and not _runs_once(block)
