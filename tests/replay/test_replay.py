"""XLA's real output is replayed, so an answer changes only when someone accepts the change."""

import pytest

import covan_jax as covan
from tests.replay.recording import ANSWERS, NAMES, answer, unpack


@pytest.mark.parametrize("name", NAMES)
def test_the_answer_is_the_accepted_one(tmp_path, name):
    found = answer(covan.analyze(unpack(name, tmp_path)))
    accepted = (ANSWERS / f"{name}.txt").read_text()
    assert found.splitlines() == accepted.splitlines(), (
        "If this is intended: python -m tests.replay.recording accept"
    )
