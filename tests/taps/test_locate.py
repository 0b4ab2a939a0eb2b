import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import covan_jax as covan
from covan_jax import modes
from tests.taps.lines import line

X = np.ones((3, 5), "float32")


def f(x, y):
    waves = checkpoint_name(jnp.sin(x), "waves")
    counts = y.astype(int)
    grown = counts + 5
    both = (grown + 7) * waves
    return both.T.reshape(-1)


@pytest.fixture(scope="module")
def record():
    return covan.trace(f, X, X)


def test_a_name_leads_to_the_instruction_that_made_its_tensor(record):
    (tensor,) = covan.locate(record, "waves").tensors
    best = tensor.places[0]
    assert record.tables.instructions[best.instruction].opcode == "sine"
    assert (best.dtype, best.dims, best.layout) == ("f32", (3, 5), "{1,0}")
    assert (best.arrangement, best.stored) == ("same", False)
    assert record.tables.instructions[record.find_instruction(best.kernel)].opcode == "fusion"


def test_the_index_map_leads_to_the_stored_elements(record):
    *_, tensor = covan.locate(record, line(f, "both =")).tensors
    (stored,) = [place for place in tensor.places if place.stored]
    source = np.arange(15).reshape(3, 5)
    held = source.T.reshape(-1)
    assert stored.dims == (15,)
    assert (held[modes.locate(stored.index_map, np.arange(15))] == source.reshape(-1)).all()


def test_a_tensor_that_is_gone_names_its_pass_and_its_neighbours(record):
    location = covan.locate(record, line(f, "grown ="))
    (tensor,) = location.tensors
    assert (tensor.places, tensor.decided_by) == ((), "algsimp")
    assert [it.primitive for it in (*tensor.before, *tensor.after)] == [
        "convert_element_type",
        "add",
    ]
    assert "by algsimp" in str(location)
    assert json.loads(json.dumps(location.to_dict()))["tensors"][0]["fate"] == "rewritten"


def test_a_saved_record_needs_no_jax(record, tmp_path):
    record.save(tmp_path / "f.covan")
    script = (
        "import sys, covan_jax as covan; print(covan.locate(covan.load(sys.argv[1]), 'waves'));"
        "assert 'jax' not in sys.modules"
    )
    shown = subprocess.check_output([sys.executable, "-c", script, tmp_path / "f.covan"], text=True)
    assert "f32[3,5]{1,0}" in shown


@pytest.mark.slow
def test_each_target_has_its_own_answer():
    pytest.importorskip("jax_cuda12_plugin")
    step = covan.track(f)
    step(X, X)
    location = step.locate("waves", target="h100")
    assert location.to_dict()["target"] == "h100"
    assert location.tensors[0].places[0].kernel != step.locate("waves").tensors[0].places[0].kernel
