"""Parsing ahead in another process gives what parsing in this one does."""

import os
import subprocess

import pytest

import hlo
from hlo.stages import parse_stages, parse_stages_ahead
from tests.hlo.samples import DUMPED, HAND_WRITTEN
from tests.replay.recording import unpack


def written(folder, *texts):
    paths = [folder / f"{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts):
        path.write_text(text)
    return [hlo.Stage(path, "") for path in paths]


def outline(modules):
    """The texts, and which of all the objects in the modules are one."""
    modules, numbers = list(modules), {}
    parts = []
    for module in modules:
        parts += [module, module.frame_tables, module.entry]
        for it in module.computations:
            parts += [it, it.root, *it.parameters, *it.callers, *it.instructions]
            parts += [instruction.operation for instruction in it.instructions]
    sharing = [numbers.setdefault(id(part), len(numbers)) for part in parts]
    return list(map(hlo.to_text, modules)), sharing


@pytest.fixture
def workers(monkeypatch):
    started, start = [], subprocess.Popen

    def noting(*arguments, **options):
        started.append(start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


@pytest.mark.parametrize("name", ["control_flow", "indexing_h100"])
def test_a_recorded_compilation(tmp_path, name):
    stages = hlo.open_dump(unpack(name, tmp_path)).stages
    assert outline(parse_stages_ahead(stages)) == outline(parse_stages(stages))


def test_unchanged_returning_and_hand_written_stages(tmp_path):
    moved = DUMPED.replace("line=10", "line=11")
    stages = written(tmp_path, DUMPED, DUMPED, moved, HAND_WRITTEN, DUMPED)
    modules = list(parse_stages_ahead(stages))
    assert modules[0] is modules[1] is not modules[2]
    assert outline(modules) == outline(parse_stages(stages))


@pytest.mark.parametrize("damaged", [0, 1])
def test_an_error_comes_at_its_stage_in_the_same_words(tmp_path, damaged):
    stages = written(tmp_path, *[DUMPED] * damaged, DUMPED[:-30], DUMPED)
    messages = []
    for parse in parse_stages, parse_stages_ahead:
        given = []
        with pytest.raises(hlo.HloError, match=f"{damaged}.txt:") as error:
            given += parse(stages)
        assert len(given) == damaged
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_the_other_process_ends_with_the_generator(tmp_path, workers):
    os.mkfifo(endless := tmp_path / "endless.txt")
    modules = parse_stages_ahead([*written(tmp_path, DUMPED), hlo.Stage(endless, "")])
    next(modules)
    modules.close()
    assert workers[0].returncode is not None


def test_the_death_of_the_other_process_is_an_error(tmp_path, workers):
    os.mkfifo(endless := tmp_path / "endless.txt")
    modules = parse_stages_ahead([*written(tmp_path, DUMPED), hlo.Stage(endless, "")])
    next(modules)
    workers[0].kill()
    with pytest.raises(hlo.HloError, match="ended early, with status -9"):
        next(modules)
