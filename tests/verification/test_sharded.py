import subprocess
import sys

import pytest

from tests.verification.helpers import needs_hook

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "command",
    [
        "lost_write",
        pytest.param("wrong_kernel", marks=needs_hook),
        pytest.param("correct halo_stencil partly_manual routed_experts pipeline", marks=slow),
        pytest.param("h100 halo_stencil sequence_parallel", marks=slow),
        pytest.param("faults 0 4", marks=slow),
    ],
)
def test_on_eight_devices(command):
    if command.startswith("h100"):
        pytest.importorskip("jax_cuda12_plugin")
    arguments = [sys.executable, "-m", "tests.verification.sharded", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
