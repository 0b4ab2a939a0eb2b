"""Dumps recorded on real TPUs and GPUs."""

import pytest

import covan_jax as covan
import hlo
from tests.dumps import only_ends


@pytest.mark.parametrize("ends", [False, True], ids=["passes", "ends"])
@pytest.mark.parametrize("name", ["mini_attention", "random_normal", "splash_attention"])
def test_a_tpu_dump_is_explained(shared, tmp_path, name, ends):
    dump = shared / "corpus/tpu" / name
    record = covan.analyze(only_ends(dump, tmp_path / "ends") if ends else dump)
    kernels = [record.tables.instructions[kernel] for kernel in record.kernels]
    assert record.tables.basis == ("ends" if ends else "passes")
    assert kernels and all(it.origins for it in kernels)
    assert all(it.fate not in (None, "unknown") for it in record.tables.equations)
    if name != "splash_attention":  # its constants are elided
        assert "inferred" not in {it.evidence for it in kernels}


def test_the_last_stage_alone_is_read_from_metadata_and_says_so(shared):
    record = covan.analyze(shared / "corpus/tpu/llama3_8b")
    assert record.to_dict()["basis"] == "metadata"
    assert {it.evidence for it in record.tables.instructions} == {"inferred"}
    assert not any(it.origins or it.same_value for it in record.tables.instructions)
    kernel = next(
        record.tables.instructions[k]
        for k in record.kernels
        if record.tables.instructions[k].equations
    )
    assert "metadata alone" in str(record) and "metadata alone" in str(record.why(kernel.id))


def test_each_module_of_a_gpu_dump_is_explained(shared):
    folder = shared / "corpus/gpu/mi300"
    names = [dump.name for dump in hlo.find_dumps(folder)]
    assert len(names) == 3
    for name in names:
        record = covan.analyze(folder, name)
        assert all(record.tables.instructions[kernel].origins for kernel in record.kernels)
        assert bool(record.tables.collectives) == (name != "jit__multi_slice")
