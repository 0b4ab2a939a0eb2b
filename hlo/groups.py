"""Which devices take part in a collective together."""

import re
from functools import lru_cache

from hlo import attributes, opcodes
from hlo.attributes import Numbers
from hlo.errors import HloError
from hlo.ir import Instruction

# Given a channel, these span all partitions, and their groups list replicas.
_ACROSS_BOTH = opcodes.SUMMING_COLLECTIVES | {"all-gather"}
_PAIRS = re.compile(r"_xla_send_recv_source_target_pairs=\"?(\{[{}\d, ]*\})")


def device_groups(instruction: Instruction, devices: int, replicas: int = 1) -> tuple[Numbers, ...]:
    """The devices that run a collective together.

    What the numbers in `replica_groups` stand for depends on the opcode, on `channel_id` and on
    `use_global_device_ids`. Here partition p of replica r is always device `r * devices + p`.

    Args:
        instruction: A collective or its start, a `send` or a `recv`.
        devices: The module's `num_partitions`.
        replicas: Its `replica_count`.

    Returns:
        The devices of each group, in the group's order. For a `collective-permute`, a `send` or a
        `recv`, each pair of a source and a target.

    Raises:
        HloError: The groups are malformed, or name a device that is not there.

    Example:
        >>> text = "e { x = f32[1] parameter(0) ROOT y = f32[4] all-gather(x), channel_id=1 }"
        >>> device_groups(hlo.parse(text).entry.root, 4)
        ((0, 1, 2, 3),)
    """
    opcode, given = opcodes.without_phase(instruction.opcode), instruction.attributes
    if given.get("use_global_device_ids") == "true":
        listed = "devices"
    elif "channel_id" not in given:
        listed = "replicas"
    else:
        listed = "whole replicas" if opcode in _ACROSS_BOTH else "partitions"
    if opcode in ("send", "recv"):
        pairs = _PAIRS.search(given.get("frontend_attributes", ""))
        if not pairs:
            raise HloError(f"{instruction.name} names no sources and targets")
        text = pairs[1]
    else:
        text = given.get("source_target_pairs") or given.get("replica_groups", "")
    if opcode in ("collective-permute", "send", "recv") and not attributes.ints(text):
        return ()
    return _groups(text, listed, devices, replicas)


@lru_cache(maxsize=1024)
def _groups(text: str, listed: str, partitions: int, replicas: int) -> tuple[Numbers, ...]:
    count = {"devices": replicas * partitions, "partitions": partitions}.get(listed, replicas)
    groups = attributes.replica_groups(text) or (tuple(range(count)),)
    if max(map(max, groups)) >= count:
        raise HloError(f"the groups {text[:80]} do not fit {count} {listed}")
    if listed == "devices":
        return groups
    if listed == "partitions":
        return tuple(
            tuple(r * partitions + p for p in group) for r in range(replicas) for group in groups
        )
    if listed == "replicas":
        return tuple(
            tuple(r * partitions + p for r in group) for p in range(partitions) for group in groups
        )
    return tuple(
        tuple(r * partitions + p for r in group for p in range(partitions)) for group in groups
    )
