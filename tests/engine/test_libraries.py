"""On the steps of real libraries nearly every link is established, and the rest say why not.

`make test-libraries` installs the libraries, and stops if one does not import.
"""

import runpy
from importlib.util import find_spec

import pytest

import covan_jax as covan
from tests import library_programs

pytestmark = pytest.mark.slow

PROGRAMS = [
    "blackjax_adaptation",
    "blackjax_nuts",
    "blackjax_smc",
    "diffrax_stiff",
    "diffrax_stochastic",
    "diffrax_training",
    "mjx_step",
    "numpyro_nuts",
    "numpyro_svi",
    "optimistix_bfgs",
    "optimistix_least_squares",
    "optimistix_newton",
]


def _traced(program):
    fn, args = program()
    return covan.trace(fn, *args)


def _case(shared, name):
    return _traced(runpy.run_path(str(shared / "cases/libraries" / f"{name}.py"))["program"])


def assert_nearly_exact(record):
    rows = record.to_dict()["instructions"]
    assert [
        row["id"] for row in rows if (row["evidence"] == "inferred") != bool(row["reason"])
    ] == []
    reasons = [rows[kernel]["reason"] for kernel in record.kernels if rows[kernel]["reason"]]
    assert record.kernels
    assert len(reasons) <= 0.05 * len(record.kernels), set(reasons)
    passes = {stage.pass_name for stage in record.tables.stages} | {"stablehlo-export"}
    assert {reason.pass_name for reason in record.tables.reasons} <= passes
    # A fault in a check does not stop the run, so only its reason shows it.
    assert [it for it in record.tables.reasons if "check failed" in it.cause] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_few_kernels_are_inferred(name):
    library = name.partition("_")[0]
    pytest.importorskip("mujoco.mjx" if library == "mjx" else library)
    assert_nearly_exact(_traced(getattr(library_programs, name)))


def test_an_optimiser_is_not_blamed_for_the_loop_before_it(shared):
    pytest.importorskip("diffrax")
    record = _case(shared, "optimizer_blamed_in_loop")
    assert_nearly_exact(record)
    line = record.find_line("optimizer_blamed_in_loop.py:21")
    assert record.source(line).startswith("m, v = ")
    paid = [k for k in record.kernels if line in record.lines_of(record.payers(k).equations)]
    kernels = [record.tables.instructions[kernel] for kernel in paid]
    assert 1 <= len(kernels) <= 2
    assert {(it.shape, it.parent, it.executions) for it in kernels} == {("f32[4]{0}", None, 1)}


def test_the_kinematics_of_mjx_give_a_record(shared):
    pytest.importorskip("mujoco.mjx")
    assert_nearly_exact(_case(shared, "mjx_recursion"))


def test_a_training_step_of_nnx(shared):
    try:
        from flax import nnx  # noqa: F401
    except (ImportError, AttributeError):
        pytest.skip("needs a Flax that has caught up with this JAX")
    assert_nearly_exact(_case(shared, "nnx_train"))


def test_a_decoding_step_of_keras(shared):
    if not find_spec("keras_hub"):  # the case chooses the backend, so it must import Keras first
        pytest.skip("needs keras-hub")
    assert_nearly_exact(_case(shared, "keras_gemma_decode"))
