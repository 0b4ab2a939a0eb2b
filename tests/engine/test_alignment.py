"""Two modules that no pass joins: two exports of one program, or a program and its edit."""

import hlo
from covan_jax.engine import align
from tests.engine.stages import module


def aligned(old, new):
    return align(*(hlo.parse(module("x[4]", body)) for body in (old, new)))


def counterparts(old, new):
    return {a: b for a, b in aligned(old, new).counterparts.items() if a != "x"}


def test_twins_are_told_apart_by_their_users_and_not_by_their_order():
    a, b, user = "a = [4] sine(x);", "b = [4] sine(x);", "d = [4] subtract(a, b)"
    assert counterparts(b + a + user, a + b + user) == {"a": "a", "b": "b", "d": "d"}


def _cosh(result, of, sign="negate"):
    return (
        f"n{result} = [4] {sign}({of}); e{result} = [4] exponential({of});"
        f"f{result} = [4] exponential(n{result}); s{result} = [4] add(e{result}, f{result});"
        f"{result} = [4] multiply(s{result}, half);"
    )


_HALF = "h = [] constant(0.5); half = [4] broadcast(h), dimensions={};"
_WHOLE = "a = [4] sine(x); b = [4] cosh(a); c = [4] cosh(b); r = [4] tanh(c)"


def test_a_function_that_is_spelled_out_is_checked():
    formula = f"{_HALF} s = [4] sine(x); {_cosh('p', 's')} {_cosh('q', 'p')} t = [4] tanh(q)"
    assert counterparts(formula, _WHOLE) == {"a": "s", "b": "p", "c": "q", "r": "t"}
    assert aligned(formula, _WHOLE).doubts == {}


def test_another_formula_in_its_place_is_doubted():
    formula = f"{_HALF} s = [4] sine(x); {_cosh('p', 's', 'abs')} c = [4] cosh(p); t = [4] tanh(c)"
    alignment = aligned(formula, _WHOLE)
    assert alignment.counterparts["b"] == "p"
    assert list(alignment.doubts) == ["b"] and "other values" in alignment.doubts["b"]


def test_a_sharding_annotation_is_passed_over():
    annotation = 'k = [4] custom-call(s), custom_call_target="xla.sdy.FuncResultSharding"'
    assert counterparts("s = [4] sine(x);" + annotation, "a = [4] sine(x)") == {"a": "s"}


def test_effects_tuples_and_dead_code_have_counterparts_too():
    effect = '[4] custom-call(x), custom_call_target="print", custom_call_has_side_effect=true;'
    old = f"q = {effect} e = [4] tanh(x); s = [4] sine(x); u = ([4]) tuple(s)"
    new = f"p = {effect} c = [4] cosine(x); d = [4] tanh(x); a = [4] sine(x); t = ([4]) tuple(a)"
    assert counterparts(old, new) == {"p": "q", "d": "e", "a": "s", "t": "u"}


def test_a_witness_says_where_an_edit_first_shows():
    rest = "b = [4] exponential(a); c = [4] subtract(b, x); r = [4] tanh(c)"
    alignment = aligned("a = [4] sine(x);" + rest, "a = [4] cosine(x);" + rest)
    assert alignment.other_values == {1: ["cosine in place of sine"]}
