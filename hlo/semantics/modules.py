"""Evaluation of a whole module, on one device or on all."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from hlo.borders import is_border
from hlo.ir import Module
from hlo.semantics.devices import DeviceWatch, Lockstep, is_local
from hlo.semantics.interpreter import Bound, Interceptor, Program
from hlo.semantics.rule import Watch
from hlo.semantics.values import Unsupported, Value, hold
from hlo.shapes import Shape
from hlo.sharding import device_counts


def _held(argument: Any, shape: Shape) -> Value:
    if shape.is_tuple:
        return tuple(_held(x, s) for x, s in zip(argument, shape.elements, strict=True))
    if np.shape(argument) != shape.dims:
        raise Unsupported(f"a parameter of type {shape} was given the shape {np.shape(argument)}")
    return hold(argument, shape.dtype)


def _arguments(module: Module, by_device: Sequence[Sequence[Any]]) -> list[list[Value]]:
    """Each device's arguments as they are held. What devices shared, they still share."""
    parameters = module.entry.parameters
    for given in by_device:
        if len(given) != len(parameters):
            raise Unsupported(f"{module.name} takes {len(parameters)} arguments, not {len(given)}")
    columns = []
    for parameter, *column in zip(parameters, *by_device):
        distinct = {id(x): x for x in column}
        held = {key: _held(x, parameter.shape) for key, x in distinct.items()}
        columns.append([held[id(x)] for x in column])
    return [[column[device] for column in columns] for device in range(len(by_device))]


def run(
    module: Module,
    arguments: Sequence[Any],
    watch: Watch | None = None,
    step: Interceptor | None = None,
) -> Value:
    """Evaluate a module in NumPy.

    A stage before the partitioner is evaluated on whole tensors. The body of a `shard_map` runs on
    every device, and `watch` is shown the first one's. Later stages need `run_on_devices`.

    Args:
        module: Its entry is run.
        arguments: An array, or a tuple of them, for each parameter.
        watch: `watch(id, instruction, operands, value)` is called after each instruction.
        step: Stands between each instruction and its meaning, as `Rounding` does.

    Returns:
        The value of the root, with floats in float64.

    Raises:
        Unsupported: An instruction's value cannot be told from its text and its operands.

    Example:
        >>> run(module, [np.array([1, 2])])
        (array([1., 2.]), array([-1., -2.]))
    """
    instructions = (it for computation in module.computations for it in computation.instructions)
    special = [it for it in instructions if not is_local(it)]
    devices = prod(device_counts(module))
    # On one device JAX leaves a shard_map's borders out, but not its collectives.
    if any(map(is_border, special)) or (special and devices == 1):

        def on_first(device: int, *seen: Any) -> None:
            if watch is not None and device == 0:
                watch(*seen)

        return run_on_devices(module, [arguments] * devices, on_first, step)[0]
    with np.errstate(all="ignore"):
        (held,) = _arguments(module, [arguments])
        result: Value = Program(module.entry, module, step).run(held, watch)
    return result


def run_on_devices(
    module: Module,
    arguments_by_device: Sequence[Sequence[Any]],
    watch: DeviceWatch | None = None,
    step: Interceptor | None = None,
) -> list[Value]:
    """Evaluate a partitioned module on all its devices.

    Args:
        module: Its entry is run.
        arguments_by_device: Each device's arguments, as `split` makes them. Partition p of replica
            r is device `r * num_partitions + p`.
        watch: `watch(device, id, instruction, operands, value)` is called after each instruction.
        step: As for `run`, and called once for devices that share their operands. For a collective
            it gets those of all devices that are read, one after another. It is not called for a
            loop, a conditional or a call that has a collective or a device's id in it.

    Returns:
        The value of the root on each device.

    Raises:
        Unsupported: As for `run`, or a device would wait for another for ever.

    Example:
        >>> module = hlo.parse("HloModule m, num_partitions=2 e { ROOT p = u32[] partition-id() }")
        >>> [int(x) for x in run_on_devices(module, [[], []])]
        [0, 1]
    """
    partitions, replicas = device_counts(module)
    if len(arguments_by_device) != partitions * replicas:
        raise Unsupported(
            f"{module.name} runs on {partitions * replicas} devices, not {len(arguments_by_device)}"
        )
    with np.errstate(all="ignore"):
        held = dict(enumerate(_arguments(module, arguments_by_device)))
        lockstep = Lockstep(partitions, replicas, module.attributes)
        results = lockstep.run(Program(module.entry, module, step), held, watch)
    return [results[device] for device in held]


def compute_on_devices(
    bound: Bound, operands_by_device: Sequence[Sequence[Value]], replicas: int = 1
) -> list[Value]:
    """Evaluate one instruction of a partitioned module, such as a kernel or a collective.

    Args:
        bound: The instruction, with its `step` if it has one.
        operands_by_device: Its operands on every device, as they are held for evaluation.
        replicas: The module's `replica_count`.

    Returns:
        Its value on each device.

    Raises:
        Unsupported: As for `run_on_devices`.

    Example:
        >>> module = hlo.parse("e { ROOT p = u32[] partition-id() }")
        >>> [int(x) for x in compute_on_devices(Bound(module.entry.root, [], module), [[], []])]
        [0, 1]
    """
    operands = dict(enumerate(operands_by_device))
    with np.errstate(all="ignore"):
        lockstep = Lockstep(len(operands) // replicas, replicas, {})
        results = lockstep.compute(bound, [bound.instruction], operands, None)
    return [results[device] for device in operands]
