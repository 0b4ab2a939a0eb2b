"""`same` means the same function of the same arguments."""

import importlib.util
import json
import random
import shutil
import subprocess
import sys
import textwrap
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covan_jax as covan
from covan_jax.capture import capture
from tests.regression.programs import HEADER, last_stage, lines, of_kind, traced, written

ROW = np.arange(8, dtype="float32")
STATE = {"params": np.ones((8, 8), "float32"), "ema": np.zeros((8, 8), "float32")}


def said(comparison):
    return {it.place.line: it.message for it in of_kind(comparison, "program")}


def dumped(folder, fn, *args):
    """As XLA's flags alone would leave it."""
    jax.jit(fn).lower(*args).compile({"xla_dump_to": str(folder)})
    return folder


def test_another_argument_is_found_at_the_line_that_reads_it(tmp_path):
    source = """
    def f(state, x):
        x = jnp.sin(x)
        y = x @ state["KEY"]
        return jnp.tanh(y)
    """
    old, new = (traced(tmp_path / "m.py", source.replace("KEY", k), STATE, ROW) for k in STATE)
    result = covan.diff(old, new)
    assert (result.verdict, result.first_difference) == ("changed", "jaxpr")
    assert said(result) == {5: "reads state['ema'] in place of state['params']"}


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ((lambda a, b: -a, ROW, ROW), (lambda a, b: -b, ROW, ROW), "changed"),
        ((lambda a, b: -a, ROW, ROW), (lambda b, a: -a, ROW, ROW), "changed"),
        ((lambda a, b: -a, ROW, ROW), (lambda u, v: -u, ROW, ROW), "same"),
        (
            (lambda s: -s["/a/w/x"], {"/a/w/x": ROW, "/b/w/x": ROW}),
            (lambda s: -s["/b/w/x"], {"/a/w/x": ROW, "/b/w/x": ROW}),
            "changed",
        ),
        ((lambda a, b: a, ROW, ROW), (lambda a, b: b, ROW, ROW), "changed"),
        ((lambda s: -s["b"], {"b": ROW}), (lambda s: -s["b"], {"a": ROW, "b": ROW}), "same"),
        ((lambda s: -s["b"], {"b": ROW}), (lambda s: -s["c"], {"c": ROW}), "same"),
        (
            (lambda s: s["a"] - s["b"], {"a": ROW, "b": ROW}),
            (lambda s: s["b"] - s["c"], {"b": ROW, "c": ROW}),
            "changed",
        ),
        (
            (lambda s: s["a"] - s["b"], OrderedDict(a=ROW, b=ROW)),
            (lambda s: s["a"] - s["b"], OrderedDict(b=ROW, a=ROW)),
            "same",
        ),
        (
            (lambda s: s["a"] - s["b"], OrderedDict(a=ROW, b=ROW)),
            (lambda s: s["b"] - s["a"], OrderedDict(b=ROW, a=ROW)),
            "changed",
        ),
        (
            (lambda x: {"loss": -x, "z": x * x}, ROW),
            (lambda x: {"aux": -x, "loss": x * x}, ROW),
            "changed",
        ),
    ],
)
def test_arguments_and_results_go_by_position_and_key(old, new, verdict):
    assert covan.diff(covan.trace(*old), covan.trace(*new)).verdict == verdict


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(3, "float32"), (40_000, "float32"), (40_000, "int32"), (40_000, "bfloat16")],
)
def test_each_element_of_a_constant_counts(tmp_path, rows, dtype):
    source = """
    def make(first, second):
        def f(x):
            y = jnp.sin(first * x)
            z = jnp.cos(second * x)
            return y + z
        return f
    """
    make = written(tmp_path / "m.py", source)["make"]
    first, second = np.random.default_rng(0).integers(-99, 99, (2, rows, 8)).astype(dtype)
    edited = second.copy()
    edited[rows // 2, 3] += 1
    covan.trace(make(first, second), ROW).save(tmp_path / "old.covan")

    def against(*tables):
        return covan.diff(tmp_path / "old.covan", covan.trace(make(*tables), ROW))

    again = against(first.copy(), second.copy())
    assert (again.verdict, again.notes) == ("same", [])
    result = against(first, edited)
    assert (result.verdict, result.first_difference) == ("changed", "jaxpr")
    assert lines(result.findings) == {6} and "another constant array" in said(result)[6]
    assert against(second, first).verdict == "changed"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "uint8", "bool"])
def test_a_digest_is_the_same_whether_or_not_the_dump_has_the_elements(monkeypatch, dtype):
    table = np.random.default_rng(0).integers(-(2**31), 2**31, 300) // 7 ** (np.arange(300) % 13)
    table = table.astype(dtype)

    def f(x):
        return jnp.where(x, table, table[::-1].copy())

    printed = covan.trace(f, np.ones(300, bool))
    monkeypatch.setattr("covan_jax.capture.description.MAX_DUMPED_ELEMENTS", 0)
    options = {"xla_dump_large_constants": False}
    elided = covan.trace(f, np.ones(300, bool), compiler_options=options)
    assert covan.diff(printed, elided).verdict == "same"


def test_what_a_dump_leaves_out_is_not_claimed(tmp_path):
    table = np.arange(64, dtype="float32").reshape(8, 8)
    old, new = (dumped(tmp_path / f"{k}", lambda x, k=k: x @ (k * table), ROW) for k in (1, 2))
    result = covan.diff(old, new)
    assert (result.verdict, result.exit_status) == ("inconclusive", 0)
    assert "are not compared" in result.notes[-1]
    assert covan.diff(old, old).verdict == "same"
    capture(lambda x: x @ table, (ROW,), {}, tmp_path / "captured")
    assert covan.diff(old, tmp_path / "captured").verdict == "inconclusive"


def test_dumps_have_only_the_names_of_arguments(tmp_path):
    def verdict(old, new, *args):
        shutil.rmtree(tmp_path)
        folders = dumped(tmp_path / "a", old, *args), dumped(tmp_path / "b", new, *args)
        return covan.diff(*folders).verdict

    assert verdict(lambda s: -s["params"], lambda s: -s["ema"], STATE) == "changed"
    assert verdict(lambda s: -s["ema"], lambda s: -s["ema"], STATE) == "same"
    callbacks = (lambda x, fn=fn: jax.pure_callback(fn, x, x) for fn in (np.sin, np.cos))
    assert verdict(*callbacks, ROW) == "inconclusive"
    assert verdict(lambda a, b: -a, lambda a, b: -b, ROW, ROW) == "inconclusive"


def test_a_dump_is_the_same_as_its_own_text(tmp_path):
    lowered = jax.jit(lambda x, w: jax.lax.fori_loop(0, 9, lambda _, y: y @ w, x)).lower(
        *STATE.values()
    )
    (tmp_path / "m.txt").write_text(lowered.compile({"xla_dump_to": f"{tmp_path}/d"}).as_text())
    assert covan.diff(tmp_path / "d", tmp_path / "m.txt").verdict == "same"


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ('backend_config={"a":"1","b":[]}', r'backend_config="{\"a\": \"1\"}"', "same"),
        ('backend_config={"a":"1","b":"2"}', 'backend_config={"b":"1","a":"2"}', "changed"),
        ("backend_config={a = 1, b = [2, 3]}", "backend_config={b = [2, 3], a = 1}", "same"),
        ("backend_config={a = 1, b = [2, 3]}", "backend_config={a = 1, b = [3, 2]}", "changed"),
        ('backend_config={name = "a"}', 'backend_config={name = "b"}', "changed"),
        ('frontend_attributes={a="1",b="2"}', 'frontend_attributes={b="2",a="1"}', "same"),
        ("replica_groups={{0,1},{2,3}}", "replica_groups=[2,2]<=[4]", "same"),
        ("replica_groups={{0,2},{1,3}}", "replica_groups=[2,2]<=[4]", "changed"),
    ],
)
def test_the_spelling_of_settings_does_not_count(tmp_path, old, new, verdict):
    call = 'x = f32[4] parameter(0)\nROOT y = f32[4] custom-call(x), custom_call_target="k", '
    result = covan.diff(
        last_stage(tmp_path / "a", call + old), last_stage(tmp_path / "b", call + new)
    )
    assert result.verdict == verdict


def test_the_code_and_the_data_of_a_callback_count(tmp_path):
    source = """
    import numpy as np
    SCALE = np.float32(2)
    def host(x):
        return np.sin(x) * SCALE
    def f(x):
        return jax.pure_callback(np.vectorize(host, ['float32']), x, x) + 1
    """
    old = traced(tmp_path / "m.py", source, ROW)
    moved = traced(tmp_path / "n.py", "\n    # moved" + source.replace("host", "other"), ROW)
    assert covan.diff(old, moved).verdict == "same"
    for edit in ("sin", "cos"), ("(2)", "(3)"):
        result = covan.diff(old, traced(tmp_path / "m.py", source.replace(*edit), ROW))
        assert said(result) == {8: "calls back to other Python code or data"}


@pytest.mark.slow
def test_how_a_shard_map_joins_its_results_counts(tmp_path):
    source = """
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    x = jax.ShapeDtypeStruct((4, 4), "float32", sharding=NamedSharding(mesh, P("x", "y")))
    def f(x):
        return jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("x", "y"), out_specs=P("x", "y"))(x)
    def program():
        return f, (x,)
    """

    def answer(edited):
        for name, text in ("old", source), ("new", edited):
            (tmp_path / f"{name}.py").write_text(HEADER + textwrap.dedent(text).lstrip())
        arguments = "diff old.py:program new.py:program --devices 4 --json answer.json".split()
        subprocess.run([sys.executable, "-m", "covan_jax", *arguments], cwd=tmp_path, check=True)
        return json.loads((tmp_path / "answer.json").read_text())

    swapped = answer(source.replace('out_specs=P("x", "y")', 'out_specs=P("y", "x")'))
    assert [finding["line"] for finding in swapped["findings"]] == [8]
    assert answer(source.replace('"x"', '"z"'))["verdict"] == "same"


KERNEL = """
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
def kernel(x, o):
    o[...] = jnp.sin(x[...]) * 2
def f(x):
    return pl.pallas_call(kernel, out_shape=x, compiler_params=triton.CompilerParams())(x)
"""


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs CUDA's plugin")
def test_only_the_body_of_a_pallas_kernel_counts(tmp_path):
    def record(folder, source):
        return traced(tmp_path / folder / "k.py", source, np.ones(128, "float32"), target="h100")

    old = record("first", KERNEL)
    split = KERNEL.replace("o[...] = jnp.sin(x[...]) *", "y = jnp.sin(x[...])\n    o[...] = y *")
    for source in KERNEL, f"# A note\n{split}", KERNEL.replace("kernel", "renamed"):
        assert covan.diff(old, record("another checkout", source)).verdict == "same"
    result = covan.diff(old, record("first", KERNEL.replace("* 2", "* 30")))
    assert (result.verdict, lines(result.findings)) == ("changed", {8})


# A program is a chain of steps, each with its choices. An edit makes one choice anew.
STEPS = {
    "x @ state[{}]": ["'params'", "'ema'", "'slow'"],
    "x + rows[{}]": ["0", "1", "2"],
    "x * {}": ["u", "v"],
    "x + SMALL[{}]": ["0", "1", "2"],
    "x * np.float32({})": ["1.5", "1.5000001", "-1.5"],
    "x @ TABLES[{}]": ["0", "1", "2"],
    "x + (HUGE[{}] * x).max(0)": ["0", "1", "2"],
    "x + jnp.{}(x)": ["sin", "tanh", "abs"],
    "jnp.roll(x, {})": ["1", "2", "-1"],
    "x[ORDERS[{}]]": ["0", "1", "2"],
    "jax.lax.fori_loop(0, {}, lambda i, y: y * 0.9 + i, x)": ["3", "4"],
    "jax.lax.scan(lambda y, row: (y / 2 + row, ()), x, TABLES[{}])[0]": ["0", "1", "2"],
    "jax.lax.cond(x[0] != 7, lambda: x + SMALL[{}], lambda: x)": ["0", "1", "2"],
    "x + jax.random.normal(jax.random.key({}), (8,))": ["0", "1"],
    "x + jax.pure_callback(np.{}, x, x)": ["sin", "cos"],
}


def variants(rng, shape):
    """Three arrays that differ in one element."""
    arrays = [rng.normal(size=shape).astype("float32") / 3] * 3
    arrays = [array.copy() for array in arrays]
    for number, array in enumerate(arrays[1:], 1):
        array.flat[rng.integers(array.size)] = 50 * number
    return arrays


def assert_no_edit_is_the_same(seeds):
    rng, effective = np.random.default_rng(0), 0
    names = {"jax": jax, "jnp": jnp, "np": np, "ORDERS": [rng.permutation(8) for _ in range(3)]}
    names |= {"SMALL": variants(rng, 8), "TABLES": variants(rng, (8, 8))}
    names["HUGE"] = variants(rng, (32_000, 8))
    state = dict(zip(("params", "ema", "slow"), variants(rng, (8, 8))))
    args = state, variants(rng, 8), *rng.normal(size=(3, 8)).astype("float32")

    def function(steps):
        body = "".join(f"    x = {step.format(choice)}\n" for step, choice in steps)
        exec(f"def f(state, rows, u, v, x):\n{body}    return x", names)
        return names["f"]

    for seed in seeds:
        chance, edited = random.Random(seed), list(STEPS)[seed % len(STEPS)]
        around = [(step, chance.choice(STEPS[step])) for step in chance.sample(list(STEPS), 2)]
        at = chance.randrange(3)
        old, new = (
            [*around[:at], (edited, choice), *around[at:]]
            for choice in chance.sample(STEPS[edited], 2)
        )
        baseline = covan.trace(function(old), *args)
        if not np.array_equal(*(jax.jit(function(steps))(*args) for steps in (old, new))):
            effective += 1
            verdict = covan.diff(baseline, covan.trace(function(new), *args)).verdict
            assert verdict in ("changed", "regressed"), (old, new)
        if seed % 4 == 0:
            assert covan.diff(baseline, covan.trace(function(old), *args)).verdict == "same", old
    assert effective >= 0.8 * len(seeds)


def test_an_edit_that_changes_an_output_is_never_the_same():
    assert_no_edit_is_the_same(range(len(STEPS)))


@pytest.mark.slow
def test_nor_are_more_of_them():
    assert_no_edit_is_the_same(range(len(STEPS), 8 * len(STEPS)))
