import re
import shutil

import jax
import pytest

import covan_jax as covan
import hlo
from tests.profiling import programs
from tests.profiling.programs import line_marked

DUMPS = [("tpu/mini_attention", None), *(("gpu/mi300", number) for number in (5, 11, 14))]


@pytest.fixture(scope="module")
def scanned():
    fn, args = programs.residuals_in_a_scan()
    return covan.trace(fn, *args)


def test_totals_are_xlas(scanned):
    memory, stated = covan.memory(scanned), scanned.tables.program.memory
    assert memory.allocated["argument"] == stated["argument"]
    assert memory.allocated["output"] == stated["output"]
    assert memory.allocated["temporary"] == stated["temp"]
    assert 0 <= memory.gap_bytes <= memory.unattributed_bytes < 0.02 * memory.peak_bytes


def test_residuals_belong_to_the_line_that_made_them(scanned):
    memory = covan.memory(scanned)
    assert memory.lines[0].line == line_marked(programs.residuals_in_a_scan)
    largest = memory.buffers[0]
    assert (largest.shape, largest.reason) == ("f32[16,64,256]", "saved for backward")
    assert largest.lifetime[0] <= memory.step <= largest.lifetime[1]
    assert {it.name for it in memory.buffers if it.reason == "argument"} == {"w", "x"}


def test_the_peak_is_the_fullest_step(scanned):
    tables = scanned.tables

    def temporaries(step):
        return sum(
            it.bytes
            for it in scanned.liveness.at(step)
            if tables.allocations[it.tensor.buffer.allocation].kind == "temporary"
        )

    fullest = max(map(temporaries, range(len(tables.schedule))))
    assert temporaries(covan.memory(scanned).step) == fullest


def test_a_program_that_does_not_fit_needs_no_run():
    fn, args = programs.too_large()
    first = covan.memory(covan.trace(fn, *args)).lines[0]
    assert first.line == line_marked(programs.too_large) and first.bytes >= 2**40


def test_a_donated_argument_counts_once():
    x = programs.array(1000)
    kept, donated = (jax.jit(lambda x: x * x, donate_argnums=it) for it in ((), 0))
    assert covan.memory(covan.trace(kept, x)).peak_bytes == 8000
    memory = covan.memory(covan.trace(donated, x))
    assert memory.peak_bytes == 4000 and memory.buffers[0].donated


def test_a_saved_record_gives_the_same_answer(scanned, tmp_path, covan_json):
    scanned.save(tmp_path / "a.covan")
    assert str(covan.memory(covan.load(tmp_path / "a.covan"))) == str(covan.memory(scanned))
    assert covan_json("memory", tmp_path / "a.covan")["lines"][0]["bytes"] > 0


@pytest.mark.parametrize(("folder", "module"), DUMPS)
def test_recorded_dumps_agree_with_xlas_report(shared, folder, module):
    files = hlo.open_dump(shared / "corpus" / folder, module).files
    report = next(file for file in files if "memory-usage-report" in file.name).read_text()
    memory = covan.memory(covan.analyze(shared / "corpus" / folder, module))
    assert memory.peak_bytes == int(re.search(r"Total bytes.*?: (\d+)", report)[1])
    assert memory.gap_bytes >= 0 and sum(row.bytes for row in memory.lines) > memory.peak_bytes / 2


def test_collectives_have_their_line_bytes_and_count(shared, covan_json):
    (row,) = covan_json("memory", shared / "corpus/gpu/mi300", "--module", "gspmd")["collectives"]
    assert (row["line"], row["bytes"], row["count"]) == (106, 4096 * 14336 * 2, 1)


def test_of_several_modules_the_largest_is_shown(shared, covan_json):
    answer = covan_json("memory", shared / "corpus/gpu/mi300")
    assert answer["peak_bytes"] == 216_006_678 and "--module" in answer["warnings"][0]


def test_a_dump_without_its_whole_assignment_is_refused(shared, tmp_path):
    for file in (shared / "corpus/gpu/mi300").glob("module_0011*"):
        shutil.copyfile(file, tmp_path / file.name)
    assignment = hlo.open_dump(tmp_path).buffer_assignment
    assignment.write_text(assignment.read_text()[:400])
    with pytest.raises(covan.CovanError, match="cut off"):
        covan.analyze(tmp_path)
    assignment.unlink()
    with pytest.raises(covan.CovanError, match="no buffer assignment"):
        covan.memory(covan.analyze(tmp_path))
