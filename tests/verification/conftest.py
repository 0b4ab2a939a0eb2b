import jax
import pytest

from tests.verification.helpers import X, magnitude


@pytest.fixture
def unsafe_algebra():
    if "sqrt(" in jax.jit(magnitude).lower(X).compile().as_text():
        pytest.skip("this XLA no longer makes the rewrites that lose an overflow")
