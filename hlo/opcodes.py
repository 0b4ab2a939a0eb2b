"""The traits of opcodes: each set is all the opcodes that have one.

    if instruction.opcode in opcodes.COPIES: ...
    if opcodes.without_phase(instruction.opcode) in opcodes.COLLECTIVES: ...

A set holds an asynchronous form, such as `copy-start`, only where it names that form. What each
opcode computes is in `hlo.semantics`.
"""

from hlo.shapes import Shape


def _set(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Structure

TUPLES = _set("get-tuple-element tuple")
"""Pack or unpack a tuple."""

PLUMBING = TUPLES | _set("add-dependency after-all bitcast opt-barrier parameter")
"""Do nothing at run time."""

CALLS = _set("call fusion")
"""Run one computation once on their operands, and give its result."""

WRAPPERS = CALLS | _set("async-start call-start fusion-start")
"""Have no work but that of the computation that they wrap."""

CONTROL_FLOW = _set("conditional while")
"""Decide at run time how often their computations run."""

NESTING = WRAPPERS | CONTROL_FLOW
"""Run computations on whole tensors, unlike a `reduce`, which applies one to scalars."""

# Data movement

COPIES = _set("copy copy-start transpose")
"""Write every element of one tensor to another buffer."""

REARRANGING = _set("bitcast broadcast convert copy reshape transpose")
"""Show all of one tensor in another order, shape or precision."""

PARTIAL_READS = _set("dynamic-slice gather slice")
"""Read no more of their first operand than they give."""

PIECEWISE = _set("concatenate dynamic-update-slice pad")
"""Take each part of their result from one operand."""

MOVEMENT = REARRANGING | PIECEWISE | _set("dynamic-slice reverse slice")
"""Move elements by position, and do no arithmetic."""

UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}
"""Which operand is written over the first."""

IN_PLACE = frozenset(UPDATE_OPERAND)
"""Write into the buffer of their first operand."""

FILLS = _set("broadcast constant")
"""Make up a tensor of one value. Equal ones are shared, whichever line asked for them."""

INCIDENTAL = FILLS | TUPLES | _set("bitcast reshape")
"""Come with the lowering of other operations, and say little of what a program does."""

# Arithmetic

COMMUTATIVE = _set("add and dot maximum minimum multiply or xor")
"""Give the same elements with their operands swapped; for `dot`, along other axes."""

CONTRACTIONS = _set("convolution dot")
"""Sum products."""

ACCUMULATING = CONTRACTIONS | _set("reduce reduce-window")
"""Read many elements for each one that they give."""

# Devices and effects

SUMMING_COLLECTIVES = _set("all-reduce reduce-scatter")
"""Combine the tensors of several devices."""

COLLECTIVES = SUMMING_COLLECTIVES | _set(
    "all-gather all-to-all collective-broadcast collective-permute ragged-all-to-all"
)
"""Run on a group of devices together."""

COMMUNICATION = COLLECTIVES | _set("recv send")
"""Move data between devices."""

PER_DEVICE = COLLECTIVES | _set("partition-id replica-id")
"""Depend on more than their operands on this device."""

EFFECTS = _set("infeed outfeed recv rng rng-get-and-update-state send")
"""Must run even if nothing reads their result."""

# Asynchronous operations, which are written as a start, any updates, and a done


def without_phase(opcode: str) -> str:
    """`all-gather` for `all-gather-start`, and for its update and its done."""
    return opcode.removesuffix("-start").removesuffix("-update").removesuffix("-done")


def is_async(opcode: str) -> bool:
    """Whether it is any phase of an asynchronous operation."""
    return opcode.endswith(("-start", "-update", "-done"))


def is_in_flight(opcode: str) -> bool:
    """Whether it is a start or an update, whose result cannot be read yet."""
    return opcode.endswith(("-start", "-update"))


def is_continuation(opcode: str) -> bool:
    """Whether it is an update or a done, whose first operand is the phase before."""
    return opcode.endswith(("-update", "-done"))


def result_shape(opcode: str, shape: Shape) -> Shape:
    """What an instruction of this shape computes: a start also holds its operands and context."""
    if not opcode.endswith("-start") or not shape.is_tuple:
        return shape
    if opcode == "all-reduce-start" and not shape.elements[0].is_tuple:  # its older form
        return shape
    return shape.elements[0 if opcode == "copy-start" else 1]
