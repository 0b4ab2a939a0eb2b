import numpy as np

from hlo.semantics.comparison import distance, identical, magnitude

A = np.array([1.0, np.nan, np.inf, np.inf, np.nan, -2.0])
B = np.array([1.5, np.nan, np.inf, -np.inf, 1.0, -2.0])


def test_nan_is_identical_to_nan_alone():
    assert identical(A, B).tolist() == [False, True, True, False, False, True]


def test_the_distance_to_nan_is_chosen():
    assert distance(A, B).tolist() == [0.5, 0, 0, np.inf, np.inf, 0]
    assert distance(A, B, undefined=0).tolist() == [0.5, 0, 0, np.inf, 0, 0]


def test_integers_that_differ_are_at_least_one_apart():
    large = np.array([2**63 - 1, -(2**63), 5])
    assert distance(large, np.array([2**63 - 2, 2**63 - 1, 5])).tolist() == [1, 2.0**64, 0]


def test_only_finite_numbers_have_a_magnitude():
    assert magnitude(A).tolist() == [1, 0, 0, 0, 0, 2]
