"""`trace`, `analyze` and `why`, on good input and bad."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import hlo
from covan_jax.cli import _COMMANDS, _parser, main
from tests import questions
from tests.commands import ROOT, covan_command
from tests.dumps import write_dump


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_dump(*questions.rewrites(), tmp_path_factory.mktemp("dump"))


@pytest.fixture
def dump(original, tmp_path):
    return shutil.copytree(original, tmp_path / "dump")


def _answer(folder, *arguments):
    assert main([*map(str, arguments), "--json", str(folder / "answer.json")]) == 0
    return json.loads((folder / "answer.json").read_text())


def test_trace_save_and_ask(tmp_path, capsys):
    saved = tmp_path / "step.covan"
    done = covan_command(
        "trace", "tests/questions.py:rewrites", "-o", saved, "--json", tmp_path / "all.json"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "merged by cse" in done.stdout
    answer = json.loads((tmp_path / "all.json").read_text())
    assert {*answer["instructions"][0]} == {
        "id", "opcode", "kernel", "origins", "same_value",
        "equations", "caused_by", "created_by", "evidence", "reason",
    }  # fmt: skip
    merged = next(row for row in answer["equations"] if row["fate"] == "merged")
    assert (merged["file"], merged["primitive"], merged["pass"]) == (
        "tests/questions.py",
        "sin",
        "cse",
    )

    assert _answer(tmp_path, "why", saved, f"questions.py:{merged['line']}")["equations"] == [
        merged
    ]
    assert f"merged by cse into tests/questions.py:{merged['line'] - 1}" in capsys.readouterr().out
    assert merged in _answer(tmp_path, "why", saved, merged["kernels"][0])["equations"]
    assert "b = jnp.sin(x)" in capsys.readouterr().out


@pytest.mark.parametrize("start", [["-v", "memory"], ["memory", "--verbose"]])
def test_the_log_goes_to_standard_error_when_asked_for(dump, capsys, start):
    assert main([*start, str(dump)]) == 0
    verbose = capsys.readouterr()
    assert main(["memory", str(dump)]) == 0
    assert capsys.readouterr() == (verbose.out, "")
    assert f"reading the dump {dump}" in verbose.err
    assert re.search(r"^I\d{4} .* result\.py:\d+\] finding the peak", verbose.err, re.M)


def test_the_log_does_not_obey_a_file_name(dump, capsys):
    assert main(["analyze", "-v", str(dump.rename(dump.with_name("\x1b[2J")))]) == 0
    assert "\\x1b[2J" in capsys.readouterr().err


@pytest.mark.parametrize("name", _COMMANDS)
def test_the_help_has_an_example_that_parses(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    shown = capsys.readouterr().out
    covan, *arguments = shlex.split(shown.partition("example:")[2])
    assert covan == "covan" and "--verbose" in shown
    assert _parser(name).parse_args(arguments).command == name


def test_analyze_imports_no_other_feature(dump):
    script = "import sys, covan_jax.cli; covan_jax.cli.main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "analyze", dump], capture_output=True, text=True, check=True
    )
    imported = set(done.stdout.splitlines()[-1].split())
    features = "profiling regression report running taps verification".split()
    assert "covan_jax.engine" in imported
    assert imported.isdisjoint(["absl", "google.protobuf", *(f"covan_jax.{n}" for n in features)])


def test_reading_a_dump_or_a_record_does_not_import_jax(dump, tmp_path):
    script = (
        "import sys, covan_jax as covan\n"
        "covan.analyze(sys.argv[1]).save(sys.argv[2])\n"
        "print(covan.load(sys.argv[2]))\n"
        "assert not {'jax', 'jaxlib'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script, dump, tmp_path / "a.covan"], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("suffix", "saved"),
    [
        ("", lambda text: text.replace(b"\n", b"\r\n")),
        ("", lambda text: b"\xef\xbb\xbf" + text),
        (".gz", gzip.compress),
    ],
    ids=["crlf", "bom", "gzip"],
)
def test_a_dump_reads_the_same_however_it_was_saved(original, dump, tmp_path, suffix, saved):
    for path in list(dump.glob("*.txt")):
        content = path.read_bytes()
        path.unlink()
        path.with_name(path.name + suffix).write_bytes(saved(content))
    assert _answer(tmp_path, "analyze", dump) == _answer(tmp_path, "analyze", original)


def _refused(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    printed = capsys.readouterr()
    assert (
        printed.out == "" and printed.err.startswith("covan: ") and "Traceback" not in printed.err
    )
    return printed.err


def test_an_empty_or_missing_folder(tmp_path, capsys):
    assert "no HLO dump" in _refused(capsys, "analyze", tmp_path)
    assert "no file or folder" in _refused(capsys, "analyze", tmp_path / "nothing")


@pytest.mark.parametrize("stage", [0, 5, -1])
def test_a_cut_off_file(dump, capsys, stage):
    path = hlo.open_dump(dump).stages[stage].path
    path.write_bytes(path.read_bytes()[:-200])
    assert path.name in _refused(capsys, "analyze", dump)


def test_a_dump_that_stops_early(dump, capsys):
    hlo.open_dump(dump).stages[-1].path.unlink()
    assert "cut off" in _refused(capsys, "analyze", dump)


def test_several_modules(dump, tmp_path, capsys):
    write_dump(*questions.vanished_line(), dump)
    message = _refused(capsys, "analyze", dump)
    assert "jit_f" in message and "jit_offset" in message and "--module" in message
    assert _answer(tmp_path, "analyze", dump, "--module", "offset")["name"] == "offset"


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ("wrapped_tan", "Did you mean wrapped_tanh"),
        ("other.py:3", "tests/questions.py"),
        ("questions.py:1", "nearest lines"),
    ],
)
def test_an_unknown_name(original, capsys, question, cause):
    assert cause in _refused(capsys, "why", original, question)


def test_a_program_that_raises(tmp_path, capsys):
    (tmp_path / "broken.py").write_text("def program():\n    raise ValueError('no weights')\n")
    message = _refused(capsys, "trace", f"{tmp_path}/broken.py:program")
    assert "no weights" in message and "broken.py:2" in message


def test_an_unwritable_output(original, tmp_path, capsys):
    assert "cannot write" in _refused(capsys, "analyze", original, "-o", tmp_path / "no/such.covan")


def test_an_instruction_that_makes_no_sense(dump, capsys):
    last = hlo.open_dump(dump).stages[-1].path
    last.write_text(
        last.read_text().replace("lhs_contracting_dims={1}", "lhs_contracting_dims={7}")
    )
    assert last.name in _refused(capsys, "analyze", dump)


def test_source_text_is_shown_and_not_obeyed(tmp_path, capsys):
    line = "    return (lambda x: x * 3 + 0), (1.0,)  # [bold]:smile: \x1b[2J\n"
    (tmp_path / "odd.py").write_text("def program():\n" + line)
    assert main(["why", f"{tmp_path}/odd.py:program", "odd.py:2"]) == 0
    assert "# [bold]:smile: \\x1b[2J" in capsys.readouterr().out


def test_a_source_file_is_not_written_over(original, tmp_path, capsys):
    (tmp_path / "model.py").write_text("precious")
    assert "Python file" in _refused(capsys, "analyze", original, "-o", tmp_path / "model.py")
    assert (tmp_path / "model.py").read_text() == "precious"
