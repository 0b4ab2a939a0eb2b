import pytest

from tests.engine.stages import analysed, fates, rows

_STATE = "(s32[], [4], [4], [4])"


def _loop(work, trips=5, name="", order="ab", outside="", given="x, x, y"):
    """Two carries `a` and `b` that start alike, and an invariant `k`. `work` makes `na` and `nb`."""
    first, second = order
    parts = "".join(
        f"{part} = {'s32[]' if part == 'i' else '[4]'} get-tuple-element(p), index={index};"
        for index, part in enumerate(f"i{first}{second}k")
    )
    computations = (
        f"test{name} {{; q = {_STATE} parameter(0); j = s32[] get-tuple-element(q), index=0;"
        f"n = s32[] constant({trips}); l = pred[] compare(j, n), direction=LT; }};"
        f"body{name} {{; p = {_STATE} parameter(0); {parts} one = s32[] constant(1);"
        f"ni = s32[] add(i, one); {work}; t = {_STATE} tuple(ni, n{first}, n{second}, k); }};"
    )
    call = (
        f"{outside} z{name} = s32[] constant(0); s{name} = {_STATE} tuple(z{name}, {given});"
        f"w{name} = {_STATE} while(s{name}), condition=test{name}, body=body{name};"
        f"ea{name} = [4] get-tuple-element(w{name}), index={1 + order.index('a')};"
        f"eb{name} = [4] get-tuple-element(w{name}), index={1 + order.index('b')};"
    )
    return computations, call


def _program(*loops, result="r = [4] subtract(ea, eb)"):
    return "".join(it[0] for it in loops) + "|" + "".join(it[1] for it in loops) + result


_WORK = "na = [4] multiply(a, k); nb = [4] subtract(b, a)"


def _related(folder, before, after):
    return rows(analysed(folder, "x[4] y[4]", before, after))


def test_the_solver_pairs_carries_that_changed_places(tmp_path):
    found = _related(tmp_path, _program(_loop(_WORK)), _program(_loop(_WORK, order="ba")))
    assert [found[name]["same_value"] for name in ("na", "nb", "r")] == [["na"], ["nb"], ["r"]]
    assert {row["evidence"] for row in found.values()} == {"bisimilar"}


def test_hoisting_is_a_bisimulation(tmp_path):
    before = _loop("e = [4] exponential(k); na = [4] multiply(a, e); nb = [4] subtract(b, a)")
    after = _loop(_WORK, outside="h = [4] exponential(y);", given="x, x, h")
    found = _related(tmp_path, _program(before), _program(after))
    assert (found["h"]["origins"], found["h"]["evidence"]) == (["e"], "bisimilar")
    assert found["r"]["same_value"] == ["r"]


def test_a_rewrite_on_a_cycle_is_checked(tmp_path):
    after = _loop("na = [4] multiply(a, k); m = [4] negate(a); nb = [4] add(b, m)")
    found = _related(tmp_path, _program(_loop(_WORK)), _program(after))
    assert (found["nb"]["evidence"], found["r"]["same_value"]) == ("checked", ["r"])


@pytest.mark.parametrize(
    "after",
    [_loop(_WORK.replace("b, a", "a, b")), _loop(_WORK, trips=6), _loop(_WORK, given="x, y, y")],
    ids=["update", "condition", "start"],
)
def test_a_changed_loop_is_not_passed(tmp_path, after):
    result = _related(tmp_path, _program(_loop(_WORK)), _program(after))["r"]
    assert (result["evidence"], result["same_value"]) == ("inferred", [])


@pytest.mark.parametrize("trips", [5, 999, 1_000_000])
def test_one_more_iteration_is_noticed_wherever_the_counter_starts(tmp_path, trips):
    before, after = (
        _program(_loop(_WORK, trips=n)).replace("constant(0)", "constant(-3)")
        for n in (trips, trips + 1)
    )
    result = _related(tmp_path, before, after)["r"]
    assert (result["evidence"], result["same_value"]) == ("inferred", [])


def test_loops_that_count_differently_to_one_length_are_one(tmp_path):
    before = _program(_loop(_WORK, trips=22)).replace("constant(0)", "constant(7)")
    found = _related(tmp_path, before.replace("constant(1)", "constant(3)"), _program(_loop(_WORK)))
    assert (found["l"]["evidence"], found["r"]["same_value"]) == ("checked", ["r"])


def test_a_loop_that_runs_once_is_its_body(tmp_path):
    after = "p = [4] multiply(x, y); q = [4] subtract(x, x); r = [4] subtract(p, q)"
    found = _related(tmp_path, _program(_loop(_WORK, trips=1)), after)
    assert (found["p"]["origins"], found["r"]["evidence"]) == (["na"], "bisimilar")


def test_equal_loops_are_merged(tmp_path):
    twin = [text.replace("na", "ma").replace("nb", "mb") for text in _loop(_WORK, name="2")]
    before = _program(_loop(_WORK), twin, result="r = [4] subtract(eb, eb2)")
    record = analysed(
        tmp_path, "x[4] y[4]", before, _program(_loop(_WORK), result="r = [4] subtract(eb, eb)")
    )
    assert rows(record)["nb"]["origins"] == ["nb", "mb"]
    assert fates(record)["mb"] == ("merged", "pass1")
