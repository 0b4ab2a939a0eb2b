"""A scatter changes so little of a large tensor that random samples would never meet it."""

import pytest

from tests.engine.stages import analysed, rows

_PARAMETERS = "x[500000,64] i:s32[3,1] u[3,64]"


def _scatter(into="x", at="i", updates="u", name="r"):
    return (
        f"{name} = [500000,64] scatter({into}, {at}, {updates}), update_window_dims={{1}},"
        " inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1,"
        " to_apply=sum;"
    )


def _into_zeros(updates="u", at="i"):
    zeros = "o = [] constant(0); z = [500000,64] broadcast(o), dimensions={};"
    return zeros + _scatter("z", at, updates, name="s") + "r = [500000,64] add(x, s)"


def _reversed(updates_by):
    return (
        f"j = s32[3,1] reverse(i), dimensions={{0}}; v = [3,64] reverse(u), dimensions={{{updates_by}}};"
        + _scatter(at="j", updates="v")
    )


def _shifted(offsets):
    return f"c = s32[3,1] constant({offsets}); j = s32[3,1] add(i, c);" + _into_zeros(at="j")


def _scaled(factors):
    scale = f"c = [3] constant({factors}); f = [3,64] broadcast(c), dimensions={{0}};"
    return scale + "v = [3,64] multiply(u, f);" + _into_zeros("v")


def _one_row(start):
    index = f"j = s32[] reshape(i); o = s32[] constant(0); c = s32[] constant({start});"
    inside = (
        "l = s32[] constant(499999); h = s32[] clamp(o, j, l); p = pred[] compare(h, j), direction=EQ;"
        "m = pred[1,64] broadcast(p), dimensions={}; k = s32[] add(j, c);"
        "d = [1,64] dynamic-slice(x, k, o), dynamic_slice_sizes={1,64}; a = [1,64] add(d, u);"
    )
    return (
        index
        + inside
        + "v = [1,64] select(m, a, d); r = [500000,64] dynamic-update-slice(x, v, k, o)"
    )


# name: parameters, a right rewrite of `_scatter()`, a wrong one
CASES = {
    "one index is off by one": (_PARAMETERS, _shifted("{{0},{0},{0}}"), _shifted("{{0},{1},{0}}")),
    "one update is scaled": (_PARAMETERS, _scaled("{1, 1, 1}"), _scaled("{1, 1, 1.001}")),
    "the updates are in another order": (_PARAMETERS, _reversed(0), _reversed(1)),
    "an update of one row is misplaced": (
        _PARAMETERS.replace("[3,", "[1,"),
        _one_row(0),
        _one_row(1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_is_checked_and_its_near_miss_is_not(tmp_path, name):
    parameters, right, wrong = CASES[name]
    found = rows(analysed(tmp_path, parameters, _scatter(), right))["r"]
    assert (found["evidence"], found["same_value"]) == ("checked", ["r"]), found["reason"]
    found = rows(analysed(tmp_path, parameters, _scatter(), wrong))["r"]
    assert (found["evidence"], found["same_value"]) == ("inferred", [])
    assert "other values" in found["reason"]


def test_an_update_that_is_seldom_in_bounds_is_not_taken_for_none(tmp_path):
    before = (
        "z = s32[] constant(0); zs = s32[7] broadcast(z), dimensions={};"
        "e = pred[7] compare(i, zs), direction=EQ; yes = pred[] constant(true);"
        "all = pred[] reduce(e, yes), dimensions={0}, to_apply=both;"
        "p = pred[4] broadcast(all), dimensions={}; s = [4] select(p, y, x); r = [4] sine(s)"
    )
    both = "both {; a = pred[] parameter(0); b = pred[] parameter(1); c = pred[] and(a, b); };|"
    record = analysed(tmp_path, "x[4] y[4] i:s32[7]", both + before, "r = [4] sine(x)")
    assert (rows(record)["r"]["evidence"], rows(record)["r"]["same_value"]) == ("inferred", [])
