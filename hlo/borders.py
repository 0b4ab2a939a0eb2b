"""The borders of a `shard_map` before the partitioner, where tensors are cut up and put together.

Outside them every device holds the whole tensor. Inside, it holds the piece that the manual axes
give it, whole along the other axes. In a dimension's sharding the manual axes come first.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from hlo import attributes
from hlo.errors import HloError
from hlo.ir import Instruction
from hlo.meshes import MESH, Mesh
from hlo.shapes import Shape
from hlo.sharding import Sharding, on_mesh, sharding
from hlo.walking import split_operand

_ENTRANCES = frozenset({'"SPMDFullToShardShape"', '"xla.sdy.GlobalToLocalShape"'})
_BORDERS = _ENTRANCES | {'"SPMDShardToFullShape"', '"xla.sdy.LocalToGlobalShape"'}
_ON_MESH = re.compile(rf"<(?:@(?P<name>[\w.$-]+)|{MESH}), (?P<axes>\[[^<>]*)>")


def is_border(instruction: Instruction) -> bool:
    return instruction.attributes.get("custom_call_target") in _BORDERS


def is_entrance(instruction: Instruction) -> bool:
    return instruction.attributes.get("custom_call_target") in _ENTRANCES


class Cut:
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


def cuts(
    instruction: Instruction,
    operands: Sequence[Shape],
    around: Sequence[Instruction],
    module: Mapping[str, str],
    devices: int,
) -> list[Cut]:
    """For each tensor of a border, given its computation and its module's attributes."""
    entering, shapes = is_entrance(instruction), (operands, instruction.shape.leaves())
    wholes, pieces = shapes if entering else shapes[::-1]
    outside = _in_shardy(instruction, around, module, entering)
    if outside is None:
        outside = _in_hlo(instruction, around, entering, devices)
    return [Cut(*each, devices) for each in zip(wholes, pieces, outside, strict=True)]


def _free_unreduced_axis(instruction: Instruction) -> HloError:
    return HloError(f"{instruction.name} is unreduced along an axis that is not manual")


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
