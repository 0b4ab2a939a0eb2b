"""Properties of the relation on seeded random programs, judged by running their stages."""

import random

import numpy as np
import pytest

import covan_jax as covan
import hlo
from tests.dumps import (
    disguise,
    element_order,
    false_links,
    mutations,
    only_ends,
    rewrite_dump,
    tensors,
    write_dump,
)
from tests.random_programs import random_program

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
_BFLOAT16 = 2e-2  # some of the programs round to it


@pytest.fixture(scope="module", params=SEEDS)
def compiled(request, tmp_path_factory):
    fn, args = random_program(request.param)
    dump = write_dump(fn, args, tmp_path_factory.mktemp("dump"))
    stages = hlo.open_dump(dump).stages
    return dump, args, tensors(stages[0].read(), args), tensors(stages[-1].read(), args)


@pytest.mark.parametrize("ends", [False, True], ids=["passes", "ends"])
def test_every_link_is_true_and_every_kernel_explained(compiled, tmp_path, ends):
    dump, _, first, last = compiled
    record = covan.analyze(only_ends(dump, tmp_path / "ends") if ends else dump)
    instructions = record.tables.instructions
    assert any(it.same_value for it in instructions if it.role == "compute")
    assert false_links(record, first, last, _BFLOAT16) == []
    assert [it.id for it in instructions if it.evidence == "inferred"] == []
    assert all(instructions[kernel].origins for kernel in record.kernels)
    assert "unknown" not in {origin.fate for origin in record.tables.origins}


def test_names_and_metadata_change_no_result(compiled, tmp_path):
    def answer(dump):
        tables = covan.analyze(dump).tables
        return (
            [
                (it.origins, list(map(element_order, it.same_value)), it.evidence, it.created_by)
                for it in tables.instructions
            ],
            [(it.fate, it.decided_by) for it in tables.origins],
            sorted((it.stage, it.kind, it.origins) for it in tables.events),
        )

    assert answer(rewrite_dump(compiled[0], tmp_path / "blind", disguise)) == answer(compiled[0])


def test_a_mutated_stage_is_never_passed(compiled, tmp_path):
    dump, args, first, last = compiled
    final = hlo.open_dump(dump).stages[-1]
    root, changed = hlo.parse(final.read()).entry.root.name, 0
    choices = list(mutations(final.read()))
    for number, (step, text) in enumerate(random.Random(0).sample(choices, len(choices))):
        values = tensors(text, args)
        outputs = zip(values[root][0], last[root][0])
        if all(np.allclose(a, b, 1e-4, 1e-4, equal_nan=True) for a, b in outputs):
            continue
        folder = tmp_path / str(number)
        record = covan.analyze(
            rewrite_dump(dump, folder, lambda old, stage, new=text: new if stage == final else old)
        )
        mutated = [it for it in record.tables.instructions if it.id.split("/")[-1] == step.name]
        assert {it.evidence for it in mutated} == {"inferred"}, step
        assert false_links(record, first, values, _BFLOAT16) == []
        if (changed := changed + 1) == 3:
            break
    if not changed:
        pytest.skip("no mutation changes this program's outputs")
