import pytest

import hlo

MODULE = hlo.parse("""
HloModule m

swap {
  pair = (f32[], f32[]) parameter(0)
  first = f32[] get-tuple-element(pair), index=0
  negated = f32[] negate(first)
  ROOT swapped = (f32[], f32[]) tuple(pair#1, negated)
}

test {
  seen = (f32[], f32[]) parameter(0)
  ROOT less = pred[] compare(seen#0, seen#1), direction=LT
}

body {
  ROOT state = (f32[], f32[]) parameter(0)
}

ENTRY main {
  x = f32[] parameter(0)
  y = f32[] parameter(1)
  both = (f32[], f32[]) tuple(x, y)
  once = (f32[], f32[]) call(both), to_apply=swap
  twice = (f32[], f32[]) call(once), to_apply=swap
  barrier = (f32[], f32[]) opt-barrier(twice)
  loop = (f32[], f32[]) while(barrier), condition=test, body=body
  ROOT result = ((f32[], f32[]), f32[]) tuple(loop, x)
}
""")
ENTRY = hlo.unfold(MODULE)


def test_an_operand_is_a_name_and_a_path():
    assert hlo.split_operand("state") == ("state", ())
    assert hlo.split_operand("state#2#0") == ("state", (2, 0))


def test_a_computation_has_a_site_for_each_caller():
    ids = [instance.id for site in ENTRY.walk() for instance in site.instances()]
    assert len(ids) == len(set(ids))
    assert {"once/negated", "twice/negated", "less", "x"} <= set(ids)


@pytest.mark.parametrize(
    ("operand", "maker", "path"),
    [
        ("once#0", "y", ()),
        ("twice#0", "once/negated", ()),
        ("twice#1", "twice/negated", ()),
        ("twice", "twice/swapped", ()),
        ("result#0#1", "loop", (1,)),
    ],
)
def test_an_operand_resolves_to_what_makes_it(operand, maker, path):
    instance, rest = hlo.resolve(ENTRY, operand)
    assert (instance.id, rest) == (maker, path)


def test_calls_can_be_left_closed():
    instance, path = hlo.resolve(ENTRY, "twice#0", calls=())
    assert (instance.id, path) == ("twice", (0,))


def test_producers_open_tuples_and_barriers_and_name_each_once():
    makers = hlo.producers(ENTRY, ["barrier", "once"])
    assert [maker.id for maker in makers] == ["once/negated", "twice/negated", "y"]


def test_producers_pass_over_what_they_are_told_to():
    makers = hlo.producers(ENTRY, ["twice"], lambda maker: maker.instruction.opcode == "negate")
    assert [maker.id for maker in makers] == ["x", "y"]
