"""The answers that users' public questions should get, from the XLA of jax 0.10 and later."""

from collections import defaultdict
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covan_jax as covan
from tests import questions
from tests.versions import ORDERS_READS, SINCE_0_12

needs_plugin = pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="needs the gpu extra")


def _traced(program, **options):
    fn, args = program()
    return covan.trace(fn, *args, **options)


def _with(record, opcode):
    return [it for it in record.tables.instructions if it.opcode == opcode and it.role != "applied"]


def _sources(record, equations):
    """The first word of each of their lines."""
    return sorted({record.source(record.line_of(number)).split()[0] for number in equations})


def test_vanished_line():
    record = _traced(questions.vanished_line)
    (add,), (twelve,) = _with(record, "add"), _with(record, "constant")
    assert _sources(record, add.equations) == ["padded", "return"]
    assert (add.evidence, twelve.created_by) == ("checked", "constant_folding")
    first = record.why(str(record.line_of(0)))
    assert [(row["fate"], row["pass"]) for row in first.equations] == [("rewritten", "algsimp")]
    assert [event["pass"] for event in first.history] == ["algsimp", "constant_folding", "fusion"]
    assert "constant(12)" in str(first)


def test_vanished_overflow():
    record = _traced(questions.vanished_overflow)
    if SINCE_0_12:
        assert [it.fate for it in record.tables.equations] == ["computed", "computed"]
        assert not _with(record, "abs")
        return
    (magnitude,) = _with(record, "abs")
    assert _sources(record, magnitude.equations) == ["power", "return"]
    assert magnitude.created_by == "algsimp"


def test_copy_despite_donation():
    record = _traced(questions.copy_despite_donation)
    copies, count = _with(record, "copy"), 0 if ORDERS_READS else 2
    assert [(it.shape, it.created_by, it.added) for it in copies] == [
        ("f32[50000]{0}", "copy-insertion", True)
    ] * count
    assert [_sources(record, it.caused_by) for it in copies] == [["counters", "ticket"]] * count


def test_copy_in_loop():
    record = _traced(questions.copy_in_loop)
    copies = [it for it in _with(record, "copy") if it.shape.startswith("f32[4096]")]
    assert sorted(it.executions for it in copies) == ([1] if ORDERS_READS else [1, 20, 20])
    for it in copies:
        assert _sources(record, it.caused_by) == ["behind", "return", "served"]


def test_fates_of_rewrites():
    record, found = _traced(questions.rewrites), defaultdict(list)
    for number, it in enumerate(record.tables.equations):
        found[_sources(record, [number])[0]].append(
            f"{it.primitive} {it.fate} {it.decided_by or ''}".strip()
        )
    export = "no-op stablehlo-export"
    rewritten = "computed" if SINCE_0_12 else "rewritten algsimp"
    cancelled = "computed" if SINCE_0_12 else "no-op algsimp"
    assert {name: found[name] for name in "abcdeghkm"} == {
        "a": ["sin computed"],
        "b": ["sin merged cse"],
        "c": [f"add {export}", f"mul {export}"],
        "d": [f"exp {rewritten}", f"exp {rewritten}", "mul computed"],
        "e": ["mul computed", f"exp {cancelled}", f"log {cancelled}"],
        "g": [f"transpose {export}"] * 2 + [f"reshape {export}"] * 2,
        "h": ["div computed"],
        "k": ["iota computed", "cos computed", "mul computed"],
        "m": [
            "tanh computed",
            "cosh dead dce" if SINCE_0_12 else "cosh dead stablehlo-export",
            f"concatenate {export}",
            f"slice {export}",
        ],
    }
    assert {tuple(_sources(record, it.equations)) for it in _with(record, "sine")} == {("a", "b")}


@pytest.mark.parametrize("target", [None, pytest.param("h100", marks=needs_plugin)])
def test_a_recomputation_keeps_its_own_equations(target):
    def loss(x, w):
        return jnp.sin(jax.checkpoint(lambda x: jnp.tanh(x @ w) @ w)(x)).sum()

    x = np.ones((64, 64), "float32")
    record = covan.trace(jax.value_and_grad(loss), x, x, target=target)
    equations = record.tables.equations
    directions = [{equations[n].direction for n in it.equations} for it in _with(record, "tanh")]
    assert set(map(tuple, directions)) == {("forward",), ("recompute",)}


@needs_plugin
def test_a_cublas_epilogue_lists_all_its_equations():
    x, options = (
        np.ones((64, 64), "float32"),
        {"xla_gpu_enable_triton_gemm": False, "xla_gpu_enable_cublaslt": True},
    )
    record = covan.trace(
        lambda x, w, b: jnp.maximum(x @ w + b, 0),
        x,
        x,
        x[0],
        target="h100",
        compiler_options=options,
    )
    (call,) = _with(record, "custom-call")
    assert _primitives(record, call) >= {"dot_general", "add", "max"}
    assert call.evidence != "inferred"


@needs_plugin
def test_a_cudnn_convolution_lists_all_its_equations():
    def layer(x, w, b):
        return jnp.maximum(jax.lax.conv(x, w, (1, 1), "SAME") + b[:, None, None], 0)

    x, w = np.ones((2, 8, 16, 16), "float32"), np.ones((8, 8, 3, 3), "float32")
    record = covan.trace(layer, x, w, w[:, 0, 0, 0], target="h100")
    (call,) = _with(record, "custom-call")
    assert _primitives(record, call) >= {"conv_general_dilated", "add", "max"}
    assert call.evidence != "inferred"


@pytest.mark.parametrize("target", [None, pytest.param("h100", marks=needs_plugin)])
def test_a_library_fusion_lists_all_its_equations(target):
    x = np.ones((256, 512), "float32")
    record = covan.trace(jax.nn.softmax if target else lambda x,: (x * x).sum(-1), x, target=target)
    kernels = [record.tables.instructions[kernel] for kernel in record.kernels]
    (summing,) = [
        it for it in kernels if "reduce_sum" in _primitives(record, it) and it.opcode == "fusion"
    ]
    line = record.tables.final_text.splitlines()[summing.line - 1]
    assert ("__triton" if target else "__ynn") in line
    assert len(_primitives(record, summing)) > 1


def _primitives(record, instruction):
    return {record.tables.equations[number].primitive for number in instruction.equations}


@pytest.mark.parametrize("options_file", [True, False])
def test_a_pass_that_was_not_dumped_is_not_blamed_on_one_that_was(tmp_path, options_file):
    fn, args = questions.rewrites()
    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "algsimp|fusion"}
    jax.jit(fn).lower(*args).compile(compiler_options=options)
    for file in () if options_file else tmp_path.glob("*.debug_options"):
        file.unlink()
    fates = {(it.primitive, it.decided_by) for it in covan.analyze(tmp_path).tables.equations}
    if SINCE_0_12:
        assert {("sin", "passes before algsimp"), ("broadcast_in_dim", "algsimp")} <= fates
    else:
        assert {("sin", "passes before fusion"), ("exp", "algsimp")} <= fates


def _fates(fn, *args):
    return {it.primitive: it.fate for it in covan.trace(fn, *args).tables.equations}


def test_a_branch_that_is_never_selected_is_dead():
    fates = _fates(lambda x: jnp.where(False, jnp.tanh(x @ x), x) + 1, np.ones((4, 4), "float32"))
    assert (fates["dot_general"], fates["tanh"], fates["select_n"]) == ("dead", "dead", "no-op")


@pytest.mark.parametrize("length", [0, 5])
def test_a_carry_that_nothing_reads_is_dead(length):
    def f(x):
        step = lambda c, _: ((jnp.sin(c[0]), jnp.exp(c[1])), None)  # noqa: E731
        return jax.lax.scan(step, (x, x), length=length)[0][0] * 2

    assert _fates(f, np.ones(4, "float32"))["exp"] == "dead"


def test_a_returned_fill_has_its_kernel():
    (zeros,) = covan.trace(lambda: jnp.zeros(4)).tables.equations
    assert zeros.fate == "computed" and zeros.kernels


def test_a_counter_that_wraps_round_is_not_counted():
    def f(x):
        start = jnp.uint8(250), x
        return jax.lax.while_loop(lambda c: c[0] < 255, lambda c: (c[0] + 7, c[1] + 1), start)[1]

    adds = _with(covan.trace(f, np.zeros(2, "float32")), "add")
    if SINCE_0_12:
        assert [(add.evidence, add.executions) for add in adds] == [("bisimilar", None)] * 2
    else:  # XLA runs the body once, where Python runs it 147 times
        assert [add.evidence for add in adds] == ["inferred"]


@pytest.mark.parametrize("name", ["nonzero", "unique"])
def test_rewrites_that_rest_on_a_range_are_checked(name):
    record = covan.trace(lambda x: getattr(jnp, name)(x, size=5), np.ones(16, "float32"))
    assert "inferred" not in {it.evidence for it in record.tables.instructions}
