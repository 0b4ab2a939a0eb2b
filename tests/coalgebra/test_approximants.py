from coalgebra import System, approximants
from tests.coalgebra import naive


def test_each_depth_agrees_with_the_naive_algorithm():
    for seed in range(1000):
        system, depth = naive.random_system(seed, max_states=24), seed % 9
        levels = naive.strong_levels(system)
        expected = [levels[min(steps, len(levels) - 1)] for steps in range(depth + 1)]
        assert approximants(system, depth) == expected, seed


def test_each_step_sees_one_state_further_along_a_chain():
    chain = System("xxxy", [(state, "a", state + 1) for state in range(3)])
    assert approximants(chain, 3) == [[0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3]]
