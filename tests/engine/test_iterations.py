"""Loops that XLA has peeled, doubled or pipelined."""

import pytest

from covan_jax.engine import follow
from covan_jax.engine.match import iterations

STATE = "(s32[], f32[4], f32[6,4])"


def layer(name, index, x, layers="ws"):
    return f"""
  {name}.w = f32[1,4] dynamic-slice({layers}, {index}, zero), dynamic_slice_sizes={{1,4}}
  {name}.flat = f32[4] reshape({name}.w)
  {name}.product = f32[4] multiply({x}, {name}.flat)
  {name} = f32[4] tanh({name}.product)"""


def module(body, step, before="", start="zero", x="x"):
    return f"""HloModule jit_f
test {{
  state = {STATE} parameter(0)
  i = s32[] get-tuple-element(state), index=0
  end = s32[] constant(6)
  ROOT goes = pred[] compare(i, end), direction=LT
}}
body {{
  state = {STATE} parameter(0)
  i = s32[] get-tuple-element(state), index=0
  h = f32[4] get-tuple-element(state), index=1
  ws = f32[6,4] get-tuple-element(state), index=2
  zero = s32[] constant(0)
  one = s32[] constant(1)
  second = s32[] add(i, one){body}
  step = s32[] constant({step})
  next = s32[] add(i, step)
  ROOT new = {STATE} tuple(next, out, ws)
}}
ENTRY main {{
  x = f32[4] parameter(0)
  all = f32[6,4] parameter(1)
  zero = s32[] constant(0)
  unit = s32[] constant(1)
  two = s32[] constant(2){before}
  start = {STATE} tuple({start}, {x}, all)
  loop = {STATE} while(start), condition=test, body=body
  last = f32[4] get-tuple-element(loop), index=1
  ROOT y = f32[4] exponential(last)
}}
"""


def reshaped(second="second"):
    """With two iterations peeled, and two in each of the rest."""
    peeled = layer("first", "zero", "x", "all") + layer("then", "unit", "first", "all")
    return module(layer("half", "i", "h") + layer("out", second, "half"), 2, peeled, "two", "then")


def rows_of(folder, last):
    stages = (
        ("before_optimizations", module(layer("out", "i", "h"), 1)),
        ("after_optimizations", last),
    )
    for name, text in stages:
        (folder / f"module_0001.jit_f.{name}.txt").write_text(text)
    return {row["id"]: row for row in follow(folder).to_dict()["instructions"]}


@pytest.mark.parametrize("name", ["first", "then", "half", "out"])
def test_each_copy_of_a_body_has_its_origins_and_claims_no_value(tmp_path, name):
    rows = rows_of(tmp_path, reshaped())
    assert (rows[name]["origins"], rows[name]["same_value"]) == (["out"], [])
    assert rows[f"{name}.product"]["origins"] == ["out.product"]
    assert "inferred" not in {row["evidence"] for row in rows.values()}


def test_what_follows_such_a_loop_keeps_its_value(tmp_path):
    rows = rows_of(tmp_path, reshaped())
    assert rows["y"]["same_value"] == ["y"] and rows["loop"]["origins"] == ["loop"]


def test_a_fault_in_writing_loops_out_costs_their_evidence_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(iterations.FoldingQuotient, "classify", lambda *_: 1 / 0)
    assert rows_of(tmp_path, reshaped())["out"]["evidence"] == "inferred"


def test_an_iteration_that_reads_another_layer_is_not_passed(tmp_path):
    rows = rows_of(tmp_path, reshaped(second="i"))
    assert rows["y"]["same_value"] == [] and "other values" in rows["y"]["reason"]
    assert rows["first"]["evidence"] != "inferred"
