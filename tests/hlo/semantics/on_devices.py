"""Holds the evaluator against XLA, in a process of its own that has eight devices.

python -m tests.hlo.semantics.on_devices cpu|gspmd|h100 NAME_OR_SEED...
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import hlo
from covan_jax.capture import capture
from hlo import semantics
from tests import random_programs, sharded_programs
from tests.hlo.semantics.oracle import assert_same, leaves

DEVICES = 8
TOLERANCE = 2e-3


def program_named(name):
    if name.isdigit():
        return random_programs.sharded_program(int(name))
    return getattr(sharded_programs, name)()


def dump_options(folder):
    return {
        "xla_dump_to": folder,
        "xla_dump_hlo_pass_re": "shardy-xla|sharding-propagation",
        "xla_dump_large_constants": True,
    }


def stages(folder):
    """The stages before the partitioner, and the last."""
    *before, last = (hlo.parse(stage.read()) for stage in hlo.open_dump(folder).stages)
    return before, last


def sharding_of(instruction):
    return hlo.sharding(instruction.attributes.get("sharding", "{replicated}"))


def on_devices(module, before, arrays):
    """Each output's shards. The stage `before` the partitioner says how to split the arrays."""
    shards = [
        semantics.split(x, sharding_of(parameter), DEVICES)
        for x, parameter in zip(arrays, before.entry.parameters, strict=True)
    ]
    # Some random programs go through bfloat16, so results are rounded as XLA rounds them.
    results = semantics.run_on_devices(module, list(zip(*shards)), step=semantics.Rounding())
    return [
        [x.astype("float64") if x.dtype.kind == "f" else x for x in output]
        for output in zip(*map(leaves, results))
    ]


def check_on_cpu(function, arguments, folder):
    """Every device gets what XLA's got, and the stages before the partitioner agree."""
    compiled = jax.jit(function, keep_unused=True).lower(*arguments).compile(dump_options(folder))
    arrays = list(map(np.asarray, jax.tree.leaves(arguments)))
    outputs = jax.tree.leaves(compiled(*arguments))
    before, last = stages(folder)
    order = list(jax.tree.leaves(arguments)[0].sharding.mesh.devices.flat)
    for shards, output in zip(on_devices(last, before[-1], arrays), outputs, strict=True):
        for shard in output.addressable_shards:
            assert_same(shards[order.index(shard.device)], shard.data, TOLERANCE)
    first, *later = (leaves(semantics.run(module, arrays)) for module in before)
    for values in later:
        for x, y in zip(values, first, strict=True):
            assert_same(x, y, TOLERANCE)
    return first, outputs


def check_for_h100(function, arguments, folder):
    """Nothing can run it, so the last stage is held against the first."""
    capture(jax.jit(function, keep_unused=True), arguments, {}, folder, target="h100", devices=8)
    arrays = list(map(np.asarray, jax.tree.leaves(arguments)))
    dumped = hlo.open_dump(folder).stages
    partitioned = [stage.pass_name for stage in dumped].index("spmd-partitioning")
    first, before, last = (hlo.parse(dumped[k].read()) for k in (0, partitioned - 1, -1))
    root, wholes = sharding_of(before.entry.root), leaves(semantics.run(first, arrays))
    outputs = on_devices(last, before, arrays), root.elements or [root] * len(wholes), wholes
    for shards, sharding, whole in zip(*outputs, strict=True):
        assert_same(semantics.assemble(shards, sharding, whole.shape), whole, TOLERANCE)


def check(mode, name):
    function, arguments = program_named(name)
    with tempfile.TemporaryDirectory() as folder:
        if mode == "h100":
            check_for_h100(function, arguments, Path(folder))
            return
        first, outputs = check_on_cpu(function, arguments, folder)
    if not name.isdigit():  # XLA's partitioner gets some random programs wrong.
        for x, y in zip(first, outputs, strict=True):
            assert_same(x, y, TOLERANCE)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mode, *names = sys.argv[1:]
    jax.config.update("jax_use_shardy_partitioner", mode != "gspmd")
    for name in names:
        print(name, flush=True)
        check(mode, name)
