"""However a dump is read, its record is the same."""

import shutil

import pytest

import hlo
from covan_jax.engine import follow, reading
from covan_jax.errors import CovanError
from tests.engine.stages import module
from tests.replay.recording import unpack


def writing(whole, folder, files):
    """Stands for XLA: each wait finishes one of the files, and begins the next."""
    shutil.copytree(whole, folder, ignore=lambda *_: [file.name for file in files])
    pending = list(files)

    def wait():
        shutil.copy(pending.pop(0), folder)
        if pending:
            (folder / pending[0].name).write_text("HloModule half")
        return bool(pending)

    return wait


def stage_files(folder):
    return [stage.path for stage in hlo.open_dump(folder).stages]


@pytest.mark.parametrize("name", ["control_flow", "indexing_h100"])
def test_a_growing_dump(tmp_path, name):
    whole, folder, totals = unpack(name, tmp_path / "whole"), tmp_path / "growing", []
    wait = writing(whole, folder, stage_files(whole))
    record = follow(folder, None, lambda done, total, _: totals.append(total - done), wait)
    assert max(totals) == 2  # it kept up
    assert record.tables == follow(whole).tables


def test_a_reason_names_the_pass_that_only_a_later_file_tells(tmp_path):
    files = {
        "before_optimizations": "sine",
        "0000.outer.after_pipeline-start.before_idle": "sine",
        "0001.inner.after_pipeline-start.before_a": "cosine",
        "0002.inner.after_a.before_pipeline-end": "cosine",
        "0003.outer.after_culprit.before_pipeline-end": "cosine",
        "cpu_after_optimizations": "cosine",
    }
    (whole := tmp_path / "whole").mkdir()
    (whole / "module_0000.jit_f.debug_options").write_text('xla_dump_hlo_pass_re: ".*"')
    for name, opcode in files.items():
        text = module("x[4]", f"ROOT r = [4] {opcode}(x)")
        (whole / f"module_0000.jit_f.{name}.txt").write_text(text)
    wait = writing(whole, tmp_path / "growing", stage_files(whole))
    tables = follow(tmp_path / "growing", wait=wait).tables
    assert {reason.pass_name for reason in tables.reasons} == {"culprit"}
    assert tables == follow(whole).tables


def test_a_stage_that_appears_out_of_turn_is_an_error(tmp_path):
    whole = unpack("control_flow", tmp_path / "whole")
    first, second, *rest = stage_files(whole)
    wait = writing(whole, tmp_path / "growing", [first, *rest[:3], second, *rest[3:]])
    with pytest.raises(CovanError, match="changed while it was read"):
        follow(tmp_path / "growing", wait=wait)


def test_a_dump_that_another_process_parses(tmp_path, monkeypatch):
    folder = unpack("control_flow", tmp_path)
    expected = follow(folder).tables
    monkeypatch.setattr(reading, "_LARGE_BYTES", 0)
    monkeypatch.delattr(reading, "parse_stages")
    assert follow(folder).tables == expected
