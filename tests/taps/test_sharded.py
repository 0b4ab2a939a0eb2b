"""Runs the checks of `sharded.py`, in processes that have eight devices."""

import subprocess
import sys

import pytest

from covan_jax.taps import executables
from tests.sharded_programs import PROGRAMS

pytestmark = pytest.mark.skipif(not executables.has_hook(), reason="needs jax 0.10.2")

QUICK = ["partly_manual", "explicit_axes", "ring_attention", "uneven_shards"]


def run(*checks):
    command = [sys.executable, "-m", "tests.taps.sharded", *checks]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_line_is_as_on_one_device():
    run(*(f"every_line:{name}" for name in QUICK), "recomputed:partly_manual", "several_results")


def test_blocks_sums_and_interfaces():
    run("blocks", "partial_sums", "precision", "gathered", "interfaces")


def test_maps():
    run("own_ways", "nested", "refusals")


@pytest.mark.slow
def test_every_line_of_the_other_programs():
    run(*(f"every_line:{it.__name__}" for it in PROGRAMS if it.__name__ not in QUICK))


@pytest.mark.slow
def test_collectives_and_keys_and_gspmd():
    run("collectives_and_keys", "recomputed:ring_attention", "gspmd")


@pytest.mark.slow
def test_an_nnx_model():
    pytest.importorskip("flax")
    run("nnx_model")
