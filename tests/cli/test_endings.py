"""Status 1 is a finding's alone, no output costs an input, and no ending leaves a dump."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

import covan_jax as covan
from covan_jax.cli import common, main
from tests import questions
from tests.dumps import write_dump

PROGRAMS = """
import os, time, jax, jax.numpy as jnp, numpy as np
def small():
    return (lambda x: jnp.tanh(x @ x)), (np.ones((8, 8), "float32"),)
def stuck():
    compile = jax.stages.Lowered.compile
    def for_ever(lowered, options):  # as XLA, it makes its folder again for each file
        compile(lowered, options)
        while True:
            os.makedirs(options["xla_dump_to"], exist_ok=True)
            open(options["xla_dump_to"] + "/stuck", "w").close()
            time.sleep(0.001)
    jax.stages.Lowered.compile = for_ever
    return small()
def aborts():
    jax.stages.Lowered.compile = lambda *_: os.abort()
    return small()
def exits():
    os._exit(1)
def hungry():
    bytearray(2**60)
def μ_größe():
    return small()
"""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    covan.analyze(write_dump(*questions.vanished_line(), folder / "dump")).save(folder / "a.covan")
    (folder / "p.py").write_text(PROGRAMS, "utf-8")
    (folder / "scratch").mkdir()
    return folder


@pytest.fixture(autouse=True)
def here(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "here"))
    return tmp_path / "here"


def start(command, stdout=subprocess.DEVNULL, file_size=None, **variables):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if file_size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))

    return subprocess.Popen(
        [sys.executable, "-B", "-m", "covan_jax", *command.split()],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": os.path.abspath("scratch")} | variables,
        preexec_fn=prepare,
    )


def ending(process):
    errors = process.communicate(timeout=120)[1]
    assert os.listdir("scratch") == []
    return process.returncode, errors.splitlines()


pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def test_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    process = start("diff a.covan a.covan", writer)
    os.close(writer)
    assert ending(process) == (141, ["covan: the output was closed before its end"])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("options", ["", "--json /dev/full"])
def test_a_full_disk_under_an_output(options):
    with open("/dev/full", "wb") as full:
        status, (message,) = ending(start(f"memory a.covan {options}", full))
    assert status == 3 and "No space left" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "file_size", "cause"),
    [
        ("small", 2048, "cannot write XLA's dump"),
        ("aborts", None, "ended by signal 6"),
        ("exits", None, "ended with status 1"),
        ("hungry", None, "out of memory"),
    ],
)
def test_a_failure_gets_one_message(program, file_size, cause):
    status, (message,) = ending(start(f"verify p.py:{program}", file_size=file_size))
    assert status == 3 and cause in message


def test_a_fault_of_covan_is_no_finding(monkeypatch, capsys):
    monkeypatch.setattr(common, "open_subject", lambda *_: {}["missing"])
    assert main(["memory", "a.covan"]) == 3
    assert capsys.readouterr().err == "covan: failed with KeyError: 'missing'. -v shows where\n"
    assert main(["memory", "a.covan", "-v"]) == 3
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number"), [("trace", signal.SIGINT), ("verify", signal.SIGTERM)]
)
def test_a_signal_does_not_wait_for_xla_and_leaves_no_dump(here, command, number):
    process = start(f"{command} p.py:stuck")
    while process.poll() is None and not list(here.glob("scratch/**/stuck")):
        time.sleep(0.02)
    process.send_signal(number)
    assert ending(process) == (128 + number, [])


@pytest.mark.slow
def test_a_name_that_python_respells_and_the_terminal_cannot_show():
    process = start("trace p.py:\N{MICRO SIGN}_größe", PYTHONIOENCODING="ascii")
    assert ending(process) == (0, [])


@pytest.mark.parametrize(
    "command",
    [
        "memory a.covan --json a.covan",
        "memory a.covan --csv link",
        "analyze link -o ./a.covan",
        "analyze dump --json dump/{stage}",
        "diff dump a.covan --markdown a.covan",
        "report dump --compare a.covan -o a.covan",
        "report dump --trace a.covan -o a.covan",
        "profile dump --record a.covan --pprof a.covan",
        "trace a.covan:program -o a.covan",
        "run --json a.covan p.py a.covan",
    ],
)
def test_no_output_overwrites_an_input(here, capsys, command):
    (here / "link").symlink_to("a.covan")
    stage = next(here.glob("dump/*before_optimizations.txt"))
    before = (here / "a.covan").read_bytes(), stage.read_bytes()
    assert main(command.format(stage=stage.name).split()) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert ((here / "a.covan").read_bytes(), stage.read_bytes()) == before


def test_outputs_may_lie_beside_a_dump_but_not_on_each_other(capsys):
    assert [main("analyze dump -o dump/a.covan".split()) for _ in range(2)] == [0, 0]
    assert main("analyze dump -o b --json ./b".split()) == 2
    assert "two outputs" in capsys.readouterr().err
