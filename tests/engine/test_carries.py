"""Loops whose carries change, each with its near miss, and what the solver does for them."""

import operator
import random

import pytest

import coalgebra
from tests.engine.stages import analysed, rows


def _loop(starts, work, test="LT 5", result="a", name=""):
    """A loop over the carries that `starts` names, after which `r` is the carry `result`.

    A carry that starts at a number is an s32, and the first is the one that is tested. `work`
    makes `ni` for the carry `i`, and may use the integers `k0` to `k9`.
    """
    types = {c: "s32[]" if isinstance(start, int) else "[4]" for c, start in starts.items()}
    state, (direction, bound) = f"({', '.join(types.values())})", test.split()
    parts = "".join(
        f"{c} = {dtype} get-tuple-element(p), index={k};"
        for k, (c, dtype) in enumerate(types.items())
    )
    integers = "".join(f"k{n} = s32[] constant({n});" for n in range(10) if f"k{n}" in work)
    given = "".join(
        f"z{c}{name} = {types[c]} {'constant' if isinstance(start, int) else 'copy'}({start});"
        for c, start in starts.items()
    )
    return (
        f"test{name} {{; q = {state} parameter(0); at = s32[] get-tuple-element(q), index=0;"
        f"n = s32[] constant({bound}); l = pred[] compare(at, n), direction={direction}; }};"
        f"body{name} {{; p = {state} parameter(0); {parts} {integers} {work};"
        f"t = {state} tuple({', '.join(f'n{c}' for c in starts)}); }};|"
        f"{given} s{name} = {state} tuple({', '.join(f'z{c}{name}' for c in starts)});"
        f"w{name} = {state} while(s{name}), condition=test{name}, body=body{name};"
        f"e{name} = {types[result]} get-tuple-element(w{name}), index={list(starts).index(result)};"
        f"r{name} = {types[result]} negate(e{name});"
    )


def _analysed(folder, before, after):
    return analysed(folder, "x[4] y[4]", before, after)


def _is_followed(record):
    found = rows(record)
    return "r" in found["r"]["same_value"] and not any(row["reason"] for row in found.values())


def _is_refused(record):
    found = rows(record)["r"]
    return (found["evidence"], found["same_value"]) == ("inferred", [])


_COUNT = "ni = s32[] add(i, k1);"
_USES_J = (
    "f = [] convert(j); g = [4] broadcast(f), dimensions={}; m = [4] sine(a); na = [4] add(m, g)"
)
_TWO_COUNTERS = {"i": 0, "j": 7, "a": "x"}, _COUNT + "nj = s32[] add(j, k3);" + _USES_J


def _one_counter(start, step, test):
    work = f"d = s32[] multiply(i, k{step}); j = s32[] add(d, k{start});" + _COUNT + _USES_J
    return _loop({"i": 0, "a": "x"}, work, test)


@pytest.mark.parametrize("test", ["LT 5", "LT 1000000"], ids=["short", "too long to run"])
def test_an_induction_variable_is_replaced_by_another(tmp_path, test):
    before = _loop(*_TWO_COUNTERS, test)
    assert _is_followed(_analysed(tmp_path, before, _one_counter(7, 3, test)))
    assert _is_refused(_analysed(tmp_path, before, _one_counter(6, 3, test)))
    assert _is_refused(_analysed(tmp_path, before, _one_counter(7, 2, test)))


_USES_B = _COUNT + "m = [4] sine(a); na = [4] add(m, b);"


@pytest.mark.parametrize(
    ("invariant", "changing"),
    [
        ("nb = [4] copy(b)", "nb = [4] reverse(b), dimensions={0}"),
        ("u = [4] negate(b); nb = [4] negate(u)", "u = [4] abs(b); nb = [4] negate(u)"),
        ("nb = [4] maximum(b, b)", "nb = [4] maximum(b, a)"),
    ],
    ids=["copied", "negated twice", "its own maximum"],
)
def test_a_carry_that_never_changes_is_its_start(tmp_path, invariant, changing):
    def loop(update):
        return _loop({"i": 0, "a": "x", "b": "y"}, _USES_B + update, "LT 1000000")

    after = loop("").replace("na, nb)", "na, b)")
    assert _is_followed(_analysed(tmp_path, loop(invariant), after))
    assert rows(_analysed(tmp_path, loop(changing), after))["na"]["evidence"] == "inferred"


def _counting(start, step, test):
    opcode = "add" if step > 0 else "subtract"
    work = f"ni = s32[] {opcode}(i, k{abs(step)}); na = [4] sine(a)"
    return _loop({"i": start, "a": "x"}, work, test)


def _trips(start, step, direction, bound):
    """By running it. None if it goes on until the counter wraps round."""
    holds = getattr(operator, direction.lower())
    return next((n for n in range(50) if not holds(start + n * step, bound)), None)


def test_a_trip_count_is_that_of_running_the_loop(tmp_path):
    rng = random.Random(0)
    for direction in ["LT", "LE", "GT", "GE", "EQ", "NE"] * 20:
        start, step = rng.randint(-4, 4), rng.choice([-3, -2, -1, 1, 2, 3])
        bound = start + rng.choice([0, step, 3 * step, 4 * step + 1, rng.randint(-9, 9)])
        text = _counting(start, step, f"{direction} {bound}")
        (loop,) = [it for it in _analysed(tmp_path, text, text).tables.instructions if it.id == "w"]
        form = start, step, direction, bound
        assert loop.trip_count == _trips(*form), form


def test_a_counter_that_wraps_round_gives_no_trip_count(tmp_path):
    text = _counting(2**31 - 3, 2, f"LE {2**31 - 1}")
    assert {it.trip_count for it in _analysed(tmp_path, text, text).tables.instructions} == {None}


@pytest.mark.parametrize(
    ("start", "step", "test", "longer", "after"),
    [
        (0, 1, "LE 0", "LE 1", "sine"),
        (1, -1, "GT 0", "GE 0", "sine"),
        (2, 3, "NE 5", "NE 8", "sine"),
        (4, 1, "EQ 4", "GE 4", "sine"),
        (5, 1, "LT 5", "LE 5", "copy"),
        (0, -1, "GT 0", "GE 0", "copy"),
    ],
)
def test_a_loop_of_one_trip_or_none_is_removed(tmp_path, start, step, test, longer, after):
    after = f"v = [4] {after}(x); r = [4] negate(v)"
    assert _is_followed(_analysed(tmp_path, _counting(start, step, test), after))
    longer = rows(_analysed(tmp_path, _counting(start, step, longer), after))
    assert any(row["reason"] for row in longer.values())


def _without_the_solver(monkeypatch):
    monkeypatch.setattr(coalgebra, "bisimulation", lambda system: list(range(len(system))))


def test_only_the_solver_pairs_carries_that_changed_places(tmp_path, monkeypatch):
    work = _USES_B + "nb = [4] multiply(a, b)"
    before = _loop({"i": 0, "a": "x", "b": "x"}, work, "LT 1000000")
    after = _loop({"i": 0, "b": "x", "a": "x"}, work, "LT 1000000")
    assert _is_followed(_analysed(tmp_path, before, after))
    _without_the_solver(monkeypatch)
    assert rows(_analysed(tmp_path, before, after))["r"]["evidence"] == "inferred"


def test_only_the_solver_sees_that_two_carries_are_one(tmp_path, monkeypatch):
    work = _COUNT + "na = [4] sine(b); nb = [4] sine(a)"
    before = _loop({"i": 0, "a": "x", "b": "x"}, work, "LT 1000000")
    after = _loop({"i": 0, "a": "x"}, _COUNT + "na = [4] sine(a)", "LT 1000000")
    record = _analysed(tmp_path, before, after)
    assert _is_followed(record) and rows(record)["na"]["same_value"] == ["na", "nb"]
    apart = _loop({"i": 0, "a": "x", "b": "y"}, work, "LT 1000000")
    assert rows(_analysed(tmp_path, apart, after))["w"]["evidence"] == "inferred"
    _without_the_solver(monkeypatch)
    assert not _is_followed(_analysed(tmp_path, before, after))
