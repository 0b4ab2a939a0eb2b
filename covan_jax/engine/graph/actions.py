"""Actions: what an instruction does to its operands, with all that is not value left out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, cast

import hlo
from covan_jax.engine.graph.axes import FREE, RULES, SUMMED, Attributes, Axis, covers
from covan_jax.engine.graph.devices import Mask
from covan_jax.engine.graph.exchanges import Exchange, exchange_of
from covan_jax.engine.graph.tilings import Shard, Tile, Untile
from covan_jax.engine.graph.views import Dims, Move, View, bitcast, transposition
from hlo import Instruction, Operation, Shape, opcodes, semantics

# What matters to the value beside the axes. An opcode with no axes keeps all but `PLACEMENT`.
_MEANINGFUL = frozenset(
    "direction exponent_bits fft_length fft_type left_side lower mantissa_bits order "
    "replica_groups source_target_pairs transpose_a type unit_diagonal".split()
)
PLACEMENT = frozenset(
    "api_version channel_id frontend_attributes operand_layout_constraints origin "
    "output_to_operand_aliasing schedule sharding statistics".split()
)

Function = tuple[Hashable, str | None]
"""A scalar function, such as a reducer, without its names; and its combiner if it is one."""


class Kind(Enum):
    WORK = auto()
    MOVE = auto()  # silent, with an index map
    COPY = auto()  # silent, the same elements in the same order
    PASS = auto()  # silent, and no instruction runs: a barrier, or what a loop leaves unchanged
    PARAMETER = auto()
    CONSTANT = auto()
    ELIDED = auto()  # a constant that the dump prints as {...}
    CARRY = auto()  # what a loop's body is given on each iteration
    EXIT = auto()  # a carry after the last iteration
    BRANCH = auto()  # the result of the branch taken
    SHARD = auto()  # blocks of a tensor, with anything as padding; only a check has these
    INDUCTION = auto()  # a start, and a constant step for each iteration; only a check has these
    ARRANGE = auto()  # a view written out, where strides cannot follow it further


class Form(NamedTuple):
    """An action on operands with given views."""

    label: int
    swapped: bool
    view: View


@dataclass(eq=False, slots=True)
class Action:
    """One object for one behaviour: instructions that differ only in layout share it."""

    kind: Kind
    opcode: str
    name: Hashable  # the part of the label that does not depend on the operands
    shape: Shape
    axes: Sequence[Axis] | None = None
    elementwise: bool = False
    moves: tuple[Move | Tile | Untile, ...] | None = None
    bound: semantics.Bound | None = None
    result: int | None = None  # which leaf, if `bound` gives a tuple
    combiner: str | None = None
    effect: bool = False
    fill: bool = False  # a constant whose elements are all equal
    commutative: bool = False
    devices: int = 1  # if it reads more than its operands on the device that runs it
    exchange: Exchange | None = None  # of a collective
    summed: Mask = ()  # the digits along which the devices' results are added up
    placed: View | None = None  # of an argument, on its whole
    forms: dict[Hashable, Form | None] = field(default_factory=dict)
    moved: dict[View, View] = field(default_factory=dict)
    silent: bool = field(init=False)  # it only shows its operand, by `moves`

    def __post_init__(self) -> None:
        self.silent = self.moves is not None

    @property
    def opaque(self) -> bool:
        """Whether it depends on the devices in a way that is not known."""
        known = self.exchange or (self.opcode == "partition-id" and self.devices > 1)
        return self.opcode in opcodes.PER_DEVICE and not known


def shard_of(action: Action) -> Shard:
    """What one of the kind `SHARD` takes from its operand."""
    return cast(tuple[str, Shard], action.name)[1]


def misfit(instruction: Instruction) -> hlo.HloError:
    return hlo.HloError(f"the shapes and attributes of %{instruction.name} do not fit together")


def number_type(dtype: str) -> str:
    """Values are observed up to rounding, so the ordinary floats are one type."""
    return "float" if dtype in semantics.WIDE_FLOATS else dtype


def describe(
    instruction: Instruction,
    operands: tuple[Shape, ...],
    called: tuple[Function, ...],
    result: int | None,
    devices: int,
) -> Action:
    """The action of an instruction, or of leaf `result` of its tuple."""
    opcode, attributes = instruction.opcode.removesuffix("-start"), instruction.attributes
    shape = opcodes.result_shape(instruction.opcode, instruction.shape)
    shape = shape if result is None else shape.leaves()[result]
    if not shape.size and shape.dtype != "token" and opcode != "custom-call":
        return Action(Kind.CONSTANT, opcode, "empty", shape, fill=True)
    if opcode == "constant":
        return _constant(instruction.operation, shape)
    if (moves := _silent(opcode, attributes, operands, shape)) is not None:
        return Action(Kind.MOVE, opcode, opcode, shape, moves=moves)
    action = Action(Kind.WORK, opcode, None, shape, result=result)
    action.effect = opcode in opcodes.EFFECTS or "custom_call_has_side_effect" in attributes
    if opcode in opcodes.PER_DEVICE:
        action.devices, action.exchange = devices, exchange_of(instruction, devices)
    action.combiner = called[0][1] if called else None
    if all(operand.size for operand in operands):
        action.elementwise = opcode in semantics.ELEMENTWISE or _retypes(opcode, operands, shape)
        if rule := RULES.get(opcode):
            action.axes = rule(attributes, [operand.dims for operand in operands], shape.dims)
    if not covers(action.axes, [operand.dims for operand in operands], shape.dims):
        raise misfit(instruction)
    if opcode == "custom-call" or (action.axes is None and not action.elementwise):
        ignored = PLACEMENT if opcode == "custom-call" else PLACEMENT | {"backend_config"}
        kept = [item for item in attributes.items() if item[0] not in ignored]
    else:
        kept = [item for item in attributes.items() if item[0] in _MEANINGFUL]
    kept = [(key, _devices(text) if key == "replica_groups" else text) for key, text in kept]
    if action.exchange:  # its groups are in its loops
        kept = []
        opcode = "all-reduce" if opcode in opcodes.SUMMING_COLLECTIVES else opcode
    if opcode.startswith("bitcast"):
        opcode, kept = "bitcast-convert", [*kept, (operands[0].dtype, shape.dtype)]
        kept += [] if action.elementwise else [(operands[0].layout, shape.layout)]
    if opcode == "convolution" and all(axis.role in (FREE, SUMMED) for axis in action.axes or ()):
        opcode = "dot" if action.axes else opcode
    action.commutative = opcode in opcodes.COMMUTATIVE and len(operands) == 2
    functions = tuple(function for function, _ in called)
    leaf = 0 if opcode in opcodes.COLLECTIVES and len(operands) == 1 else result or 0
    action.name = opcode, number_type(shape.dtype), tuple(sorted(kept)), functions, leaf
    return action


def _devices(groups: str) -> str:
    """XLA has three ways to write the same groups, and passes change one into another."""
    try:
        return str(hlo.replica_groups(groups))
    except hlo.HloError:
        return groups


def _constant(operation: Operation, shape: Shape) -> Action:
    try:
        values = semantics.constant(operation).reshape(-1)
    except semantics.Unsupported:
        return Action(Kind.ELIDED, "constant", "elided", shape)
    content, first = values.tobytes(), values[:1].tobytes()
    uniform = content == first * values.size
    name = "constant", number_type(shape.dtype), first if uniform else content
    return Action(Kind.CONSTANT, "constant", name, shape, fill=uniform)


def _silent(
    opcode: str, attributes: Attributes, operands: tuple[Shape, ...], shape: Shape
) -> tuple[Move, ...] | None:
    """The index map of a silent step; None for any other."""
    if len(operands) != 1 or number_type(operands[0].dtype) != number_type(shape.dtype):
        return None
    source: Dims = operands[0].dims
    if opcode in ("reshape", "convert"):
        return ()
    if opcode == "transpose":
        return transposition(source, hlo.ints(attributes["dimensions"]))
    if opcode == "broadcast":
        return (Move(source, hlo.ints(attributes.get("dimensions", "")), shape.dims),)
    if opcode == "bitcast" and operands[0].dtype == shape.dtype and operands[0].size == shape.size:
        return bitcast(operands[0], shape)
    return None


def _retypes(opcode: str, operands: tuple[Shape, ...], shape: Shape) -> bool:
    """Whether it reads the bits of each element as another type of the same width."""
    if not opcode.startswith("bitcast") or operands[0].dims != shape.dims:
        return False
    return opcode != "bitcast" or operands[0].minor_to_major == shape.minor_to_major
