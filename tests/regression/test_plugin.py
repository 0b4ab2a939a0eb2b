import subprocess
import sys

import pytest

from covan_jax import analyze
from covan_jax.errors import CovanError
from covan_jax.guards import Baselines, Compiled, Guard
from covan_jax.provenance import load
from tests.regression.programs import MATRIX, last_stage, written

pytest_plugins = ["pytester"]

MODEL = """
def activation(x):
    y = jnp.tanh(x)
    return y * jnp.cos(x)

def flipped(x):
    return x.T

def f(x):
    h = activation(x) @ x
    unused = jnp.sqrt(x)
    return jnp.exp(h), flipped(x)
"""
UNFUSED = {"xla_disable_hlo_passes": "fusion"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return written(tmp_path_factory.mktemp("project") / "model.py", MODEL)


@pytest.fixture(scope="module")
def records(model, tmp_path_factory):
    guard = Guard(Baselines(tmp_path_factory.mktemp("unused"), "", update=False))
    return [guard(model["f"], MATRIX, compiler_options=it).provenance for it in (None, UNFUSED)]


@pytest.fixture
def compiled(tmp_path):
    def make(record, update=False, test="test_model.py::test_step"):
        return Compiled(record, Baselines(tmp_path / "test_model.py", test, update))

    return make


def test_fused_lines_and_functions(model, records, compiled):
    fused, unfused = map(compiled, records)
    for code in (
        ["model.py:4", "model.py:5"],
        ["model.py:4-5"],
        [model["activation"]],
        ["activation"],
    ):
        fused.assert_fused(*code)
        with pytest.raises(AssertionError, match=r"(?s)3 kernels.*model\.py:4"):
            unfused.assert_fused(*code)
    unfused.assert_fused("activation", kernels=3)


def test_an_assertion_about_nothing_does_not_pass(records, compiled):
    step = compiled(records[0])
    with pytest.raises(AssertionError, match="is in no kernel"):
        step.assert_fused("model.py:4", "model.py:12")
    for code in "model.py:6", "misspelt", "other.py:4", load:
        with pytest.raises(CovanError):
            step.assert_no_copy(code)


def test_copies_by_function_and_size(model, records, compiled):
    step = compiled(records[0])
    step.assert_no_copy(model["activation"])
    step.assert_no_copy(above=MATRIX.nbytes)
    for within in None, model["flipped"], model["f"]:
        with pytest.raises(AssertionError, match=r"256\.0 KiB.*model\.py:8"):
            step.assert_no_copy(within, above=MATRIX.nbytes - 1)


def test_collectives(tmp_path, compiled):
    body = """x = f32[8]{0} parameter(0)
    ROOT y = f32[64]{0} all-gather(x), dimensions={0}, \
    metadata={op_name="jit(f)/fft" source_file="model.py" source_line=9}"""
    step = compiled(analyze(last_stage(tmp_path / "dump", body)))
    step.assert_no_collective(above=256)
    with pytest.raises(AssertionError, match="all-gather, 256 B"):
        step.assert_no_collective("model.py:9")


def test_peak_memory(records, compiled):
    step = compiled(records[0])
    step.assert_peak_memory(under=6 * MATRIX.nbytes)
    with pytest.raises(AssertionError, match="By line"):
        step.assert_peak_memory(under=3 * MATRIX.nbytes)


def test_a_baseline_changes_only_on_request(records, compiled, tmp_path):
    fused, unfused = records
    path = tmp_path / "__covan__" / "test_model" / "test_step.cpu.covan"
    with pytest.raises(AssertionError, match=r"test_model\.py::test_step --covan-update"):
        compiled(fused).assert_baseline()
    assert not path.exists()
    compiled(fused, update=True).assert_baseline()
    compiled(fused).assert_baseline()
    file = path.stat().st_ino
    compiled(fused, update=True).assert_baseline()
    with pytest.raises(AssertionError, match="no longer fused"):
        compiled(unfused).assert_baseline(allow_changes=True)
    assert path.stat().st_ino == file

    compiled(unfused, update=True).assert_baseline()
    compiled(fused).assert_baseline(allow_changes=True)
    with pytest.raises(AssertionError, match="now fused"):
        compiled(fused).assert_baseline()


def test_each_baseline_has_a_file_of_its_own(records, compiled, tmp_path):
    for test in "t.py::test[a/../b]", "t.py::test[a ../b]", "t.py::test[A/../b]":
        step = compiled(records[0], update=True, test=test)
        step.assert_baseline()
    step.assert_baseline("second")
    assert len(list((tmp_path / "__covan__" / "test_model").iterdir())) == 4
    with pytest.raises(CovanError, match="give each baseline a name"):
        step.assert_baseline()


def test_the_plugin_imports_nothing_until_it_is_used():
    script = "import sys, covan_jax.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    ours = {it for it in loaded.split() if it.startswith(("covan", "hlo", "jax", "numpy", "rich"))}
    assert ours == {"covan_jax", "covan_jax.pytest_plugin"}


@pytest.mark.slow
def test_a_users_session_guards_gpu_code(pytester):
    pytest.importorskip("jax_cuda12_plugin")
    source = """
    import jax.numpy as jnp

    def test_step(covan):
        covan(lambda x: jnp.tanh(x) @ x, jnp.ones((64, 64)), target="h100").assert_baseline()
    """
    pytester.makepyfile(test_model=source)
    pytester.runpytest_subprocess().assert_outcomes(failed=1)
    update = pytester.runpytest_subprocess("--covan-update")
    update.stdout.fnmatch_lines(["covan wrote *test_step.h100.covan"])
    pytester.makepyfile(test_model=source.replace("import", "\n\n    import"))
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    pytester.makepyfile(test_model=source.replace("tanh", "exp"))
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["*program*test_model.py:4*"])
