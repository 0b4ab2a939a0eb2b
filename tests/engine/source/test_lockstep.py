import hlo
from covan_jax.engine.source.lockstep import pair


def pairs(ours, theirs):
    def module(lines):
        labelled = [
            f'{code}, metadata={{op_name="{name}"}}' if name else code
            for code, _, name in (line.partition(" @") for line in lines)
        ]
        return hlo.parse("\n".join(["ENTRY e {", "x = f32[] parameter(0)", *labelled, "}"]))

    return {a.name: b.name for a, b in pair(module(ours), module(theirs)).items() if a.name != "x"}


def test_twins_are_told_apart_by_their_users_and_not_by_their_order():
    users = ["ROOT d = f32[] subtract(a, b)"]
    ours = ["a = f32[] sine(x)", "b = f32[] sine(x)", *users]
    assert pairs(ours, [ours[1], ours[0], *users]) == {"a": "a", "b": "b", "d": "d"}


def test_the_walk_goes_on_past_a_function_that_is_spelled_out():
    ours = ["a = f32[] sine(x) @sin", "b = f32[] cosh(a) @cosh", "ROOT c = f32[] cosh(b) @cosh"]
    theirs = [
        "s = f32[] sine(x) @0/sin",
        "e = f32[] exponential(s) @1/cosh",
        "f = f32[] add(e, e) @1/cosh",
        "g = f32[] exponential(f) @2/cosh",
        "ROOT h = f32[] add(g, g) @2/cosh",
    ]
    assert pairs(ours, theirs) == {"a": "s", "b": "f", "c": "h"}


def test_a_sharding_annotation_is_passed_over():
    annotation = 'ROOT k = f32[] custom-call(s), custom_call_target="xla.sdy.FuncResultSharding"'
    assert pairs(["ROOT a = f32[] sine(x)"], ["s = f32[] sine(x)", annotation]) == {"a": "s"}


def test_effects_are_paired_by_their_operands_and_the_rest_is_left():
    effect = 'f32[] custom-call(x), custom_call_target="print"'
    ours = [f"p = {effect}", "d = f32[] cosh(x)", "ROOT a = f32[] sine(x)"]
    assert pairs(ours, [f"q = {effect}", "ROOT s = f32[] sine(x)"]) == {"a": "s", "p": "q"}
