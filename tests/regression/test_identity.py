import re

import pytest

import hlo
from covan_jax.regression.identity import Terms

MODULE = """
HloModule m

fused {
  p = f32[4,4]{1,0} parameter(0)
  q = f32[4,4]{1,0} parameter(1)
  ROOT r = f32[4,4]{1,0} subtract(p, q)
}

ENTRY main {
  x = f32[4,4]{1,0} parameter(0)
  s = f32[4,4]{1,0} sine(x), metadata={op_name="s"}
  c = f32[4,4]{1,0} cosine(x)
  d = f32[4,4]{1,0} fusion(s, c), kind=kLoop, calls=fused
  ROOT t = (f32[4,4]{1,0}, f32[4,4]{1,0}) tuple(d, s)
}
"""
SINE, COSINE = MODULE.splitlines(keepends=True)[11:13]
OPERANDS_SWAPPED = MODULE.replace("fusion(s, c)", "fusion(c, s)")


def identities(other):
    terms = Terms(optimised=True)
    return terms.identify(hlo.parse(MODULE)), terms.identify(hlo.parse(other))


@pytest.mark.parametrize(
    "other",
    [
        re.sub(r"\b([pqrxscdt]|fused|main)\b", r"\1_renamed.7", MODULE),
        MODULE.replace('op_name="s"', 'op_name="other" source_line=3'),
        OPERANDS_SWAPPED.replace("subtract(p, q)", "subtract(q, p)"),
    ],
)
def test_names_positions_and_the_order_of_a_fusions_parameters_do_not_count(other):
    first, second = identities(other)
    assert other != MODULE and first == second


@pytest.mark.parametrize(
    "other",
    [
        OPERANDS_SWAPPED,
        MODULE.replace("{1,0} cosine", "{0,1} cosine"),
        MODULE.replace("kLoop", "kInput"),
        MODULE.replace("fusion(s, c), kind=kLoop, calls=fused", "subtract(s, c)"),
        MODULE.replace(SINE, SINE + SINE.replace(" s =", " twin =")).replace("d, s)", "d, twin)"),
        MODULE.replace("HloModule m", "HloModule m, input_output_alias={ {0}: (0, {}) }"),
    ],
)
def test_what_bisimulation_looks_through_counts(other):
    first, second = identities(other)
    assert first.program != second.program


def test_the_schedule_is_told_apart_from_the_program():
    first, second = identities(MODULE.replace(SINE + COSINE, COSINE + SINE))
    assert first.program == second.program and first.schedule != second.schedule


def test_the_short_form_of_an_asynchronous_operation_is_the_long_one():
    wrapped = "w {\np = f32[4] parameter(0)\nROOT a = f32[4] all-to-all(p), dimensions={0}%s\n}"
    entry = """
    ENTRY main {
      x = f32[4] parameter(0)
      s = ((f32[4]), f32[4]) %s-start(x), %s, backend_config={"queue":"1"}
      ROOT d = f32[4] %s-done(s)
    }"""
    long = entry % ("async", "calls=w", "async")
    short = entry % ("all-to-all", "dimensions={0}", "all-to-all")
    texts = short, wrapped % "" + long, wrapped % ', backend_config={"tile":"2"}' + long
    terms = Terms(optimised=True)
    first, second, other = (terms.identify(hlo.parse(text)) for text in texts)
    assert first == second != other
