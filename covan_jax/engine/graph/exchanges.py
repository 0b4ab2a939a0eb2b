"""Collectives: whose operand each device reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

import hlo
from covan_jax.engine.graph.devices import Mask, table, varying
from covan_jax.modes import Positions, extent, plain
from hlo import Instruction, Module, Shape, opcodes, semantics
from hlo.semantics.reductions import UFUNCS

Array = NDArray[Any]
Read = Callable[[int, Positions], Array]
"""The elements of an operand at some positions, of which the device is the leading digit."""

NOBODY = -1


@dataclass(frozen=True, eq=False)
class Exchange:
    peers: Positions  # for each device, its group in order, or the one that sends to it
    ranks: Positions  # its own place in that group
    involved: Mask  # along the other digits it does the same again
    pattern: bytes  # what it does along these

    @property
    def devices(self) -> int:
        return len(self.peers)

    @property
    def uniform(self) -> bool:
        """Whether a group is all the devices that differ in the involved digits."""
        return self.peers.shape[1] == extent(self.involved) and NOBODY not in self.peers


def exchange_of(instruction: Instruction, devices: int) -> Exchange | None:
    """None if it is no collective, or one that moves its data in a way of its own."""
    opcode = opcodes.without_phase(instruction.opcode)
    if devices == 1 or opcode not in opcodes.COLLECTIVES - {"ragged-all-to-all"}:
        return None
    if opcode == "collective-permute":
        pairs = instruction.attributes.get("source_target_pairs", "")
        return None if "slice_sizes" in instruction.attributes else _permutation(pairs, devices)
    try:
        groups = hlo.device_groups(instruction, devices)
    except hlo.HloError:
        return None
    return _in_groups(tuple(map(tuple, groups)), devices, opcode == "collective-broadcast")


@cache
def _permutation(pairs: str, devices: int) -> Exchange | None:
    numbers, peers = np.array(hlo.ints(pairs), np.int64), np.full((devices, 1), NOBODY)
    if not ((numbers >= 0) & (numbers < devices)).all():
        return None
    peers[numbers[1::2], 0] = numbers[::2]
    return _exchange(peers, np.zeros(devices, np.int64))


@cache
def _in_groups(
    groups: tuple[tuple[int, ...], ...], devices: int, from_first: bool
) -> Exchange | None:
    members = sorted(device for group in groups for device in group)
    if members != list(range(devices)) or len(set(map(len, groups))) > 1:
        return None
    peers, ranks = np.empty((devices, len(groups[0])), np.int64), np.empty(devices, np.int64)
    for group in np.array(groups):
        peers[group], ranks[group] = group, np.arange(len(group))
    return _exchange(peers[:, :1] if from_first else peers, ranks)


def _exchange(peers: Positions, ranks: Positions) -> Exchange:
    own, count = np.arange(len(peers))[:, None], len(peers)
    involved = varying(np.where(peers == NOBODY, count, peers - own))
    rest = own[:, 0] - table(involved, count)
    if ((rest[peers] != rest[own]) & (peers != NOBODY)).any():
        involved, rest = plain(count), np.zeros_like(rest)
    first = np.flatnonzero(rest == 0)
    pattern = np.where(peers[first] == NOBODY, NOBODY, np.searchsorted(first, peers[first]))
    return Exchange(peers, ranks, involved, pattern.tobytes())


@cache
def to_summands(shape: Shape, summed: Mask, devices: int) -> Module:
    """One way to have a tensor as summands: each group's first keeps it, and the rest zeros."""
    pairs = ",".join(f"{{{n},{n}}}" for n in np.flatnonzero(table(summed, devices) == 0))
    return _module(shape, f"collective-permute(x), channel_id=1, source_target_pairs={{{pairs}}}")


@cache
def from_summands(shape: Shape, summed: Mask, devices: int) -> Module:
    firsts = np.arange(devices) - table(summed, devices)
    groups = (",".join(map(str, np.flatnonzero(firsts == first))) for first in np.unique(firsts))
    options = "channel_id=1, use_global_device_ids=true, to_apply=sum"
    return _module(shape, f"all-reduce(x), replica_groups={{{{{'},{'.join(groups)}}}}}, {options}")


def _module(shape: Shape, collective: str) -> Module:
    scalar = f"{shape.dtype}[]"
    terms = f"a = {scalar} parameter(0) b = {scalar} parameter(1) ROOT c = {scalar} add(a, b)"
    entry = f"x = {shape} parameter(0) ROOT y = {shape} {collective}"
    return hlo.parse(f"HloModule summands sum {{ {terms} }} ENTRY main {{ {entry} }}")


def sample_collective(
    exchange: Exchange,
    bound: semantics.Bound,
    result: tuple[int, Shape],
    combiner: str | None,
    at: Positions,
    read: Read,
) -> Array:
    """Some elements of one of its results, given by its number and its shape."""
    (leaf, shape), operand = result, bound.operand_shapes[0]
    opcode = opcodes.without_phase(bound.instruction.opcode)
    device, local = np.divmod(at, shape.size)
    rank, slot = exchange.ranks[device], np.zeros_like(at)
    for dimension in hlo.ints(bound.instruction.attributes.get("dimensions", "")):
        coordinates = list(np.unravel_index(local, shape.dims))
        along, piece = coordinates[dimension], operand.dims[dimension] // exchange.peers.shape[1]
        if opcode == "all-gather":
            slot, coordinates[dimension] = np.divmod(along, operand.dims[dimension])
        elif opcode == "all-to-all":
            slot, coordinates[dimension] = along // piece, rank * piece + along % piece
        else:
            coordinates[dimension] = rank * piece + along
        local = np.ravel_multi_index(coordinates, operand.dims)
    if opcode in opcodes.SUMMING_COLLECTIVES:
        positions = exchange.peers[device] * operand.size + local[:, None]
        terms = read(0, positions.reshape(-1)).reshape(positions.shape)
        if combiner is None:
            return np.asarray(reduce(lambda *pair: bound.called[0].map(pair), terms.T))
        return np.asarray(UFUNCS[combiner].reduce(terms, 1, terms.dtype))
    values = np.zeros(at.shape, semantics.working_dtype(shape.dtype))
    if len(bound.operand_shapes) > 1:  # operand k goes to peer k, and result k comes from there
        for k in np.unique(rank).tolist():
            own = rank == k
            values[own] = read(k, exchange.peers[device[own], leaf] * operand.size + local[own])
        return values
    peer = exchange.peers[device, slot]
    sent = peer != NOBODY
    values[sent] = read(0, peer[sent] * operand.size + local[sent])
    return values
