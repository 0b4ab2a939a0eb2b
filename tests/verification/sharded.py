"""Verifies sharded programs, in a process of its own that has eight devices.

python -m tests.verification.sharded correct|h100 NAME_OR_SEED...
python -m tests.verification.sharded faults FIRST_SEED END
python -m tests.verification.sharded lost_write|wrong_kernel
"""

import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np

import covan_jax as covan
import hlo
from covan_jax.capture import capture
from covan_jax.taps import executables
from hlo import opcodes, semantics
from tests import sharded_programs
from tests.hlo.semantics.on_devices import DEVICES, program_named
from tests.taps.lines import line
from tests.verification.helpers import lines_of

HOSTS = "halo_stencil ring_product split_embedding heat_equation uneven_shards partly_manual"
HOSTS += " sequence_parallel explicit_axes"


def _with(it, **attributes):
    return replace(it, operation=replace(it.operation, attributes=it.attributes | attributes))


def dropped_all_reduce(it, rng):
    if it.opcode == "all-reduce":
        operation = hlo.Operation("tuple" if it.shape.is_tuple else "copy", it.shape, {})
        return hlo.Instruction(it.name, operation, it.operands, is_root=it.is_root)
    return None


def other_groups(it, rng):
    """Two devices change places."""
    if it.opcode not in opcodes.COLLECTIVES or "replica_groups" not in it.attributes:
        return None
    groups = np.array(hlo.device_groups(it, DEVICES))
    if groups.size != DEVICES:
        return None
    a, b = rng.sample(range(DEVICES), 2)
    groups.flat[[a, b]] = groups.flat[[b, a]]
    text = str(groups.tolist()).replace("[", "{").replace("]", "}").replace(" ", "")
    return _with(it, replica_groups=text)


def shifted_offset(it, rng):
    """In the table of where each device's shard begins, or in the step between them."""
    if it.opcode != "constant" or it.shape.dtype not in ("s32", "u32") or not it.shape.size:
        return None
    number = rng.choice(list(re.finditer(r"\d+", literal := it.operation.literal)))
    shifted = f"{literal[: number.start()]}{int(number[0]) + 1}{literal[number.end() :]}"
    return replace(it, operation=replace(it.operation, literal=shifted))


def shifted_halo(it, rng):
    """A neighbour is not sent its rows, or is sent others."""
    if it.opcode == "collective-permute":
        pairs = re.findall(r"\{\d+,\d+\}", it.attributes["source_target_pairs"])
        pairs.remove(rng.choice(pairs))
        return _with(it, source_target_pairs=f"{{{','.join(pairs)}}}") if pairs else None
    if it.opcode == "slice" and (
        bounds := re.search(r"\[([1-9]\d*):(\d+)", it.attributes["slice"])
    ):
        earlier = f"[{int(bounds[1]) - 1}:{int(bounds[2]) - 1}"
        return _with(it, slice=it.attributes["slice"].replace(bounds[0], earlier, 1))
    return None


FAULTS = dropped_all_reduce, other_groups, shifted_offset, shifted_halo


def plant(source, folder, arrays, seed):
    """Copies the dump with a fault that changes an output on some device. Gives its stage.

    The fault lasts for as long as later stages keep the instruction as it was. It is None if the
    program has no place for the seed's kind of fault.
    """
    rng, stages, fault = random.Random(seed), hlo.open_dump(source).stages, FAULTS[seed % 4]
    first = next(n for n, stage in enumerate(stages) if stage.pass_name == "spmd-partitioning")

    def outputs(text):
        module = hlo.parse(text)
        shardings = (hlo.sharding(it.attributes["sharding"]) for it in module.entry.parameters)
        shards = [semantics.split(x, each, DEVICES) for x, each in zip(arrays, shardings)]
        results = semantics.run_on_devices(module, list(zip(*shards)))
        return np.concatenate([np.ravel(x) for x in hlo.leaves(tuple(results))])

    for _ in range(20):
        number = rng.choice([first, rng.randrange(first, len(stages)), len(stages) - 1])
        text = stages[number].read()
        instructions = hlo.instructions_by_name(hlo.parse(text)).values()
        if not (faults := [new for it in instructions if (new := fault(it, rng))]):
            continue
        faulty = rng.choice(faults)
        right = text.split("\n")[hlo.instruction_lines(text)[faulty.name] - 1]
        wrong = f"  {hlo.instruction_text(faulty)}"
        try:
            before, after = outputs(text), outputs(text.replace(right, wrong))
        except semantics.Unsupported:
            continue
        if not np.allclose(before, after, rtol=1e-3, atol=1e-5, equal_nan=True):
            shutil.copytree(source, folder)
            for stage in stages[number:]:
                if right not in (text := stage.read()):
                    break
                (folder / stage.path.name).write_text(text.replace(right, wrong))
            return number
    return None


def faults(first, end):
    """Each must be traced to the very stage in which it was planted."""
    names, missed = HOSTS.split(), 0
    with TemporaryDirectory() as scratch:
        faulty, arrays = Path(scratch, "faulty"), {}
        for seed in range(int(first), int(end)):
            for name in random.Random(seed).sample(names, len(names)):
                if name not in arrays:
                    fn, args = program_named(name)
                    capture(fn, args, {}, Path(scratch, name))
                    arrays[name] = list(map(np.asarray, jax.tree.leaves(args)))
                if number := plant(Path(scratch, name), faulty, arrays[name], seed):
                    break
            result = covan.verify(faulty)
            found = result.verdict, [finding.stage for finding in result.findings[:1]]
            if found != ("mismatch", [number]):
                missed += 1
                kind = FAULTS[seed % 4].__name__
                print(f"seed {seed}: {kind} in stage {number} of {name} gave {found}", flush=True)
            shutil.rmtree(faulty)
    print(f"{int(end) - int(first) - missed} of {int(end) - int(first)} were traced to their stage")
    return missed > 0


def correct(*names, target=None):
    accused = 0
    for name in names or [program.__name__ for program in sharded_programs.PROGRAMS]:
        fn, args = program_named(name)
        result = covan.verify(fn, *args, target=target)
        unevaluated = result.tallies["stages"].unevaluated.keys() - {
            "passed over; see --every-stage"
        }
        if result.findings or unevaluated:
            accused += 1
            print(name, result, flush=True)
    return accused > 0


def lost_write():
    """The partitioner forgets to clamp the start of an update (openxla/xla 49118)."""
    d = sharded_programs.Devices(time=8)

    def append(cache, token, position):
        key = jnp.tanh(token)
        cache = jax.lax.dynamic_update_slice(cache, key[None], (position, 0))
        return cache * 0.5

    args = d.normal((64, 16), "time"), d.normal((16,)), np.int32(64)
    is_lost = np.array_equal(jax.jit(append)(*args), np.asarray(args[0]) * 0.5)
    result = covan.verify(append, *args)
    assert result.verdict == ("mismatch" if is_lost else "same"), str(result)
    if is_lost:
        assert result.findings[0].pass_name == "spmd-partitioning"
        assert lines_of(result, "pass") == [line(append, "dynamic_update_slice")]


def wrong_kernel():
    """The taps read a program that computes another function than its HLO says."""
    d, edit = sharded_programs.Devices(rows=8), executables.with_probes

    def f(x):
        waves = jnp.sin(x)
        return jnp.sort(waves).sum(0)

    right = covan.verify(f, x := d.normal((16, 6), "rows"))
    assert right.verdict == "same" and not right.tallies["kernels"].unevaluated, str(right)
    executables.with_probes = lambda *args: edit(*args).replace(" sine(", " tan(")
    assert lines_of(covan.verify(f, x), "kernel") == [line(f, "jnp.sin")]


def h100(*names):
    return correct(*names, target="h100")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    commands = {
        command.__name__: command for command in (correct, faults, h100, lost_write, wrong_kernel)
    }
    sys.exit(commands[sys.argv[1]](*sys.argv[2:]))
