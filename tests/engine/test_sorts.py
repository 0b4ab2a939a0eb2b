"""A sort that is too long to run is checked by how it orders pairs."""

import jax.numpy as jnp
import pytest

import covan_jax as covan
from tests.engine.stages import analysed, rows

_LONG = "[2,100000]"


def _sort(test, axis=1):
    return (
        f"less {{; a = f32[] parameter(0); b = f32[] parameter(1); {test}; }};|"
        f"r = {_LONG} sort(x), dimensions={{{axis}}}, is_stable=true, to_apply=less"
    )


_ASCENDING = "l = pred[] compare(a, b), direction=LT"


@pytest.mark.parametrize(
    ("after", "evidence"),
    [
        (_sort("l = pred[] compare(b, a), direction=GT"), "checked"),
        (_sort("l = pred[] compare(b, a), direction=GE"), "inferred"),
        (_sort("l = pred[] compare(a, b), direction=GT"), "inferred"),
        (_sort(f"{_ASCENDING}, type=TOTALORDER"), "inferred"),
        (_sort(f"{_ASCENDING}, order=TOTAL"), "inferred"),
        (_sort("l = pred[] compare(b, a), direction=GT", axis=0), "inferred"),
    ],
    ids=["mirrored", "ties", "descending", "zeros and NaN", "the newer spelling", "axis"],
)
def test_only_the_same_order_is_passed(tmp_path, after, evidence):
    found = rows(analysed(tmp_path, f"x{_LONG}", _sort(_ASCENDING), after))
    assert found["r"]["evidence"] == evidence


def test_xlas_expansion_of_a_total_order_is_checked():
    def search(x):
        return jnp.argsort(x), jnp.searchsorted(x[:6], x[6:12]), jnp.unique(x[:6], size=4)

    assert covan.trace(search, jnp.ones(20_000)).tables.reasons == []


@pytest.mark.parametrize(
    ("direction", "taken", "evidence"),
    [("GT", "0:40", "checked"), ("LT", "0:40", "inferred"), ("GT", "1:41", "inferred")],
)
def test_a_top_k_is_the_start_of_a_descending_sort(tmp_path, direction, taken, evidence):
    before = "t = ([2,40], s32[2,40]) topk(x), k=40, largest=true;"
    before += "v = [2,40] get-tuple-element(t), index=0"
    after = _sort(f"l = pred[] compare(a, b), direction={direction}, type=TOTALORDER")
    after += f"; v = [2,40] slice(r), slice={{[0:2], [{taken}]}}"
    assert rows(analysed(tmp_path, f"x{_LONG}", before, after))["v"]["evidence"] == evidence
