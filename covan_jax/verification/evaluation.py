"""Runs a stage as far as it can be run: what depends on an unknown tensor is unknown."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

import hlo
from covan_jax.modes import Positions
from covan_jax.verification.library import Library, Playback
from covan_jax.verification.partitioning import Partitioning, Tiling, device_count
from hlo import Instruction, Module, Shape, leaves, opcodes, semantics
from hlo.semantics import Bound, Rounding, Unsupported, Value
from hlo.semantics.comparison import Observation, identical
from hlo.semantics.control import zeros
from hlo.semantics.devices import DeviceWatch, Lockstep, is_local
from hlo.semantics.interpreter import Compute, Interceptor, Program
from hlo.semantics.rounding import compact_dtype
from hlo.semantics.values import Array

SAMPLED_ELEMENTS = 1024  # of an intermediate tensor. Outputs and kernels are compared in full.
SAMPLED_EXECUTIONS = 8  # of an instruction in a loop

_STRUCTURAL = opcodes.CALLS | opcodes.CONTROL_FLOW | opcodes.TUPLES | {"copy", "opt-barrier"}
# TensorFloat-32 and bfloat16, to which these cut the operands of a float32 product by default.
_PRODUCT_EPSILON = {"cuda": 2.0**-10, "rocm": 2.0**-10, "tpu": 2.0**-7}
_SMALL_INTEGERS, _LARGEST_SCALAR = 8, 128
_ELEMENTS_PER_STEP = 10_000  # take about as long as starting on an instruction


class _Unknown:
    def __bool__(self) -> bool:
        raise Unsupported("a loop's test depends on what could not be evaluated")


UNKNOWN: Any = _Unknown()


class Seen(NamedTuple):
    """One execution of an instruction on one device."""

    id: str
    instruction: Instruction
    value: Value
    run: int  # how often it ran there before
    device: int


See = Callable[[Seen], None]


@dataclass(frozen=True)
class Inputs:
    arrays: Sequence[Array]
    invented: bool = False  # then an overflow says nothing of the program
    runs_on: str = "cpu"  # the platform whose numbers are compared with the evaluation
    library: Library | None = None  # the real results of calls that cannot be evaluated
    flushing: bool = False  # whether subnormal numbers are zeros

    @property
    def product_epsilon(self) -> float:
        return _PRODUCT_EPSILON.get(self.runs_on, 0)

    def rounding(self, trial: int | None) -> Rounding:
        return Rounding(trial, not self.invented, self.product_epsilon, self.flushing)


class Evaluation:
    """One run of a stage, finished when it is made. Nothing is unknown without an obstacle.

    `outputs` has the known outputs by number. What a library call is given counts as an output too,
    by its `LibraryOperand`, since the evaluation goes on from the real result whatever it was.
    `replicas` has the other copies of an output, where devices may hold other values for it.
    `around` stands between each instruction and its rounded meaning. A stage after the partitioner
    needs its `partitioning`, and then takes and gives whole tensors like any other.
    """

    def __init__(
        self,
        module: Module,
        inputs: Inputs,
        trial: int | None = None,
        see: See | None = None,
        around: Interceptor | None = None,
        partitioning: Partitioning | None = None,
    ) -> None:
        self.obstacles: dict[str, None] = {}  # why something is unknown
        self.work = 0.0
        self.executions: Counter[tuple[str, int]] = Counter()  # by id and device, if it was seen
        self.outputs: dict[Hashable, Observation] = {}
        self.replicas: dict[Hashable, list[Array]] = {}
        self._rounding, self._around = inputs.rounding(trial), around
        self._library = inputs.library and Playback(inputs.library)

        def watch(device: int, name: str, instruction: Instruction, _: Any, value: Value) -> None:
            assert see
            see(Seen(name, instruction, value, self.executions[name, device], device))
            self.executions[name, device] += 1

        shapes = module.entry.root.shape.leaves()
        self.output_types = [shape.dtype for shape in shapes if shape.dtype != "token"]
        try:
            with np.errstate(all="ignore"):
                results = self._run(module, inputs, partitioning, watch if see else None)
        except Unsupported as error:
            self.obstacles[str(error)] = None
            results = []
        by_leaf = zip(count(), shapes, zip(*map(leaves, results)))
        for k, (leaf, shape, shards) in enumerate(
            row for row in by_leaf if row[1].dtype != "token"
        ):
            if not any(x is UNKNOWN for x in shards):
                self._keep(k, shape, shards, partitioning.outputs[leaf] if partitioning else None)
        if self._library:
            self.outputs |= self._library.operands

    def _keep(self, k: int, shape: Shape, shards: Sequence[Array], tiling: Tiling | None) -> None:
        try:
            first, *others = (
                tiling.copies(shards) if tiling else {id(x): x for x in shards}.values()
            )
        except Unsupported as error:
            self.obstacles[str(error)] = None
            return
        self.outputs[k] = Observation(first, shape.dtype)
        if others := [x for x in others if not identical(x, first).all()]:
            self.replicas[k] = others

    def _run(
        self,
        module: Module,
        inputs: Inputs,
        partitioning: Partitioning | None,
        watch: DeviceWatch | None,
    ) -> list[Value]:
        """The root's value on each device."""
        shapes = [parameter.shape for parameter in module.entry.parameters]
        flat_shapes = [leaf for shape in shapes for leaf in shape.leaves()]
        wholes, devices = list(leaves(tuple(inputs.arrays))), device_count(module)
        if len(wholes) != len(flat_shapes):
            raise Unsupported("its parameters are not the program's arguments")
        held_as = semantics.working_dtype if inputs.invented else compact_dtype
        wholes = [np.asarray(x, held_as(shape.dtype)) for x, shape in zip(wholes, flat_shapes)]
        columns = [[x] * devices for x in wholes]
        if partitioning:
            tiled = zip(partitioning.parameters, wholes, flat_shapes)
            columns = [tiling.shards(x, shape.dims) for tiling, x, shape in tiled]
        if any(column[0].shape != shape.dims for column, shape in zip(columns, flat_shapes)):
            raise Unsupported("its parameters have other shapes than the arguments")
        arguments = {}
        for device in range(devices):
            own = (column[device] for column in columns)
            arguments[device] = [hlo.shaped_like(shape, own) for shape in shapes]
        program = Program(module.entry, module, self._step)
        instructions = hlo.instructions_by_name(module).values()
        if not partitioning and all(map(is_local, instructions)):
            return [program.run(arguments[0], watch and partial(watch, 0))]
        replicas = int(module.attributes.get("replica_count", 1))
        lockstep = Lockstep(devices // replicas, replicas, module.attributes)
        results = lockstep.run(program, arguments, watch)
        return [results[device] for device in arguments]

    def _step(self, bound: Bound, operands: Sequence[Value], compute: Compute) -> Value:
        instruction = bound.instruction
        structural = instruction.opcode in _STRUCTURAL
        self.work += 1 if structural else 1 + instruction.shape.size / _ELEMENTS_PER_STEP
        if instruction.opcode == "custom-call" and is_uninitialised(instruction):
            return zeros(instruction.shape)
        if self.obstacles and any(
            x is UNKNOWN for x in leaves(_decisive(instruction.opcode, operands))
        ):
            return self._unknown(instruction.shape, None)
        try:
            if structural:
                value = compute(operands)
            elif self._around:
                value = self._around(bound, operands, partial(self._rounded, bound, compute))
            else:
                value = self._rounded(bound, compute, operands)
        except Unsupported as error:
            return self._unknown(instruction.shape, str(error))
        if isinstance(value, np.ndarray) and value.dtype == object:  # taken out of a tuple
            return self._unknown(instruction.shape, None)
        if isinstance(value, np.ndarray) and value.shape != instruction.shape.dims:
            return self._unknown(
                instruction.shape, f"{instruction.name} does not have the shape that it declares"
            )
        return value

    def _rounded(self, bound: Bound, compute: Compute, operands: Sequence[Value]) -> Value:
        try:
            return self._rounding(bound, operands, compute)
        except Unsupported:
            if bound.instruction.opcode != "custom-call":
                raise
            if not bound.instruction.shape.size:  # such as a print
                return zeros(bound.instruction.shape)
            if self._library and (real := self._library.result(bound, operands)) is not None:
                return real
            raise

    def _unknown(self, shape: Shape, obstacle: str | None) -> Value:
        if obstacle:
            self.obstacles[obstacle] = None
        return tuple(self._unknown(s, None) for s in shape.elements) if shape.is_tuple else UNKNOWN


def _decisive(opcode: str, operands: Sequence[Value]) -> tuple[Value, ...]:
    """The operands without which nothing is known of the result."""
    if opcode == "conditional":
        return tuple(operands[:1])
    return () if opcode in _STRUCTURAL else tuple(operands)


def is_uninitialised(call: Instruction) -> bool:
    return hlo.string(call.attributes.get("custom_call_target", '""')) == "AllocateBuffer"


@cache
def sampled_positions(size: int) -> Positions:
    if size <= SAMPLED_ELEMENTS:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).choice(size, SAMPLED_ELEMENTS, replace=False))


def sample(x: Array) -> Array:
    return np.asarray(x.flat[sampled_positions(x.size)])


def invented_inputs(module: Module) -> Iterator[Inputs]:
    """Ordinary values, positive ones for roots and logarithms, and large ones for bounds.

    Integers are mostly indices. They are small, then within the longest axis of an argument, and
    then a little beyond it.
    """
    rng, shapes = np.random.default_rng(0), [p.shape for p in module.entry.parameters]
    lengths = [n for shape in shapes for leaf in shape.leaves() for n in leaf.dims]
    longest = max([_SMALL_INTEGERS, *lengths])

    kinds = (np.asarray, _SMALL_INTEGERS), (np.abs, longest), (lambda x: 30 * x, longest * 9 // 8)
    for change, below in kinds:
        yield Inputs([invent(rng, shape, change, below) for shape in shapes], invented=True)


def invent(
    rng: np.random.Generator,
    shape: Shape,
    change: Callable[[Array], Array] = np.asarray,
    below: int = _SMALL_INTEGERS,
) -> Any:
    if shape.is_tuple:
        return tuple(invent(rng, element, change, below) for element in shape.elements)
    if not semantics.epsilon(shape.dtype):
        # A scalar may be a trip count, and a long loop says no more than a short one.
        below = below if shape.dims else min(below, _LARGEST_SCALAR)
        return rng.integers(2 if shape.dtype == "pred" else below, size=shape.dims)
    # A product with such a matrix keeps its operand's size, so deep networks do not saturate.
    scale = max(shape.dims[-2], 1) ** -0.5 if len(shape.dims) > 1 else 1
    real, imaginary = (change(rng.normal(0, scale, shape.dims)) for _ in range(2))
    return real + 1j * imaginary if shape.dtype.startswith("c") else real
