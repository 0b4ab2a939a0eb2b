"""Pairs the outputs of two programs, and compares them within the rounding of both."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from covan_jax.errors import CovanError
from covan_jax.terminal import listed
from covan_jax.verification.against.ideal import FLOAT32
from covan_jax.verification.against.leaves import (
    Leaf,
    Pair,
    Part,
    Rows,
    batch_axis,
    by_path,
    stacked_layers,
)
from covan_jax.verification.against.sides import Side
from covan_jax.verification.evaluation import Evaluation, Inputs
from covan_jax.verification.library import LibraryOperand
from hlo.semantics import epsilon
from hlo.semantics.comparison import Difference, Index, Observation, Observed, Reference
from hlo.semantics.values import Array, hold


class Output(NamedTuple):
    """What both programs should give. Each field but the name has PROGRAM's, then OTHER's."""

    name: str
    numbers: tuple[int, int]
    parts: tuple[Index, Index]
    dtypes: tuple[str, str]

    @property
    def dtype(self) -> str:
        """In which they are compared."""
        if epsilon(self.dtypes[0]) or len(set(self.dtypes)) == 1:
            return max(self.dtypes, key=lambda dtype: (dtype[0] == "c", epsilon(dtype)))
        return "s64"

    def part(self, side: int, whole: Array) -> Array:
        return hold(whole[self.parts[side]], self.dtype)


def pair_outputs(sides: tuple[Side, Side], batches: Collection[Rows]) -> list[Output]:
    """By their paths. A stack may stand for listed layers, and a batch for some of its rows."""
    dtypes: dict[Leaf, str] = {}
    numbers: dict[Leaf, int] = {}
    trees: list[list[Leaf]] = [[], []]
    for side, tree in zip(sides, trees):
        shapes = [s for s in side.stages.first.entry.root.shape.leaves() if s.dtype != "token"]
        for number, (path, shape) in enumerate(zip(side.signature.results, shapes, strict=True)):
            tree.append(Leaf(path, path, np.broadcast_to(0, shape.dims)))
            dtypes[tree[-1]], numbers[tree[-1]] = shape.dtype, number
    alike = by_path(trees[0], trees[1], attrgetter("path"))
    paired = {leaf for pair in alike for leaf in pair}
    ours, theirs = ([leaf for leaf in tree if leaf not in paired] for tree in trees)
    pairs = [_of_one_shape(a, b, batches) for a, b in alike]
    pairs += stacked_layers(ours, theirs, attrgetter("path"))
    _refuse_unpaired(trees, pairs)
    outputs = []
    for a, b in sorted(pairs, key=lambda pair: numbers[pair[0].leaf]):
        name, types = max(a.leaf.name, b.leaf.name, key=len), (dtypes[a.leaf], dtypes[b.leaf])
        if bool(epsilon(types[0])) != bool(epsilon(types[1])):
            raise CovanError(f"{name} is {types[0]} in PROGRAM and {types[1]} in OTHER")
        outputs.append(Output(name, (numbers[a.leaf], numbers[b.leaf]), (a.at, b.at), types))
    return outputs


def _of_one_shape(a: Leaf, b: Leaf, batches: Collection[Rows]) -> Pair:
    if a.values.shape == b.values.shape:
        return Part(a), Part(b)
    if (axis := batch_axis(a, b)) is not None:
        for rows in sorted(batches):
            if rows.sizes == (a.values.shape[axis], b.values.shape[axis]):
                return rows.pair(a, b, axis)
    raise CovanError(
        f"{a.name} has the shape {a.values.shape} in PROGRAM and {b.values.shape} in OTHER, "
        "so they cannot be compared"
    )


def _refuse_unpaired(trees: Sequence[Sequence[Leaf]], pairs: Sequence[Pair]) -> None:
    paired = {part.leaf for pair in pairs for part in pair}
    lacks = [
        f"only {name} has {listed(alone)}"
        for name, tree in zip(("PROGRAM", "OTHER"), trees)
        if (alone := [leaf.name for leaf in tree if leaf not in paired])
    ]
    if lacks:
        raise CovanError(f"the outputs differ in structure: {', and '.join(lacks)}")


class IdealOutputs:
    """Both programs' ideal outputs. The trials disturb each side in turn."""

    def __init__(
        self, sides: Sequence[Side], outputs: Sequence[Output], inputs: Sequence[Inputs]
    ) -> None:
        self._sides, self.inputs = sides, inputs
        self.plain = [self._evaluate(side, None) for side in range(2)]
        self.known = {
            k: output
            for k, output in enumerate(outputs)
            if all(number in run.outputs for number, run in zip(output.numbers, self.plain))
        }

    def _evaluate(self, side: int, trial: int | None) -> Evaluation:
        with self._sides[side].in_force():
            return self._sides[side].stages.evaluate(0, self.inputs[side], trial)

    @property
    def uses_library(self) -> bool:
        """Whether a real call's result stands in, with the rounding errors that it has."""
        return any(isinstance(key, LibraryOperand) for run in self.plain for key in run.outputs)

    def values(self, k: int, side: int) -> Array:
        output = self.known[k]
        return output.part(side, self.plain[side].outputs[output.numbers[side]].values)

    def copies(self, k: int, side: int) -> list[Array]:
        """The first device's, and those of any devices that disagree with it."""
        output = self.known[k]
        others = self.plain[side].replicas.get(output.numbers[side], ())
        return [self.values(k, side), *(output.part(side, x) for x in others)]

    @cached_property
    def reference(self) -> Reference:
        """OTHER's."""
        return Reference(self._moved)

    def _moved(self, trial: int | None) -> Observed:
        moved: dict[Hashable, Observation] = {}
        own_trial, side = divmod(trial or 0, 2)
        tried: Mapping[Hashable, Observation] = {}
        if trial is not None:
            tried = self._evaluate(side, own_trial).outputs
        for k, output in self.known.items():
            x, dtype = self.values(k, 1), output.dtype
            if output.numbers[side] in tried:
                disturbed = output.part(side, tried[output.numbers[side]].values)
                x = _shifted(x, self.values(k, side), disturbed)
            moved[k] = Observation(x, "f32" if epsilon(dtype) > FLOAT32 else dtype)
        return moved

    def difference(self, k: int) -> Difference | None:
        copies = [*self.copies(k, 0), *self.copies(k, 1)[1:]]
        return next(filter(None, (self.reference.difference(k, x) for x in copies)), None)

    def explains(self, k: int, ours: Array, theirs: Array) -> bool:
        """Whether float32's rounding is enough for the difference between two real results."""
        return not self.reference.difference(k, _shifted(self.values(k, 1), theirs, ours))


def _shifted(x: Array, plain: Array, disturbed: Array) -> Array:
    if x.dtype == bool:
        return np.asarray(x ^ plain ^ disturbed)
    with np.errstate(all="ignore"):
        error = disturbed - plain
        return np.asarray(x + np.where(np.isfinite(error), error, error.dtype.type(0)))
