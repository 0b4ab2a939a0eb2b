import numpy as np
import pytest

import hlo
from covan_jax.verification.evaluation import Evaluation, Inputs
from hlo.semantics import Rounding, run
from hlo.semantics.comparison import MOST_TRIALS, Reference

MODULE = hlo.parse("""
HloModule m
ENTRY main {
  x = f32[3] parameter(0)
  y = f32[3] parameter(1)
  square = f32[3] multiply(x, x)
  rest = f32[3] subtract(square, y)
  above = pred[3] compare(square, y), direction=GT
  ROOT all = (f32[3], pred[3]) tuple(rest, above)
}
""")
ARGUMENTS = np.array([[3, 1 / 3, 2e30], [2, 1 / 9, 0]], "float32")


def test_rounding_is_that_of_the_type_and_only_on_request():
    x, y = ARGUMENTS
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(MODULE, ARGUMENTS, step=Rounding())[0], x * x - y)
    assert np.isfinite(run(MODULE, ARGUMENTS)[0]).all()


@pytest.mark.parametrize(
    ("output", "element", "value", "explained"),
    [
        (0, 0, 7.000001, True),
        (0, 0, 7.0001, False),
        (0, 0, np.nan, False),
        (0, 1, -2e-8, True),  # all that is left after cancellation is rounding
        (0, 2, 3e38, False),
        (1, 1, False, True),  # a tie
        (1, 1, True, True),
        (1, 0, False, False),
    ],
)
def test_what_rounding_explains(output, element, value, explained):
    trials = []

    def evaluate(trial):
        trials.append(trial)
        return Evaluation(MODULE, Inputs(ARGUMENTS), trial).outputs

    reference = Reference(evaluate)
    found = reference.tensors[output].values.copy()
    found[element] = value
    difference = reference.difference(output, found)
    assert (difference is None) == explained
    assert explained or (difference.index, len(trials)) == ((element,), 1 + MOST_TRIALS)
