"""The examples in docstrings run, in a folder with a small program and what was made of it."""

import doctest
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covan_jax as covan
import hlo
from covan_jax.capture import capture
from covan_jax.guards import Baselines, Compiled
from covan_jax.profiling import read_profile
from tests.commands import ROOT
from tests.regression.programs import written

# The examples ask about line 5, which is that of `hidden`.
MODEL = """
SCALE = 2
def step(x):
    hidden = jnp.tanh(x @ x)
    return (hidden * SCALE).sum()
"""
MODULE = """
HloModule example
ENTRY main {
  x = f32[2] parameter(0)
  y = f32[2] negate(x)
  ROOT pair = (f32[2], f32[2]) tuple(x, y)
}
"""
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in ("covan_jax", "hlo")
    for path in (ROOT / package).rglob("*.py")
    if ">>> " in path.read_text()
)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        step, x = written(folder / "model.py", MODEL)["step"], jnp.ones((64, 64))
        executable = capture(step, [x], {}, folder / "dump")
        record = covan.analyze("dump")
        record.save("step.covan")
        with jax.profiler.trace("logs"):
            executable(x).block_until_ready()
        baselines = Baselines(folder / "test_step.py", "test_step.py::test_step", update=True)
        modules = {"covan": covan, "hlo": hlo, "jnp": jnp, "np": np, "Path": Path}
        yield modules | {
            "step": step,
            "x": x,
            "record": record,
            "profile": read_profile("logs", record),
            "compiled": Compiled(record, baselines),
            "module": hlo.parse(MODULE),
        }


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(names, name):
    module = importlib.import_module(name)
    failed, _ = doctest.testmod(module, globs=names | vars(module), optionflags=doctest.ELLIPSIS)
    assert not failed
