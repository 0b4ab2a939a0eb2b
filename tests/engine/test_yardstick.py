"""The independent scorer, which judges an answer by the numbers alone."""

import os
import shlex
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", ["cpu", "h100", "tpu"])
def test_the_scores_hold(shared, target):
    if target == "h100" and not find_spec("jax_cuda12_plugin"):
        pytest.skip("needs the gpu extra")
    chosen = [shared / "corpus/tpu/mini_attention"] if target == "tpu" else ["--target", target]
    command = [sys.executable, shared / "yardstick/score.py", *chosen, "--at-least", "99"]
    covan = shlex.join([sys.executable, "-m", "covan_jax"])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*command, "--covan", covan], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "ALL blind" in done.stdout, done.stdout + done.stderr
