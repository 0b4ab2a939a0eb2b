import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import covan_jax as covan
from covan_jax.capture import load_program
from covan_jax.taps import executables, reading
from tests.taps.eager import assert_taps_equal_eager
from tests.taps.lines import line

needs_hook = pytest.mark.skipif(not executables.has_hook(), reason="needs jax 0.10.2")
pytestmark = needs_hook

RNG = np.random.default_rng(0)
A, B, C = RNG.normal(size=(3, 8, 8)).astype("float32")


def tap_everything(fn, *args, tolerance=2e-4):
    step = covan.track(fn)
    equations = step.provenance(*args).tables.equations
    numbers = [n for n, it in enumerate(equations) if it.fate != "dead"]
    return assert_taps_equal_eager(step, fn, args, numbers, tolerance)


def read_primitives(taps):
    return {it.primitive for rows in taps.about.values() for it in rows if not it.recomputed}


@pytest.fixture(scope="module")
def step():
    @covan.track
    def step(a, b, c):
        product = a * b
        turned = checkpoint_name(jnp.sin(product + c).T, "turned")
        grown = a.astype(int) + 5
        return turned + 1, grown + 7

    return step


def test_a_tensor_inside_a_fusion_is_read_and_the_outputs_keep_their_bits(step):
    selector = line(step, "a * b")
    outputs, taps = step.tap(selector)(A, B, C)
    assert executables.same_bits(outputs, step(A, B, C))
    np.testing.assert_array_equal(taps[selector], [A * B])
    (about,) = taps.about[selector]
    assert not about.recomputed
    assert not step.locate(selector).tensors[0].places[0].stored


def test_a_name_gives_the_axis_order_of_the_source(step):
    _, taps = step.tap("turned")(A, B, C)
    np.testing.assert_allclose(taps["turned"], [np.sin(A * B + C).T], atol=1e-6)
    assert not taps.about["turned"][0].recomputed


def test_an_eliminated_tensor_is_recomputed_and_marked(step):
    selector = line(step, "grown =")
    _, taps = step.tap(selector)(A, B, C)
    np.testing.assert_array_equal(taps[selector], [A.astype(int), A.astype(int) + 5])
    assert [it.recomputed for it in taps.about[selector]] == [False, True]
    assert "recomputed" in str(taps)


def test_taps_are_a_pytree(step):
    _, taps = step.tap("turned", 0)(A, B, C)
    doubled = jax.tree.map(lambda x: 2 * x, taps)
    np.testing.assert_array_equal(doubled[0], [2 * A * B])
    assert doubled.about == taps.about


def test_postprocessing_is_chosen_by_platform_and_does_not_feed_back(step):
    attached = (
        step.postprocess("turned", lambda x: "cpu", platform="cpu")
        .postprocess("turned", lambda x: "anywhere")
        .postprocess(0, lambda x: float(x[0, 1]))
        .postprocess(1, lambda x: "tpu", platform="tpu")
    )
    outputs, results = attached(A, B, C)
    assert results == {"turned": ["cpu"], 0: [float(A[0, 1] * B[0, 1])]}
    assert executables.same_bits(outputs, step(A, B, C))


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda f: f.tap(), "needs a selector"),
        (lambda f: f.tap(1.5), "type float"),
        (lambda f: f.tap("turnd"), "Its names are turned"),
        (lambda f: f.tap(999), "no equation 999"),
        (lambda f: f.tap("test_tap.py:1"), "nearest lines"),
        (lambda f: f.tap(0, direction="backward"), "only forward"),
        (lambda f: f.tap(0, direction="up"), "no direction"),
        (lambda f: f.tap(0, max_iterations=0), "positive integer"),
        (lambda f: f.tap(0).tap(0), "attached to already"),
        (lambda f: f.postprocess(0, 3), "needs a function"),
        (lambda f: f.postprocess(0, abs, platform="npu"), "no platform"),
        (lambda f: jax.jit(f.tap(0)), "cannot go around it"),
    ],
)
def test_bad_input_is_named(step, attach, message):
    with pytest.raises(covan.CovanError, match=message):
        attach(step)(A, B, C)


def test_an_old_jax_is_told_the_version_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 9, 2))
    with pytest.raises(covan.CovanError, match=r"0\.10\.2 or later"):
        covan.track(jnp.sin).tap(0)


def test_outputs_that_change_are_refused(step, monkeypatch):
    edit = executables.with_probes
    monkeypatch.setattr(
        executables, "with_probes", lambda *a: edit(*a).replace(" sine(", " cosine(")
    )
    with pytest.raises(covan.CovanError, match="not bit-identical"):
        step.tap(0)(A, B, C)


def test_a_line_that_only_calls_gives_what_the_call_returns():
    def block(x):
        inner = jnp.sin(x)
        return jax.nn.relu(inner * 2)

    @covan.track
    def f(x):
        hidden = block(x)
        return hidden.sum()

    selector = line(f, "block(x)")
    np.testing.assert_allclose(f.tap(selector)(A)[1][selector], [block(A)], rtol=1e-6)


def test_every_iteration_of_a_scan_in_both_directions():
    def loss(w, xs):
        def cell(h, x):
            return jnp.tanh(h @ w + x), jnp.exp(w).sum() * h

        h, ys = lax.scan(cell, jnp.zeros(8), xs)
        return h.sum() + ys.sum()

    taps = tap_everything(jax.grad(loss), A, B)
    rows = [it for rows in taps.about.values() for it in rows if it.iteration and not it.recomputed]
    assert {it.direction for it in rows} == {"forward", "backward"}
    assert {it.iteration for it in rows} == {(k,) for k in range(8)}


@pytest.mark.slow
def test_branches_and_loops_of_unknown_length_inside_each_other():
    def f(x, counts):
        def outer(x, count):
            def step(state):
                x, k = state
                return lax.cond(k % 3 == 0, jnp.cos, lambda x: jnp.sin(x) @ x / 8, x), k + 1

            return lax.while_loop(lambda state: state[1] < count, step, (x, 0))

        return lax.scan(outer, x, counts)

    taps = tap_everything(f, RNG.normal(size=(40, 40)).astype("float32"), np.array([2, 0, 4]))
    assert {"cos", "sin", "dot_general"} <= read_primitives(taps)


def halve(x):
    def body(x):
        return x * 0.5

    return lax.while_loop(lambda x: x > 1, body, x)


def test_room_grows_with_the_loop_unless_it_is_fixed():
    step, selector = covan.track(jax.jit(halve, donate_argnums=0)), line(halve, "0.5")
    _, taps = step.tap(selector)(jnp.float32(2.0**50))
    assert [float(x) for x in taps[selector]] == [2.0**k for k in range(49, -1, -1)]
    assert not any(it.recomputed for it in taps.about[selector])
    with pytest.raises(covan.CovanError, match="max_iterations=50"):
        step.tap(selector, max_iterations=10)(jnp.float32(2.0**50))


def test_taps_past_the_limit_are_refused():
    with pytest.raises(covan.CovanError, match=f"{reading.MAX_LOG_BYTES:,}"):
        covan.track(halve).tap(line(halve, "0.5"), max_iterations=2**31 - 1)(8.0)


@pytest.mark.parametrize(("length", "unroll"), [(1, 1), (3, 2), (3, True)])
def test_unrolled_scans(length, unroll):
    def f(x, xs):
        return lax.scan(lambda c, x: (c + 1, jnp.sin(c * x)), x, xs, unroll=unroll)[1][-1]

    tap_everything(f, A[0], B[:length])


def test_an_update_in_place_spoils_neither_the_tap_nor_the_argument():
    def update(state, x):
        before = state * 2
        return state.at[3].set(before[0] + x)

    step = covan.track(jax.jit(update, donate_argnums=0))
    tapped = step.tap(line(update, "before ="))
    for _ in range(2):
        state = jnp.arange(6.0)
        output, taps = tapped(state, 1.0)
        np.testing.assert_array_equal(state, np.arange(6.0))
        np.testing.assert_array_equal(output, [0, 1, 2, 1, 4, 5])
        np.testing.assert_array_equal(*taps.values(), [2 * np.arange(6.0)])


def test_a_tensor_is_not_read_from_its_rounded_twin():
    def f(x):
        fine = jnp.sin(x)
        return fine.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16)

    tap_everything(f, A, tolerance=2e-2)
    selector = line(f, "fine =")
    np.testing.assert_allclose(covan.track(f).tap(selector)(A)[1][selector], [np.sin(A)], 1e-6)


@pytest.mark.slow
def test_keys_keywords_static_and_unused_arguments_and_large_constants():
    table = RNG.normal(size=300_000).astype("float32")

    def f(key, unused, power, *, scale):
        noise = jax.random.normal(key, table.shape)
        return {"y": (noise * scale + table) ** power}

    step, key = covan.track(jax.jit(f, static_argnums=2)), jax.random.key(1)
    selector = line(f, "noise =")
    outputs, taps = step.tap(selector)(key, A, 2, scale=3.0)
    assert executables.same_bits(outputs, step(key, A, 2, scale=3.0))
    np.testing.assert_allclose(taps[selector][-1], jax.random.normal(key, table.shape), 1e-5)


def test_effects_happen_once_for_each_call():
    seen = []

    @covan.track
    def f(x):
        y = jnp.sin(x)
        jax.debug.callback(seen.append, y.sum(), ordered=True)
        return y + 1

    _, taps = f.tap(0)(A)
    jax.effects_barrier()
    assert len(seen) == 1
    np.testing.assert_allclose(taps[0], [np.sin(A)], 1e-6)


def test_a_solve_is_tapped_by_its_result():
    @covan.track
    def f(a, b):
        x = jnp.linalg.solve(a, b)
        return x + 1

    selector = line(f, "solve")
    np.testing.assert_allclose(f.tap(selector)(A, B)[1][selector][-1], np.linalg.solve(A, B), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rewrites", "mobilenet_v2", "gpt_scanned"])
def test_every_equation_of_a_workload(shared, name):
    fn, args = load_program(f"{shared}/yardstick/programs.py:{name}")
    rows = [it for rows in tap_everything(fn, *args).about.values() for it in rows]
    assert sum(not it.recomputed for it in rows) > len(rows) / 2
