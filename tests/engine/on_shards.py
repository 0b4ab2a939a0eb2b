"""Judges the records of sharded programs, in a process of its own that has eight devices.

python -m tests.engine.on_shards cpu|gspmd|h100 NAME_OR_SEED...
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np

import hlo
from covan_jax.capture import capture
from covan_jax.engine import follow
from covan_jax.modes import inverse, locate
from hlo import opcodes, semantics
from tests.dumps import disguise, only_ends, rewrite_dump
from tests.hlo.semantics.on_devices import DEVICES, program_named, sharding_of

CLOSE = 2e-3, 2e-3  # XLA rounds the constants that it folds, and a sine can magnify that


def tensors_on_devices(module, arguments):
    """Each device's outputs, and by instruction id and device the results of each time that it ran."""
    seen = defaultdict(list)

    def watch(device, id, instruction, operands, value):
        seen[id, device].append(jax.tree.leaves(value))

    return semantics.run_on_devices(module, arguments, watch), seen


def evaluate(folder, arrays):
    """The tensors of the first stage and of the last, and whether their outputs differ."""
    stages = hlo.open_dump(folder).stages
    partitioned = [stage.pass_name for stage in stages].index("spmd-partitioning")
    first, before, last = (hlo.parse(stages[k].read()) for k in (0, partitioned - 1, -1))
    pairs = zip(arrays, before.entry.parameters, strict=True)
    shards = [semantics.split(x, sharding_of(parameter), DEVICES) for x, parameter in pairs]
    wholes, before_tensors = tensors_on_devices(first, [arrays] * DEVICES)
    pieces, last_tensors = tensors_on_devices(last, list(zip(*shards)))
    root, wholes = sharding_of(before.entry.root), jax.tree.leaves(wholes[0])
    outputs = zip(*map(jax.tree.leaves, pieces)), root.elements or [root] * len(wholes), wholes
    same = all(
        np.allclose(semantics.assemble(shards, sharding, whole.shape), whole, *CLOSE, True)
        for shards, sharding, whole in zip(*outputs, strict=True)
    )
    return before_tensors, last_tensors, not same


def holds(link, whole, pieces, device):
    """Whether a device has what the link says of it. `pieces` has each device's tensor."""
    shard, whole = link.shard, np.asarray(whole)
    group = next((group for group in shard.summed if device in group), None) if shard else None
    got = sum(np.ravel(pieces[other]).astype(complex) for other in group or [device])
    got = got[locate(inverse(link.modes), locate(link.origin_modes, np.arange(got.size)))]
    if shard:
        whole = whole[
            tuple(slice(n, n + size) for n, size in zip(shard.starts[device], shard.dims))
        ]
        got = got.reshape(shard.dims)[tuple(map(slice, whole.shape))]
    return np.allclose(np.ravel(got), np.ravel(whole).astype(complex), *CLOSE, True)


def false_links(record, first, last):
    """The claims of `same_value` that the numbers refute, and how many were held against them."""
    false, judged = [], 0
    for instruction in record.tables.instructions:
        runs = [last.get((instruction.id, device)) for device in range(DEVICES)]
        landed = all(runs) and not opcodes.is_in_flight(instruction.opcode)
        for link in instruction.same_value if landed else ():
            origin = record.tables.origins[link.origin].id
            if link.origin_modes is None or (origin, 0) not in first:
                continue
            judged += 1
            pieces = [run[0][link.result] for run in runs]
            for device in range(DEVICES):
                wholes = (run[link.origin_result] for run in first[origin, device])
                if not any(holds(link, whole, pieces, device) for whole in wholes):
                    false.append((instruction.id, origin, device))
                    break
    return false, judged


def reasons(record):
    """Of the kernels that are inferred."""
    kernels = (record.tables.instructions[kernel] for kernel in record.kernels)
    return [str(record.tables.reasons[it.reason]) for it in kernels if it.evidence == "inferred"]


def judge(mode, name, folder, thorough):
    function, arguments = program_named(name)
    dump, target = folder / "dump", "h100" if mode == "h100" else None
    capture(
        jax.jit(function, keep_unused=True), arguments, {}, dump, target=target, devices=DEVICES
    )
    first, last, miscompiled = evaluate(dump, list(map(np.asarray, jax.tree.leaves(arguments))))
    record = follow(dump)
    false, judged = false_links(record, first, last)
    instructions = record.tables.instructions
    found = {
        "name": name,
        "kernels": len(record.kernels),
        "inferred": reasons(record),
        "miscompiled": miscompiled,
        "false": false,
        "judged": judged,
        "shards": sum(bool(link.shard) for it in instructions for link in it.same_value),
    }
    if thorough:
        ends = follow(only_ends(dump, folder / "ends"))
        blind = follow(rewrite_dump(dump, folder / "blind", disguise))
        found["false"] += false_links(ends, first, last)[0]
        found["inferred_from_ends"] = reasons(ends)
        found["inferred_when_blind"] = reasons(blind)
    return found


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mode, *names = sys.argv[1:]
    jax.config.update("jax_use_shardy_partitioner", mode != "gspmd")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(judge(mode, name, Path(folder), not name.isdigit())), flush=True)
