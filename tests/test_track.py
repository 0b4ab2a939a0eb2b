import copy
import functools
import gc
import inspect
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import layout
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from covan_jax.capture import history
from covan_jax.errors import CovanError
from covan_jax.taps.executables import has_hook
from covan_jax.tracking import trace, track
from covan_jax.watching import watch
from tests.capture.helpers import needs_plugin, primitives

A, B = np.ones(3, "float32"), np.ones(5, "float32")


def wave(x):
    """A docstring."""
    return jnp.sin(x) * 2


def fresh():
    """Functions that JAX has not seen share no caches."""
    return track(lambda x: wave(x))


def latest_lowering(fn):
    with fn.latest.arguments() as (args, kwargs):
        return fn.lower(*args, **kwargs).as_text()


def result_types(provenance):
    return {kind for equation in provenance.tables.equations for kind in equation.results}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def test_it_looks_like_the_jitted_function():
    fn = track(wave)
    assert (fn.__name__, fn.__doc__, fn.__wrapped__) == ("wave", "A docstring.", wave)
    assert inspect.signature(fn) == inspect.signature(wave)
    assert fn.lower(A).as_text() == jax.jit(wave).lower(A).as_text()
    assert fn.eval_shape(A).shape == (3,)
    assert track(fn) is fn
    np.testing.assert_array_equal(copy.copy(fn)(A), jax.jit(wave)(A))


@pytest.mark.parametrize("transform", [jax.vmap, jax.jit, lambda f: jax.grad(lambda x: f(x).sum())])
def test_it_can_be_transformed(transform):
    fn = fresh()
    np.testing.assert_array_equal(transform(fn)(A), transform(jax.jit(wave))(A))
    assert "sine" in latest_lowering(fn)
    fn(B)
    transform(fn)(A)
    assert "5xf32" in latest_lowering(fn)


def test_until_it_has_run_itself_the_latest_transformed_call_counts():
    fn = fresh()
    for x in A, B:
        jax.grad(lambda x: fn(x).sum())(x)
        assert f"{len(x)}xf32" in latest_lowering(fn)


def test_static_donated_and_keyword_arguments():
    @track
    @functools.partial(jax.jit, static_argnums=1, static_argnames="mode", donate_argnums=0)
    def update(state, repeats, *, rate, mode):
        return {"w": getattr(jnp, mode)(state["w"]) * rate * repeats}

    for repeats, mode in ((2, "sin"), (3, "cos"), (2, "sin")):
        state = {"w": jnp.ones(3)}
        expected = update.lower(state, repeats, rate=0.5, mode=mode).as_text()
        update(state, repeats, rate=0.5, mode=mode)
        assert state["w"].is_deleted()
        assert latest_lowering(update) == expected
    before = update.latest
    update({"w": jnp.ones(3)}, 2, rate=0.25, mode="sin")
    assert update.latest is before


def test_methods():
    class Layer:
        scale = 3.0

        @track
        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return x * self.scale

    layer = Layer()
    np.testing.assert_array_equal(layer.apply(A), A * 3)
    assert result_types(layer.apply.provenance()) == {"f32[3]"}


def test_arguments_lower_as_they_did_in_the_call():
    rows = NamedSharding(Mesh(jax.devices()[:1], "rows"), PartitionSpec("rows"))
    fn = track(lambda x, key: x * jax.random.normal(key))
    for x in (A, jnp.ones(3), jax.device_put(A, jax.devices()[0]), jax.device_put(A, rows), 1.0):
        fn(x, jax.random.key(0))
        assert latest_lowering(fn) == fn.lower(x, jax.random.key(0)).as_text()


def test_the_settings_around_the_call_are_remembered():
    spec = PartitionSpec("rows")
    fn = track(lambda x: jax.lax.with_sharding_constraint(x, spec) @ x)
    enter = jax.set_mesh if hasattr(jax, "set_mesh") else lambda mesh: mesh
    with enter(Mesh(jax.devices()[:1], "rows")), jax.default_matmul_precision("highest"):
        fn(A)
    assert "HIGHEST" in fn.provenance().tables.program.stablehlo
    assert jax.config.jax_default_matmul_precision is None


def test_calls_trace_once_keep_no_array_and_write_nothing(scratch):
    traces = []
    fn = track(lambda x: traces.append(1) or x + 1)
    x = jnp.ones(3)
    references = [weakref.ref(x), weakref.ref(fn(x)), weakref.ref(fn(x))]
    del x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert (traces, list(scratch.iterdir())) == ([1], [])


def test_provenance_is_that_of_the_latest_call(scratch):
    fn = fresh()
    seen = []
    for x in (A, A, B, A):
        fn(x)
        seen.append(fn.provenance())
    assert [result_types(each) for each in seen] == [{"f32[3]"}] * 2 + [{"f32[5]"}, {"f32[3]"}]
    assert seen[0] is seen[3] is fn.provenance(A)
    assert fn.provenance(B) is seen[2]
    assert fn.provenance() is seen[0]
    assert list(scratch.iterdir()) == []


def test_a_call_is_noticed_after_the_cache_was_cleared():
    fn = fresh()
    fn(A), fn(A)
    fn.clear_cache()
    fn(B)
    assert "5xf32" in latest_lowering(fn)


@pytest.mark.parametrize("clear", ["everything", "tracked", "jitted"])
def test_a_cleared_cache_shows_a_changed_global(clear):
    activation = [jax.lax.sin]
    jitted = jax.jit(lambda x: activation[0](x))
    fn = track(jitted)
    fn(A), fn(A)
    activation[0] = jax.lax.exp
    {"everything": jax.clear_caches, "tracked": fn.clear_cache, "jitted": jitted.clear_cache}[
        clear
    ]()
    assert primitives(fn.provenance()) == ["sin"]  # which is still what ran last
    assert primitives(fn.provenance(A)) == ["exp"]
    np.testing.assert_array_equal(fn(A), jax.lax.exp(A))
    assert primitives(fn.provenance()) == ["exp"]


@pytest.mark.skipif(not has_hook(), reason="needs a JAX with taps")
def test_taps_follow_a_cleared_cache():
    activation = [jax.lax.sin]
    fn = track(lambda x: checkpoint_name(activation[0](x), "hidden") + 1)
    earlier = fn.tap("hidden")
    for activation[0] in (jax.lax.sin, jax.lax.exp):
        fn.clear_cache()
        for tapped in earlier, fn.tap("hidden"):
            np.testing.assert_array_equal(tapped(A)[1]["hidden"][0], activation[0](A))


@pytest.mark.skipif(not has_hook(), reason="needs a JAX with taps")
@pytest.mark.parametrize("place", [np.asarray, lambda x: jax.device_put(x, jax.devices()[0])])
def test_taps_are_of_the_trace_that_runs_though_a_global_has_changed(place):
    activation = [jax.lax.sin]
    fn = track(lambda x: checkpoint_name(activation[0](x), "hidden") + 1)
    fn(place(A))
    activation[0] = jax.lax.exp
    outputs, taps = fn.tap("hidden")(place(A))
    np.testing.assert_array_equal(outputs, fn(place(A)))
    np.testing.assert_array_equal(taps["hidden"][0], jax.lax.sin(A))


def test_a_description_made_beforehand_gives_way_to_the_trace_that_ran(monkeypatch):
    monkeypatch.setattr(history.History, "_forget", lambda _: None)  # as if JAX evicted the trace
    activation = [jax.lax.sin]
    fn = track(lambda x: activation[0](x))
    fn.provenance(A)
    activation[0] = jax.lax.exp
    fn.clear_cache()
    np.testing.assert_array_equal(fn(A), jax.lax.exp(A))
    assert primitives(fn.provenance()) == ["exp"]


def test_bound_arguments_leave_the_static_ones_static():
    power = jax.jit(lambda x, n: x**n, static_argnums=1)
    x = np.array([-2, 1.1], "float32")
    fn = track(functools.partial(power, x))
    np.testing.assert_array_equal(fn(70), power(x, 70))
    assert primitives(fn.provenance()) == ["integer_pow"]


@pytest.mark.parametrize("donated", [(), (0,)])
def test_an_argument_layout_is_part_of_the_call(donated):
    with_sharding = getattr(layout, "Format", layout.Layout)  # these two were renamed
    of_array = layout.Layout if jax.__version_info__ >= (0, 7) else layout.DeviceLocalLayout
    fn = track(jax.jit(lambda x: x + 1, donate_argnums=donated))
    for order, printed in [((0, 1), "{1,0}"), ((1, 0), "{0,1}")] * 2:
        x = jnp.ones((4, 8))
        fn(jax.device_put(x, with_sharding(of_array(order), x.sharding)))
        assert (
            f"entry_computation_layout={{(f32[4,8]{printed})" in fn.provenance().tables.final_text
        )


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="needs a JAX with references")
def test_a_reference_is_an_argument_like_any_other():
    fn = track(lambda r: r[...] + 1)
    for argument in (A, jax.new_ref(jnp.asarray(B))) * 2:
        fn(argument)
        assert result_types(fn.provenance()) == {f"f32[{argument.shape[0]}]"}


def test_metadata_around_the_call_is_in_its_provenance():
    fn = fresh()
    for _ in range(2):
        with set_xla_metadata(origin="test"):
            fn(A)
        assert 'origin="test"' in fn.provenance().tables.first_text
        fn(A)
        assert 'origin="test"' not in fn.provenance().tables.first_text


def test_calls_with_effects_are_told_apart():
    seen = []
    fn = track(lambda x: jax.debug.callback(seen.append, x) or x + 1)
    for x in (A, B, A):
        fn(x)
        assert result_types(fn.provenance()) == {f"f32[{len(x)}]"}
    jax.effects_barrier()
    assert len(seen) == 3


def test_a_call_with_jit_disabled_is_remembered():
    fn = track(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * 2, x))
    fn(A)
    with jax.disable_jit():
        np.testing.assert_array_equal(fn(B), B * 8)
    assert "f32[5]" in result_types(fn.provenance())
    assert "scan" in primitives(fn.provenance())


def test_a_failed_call_is_not_the_latest_and_fails_in_the_words_of_jax():
    fn = track(lambda x: x + A)
    fn(A)
    before = fn.latest
    with pytest.raises(TypeError, match="incompatible shapes"):
        fn(B)
    with pytest.raises(TypeError, match="Error interpreting argument"):
        fn("text")
    assert fn.latest is before


def test_debug_nans_still_names_the_primitive():
    fn = track(lambda x: jnp.log(x) + 1)
    with jax.debug_nans(True):
        fn(A), fn(A)
        with pytest.raises(FloatingPointError, match="encountered in log"):
            fn(-A)


@pytest.mark.parametrize(
    "outputs", [lambda x: None, lambda x: {"a": (x, [x])}, lambda x: jax.random.key(x.size)]
)
def test_outputs_come_back_as_from_the_jitted_function(outputs):
    fn = track(outputs)
    assert [repr(fn(A)) for _ in range(3)] == [repr(jax.jit(outputs)(A))] * 3
    assert fn._cache_size() == 1


def test_a_known_call_reads_no_argument_in_python(monkeypatch):
    fn = fresh()
    fn(A), fn(B)
    monkeypatch.setattr(history, "Signature", None)
    for x in (A, B, A):
        fn(x)
        assert f"{len(x)}xf32" in latest_lowering(fn)


def test_a_wrapper_that_forwards_to_a_jitted_function_is_called_itself():
    class Counted:
        calls = 0
        jitted = jax.jit(wave)

        def __call__(self, x):
            Counted.calls += 1
            return Counted.jitted(x)

        def __getattr__(self, name):
            return getattr(Counted.jitted, name)

    fn = track(Counted())
    fn(A), fn(B), fn(A)
    assert (Counted.calls, result_types(fn.provenance())) == (3, {"f32[3]"})


def test_a_dropped_function_frees_its_closure():
    def make(weights):
        return track(lambda x: x * weights.sum()), weakref.ref(weights)

    fn, weights = make(np.ones(3))
    fn(A), fn(A)
    del fn
    gc.collect()
    assert weights() is None


def test_a_function_that_was_called_before_it_was_tracked():
    jitted = jax.jit(lambda x: x + 1)
    jitted(A), jitted(B)
    fn = track(jitted)
    fn(A), fn(B)
    assert "5xf32" in latest_lowering(fn)


def test_threads_get_one_result_for_each_signature():
    fn = fresh()

    def work(x):
        fn(x)
        return fn.provenance(x)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, [A, B, A, B]))
    assert results[0] is results[2] is not results[1] is results[3]
    assert result_types(results[1]) == {"f32[5]"}


def test_watch_collects_what_ran():
    ran, idle = fresh(), fresh()
    ran(A), idle(A)
    with watch() as calls:
        ran(A)
        jax.jit(idle).lower(A)
        with watch() as inner:
            fresh()(B)
    idle(B)
    assert calls == [ran, *inner]
    assert result_types(inner[0].provenance()) == {"f32[5]"}


def test_errors_name_their_cause_and_leave_no_dump(scratch):
    with pytest.raises(CovanError, match="has not been called yet"):
        fresh().provenance()
    with pytest.raises(CovanError, match="not arguments for"):
        fresh().provenance("text")
    with pytest.raises(CovanError, match="unknown target"):
        fresh().provenance(A, target="h900")
    with pytest.raises(CovanError, match=r"failed at .*test_track\.py"):
        trace(lambda x, y: x + y, A, B)
    with pytest.raises(CovanError, match="needs a function"):
        track(3)
    assert list(scratch.iterdir()) == []


def test_trace_takes_any_function_and_shows_no_frame_of_covan():
    inner = fresh()
    tables = trace(lambda x: inner(x) + 1, A).tables
    assert {frame.file for frame in tables.frames} == {"tests/test_track.py"}
    assert result_types(track(lambda: jnp.arange(2.0)).provenance()) == {"f32[2]"}


@pytest.mark.parametrize("name", ["größe", "a" * 170, "层" * 100], ids=["ö", "long", "wide"])
def test_any_name_can_be_traced_through_every_pass(name):
    def named(x):
        return wave(x)

    named.__name__ = name
    tables = trace(named, A).tables
    assert (tables.program.name, tables.stages) == (name, trace(wave, A).tables.stages)


@needs_plugin
def test_a_target_is_a_result_of_its_own():
    fn = fresh()
    fn(A)
    assert fn.provenance(target="h100").tables.program.target == "h100"
    assert fn.provenance().tables.program.target is None
