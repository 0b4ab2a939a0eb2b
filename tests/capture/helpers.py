import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import covan_jax.capture

SCRIPT = Path(covan_jax.capture.__file__).parent

needs_plugin = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs jax-cuda12-plugin"
)


def stage(folder, name):
    (file,) = folder.glob(f"*[._]{name}_optimizations.txt")
    return file.read_text()


def facts(folder):
    return json.loads((folder / "capture.json").read_text())


def names(text):
    """Some printers leave out `get-tuple-element`."""
    lines = [line for line in text.split("\n") if " get-tuple-element(" not in line]
    return re.findall(r"^  (?:ROOT )?%(\S+) = ", "\n".join(lines), re.M)


def run_script(*arguments, **environment):
    """Capture in a process of its own. A variable that is None is left out of its environment."""
    variables = {key: value for key, value in (os.environ | environment).items() if value}
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


def primitives(provenance):
    return [equation.primitive for equation in provenance.tables.equations]


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
