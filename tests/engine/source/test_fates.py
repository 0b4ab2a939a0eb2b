import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import covan_jax as covan
from tests.engine.source.helpers import read
from tests.engine.source.programs import SQUARE as X

EXPORT = "stablehlo-export"


def fates(fn, *args, **options):
    """Those decided before the first stage, as (primitive, fate, pass, whose tensor it is)."""
    equations = read(fn, *args, **options).source.equations
    return [
        (
            e.primitive,
            e.fate,
            e.decided_by,
            e.same_as is not None and equations[e.same_as].primitive,
        )
        for e in equations
        if e.fate
    ]


def test_neutral_elements_are_no_ops():
    assert fates(lambda x: jnp.exp((jnp.sin(x) + 0.0) * 1.0), X) == [
        ("add", "no-op", EXPORT, "sin"),
        ("mul", "no-op", EXPORT, "sin"),
    ]


def test_a_no_op_keeps_no_constant_that_others_use():
    assert fates(lambda x: (jnp.sin(x) * 1.0, 1.0 - x), X) == [("mul", "no-op", EXPORT, "sin")]


@pytest.mark.parametrize("fn", [jax.nn.relu, jax.nn.silu, jnp.tril])
def test_a_call_is_merged_only_if_its_work_is(fn):
    for second, fate in (0, "merged"), (1, "computed"):
        record = covan.trace(lambda *xs: (fn(xs[0]), 2 * fn(xs[second])), X, X)  # noqa: B023
        assert [e.fate for e in record.tables.equations if e.primitive == "jit"] == [
            "computed",
            fate,
        ]


def test_the_unread_half_of_a_concatenation_is_dead():
    def fn(x):
        return jnp.concatenate([jnp.tanh(x), jnp.exp(x)])[: len(x)] @ x

    assert fates(fn, X) == [
        ("exp", "dead", EXPORT, False),
        ("concatenate", "no-op", EXPORT, False),
        ("slice", "no-op", EXPORT, "tanh"),
    ]


def test_reshapes_that_cancel_are_no_ops_but_one_that_is_absorbed_is_rewritten():
    there_and_back = fates(lambda x: jnp.sin(x.reshape(2, 8).reshape(4, 4)), X)
    assert [fate for _, fate, *_ in there_and_back] == ["no-op", "no-op"]
    onwards = fates(lambda x: jnp.sin(x.reshape(2, 8).reshape(16)), X)
    assert onwards == [("reshape", "rewritten", EXPORT, False)]


def test_an_absorbed_transpose_of_a_cube_is_no_no_op():
    def fn(x):
        return jnp.sin(x.transpose(1, 0, 2).transpose(0, 2, 1))

    assert fates(fn, jnp.ones((2, 2, 2))) == [("transpose", "rewritten", EXPORT, False)]


@pytest.mark.parametrize(("keep_unused", "by"), [(False, "jax-dce"), (True, EXPORT)])
def test_dead_code_names_who_removed_it(keep_unused, by):
    fn = jax.jit(lambda x: (jnp.exp(x), jnp.sin(x))[1], keep_unused=keep_unused)
    assert fates(fn, X) == [("exp", "dead", by, False)]


def test_each_call_site_has_its_own_dead_code():
    both = jax.jit(lambda x: (jnp.sin(x), jnp.exp(x)))
    found = read(lambda x: both(both(x)[0])[1], X)
    assert [each.fate for each in found.named("sin")] == [None, "dead"]
    assert [each.fate for each in found.named("exp")] == ["dead", None]


def test_no_ops_are_found_across_calls_and_inside_loops():
    def fn(x):
        x = jax.jit(lambda v: jnp.exp(v))(lax.stop_gradient(jnp.sin(x)))
        return lax.while_loop(lambda v: v.max() < 9, lambda v: jnp.cosh(v * 1.0) + 0.0, x)

    assert fates(fn, X) == [
        ("stop_gradient", "no-op", EXPORT, "sin"),
        ("mul", "no-op", EXPORT, False),
        ("add", "no-op", EXPORT, "cosh"),
    ]


def test_a_branch_that_is_never_taken_is_dead():
    def fn(x):
        return lax.cond(jnp.int32(1) > 0, jnp.sin, jnp.exp, jnp.tanh(x) * 1.0)

    found = read(fn, X)
    decided = not any(each.opcode == "conditional" for each in found.instructions().values())
    assert found.named("exp")[0].fate == ("dead" if decided else None)
    assert found.named("sin")[0].fate is None
    assert found.named("mul")[0].fate == "no-op"


def test_what_becomes_a_constant_is_folded():
    def fn(x):
        return x - jnp.full((4, 4), 3.0), x / jnp.full((4, 4), 3.0)

    assert {fate for _, fate, *_ in fates(fn, X)} == {"folded"}


def test_an_equation_whose_consumer_reads_its_twin_is_merged():
    def merge(text):
        kept, dropped = re.findall(r"(%\S+) = \S+ sine", text)
        return re.sub(rf"  {dropped} = .*\n", "", text).replace(f"({dropped})", f"({kept})")

    found = fates(lambda x: (jnp.exp(jnp.sin(x)), jnp.tanh(jnp.sin(x))), X, edit=merge)
    assert found == [("sin", "merged", EXPORT, "sin")]
