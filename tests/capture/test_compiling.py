"""Compiling in one thread while the dump is followed in another."""

import logging
import os
import subprocess
import sys
import tempfile
import threading

import absl.logging
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covan_jax import compiling, engine
from covan_jax.capture import compilation, internals
from covan_jax.capture.background import in_background
from covan_jax.compiling import compile_and_follow
from covan_jax.errors import CovanError
from tests.capture.helpers import facts

X = np.ones((4, 4), "float32")


def step(x):
    return jnp.sin(x) @ x / 4


@pytest.fixture
def late_compiler(monkeypatch):
    """Has XLA's thread end only once the dump is being followed, and after the actions listed."""
    compile_and_dump, follow = compilation.compile_and_dump, engine.follow
    followed, actions = threading.Event(), []

    def compile_late(lowered, folder, options):
        compiled = compile_and_dump(lowered, folder, options)
        assert followed.wait(60), "the dump was not followed while XLA was running"
        for action in actions:
            action(compiled, folder)
        return compiled

    def follow_early(*arguments):
        try:
            return follow(*arguments)
        finally:
            followed.set()

    monkeypatch.setattr(compilation, "compile_and_dump", compile_late)
    monkeypatch.setattr(engine, "follow", follow_early)
    return actions


def test_an_early_answer_is_that_of_the_finished_folder(late_compiler, tmp_path):
    record, compiled = compile_and_follow(step, (X,), {}, folder=tmp_path)
    tables = record.tables
    assert tables == engine.follow(tmp_path).tables
    assert tables.allocations
    assert tables.program.memory["argument"] == facts(tmp_path)["memory"]["argument"] == X.nbytes
    np.testing.assert_array_equal(compiled(X), jax.jit(step)(X))


def test_a_trace_that_was_lowered_before_is_marked_all_the_same():
    traced = jax.jit(step).trace(X)
    traced.lower()
    tables = compiling.follow_traced(traced).record.tables
    (sine,) = (it for it in tables.instructions if it.opcode == "sine")
    assert [tables.equations[number].primitive for number in sine.equations] == ["sin"]


def test_the_passes_have_ended_only_once_their_reports_are_written(tmp_path):
    def write(name, second):
        (file := tmp_path / f"module_0000.jit_step.{name}").write_text("text")
        os.utime(file, (second, second))
        return compiling._passes_ended(tmp_path)

    last = "cpu_after_optimizations"
    names = ["debug_options", f"{last}.txt", f"{last}-buffer-assignment.txt", "debug_options"]
    assert [write(name, n) for n, name in enumerate(names)] == [False, False, False, True]


def test_a_last_stage_that_is_replaced_late_is_followed_again(late_compiler):
    other = jax.jit(step).lower(X).compile({"xla_disable_hlo_passes": "algsimp"})
    late_compiler.append(lambda dumped, folder: compilation.keep_running(other, dumped, folder))
    tables = compile_and_follow(step, (X,), {}).record.tables
    assert " divide(" in tables.final_text


def test_a_late_failure_of_xla_is_reported(late_compiler):
    def fail(compiled, folder):
        raise RuntimeError("no registers left")

    late_compiler.append(fail)
    with pytest.raises(CovanError, match=r"(?s)compiling step failed.*no registers left"):
        compile_and_follow(step, (X,), {})


def test_an_early_failure_of_xla_is_reported():
    with pytest.raises(CovanError, match="xla_no_such_option"):
        compile_and_follow(step, (X,), {}, compiler_options={"xla_no_such_option": 1})


def test_ctrl_c_waits_for_xla_and_leaves_no_dump(late_compiler, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def write_late(compiled, folder):
        folder.mkdir(exist_ok=True)
        (folder / "late.o").touch()
        written.append(folder)

    written = []
    late_compiler.append(write_late)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        compile_and_follow(step, (X,), {}, progress=interrupt)
    assert written and not any(tmp_path.iterdir())


def test_the_compiling_thread_has_the_settings_of_its_caller():
    def read():
        return internals.settings_key(), jax.config.jax_log_compiles, threading.get_ident()

    with jax.default_matmul_precision("highest"), jax.log_compiles(), in_background(read) as seen:
        assert seen.result()[:2] == read()[:2] and seen.result()[2] != threading.get_ident()


def test_it_compiles_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert " sine(" in compile_and_follow(step, (X,), {}).record.tables.final_text


def test_each_step_is_logged(caplog):
    with caplog.at_level(logging.INFO, absl.logging.get_absl_logger().name):
        compile_and_follow(step, (X,), {})
    steps = {message.split()[0] for message in caplog.messages}
    assert {"tracing", "lowering", "compiling", "described", "compiled", "following"} <= steps


def test_absl_still_works_when_it_is_imported_afterwards():
    script = (
        "import covan_jax; covan_jax.trace(abs, 1.0); from absl import logging; "
        "assert isinstance(logging.get_absl_logger(), logging.ABSLLogger)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
