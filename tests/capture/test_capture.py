import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covan_jax.capture import CaptureError, capture, compilation, equations
from tests.capture.helpers import facts, names, run_script, stage
from tests.engine.source import programs

X = np.ones((4, 4), "float32")


def step(x, scale=2.0):
    with jax.named_scope("block"):
        return jnp.where(x > 0, jnp.sin(x), 0) @ x * scale


@pytest.mark.parametrize("program", [lambda: (step, (X,)), programs.control_flow])
def test_the_last_stage_has_the_names_of_the_executable_that_runs(program, tmp_path):
    fn, args = program()
    jitted = jax.jit(fn)
    expected = jitted(*args)
    compiled = capture(jitted, args, {}, tmp_path)
    running = jitted.lower(*args).compile().as_text()
    assert names(stage(tmp_path, "after")) == names(running) != []
    assert "covan#" not in running + stage(tmp_path, "after")
    assert "covan.capture" not in jitted.lower(*args).as_text()
    np.testing.assert_array_equal(compiled(*args), expected)


def test_the_folder_describes_one_compilation(tmp_path):
    capture(step, (X,), {"scale": 3.0}, tmp_path)
    assert {file.name.split(".")[1] for file in tmp_path.glob("module_*")} == {"jit_step"}
    assert any(tmp_path.glob("*after_pipeline-start*"))
    found = facts(tmp_path)
    assert (found["name"], found["platform"], found["devices"]) == ("step", "cpu", 1)
    assert found["versions"]["jax"] == jax.__version__
    assert found["memory"]["argument"] == X.nbytes + 4
    assert "covan#" not in found["jaxpr"] + found["stablehlo"]
    assert " loc(" not in found["stablehlo"]
    with pytest.raises(CaptureError, match="already holds a dump"):
        capture(step, (X,), {}, tmp_path)


def test_a_function_whose_name_is_not_ascii(tmp_path):
    def größe(x):
        return jnp.sin(x)

    capture(größe, (X,), {}, tmp_path)
    assert "sine" in stage(tmp_path, "after")


def test_a_second_capture_into_the_same_place_dumps_again(tmp_path):
    jitted = jax.jit(step)
    for _ in range(2):
        capture(jitted, (X,), {}, tmp_path)
        assert "sine" in stage(tmp_path, "before")
        for file in tmp_path.iterdir():
            file.unlink()


def test_constants_are_dumped_unless_they_are_huge(tmp_path, monkeypatch):
    table = np.arange(1000, 2000, dtype="float32")
    capture(lambda x: x * table, (1.0,), {}, tmp_path / "whole")
    if "parameter(1)" in stage(tmp_path / "whole", "before"):
        pytest.skip("this release passes constants as arguments")
    assert "1998, 1999" in stage(tmp_path / "whole", "before")
    monkeypatch.setattr(compilation, "MAX_DUMPED_ELEMENTS", 999)
    capture(lambda x: x * table, (1.0,), {}, tmp_path / "elided")
    assert "constant({...})" in stage(tmp_path / "elided", "before")


def test_compiler_options_reach_xla(tmp_path):
    options = {"xla_disable_hlo_passes": "algsimp"}
    capture(lambda x: x / 4, (X,), {}, tmp_path, compiler_options=options)
    assert " divide(" in stage(tmp_path, "after")
    with pytest.raises(CaptureError, match="xla_no_such_option"):
        capture(step, (X,), {}, tmp_path / "bad", compiler_options={"xla_no_such_option": 1})


def test_an_executable_that_differs_from_the_dumped_one_replaces_it(tmp_path):
    lowered = jax.jit(lambda x: x / 4).lower(X)
    dumped = capture(lambda x: x / 4, (X,), {}, tmp_path)
    compilation.keep_running(lowered.compile(), dumped, tmp_path)
    assert any(tmp_path.glob("*buffer-assignment.txt"))
    other = lowered.compile({"xla_disable_hlo_passes": "algsimp"})
    assert compilation.keep_running(other, dumped, tmp_path) is other
    assert stage(tmp_path, "after") == other.as_text()
    assert not any(tmp_path.glob("*buffer-assignment.txt"))


def test_too_many_call_sites_are_refused_before_they_are_unfolded(tmp_path):
    fn = jnp.sin
    for _ in range(24):
        fn = jax.jit(lambda x, inner=fn: inner(inner(x)))
    with pytest.raises(CaptureError, match=f"over {equations.MAX_EQUATIONS:,} equations"):
        capture(fn, (X,), {}, tmp_path)


CACHED = """
import atexit, pathlib, sys
import jax, jax.numpy as jnp

cache = pathlib.Path(__file__).parent / "cache"
jax.config.update("jax_compilation_cache_dir", str(cache))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
entries = lambda: len(list(cache.glob("*-cache")))

def program():
    step = jax.jit(lambda x: jnp.sin(x))
    step(1.0)
    before = entries()
    @atexit.register
    def report():
        captured = entries()
        step(1)
        print(before, captured, entries(), {"covan_jax", "hlo", "msgspec"} & sys.modules.keys())
    return step, (1.0,)
"""


def test_the_script_needs_only_jax_and_leaves_the_persistent_cache_working(tmp_path):
    (tmp_path / "cached.py").write_text(CACHED)
    done = run_script(f"{tmp_path}/cached.py:program", tmp_path / "dump")
    assert (done.returncode, done.stdout) == (0, "1 1 2 set()\n"), done.stderr
    assert "sine" in stage(tmp_path / "dump", "after")


def test_the_script_reports_bad_input_in_one_line(tmp_path):
    done = run_script("absent.py:program", tmp_path)
    assert (done.returncode, done.stderr) == (2, "error: there is no file absent.py\n")
