import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import covan_jax as covan
from covan_jax.capture import capture, load_program
from covan_jax.cli import main
from covan_jax.taps import executables
from covan_jax.verification import checks, stages
from tests.taps.lines import line
from tests.verification import faults
from tests.verification.helpers import X, lines_of, magnitude, needs_hook


def test_an_overflow_that_vanishes_is_traced_to_its_pass_and_lines(unsafe_algebra):
    result = covan.verify(magnitude, np.array([3, -2e30], "float32"))
    assert (result.verdict, result.first_difference) == ("mismatch", "hlo")
    assert result.findings[0].pass_name == "algsimp"
    assert lines_of(result, "pass") == [line(magnitude, "x * x"), line(magnitude, "sqrt")]
    assert covan.verify(magnitude, np.array([3, -2e10], "float32")).verdict == "same"


def test_a_change_that_the_outputs_hide_is_found_by_its_link(unsafe_algebra):
    result = covan.verify(lambda x: magnitude(x) > 1, np.array([3, -2e30], "float32"))
    assert result.tallies["stages"].differed == 0
    assert result.findings[0].pass_name == "algsimp"


def test_instructions_that_cancel_are_blamed(unsafe_algebra):
    def f(x):
        grown = jnp.exp(x)
        back = jnp.log(grown)
        return back + 1

    result = covan.verify(f, np.array([1, 100], "float32"))
    assert lines_of(result, "pass") == [line(f, "jnp.exp"), line(f, "jnp.log")]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rounding_is_no_mismatch(dtype):
    def f(x):
        masked = jnp.where(x > -1, x @ x.T / 7, -1e9)
        return jax.grad(lambda x: jax.nn.relu(x / 3 - 0.1).max(0).sum())(x), jax.nn.softmax(masked)

    result = covan.verify(f, X.astype(dtype))
    assert (result.verdict, result.findings) == ("same", [])
    assert result.tallies["same_value links"].agreed > 20
    assert result.resolution < 40 * float(jnp.finfo(dtype).eps)


@needs_hook
def test_a_kernel_that_disagrees_with_its_hlo(monkeypatch):
    def f(x):
        waves = jnp.sin(x)
        return jnp.sort(waves)

    edit = executables.with_probes
    monkeypatch.setattr(executables, "with_probes", lambda *a: edit(*a).replace(" sine(", " tan("))
    result = covan.verify(f, X)
    assert result.first_difference == "runtime"
    assert lines_of(result, "kernel") == [line(f, "jnp.sin")]


def test_a_lowering_that_disagrees_with_the_jaxpr():
    double = Primitive("double")
    double.def_impl(lambda x: 2 * x)
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))

    def f(x):
        doubled = double.bind(jnp.sin(x))
        return doubled + 1

    result = covan.verify(f, X)
    assert result.first_difference == "stablehlo"
    assert lines_of(result, "lowering") == [line(f, "double.bind")]


@needs_hook
def test_arguments_that_cannot_be_run_twice_are_refused():
    with pytest.raises(covan.CovanError, match="mutable arrays"):
        covan.verify(lambda ref: ref[...] + 1, jax.new_ref(jnp.zeros(3)))
    with pytest.raises(covan.CovanError, match="not shapes"):
        covan.verify(jnp.sin, jax.ShapeDtypeStruct((3,), "float32"))


def test_a_wrong_link_is_refuted(monkeypatch):
    class Mistaken(checks.Links):
        def see(self, seen):
            super().see(seen._replace(value=seen.value.T) if seen.id.startswith("sin") else seen)

    monkeypatch.setattr(checks, "Links", Mistaken)
    result = covan.verify(lambda x: jnp.sin(x) + 1, X)
    assert [finding.kind for finding in result.findings] == ["link"]


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    fn, args = faults.program()
    capture(fn, args, {}, folder)
    return folder, args


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_planted_fault_is_traced_to_its_pass(dump, tmp_path, seed):
    name, number, faulty = faults.plant(dump[0], tmp_path / "dump", dump[1], seed)
    finding = covan.verify(tmp_path / "dump").findings[0]
    assert (finding.pass_name, finding.stage) == (name, number)
    assert any(f"%{faulty.name} " in text for text in finding.after)


@pytest.mark.slow
def test_a_large_program_is_not_evaluated_at_every_stage(dump, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "SCAN_BUDGET", 0)
    _, number, _ = faults.plant(dump[0], tmp_path / "dump", dump[1], 1)
    result = covan.verify(tmp_path / "dump")
    assert result.findings[0].stage == number
    assert result.tallies["stages"].unevaluated.total() > 20


def test_the_command_and_its_exit_status(unsafe_algebra, tmp_path, capsys):
    program = tmp_path / "program.py"
    program.write_text(
        "import numpy as np, jax.numpy as jnp\n"
        "f = lambda x: jnp.sqrt(x * x)\n"
        "fine = lambda: (f, (np.float32(2),))\n"
        "overflows = lambda: (f, (np.float32(2e30),))\n"
    )
    assert main(["verify", f"{program}:fine"]) == 0
    assert main(["verify", f"{program}:overflows", "--json", str(tmp_path / "out.json")]) == 1
    (finding,) = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert (finding["pass"], finding["line"]) == ("algsimp", 2)
    assert main(["verify", str(tmp_path)]) == 2
    assert "holds no HLO dump" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="a fault of jaxlib 0.10.2")
def test_a_real_wrong_kernel(shared):
    fn, args = load_program(f"{shared}/cases/questions.py:wrong_result")
    result = covan.verify(fn, *args)
    assert [result.record.source(it) for it in result.lines(result.findings[0])] == [
        "turned = rotation @ point",
        "return jnp.sum(turned * turned)",
    ]
    assert result.to_dict()["findings"][0]["kernel"] == "ynn_fusion"


@pytest.mark.slow
@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="a fault of jaxlib 0.10.2")
def test_a_real_wrong_pass_for_an_absent_gpu():
    pytest.importorskip("jax_cuda12_plugin")
    a, options = np.tile(X, (8, 8)), {"xla_gpu_enable_triton_gemm": False}
    result = covan.verify(
        lambda a, b, c: (a @ b + c).T, a, a, a[0], target="h100", compiler_options=options
    )
    assert result.findings[0].pass_name == "cublas-gemm-rewriter"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["conjugate_gradient", "lstm", "mobilenet_v2", "rewrites"])
def test_workloads_are_the_same(shared, name, dtype):
    fn, args = load_program(f"{shared}/yardstick/programs.py:{name}")
    result = covan.verify(fn, *jax.tree.map(lambda x: x.astype(dtype), args))
    assert (result.verdict, result.findings) == ("same", [])
