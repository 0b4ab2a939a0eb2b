"""Each program is compiled in a process of its own, which has eight devices."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

import covan_jax as covan
import hlo
from tests.commands import ROOT
from tests.dumps import disguise, rewrite_dump
from tests.engine.test_real_programs import assert_explained
from tests.versions import SINCE_0_12

GPU = pytest.param(
    "h100",
    marks=[
        pytest.mark.slow,
        pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="needs the gpu extra"),
    ],
)


def _dump(program, target, folder):
    options = ["--devices", "8", *(["--target", target] if target else [])]
    subprocess.run(
        [sys.executable, "covan_jax/capture", f"tests/{program}", folder, *options],
        cwd=ROOT,
        check=True,
    )
    return folder


def _collectives(record):
    """(opcode, bytes, the primitives that caused it or that it is), sorted."""
    found = []
    for collective in record.tables.collectives:
        it = record.tables.instructions[collective.instruction]
        primitives = {
            record.tables.equations[n].primitive for n in it.caused_by or it.equations
        } - {"shard_map"}
        found.append((it.opcode.removesuffix("-start"), collective.bytes, sorted(primitives)))
    return sorted(found)


@pytest.mark.parametrize("target", [None, GPU])
def test_surprise_all_gather(tmp_path, target):
    record = covan.analyze(_dump("questions.py:surprise_all_gather", target, tmp_path))
    assert [it.fate for it in record.tables.equations if it.primitive == "abs"] == ["computed"]
    if SINCE_0_12:
        assert _collectives(record) == []
        return
    size = 32 * 128 * (4 if target else 8)  # a GPU gathers the rows before it makes them complex
    assert _collectives(record) == [("all-gather", size, ["fft"])]
    (gather,) = record.tables.collectives
    instruction = record.tables.instructions[gather.instruction]
    assert (instruction.created_by, instruction.evidence) == ("spmd-partitioning", "checked")
    answer = str(record.why(instruction.id))
    assert all(
        part in answer
        for part in (f"{size:,} bytes", "to P(), for the fft", "jnp.fft.fft(windowed)")
    )


@pytest.mark.parametrize("target", [None, GPU])
def test_collectives_that_the_user_wrote_are_their_equations(tmp_path, target):
    record = covan.analyze(_dump("real_programs.py:manual_collectives", target, tmp_path))
    assert_explained(record)
    written = {
        (opcode, primitive.removesuffix("_invariant"))
        for opcode, _, (primitive,) in _collectives(record)
    }
    assert written == {
        ("all-gather", "all_gather"),
        ("all-reduce", "psum"),
        ("all-reduce", "reduce_sum"),
        ("collective-permute", "ppermute"),
        ("reduce-scatter", "reduce_scatter"),
    }


@pytest.mark.parametrize("target", [None, GPU])
def test_a_sharded_training_step(tmp_path, target):
    dump = _dump("real_programs.py:sharded_training", target, tmp_path / "dump")
    record = covan.analyze(dump)
    assert_explained(record)
    assert len(record.tables.collectives) > 5
    for collective in record.tables.collectives:
        for transfer in record.transfers[collective.instruction]:
            assert transfer.bytes and transfer.axes and set(transfer.axes) <= {"data", "model"}
        assert record.tables.instructions[collective.instruction].caused_by
    assert not any(it.evidence == "inferred" for it in record.tables.instructions)

    # Without names, the structure alone must find the lines that XLA's metadata remembers.
    blind = covan.analyze(rewrite_dump(dump, tmp_path / "blind", disguise))
    module = hlo.parse(hlo.open_dump(dump).stages[-1].read())
    by_name = {
        step.name: step for computation in module.computations for step in computation.instructions
    }
    judged = right = 0
    for it, unnamed in zip(record.tables.instructions, blind.tables.instructions):
        source = module.source(by_name[it.id.split("/")[-1]])
        if it.opcode in ("dot", "tanh", "exponential", "multiply", "subtract") and source.frames:
            equations = [record.tables.origins[origin].equation for origin in unnamed.origins]
            judged += 1
            right += source.frames[0].line in {
                record.line_of(n).line for n in equations if n is not None
            }
    assert right == judged > 20
