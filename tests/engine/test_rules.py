"""Each kind of change with its near miss. In all of them the result is named `r`."""

import pytest

from tests.engine.stages import analysed, rows

_ZERO = "z = [] constant(0);"


_ANY = "any {; a = pred[] parameter(0); b = pred[] parameter(1); c = pred[] or(a, b); }| f = pred[] constant(false);"
_MASK = (
    "n = s32[] constant({1}); b = s32[50304] broadcast(n), dimensions={{}}; i = s32[50304] iota(), iota_dimension=0;"
    "p = pred[50304] compare(i, b), direction={0}; m = [50304] negate(x); r = [50304] select(p, x, m)"
)


def _fill(name, value, dims):
    return f"{name}0 = [] constant({value}); {name} = [{dims}] broadcast({name}0), dimensions={{}};"


# name: parameters, before, after with {} where the two cases differ, the right text, the wrong one
BISIMILAR = {
    "commuted": ("x[4] y[4]", "r = [4] add(x, y)", "r = [4] {}(y, x)", "add", "subtract"),
    "transposes moved": (
        "x[4,4] y[4,4]",
        "a = [4,4] transpose(x), dimensions={1,0}; b = [4,4] transpose(y), dimensions={1,0};"
        "r = [4,4] subtract(a, b)",
        "b = [4,4] transpose(y), dimensions={{{}}}; d = [4,4] subtract(x, b);"
        "r = [4,4] transpose(d), dimensions={{1,0}}",
        "0,1",
        "1,0",
    ),
    "broadcast sunk": (
        "x[4]",
        "b = [4,4] broadcast(x), dimensions={0}; r = [4,4] sine(b)",
        "s = [4] sine(x); r = [4,4] broadcast(s), dimensions={{{}}}",
        "0",
        "1",
    ),
    "dot flattened": (
        "x[2,3,6] w[6,6]",
        "r = [2,3,6] dot(x, w), lhs_contracting_dims={2}, rhs_contracting_dims={0}",
        "f = [6,6] reshape(x); d = [6,6] dot(w, f), lhs_contracting_dims={{{}}},"
        " rhs_contracting_dims={{1}}; t = [6,6] transpose(d), dimensions={{1,0}};"
        "r = [2,3,6] reshape(t)",
        "0",
        "1",
    ),
    "dot as a convolution": (
        "x[4,4] w[4,4]",
        "r = [4,4] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        "r = [4,4] convolution(x, w), dim_labels=bf_{}->bf",
        "io",
        "oi",
    ),
    "reduction grouped": (
        "x[3,3,3]",
        _ZERO + "r = [3] reduce(x, z), dimensions={1,2}, to_apply=sum",
        _ZERO + "f = [3,9] reshape(x); r = [3] reduce(f, z), dimensions={{1}}, to_apply={}",
        "sum",
        "max",
    ),
    "layout": (
        "x[4,4]",
        "t = [4,4] transpose(x), dimensions={1,0}; r = [4,4] subtract(x, t)",
        "t = [4,4]{{{}}} bitcast(x); c = [4,4]{{1,0}} copy(t); r = [4,4] subtract(x, c)",
        "0,1",
        "1,0",
    ),
    "fused": (
        "x[4] y[4]",
        "s = [4] sine(x); r = [4] divide(s, y)",
        "f {{; p = [4] parameter(0); q = [4] parameter(1); s = [4] sine(p); d = [4] divide(s, q); }}|"
        "r = [4] fusion({}), kind=kLoop, calls=f",
        "x, y",
        "y, x",
    ),
}

CHECKED = {
    "reciprocal": (
        "x[9]",
        _fill("c", 7, 9) + "r = [9] divide(x, c)",
        "c0 = [] constant({}); c = [9] broadcast(c0), dimensions={{}}; r = [9] multiply(x, c)",
        "0.142857149",
        "0.14286",
    ),
    "a bound that small inputs never reach": (
        "x[9]",
        _fill("o", 0, 9) + _fill("c", 600, 9) + "m = [9] maximum(x, o); r = [9] minimum(m, c)",
        _ZERO + "c = [] constant({}); r = [9] clamp(z, x, c)",
        "600",
        "601",
    ),
    "an epsilon": (
        "x[9]",
        _fill("e", "1e-12", 9)
        + _fill("o", 1, 9)
        + "a = [9] add(x, e); s = [9] sqrt(a); r = [9] divide(o, s)",
        "e0 = [] constant({}); e = [9] broadcast(e0), dimensions={{}}; a = [9] add(x, e);"
        "r = [9] rsqrt(a)",
        "1e-12",
        "2e-12",
    ),
    "a tie": (
        "x[] y[]",
        "r = pred[] compare(x, y), direction=LT",
        "r = pred[] compare(y, x), direction={}",
        "GT",
        "GE",
    ),
    "a NaN that is added": (
        "x[64] y[64]",
        "d = [64] subtract(x, y); r = [64] sqrt(d)",
        "n = [64] negate({0[0]}); d = [64] add({0[1]}, n); r = [64] sqrt(d)",
        "yx",
        "xy",
    ),
    "a test for NaN": (
        "x[64]",
        "r = pred[64] compare(x, x), direction=NE",
        "e = pred[64] compare(x, x), direction={0[0]}; r = pred[64] {0[1]}(e)",
        ("EQ", "not"),
        ("LT", "copy"),
    ),
    "a long any": (
        "p:pred[64,64]",
        _ANY + "r = pred[64] reduce(p, f), dimensions={0}, to_apply=any",
        _ANY.replace("{", "{{").replace("}", "}}")
        + "q = pred[64,64] reverse(p), dimensions={{{0}}};"
        "r = pred[64] reduce(q, f), dimensions={{0}}, to_apply=any",
        "0",
        "1",
    ),
    "the start of a long maximum": (
        "x[8,256]",
        "z = [] constant(-inf); r = [8] reduce(x, z), dimensions={1}, to_apply=max",
        "z = [] constant({}); v = [8,256] reverse(x), dimensions={{1}};"
        "r = [8] reduce(v, z), dimensions={{1}}, to_apply=max",
        "-inf",
        "0",
    ),
    "a constant in bf16": (
        "x:bf16[64]",
        "c = bf16[] constant(7); b = bf16[64] broadcast(c), dimensions={}; r = bf16[64] divide(x, b)",
        "c = bf16[] constant({}); b = bf16[64] broadcast(c), dimensions={{}};"
        "r = bf16[64] multiply(x, b)",
        "0.1426",
        "0.1465",
    ),
    "the top bit": (
        "x:u64[8]",
        "c = u64[] constant(2); b = u64[8] broadcast(c), dimensions={}; r = u64[8] multiply(x, b)",
        "c = u64[] constant({}); b = u64[8] broadcast(c), dimensions={{}}; s = u64[8] add(x, x);"
        "r = u64[8] xor(s, b)",
        "0",
        str(2**63),
    ),
    "a bound on an index": (
        "x[50304]",
        _MASK.format("LT", 50257),
        _MASK.format("LE", "{}").replace("dimensions={}", "dimensions={{}}"),
        "50256",
        "50250",
    ),
    "exponentials": (
        "x[9] y[9]",
        "a = [9] exponential(x); b = [9] exponential(y); r = [9] multiply(a, b)",
        "s = [9] {}(x, y); r = [9] exponential(s)",
        "add",
        "subtract",
    ),
    "a removed NaN": (
        "x[9]",
        "l = [9] log(x); a = [9] add(l, l); r = [9] exponential(a)",
        "r = [9] {}(x, x)",
        "multiply",
        "add",
    ),
    "merged dots, too large to hold": (
        "x[30000,4096] v[4096,8192] w[4096,8192]",
        "r = [30000,8192] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}",
        "c = [4096,16384] concatenate(v, w), dimensions={{1}};"
        "d = [30000,16384] dot(x, c), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}};"
        "r = [30000,8192] slice(d), slice={{[0:30000], [{}]}}",
        "8192:16384",
        "0:8192",
    ),
    "a tree of 67 million": (
        "x[2,33554432]",
        _ZERO + "r = [2] reduce(x, z), dimensions={1}, to_apply=sum",
        _ZERO
        + "w = [2,1048576] reduce-window(x, z), window={{size=1x{} stride=1x32}}, to_apply=sum;"
        "r = [2] reduce(w, z), dimensions={{1}}, to_apply=sum",
        "32",
        "31",
    ),
    "one row of many": (
        "x[4000,8] u[1,8] v[1,8]",
        "i = s32[] constant(0); r = [4000,8] dynamic-update-slice(x, u, i, i)",
        "s = [3999,8] slice(x), slice={{[1:4000], [0:8]}}; r = [4000,8] concatenate({}, s), dimensions={{0}}",
        "u",
        "v",
    ),
    "a branch on a predicate": (
        "p:pred[] x[4]",
        "a {; q = [4] parameter(0); s = [4] sine(q); }; b {; t = [4] parameter(0); c = [4] cosine(t); }|"
        "i = s32[] convert(p); r = [4] conditional(i, x, x), branch_computations={a, b}",
        "s = [4] sine(x); c = [4] cosine(x); m = pred[4] broadcast(p), dimensions={{}};"
        "r = [4] select(m, {})",
        "c, s",
        "s, c",
    ),
}
CASES = [
    (kind, name)
    for kind, table in [("bisimilar", BISIMILAR), ("checked", CHECKED)]
    for name in table
]


@pytest.mark.parametrize(("evidence", "name"), CASES)
def test_a_rewrite_is_followed(tmp_path, evidence, name):
    parameters, before, after, right, _ = (BISIMILAR | CHECKED)[name]
    found = rows(analysed(tmp_path, parameters, before, after.format(right)))
    assert "r" in found["r"]["same_value"]
    assert {row["evidence"] for row in found.values()} | {"bisimilar"} == {evidence, "bisimilar"}
    assert any("r" in row["origins"] for row in found.values())


@pytest.mark.parametrize("name", BISIMILAR | CHECKED)
def test_its_near_miss_is_not_passed(tmp_path, name):
    parameters, before, after, _, wrong = (BISIMILAR | CHECKED)[name]
    assert (
        rows(analysed(tmp_path, parameters, before, after.format(wrong)))["r"]["evidence"]
        == "inferred"
    )


def test_nothing_after_a_changed_value_claims_one(tmp_path):
    body = "d = [4] subtract({}); a = [4] exponential(d); b = [4] cosine(a); c = [4] tanh(b); r = [4] negate(c)"
    found = rows(analysed(tmp_path, "x[4] y[4]", body.format("x, y"), body.format("y, x")))
    for name in "dabcr":
        assert (found[name]["origins"], found[name]["same_value"]) == ([name], [])
        assert found[name]["evidence"] == "inferred"


def test_an_unknown_call_is_inferred_and_what_follows_is_related(tmp_path):
    after = "a = [4,4] sine(k); b = [4,4] cosine(a); c = [4,4] tanh(b); r = [4,4] negate(c)"
    before = "k = [4,4] cholesky(x), lower=true;" + after
    found = rows(
        analysed(
            tmp_path, "x[4,4]", before, 'k = [4,4] custom-call(x), custom_call_target="?";' + after
        )
    )
    assert (found["k"]["evidence"], found["k"]["origins"]) == ("inferred", ["k"])
    assert (found["r"]["evidence"], found["r"]["same_value"]) == ("bisimilar", ["r"])


def test_two_elided_constants_are_not_thereby_equal(tmp_path):
    body = "a = [99] constant({...}); b = [99] constant({...}); p = [99] add(x, a); q = [99] add(x, b);"
    body += "r = ([99], [99]) tuple(p, q)"
    found = rows(analysed(tmp_path, "x[99]", body, "u = [99] negate(x);" + body))
    assert (found["p"]["same_value"], found["q"]["same_value"]) == (["p"], ["q"])
    assert found["a"]["evidence"] == "inferred"


def test_a_rewrite_is_found_under_a_change_of_layout(tmp_path):
    before = (
        _fill("c", 3, "6,10,15")
        + "d = [6,10,15] divide(x, c); r = [6,10,15] reverse(d), dimensions={0}"
    )
    after = (
        "t = [15,6,10] transpose(x), dimensions={2,0,1}; v = [15,6,10] reverse(t), dimensions={1};"
    )
    after += _fill("c", 0.333333343, "15,6,10") + "m = [15,6,10] multiply(v, c);"
    found = rows(
        analysed(
            tmp_path, "x[6,10,15]", before, after + "r = [6,10,15] transpose(m), dimensions={1,2,0}"
        )
    )
    assert (found["m"]["evidence"], found["m"]["same_value"]) == ("checked", ["r"])
