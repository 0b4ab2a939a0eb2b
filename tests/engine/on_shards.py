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
from hlo import semantics
from tests.dumps import disguise, element_order, only_ends, rewrite_dump
from tests.hlo.semantics.on_devices import DEVICES, program_named, sharding_of


def tensors_on_devices(module, arguments):
    """By instruction id and device: the results of each time that it ran."""
    seen = defaultdict(list)

    def watch(device, id, instruction, operands, value):
        seen[id, device].append(jax.tree.leaves(value))

    semantics.run_on_devices(module, arguments, watch)
    return seen


def evaluate(folder, arrays):
    """The tensors of the first stage and of the last."""
    stages = hlo.open_dump(folder).stages
    partitioned = [stage.pass_name for stage in stages].index("spmd-partitioning")
    first, before, last = (hlo.parse(stages[k].read()) for k in (0, partitioned - 1, -1))
    pairs = zip(arrays, before.entry.parameters, strict=True)
    shards = [semantics.split(x, sharding_of(parameter), DEVICES) for x, parameter in pairs]
    return tensors_on_devices(first, [arrays] * DEVICES), tensors_on_devices(
        last, list(zip(*shards))
    )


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
    return np.allclose(np.ravel(got), np.ravel(whole).astype(complex), 1e-4, 1e-4, equal_nan=True)


def false_links(record, first, last):
    """The claims of `same_value` that the numbers refute, and how many were held against them."""
    false, judged = [], 0
    for instruction in record.tables.instructions:
        runs = [last.get((instruction.id, device)) for device in range(DEVICES)]
        for link in instruction.same_value if all(runs) else ():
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


def answer(record):
    """Without the arrays that its links happen to go through."""
    return [
        (it.origins, it.evidence, [(element_order(link), link.shard) for link in it.same_value])
        for it in record.tables.instructions
    ]


def judge(mode, name, folder, thorough):
    function, arguments = program_named(name)
    dump, target = folder / "dump", "h100" if mode == "h100" else None
    capture(
        jax.jit(function, keep_unused=True), arguments, {}, dump, target=target, devices=DEVICES
    )
    first, last = evaluate(dump, list(map(np.asarray, jax.tree.leaves(arguments))))
    record = follow(dump)
    false, judged = false_links(record, first, last)
    instructions = record.tables.instructions
    found = {
        "name": name,
        "kernels": len(record.kernels),
        "inferred": reasons(record),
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
        pairs = zip(answer(record), answer(blind), strict=True)
        found["other_when_blind"] = sum(named != unnamed for named, unnamed in pairs)
    return found


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mode, *names = sys.argv[1:]
    jax.config.update("jax_use_shardy_partitioner", mode != "gspmd")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(judge(mode, name, Path(folder), not name.isdigit())), flush=True)
