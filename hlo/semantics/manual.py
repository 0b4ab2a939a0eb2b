"""The borders of a `shard_map` before the partitioner, where tensors are cut up and put together.

Outside them every device holds the whole tensor. Inside, it holds the piece that the manual axes
give it, whole along the other axes. In a dimension's sharding the manual axes come first.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlo import attributes
from hlo.ir import Instruction
from hlo.meshes import MESH, Mesh
from hlo.semantics.collectives import Exchange, Inputs
from hlo.semantics.interpreter import Bound
from hlo.semantics.shards import block
from hlo.semantics.values import Array, Unsupported, Value
from hlo.shapes import Shape
from hlo.sharding import Sharding, on_mesh, sharding
from hlo.walking import split_operand

_ENTRANCES = frozenset({'"SPMDFullToShardShape"', '"xla.sdy.GlobalToLocalShape"'})
_BORDERS = _ENTRANCES | {'"SPMDShardToFullShape"', '"xla.sdy.LocalToGlobalShape"'}
_ON_MESH = re.compile(rf"<(?:@(?P<name>[\w.$-]+)|{MESH}), (?P<axes>\[[^<>]*)>")


def is_border(instruction: Instruction) -> bool:
    return instruction.attributes.get("custom_call_target") in _BORDERS


class _Cut:
    """Which piece of one tensor each device holds, and which devices hold the other pieces."""

    def __init__(self, whole: Shape, piece: Shape, outside: Sharding, devices: int) -> None:
        rank = len(whole.dims)
        self.whole, self.dims = whole.dims, piece.dims
        counts = [size // part if part else 1 for size, part in zip(whole.dims, piece.dims)]
        free, rest = np.divmod(np.array(outside.tiles(rank), int), np.array(counts, int))
        if rest.any():
            raise ValueError(f"its sharding does not cut {whole} into {piece}")
        pieces, within = np.divmod(outside.positions(rank, devices), free)
        summands = outside.unreduced(devices).tolist()
        self.places = list(zip(map(tuple, pieces.tolist()), summands))
        others = np.column_stack([within, outside.manual(devices), outside.replica(devices)])
        groups: dict[tuple[int, ...], list[int]] = {}
        self.peers = [groups.setdefault(tuple(key), []) for key in others.tolist()]
        for device in sorted(range(devices), key=self.places.__getitem__):
            self.peers[device].append(device)


class Entrance(Exchange):
    def __init__(self, bound: Bound, cuts: Sequence[_Cut]) -> None:
        super().__init__(bound)
        self.cuts = cuts

    def sources(self, device: int) -> Sequence[int]:
        return (device,)

    def part(self, device: int) -> Any:
        return tuple(cut.places[device] for cut in self.cuts)

    def compute(self, part: Any, inputs: Inputs) -> Value:
        pieces = []
        for x, cut, (position, summand) in zip(inputs[0], self.cuts, part):
            piece = x[block(position, cut.dims)]
            # Any summands with the right total will do, as only linear functions may read them.
            pieces.append(np.zeros_like(piece) if summand else piece)
        return self.packed(pieces)


class Exit(Entrance):
    def sources(self, device: int) -> Sequence[int]:
        return [peer for cut in self.cuts for peer in cut.peers[device]]

    def part(self, device: int) -> Any:
        return tuple(tuple(cut.places[peer] for peer in cut.peers[device]) for cut in self.cuts)

    def compute(self, part: Any, inputs: Inputs) -> Value:
        sources = iter(inputs)
        wholes: list[Array] = []
        for number, (cut, places) in enumerate(zip(self.cuts, part)):
            pieces = [next(sources)[number] for _ in places]
            whole = np.empty(cut.whole, pieces[0].dtype)
            for piece, (position, summand) in zip(pieces, places):
                at = block(position, cut.dims)
                whole[at] = whole[at] + piece if summand else piece
            wholes.append(whole)
        return self.packed(wholes)


def border(
    bound: Bound, around: Sequence[Instruction], module: Mapping[str, str], devices: int
) -> Exchange:
    """The meaning of one that `is_border`, given its computation and its module's attributes."""
    instruction = bound.instruction
    entering = instruction.attributes["custom_call_target"] in _ENTRANCES
    shapes = bound.operand_shapes, instruction.shape.leaves()
    wholes, pieces = shapes if entering else shapes[::-1]
    outside = _in_shardy(instruction, around, module, entering)
    if outside is None:
        outside = _in_hlo(instruction, around, entering, devices)
    cuts = [_Cut(*each, devices) for each in zip(wholes, pieces, outside, strict=True)]
    return (Entrance if entering else Exit)(bound, cuts)


def _free_unreduced_axis(instruction: Instruction) -> Unsupported:
    return Unsupported(f"{instruction.name} is unreduced along an axis that is not manual")


def _in_hlo(
    instruction: Instruction, around: Sequence[Instruction], entering: bool, devices: int
) -> Sequence[Sharding]:
    """The shardings of the whole tensors, from `sharding` attributes."""
    by_name = {other.name: other for other in around}

    def shardings(name: str) -> Sequence[Sharding]:
        whole, path = split_operand(name)
        found = sharding(by_name[whole].attributes.get("sharding", "{unknown}"))
        return [found.elements[path[0]]] if path and found.elements else found.elements or [found]

    operands = [found for name in instruction.operands for found in shardings(name)]
    results = shardings(instruction.name)
    outside, inside = (operands, results) if entering else (results, operands)
    if any(found.unreduced(devices).any() for found in inside):
        raise _free_unreduced_axis(instruction)
    return outside


def _in_shardy(
    instruction: Instruction,
    around: Sequence[Instruction],
    module: Mapping[str, str],
    entering: bool,
) -> Sequence[Sharding] | None:
    """The same from Shardy's own attributes, if any. Old versions put them on the call."""
    key = "xla.sdy.in_shardings" if entering else "xla.sdy.out_shardings"
    for holder in instruction, *_calls_beside(instruction, around, entering):
        text = holder.attributes.get("frontend_attributes", "")
        if listed := _frontend_attribute(text, key):
            break
    else:
        return None
    manual = set(re.findall(r'"[^"]*"', _frontend_attribute(text, "xla.sdy.manual_axes")))
    for axes in re.findall(r"unreduced=\w*\{([^{}]*)\}", listed):
        if not manual.issuperset(re.findall(r'"[^"]*"', axes)):
            raise _free_unreduced_axis(instruction)
    meshes = module.get("frontend_attributes", "").replace('\\"', '"')
    found = []
    for match in _ON_MESH.finditer(listed):
        name = match["name"]
        mesh = re.search(rf"\b{re.escape(name)} = #sdy\.{MESH}", meshes) if name else match
        if mesh is None:
            raise ValueError(f"there is no mesh {name}")
        found.append(on_mesh(Mesh.read(mesh), match["axes"]))
    return found


def _frontend_attribute(text: str, key: str) -> str:
    match = re.search(rf'{re.escape(key)}=("(?:[^"\\]|\\.)*")', text)
    return attributes.string(match[1]) if match else ""


def _calls_beside(
    instruction: Instruction, around: Sequence[Instruction], entering: bool
) -> list[Instruction]:
    """The call that reads an entrance, or that an exit reads, maybe through a tuple."""

    def read(reader: Instruction) -> set[str]:
        names = {split_operand(name)[0] for name in reader.operands}
        return {tuples.get(name, name) for name in names}

    tuples = {it.name: it.operands[0] for it in around if it.opcode == "get-tuple-element"}
    calls = [it for it in around if it.opcode == "call"]
    if entering:
        return [call for call in calls if instruction.name in read(call)]
    return [call for call in calls if call.name in read(instruction)]
