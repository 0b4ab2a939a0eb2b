"""Rules on hand-written HLO: what JAX does not write on a CPU, and what must be refused."""

import weakref

import numpy as np
import pytest

import hlo
from hlo import semantics
from hlo.semantics import Bound, Unsupported, control
from tests.hlo.semantics.oracle import assert_same, entry, normal, run_checked

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(6.0).reshape(2, 3)


def scalars(name, *lines):
    return "\n".join(
        [f"{name} {{", "a = f32[] parameter(0)", "b = f32[] parameter(1)", *lines, "}"]
    )


ADD = scalars("add", "ROOT c = f32[] add(a, b)")


def literal(shape, text):
    return semantics.constant(entry(f"c = {shape} constant({text})").entry.root.operation)


def test_constants_round_through_their_type():
    assert literal("bf16[]", "0.1001") == literal("f32[]", "0.100097656")
    assert literal("f32[]", "0.1001") != literal("f32[]", "0.100097656")


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        ("f32[2,2]{0,1}", "{ {1, -inf}, {nan(0x7), 1e+3} }", [[1, -np.inf], [np.nan, 1000]]),
        ("s8[2,1,1]", "{ { /*i0=0*/ {-128} }, { /*i0=1*/ {5} } }", np.int8([[[-128]], [[5]]])),
        ("u64[]", "18446744073709551615", np.uint64(2**64 - 1)),
        ("pred[3]", "{true, 0, 1}", [True, False, True]),
        ("c64[2]", "{(1, 2), (3, -4)}", [1 + 2j, 3 - 4j]),
        ("f32[0,2]", "{}", np.zeros((0, 2))),
    ],
)
def test_literals(shape, text, expected):
    assert_same(literal(shape, text), expected, 0)


def test_types():
    assert semantics.working_dtype("f8e4m3fn") == semantics.working_dtype("bf16") == np.float64
    assert semantics.working_dtype("u16") == np.uint16
    assert [semantics.epsilon(t) for t in ("bf16", "c64", "s32", "pred")] == [2**-7, 2**-23, 0, 0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("f32[20] constant({...})", "elided"),
        ("f32[3] constant({1, 2})", "does not fit"),
        ("f32[2,3] all-reduce(x), replica_groups={{0,1}}, to_apply=add", "do not fit"),
        ("f32[2,3] rng(x, x), distribution=rng_uniform", "rng"),
        ('f32[2,3] custom-call(x), custom_call_target="mine"', "mine"),
        ('f32[1,3] custom-call(x), custom_call_target="Sharding"', "Sharding"),
        ("f32[7] reshape(x)", "malformed"),
        ("pred[2,3] compare(x, x)", "malformed"),
        ("f32[8] bitcast(x)", "padding"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(Unsupported, match=message):
        semantics.run(entry("x = f32[2,3] parameter(0)", f"y = {line}", callees=ADD), [X])


def test_arguments_must_fit():
    module = entry("x = f32[2,3] parameter(0)")
    for arguments in [], [X.T]:
        with pytest.raises(Unsupported):
            semantics.run(module, arguments)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("f32[2,3]{1,0}", "f32[3,2]{0,1}", X.T),
        ("f32[2,3]{1,0}", "f32[3,2]{1,0}", X.reshape(3, 2)),
        ("f32[2,3]{0,1}", "f32[6]{0}", X.T.ravel()),
        ("f32[2,3]{0,1}", "s32[3,2]{1,0}", X.T.astype("f4").view("i4")),
        ("f32[2,3]{1,0}", "u16[12]{0}", X.astype("f4").ravel().view("u2")),
        ("f32[2,3]{1,0:T(2,1)}", "f32[6]{0}", X.T.ravel()),
        ("f32[2,3]{1,0:T(8,128)}", "f32[1,3,2]{1,2,0:T(8,128)}", X.T[None]),
    ],
)
def test_bitcast(source, target, expected):
    module = entry(f"x = {source} parameter(0)", f"y = {target} bitcast(x)")
    assert_same(run_checked(module, [X]), expected, 0)


def test_bitcast_convert_of_half_bytes():
    module = entry("x = u8[2] parameter(0)", "y = s4[2,2] bitcast-convert(x)")
    assert semantics.run(module, [np.uint8([0x21, 0xF7])]).tolist() == [[1, 2], [7, -1]]


@pytest.mark.parametrize(
    ("dtype", "opcode", "x", "y", "expected"),
    [
        ("s32", "power", [2, -1, -1, 2, 0], [10, -3, -2, -1, 0], [1024, -1, 1, 0, 1]),
        ("u32", "mulhi", [2**32 - 1, 3], [2**32 - 1, 3], [2**32 - 2, 0]),
        ("s4", "add", [7, -8], [1, -1], [-8, 7]),
        ("s4", "shift-right-logical", [-1, -8], [1, 4], [7, 0]),
        ("u4", "shift-right-arithmetic", [8, 7], [1, 9], [12, 0]),
    ],
)
def test_integer_corners(dtype, opcode, x, y, expected):
    shape = f"{dtype}[{len(x)}]"
    module = entry(
        *(f"p{k} = {shape} parameter({k})" for k in (0, 1)), f"z = {shape} {opcode}(p0, p1)"
    )
    assert run_checked(module, [x, y]).tolist() == expected


@pytest.mark.parametrize(("flag", "expected"), [(0, [21, 32]), (1, [12, 23])])
def test_window_reversal(flag, expected):
    module = entry(
        "x = f32[1,3,1] constant({{{1}, {2}, {3}}})",
        "w = f32[2,1,1] constant({{{1}}, {{10}}})",
        f"y = f32[1,2,1] convolution(x, w), window={{size=2 rhs_reversal={flag}}},"
        " dim_labels=b0f_0io->b0f",
    )
    assert run_checked(module, []).ravel().tolist() == expected


@pytest.mark.parametrize("reverse", [False, True])
def test_scan(reverse):
    step = scalars("step", "c = f32[] add(a, b)", "ROOT t = (f32[], f32[]) tuple(c, c)")
    module = entry(
        "x = f32[3] constant({1, 2, 4})",
        "i = f32[] constant(8)",
        "s = (f32[3], f32[]) scan(x, i), dimensions={0}, num_carries=1,"
        f" is_reverse={str(reverse).lower()}, to_apply=step",
        callees=step,
    )
    sums, total = run_checked(module, [])
    assert (sums.tolist(), total) == ([15, 14, 12] if reverse else [9, 11, 15], 15)


def test_map_with_a_body_that_holds_arrays():
    body = scalars(
        "body",
        "v = f32[3] broadcast(a), dimensions={}",
        "ROOT r = f32[] reduce(v, b), dimensions={0}, to_apply=add",
    )
    lines = "x = f32[2,3] parameter(0)", "y = f32[2,3] map(x, x), dimensions={0,1}, to_apply=body"
    assert_same(run_checked(entry(*lines, callees=f"{ADD}\n{body}"), [X]), 4 * X, 0)


def test_async_pairs():
    module = entry(
        "x = f32[2,3] parameter(0)",
        "a = (f32[2,3], f32[2,3], u32[]) copy-start(x)",
        "b = f32[2,3] copy-done(a)",
        "c = ((f32[2,3]), f32[1,3], s32[]) slice-start(b), slice={[1:2], [0:3]}",
        "d = f32[1,3] slice-done(c)",
        "e = ((f32[1,3]), f32[1,3]) async-start(d), calls=work",
        "f = ((f32[1,3]), f32[1,3]) async-update(e)",
        "g = f32[1,3] async-done(f)",
        callees="work {\np = f32[1,3] parameter(0)\nROOT n = f32[1,3] negate(p)\n}",
    )
    assert_same(run_checked(module, [X]), -X[1:], 0)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["ROOT c = f32[] maximum(b, a)"], "maximum"),
        (["c = f32[] add(a, b)", "d = bf16[] convert(c)", "ROOT e = f32[] convert(d)"], "add"),
        (["ROOT c = f32[] fusion(a, b), kind=kLoop, calls=add"], "add"),
        (["ROOT c = f32[] fusion(a, a), kind=kLoop, calls=add"], None),
        (["c = f32[] add(a, b)", "d = s32[] convert(c)", "ROOT e = f32[] convert(d)"], None),
        (["c = f32[] add(a, b)", "ROOT d = f32[] add(c, b)"], None),
        (["ROOT c = f32[] subtract(a, b)"], None),
        (["ROOT c = f32[] copy(b)"], None),
    ],
)
def test_combiner(lines, expected):
    module = entry("x = f32[] constant(0)", callees=f"{ADD}\n{scalars('f', *lines)}")
    assert semantics.combiner(module["f"], module) == expected


def test_watch_names_calls_but_not_fusions_and_values_are_freed():
    module = entry(
        "x = f32[] parameter(0)",
        "y = f32[] negate(x)",
        "z = f32[] call(y, y), to_apply=outer",
        "w = f32[] negate(z)",
        callees=f"{ADD}\n{scalars('outer', 'ROOT f = f32[] fusion(a, b), kind=kLoop, calls=add')}",
    )
    seen, alive = {}, []

    def watch(name, instruction, operands, value):
        seen[name] = weakref.ref(value)
        alive.append("y" in seen and seen["y"]() is not None)

    assert semantics.run(module, [2.0], watch) == 4
    assert list(seen) == ["x", "y", "z/a", "z/b", "z/c", "z/f", "z", "w"]
    assert alive[-2:] == [True, False]


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 5)
    lines = "x = pred[] parameter(0)", "y = pred[] while(x), condition=same, body=same"
    module = entry(*lines, callees="same {\nROOT p = pred[] parameter(0)\n}")
    assert not semantics.run(module, [False])
    with pytest.raises(Unsupported, match="more than 5 times"):
        semantics.run(module, [True])


def bind(line, *shapes):
    parameters = (f"p{k} = {shape} parameter({k})" for k, shape in enumerate(shapes))
    module = entry(*parameters, f"y = {line}")
    return Bound(module.entry.root, [hlo.parse_shape(shape) for shape in shapes], module)


@pytest.mark.parametrize(
    ("line", "shapes", "readers"),
    [
        ("f32[4] concatenate(p0, p1), dimensions={0}", ["f32[1]", "f32[3]"], [{0}, {1}]),
        ("f32[4] pad(p0, p1), padding=1_0", ["f32[3]", "f32[]"], [{1}, {0}]),
        (
            "f32[4] dynamic-update-slice(p0, p1, p2)",
            ["f32[4]", "f32[1]", "s32[]"],
            [{1, 2}, {0, 2}],
        ),
    ],
)
def test_sample_reads_only_the_operands_it_needs(line, shapes, readers):
    for position, expected in enumerate(readers):
        asked = set()
        bind(line, *shapes).sample(
            np.array([position]), lambda k, at, asked=asked: asked.add(k) or np.zeros(at.shape)
        )
        assert asked == expected


def test_sample_of_a_tensor_too_large_to_hold():
    n = 2**20
    line = f"f32[{n},{n}] dot(p0, p1), lhs_contracting_dims={{0}}, rhs_contracting_dims={{1}}"
    bound = bind(line, f"f32[2,{n}]", f"f32[{n},2]")
    assert bound.reads == (2, 2)
    assert bound.sample(np.array(3 * n + 5), lambda k, at: at * 1.0) == 3 * 10 + (n + 3) * 11


def test_sample_is_not_offered_everywhere():
    assert bind("f32[2] all-gather(p0), dimensions={0}", "f32[1]").reads is None
    bound = bind("u8[2,4] bitcast-convert(p0)", "f32[2]")
    assert bound.reads is None
    with pytest.raises(Unsupported):
        bound.sample(np.array([0]), None)


@pytest.mark.parametrize("seed", range(20))
def test_reduce_window_against_a_loop(seed):
    rng = np.random.default_rng(seed)
    size, stride, base, spread = rng.integers(1, 4, 4)
    low, high = rng.integers(-2, 4, 2)
    x = normal(12, seed=seed).astype(float)
    at = {low + k * base: value for k, value in enumerate(x)}
    starts = range(0, low + 11 * base + 1 + high - (size - 1) * spread, stride)
    expected = [sum(at.get(start + k * spread, 0) for k in range(size)) for start in starts]
    window = f"size={size} stride={stride} pad={low}_{high} lhs_dilate={base} rhs_dilate={spread}"
    module = entry(
        "x = f32[12] parameter(0)",
        "z = f32[] constant(0)",
        f"y = f32[{len(starts)}] reduce-window(x, z), window={{{window}}}, to_apply=add",
        callees=ADD,
    )
    assert_same(run_checked(module, [x]), expected, 1e-12)
