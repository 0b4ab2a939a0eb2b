"""A sort that is too long to run is checked by how it orders pairs."""

import pytest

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
        (_sort("l = pred[] compare(b, a), direction=GT", axis=0), "inferred"),
    ],
    ids=["mirrored", "ties", "descending", "zeros and NaN", "axis"],
)
def test_only_the_same_order_is_passed(tmp_path, after, evidence):
    found = rows(analysed(tmp_path, f"x{_LONG}", _sort(_ASCENDING), after))
    assert found["r"]["evidence"] == evidence
