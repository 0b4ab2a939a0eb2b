import gc
import subprocess
import sys
import weakref

import pytest

import hlo
from tests.hlo.samples import DUMPED, HAND_WRITTEN, entry, instructions

ZERO = "%z = f32[] constant(0)"


def test_a_dumped_module():
    module = hlo.parse(DUMPED)
    assert (module.name, module.attributes["is_scheduled"]) == ("jit_f", "true")
    assert [c.name for c in module.computations] == ["sum", "fused", "main"]
    assert module.entry is module["main"]
    assert [p.name for p in module["sum"].parameters] == ["a", "b"]
    found = instructions(module)
    fusion = found["fusion"]
    assert (fusion.opcode, fusion.operands, fusion.called) == ("fusion", ("x",), ("fused",))
    assert list(fusion.attributes.items()) == [("kind", "kLoop"), ("backend_config", '{"n":["2"]}')]
    assert found["table"].operation.literal == "{1, -2.5, inf, 4e-3}"
    assert found["zero"].control_predecessors == ("first",)
    assert found["x"].metadata == '{op_name="x"}'
    assert module.entry.root is found["total"]


def test_hand_written_text_with_every_shorthand():
    module = hlo.parse(HAND_WRITTEN)
    found = instructions(module)
    assert (module.name, module.entry.root.name) == ("module_main", "c")
    assert module.entry.root.is_root
    assert found["twice"].operands == ("parameter.anon", "constant.anon")
    assert (found["low"].operands, found["low"].called) == (("t#1", "constant.anon.1"), ("_",))
    assert found["low"].attributes == {"dimensions": "{0,1}"}
    assert (str(found["i"].shape), str(module["_"].root.shape)) == ("s32[]", "f32[]")


def test_definitions_are_put_before_their_uses():
    module = hlo.parse("""
        ENTRY main { ROOT b = f32[] call(a), to_apply=f  a = f32[] parameter(0) }
        f { p = f32[] parameter(0) }""")
    assert [c.name for c in module.computations] == ["f", "main"]
    assert [i.name for i in module.entry.instructions] == ["a", "b"]


def test_a_long_chain_written_backwards_needs_no_recursion():
    lines = [f"%v{n} = f32[] negate(%v{n + 1})" for n in range(5000)]
    module = hlo.parse(entry(*lines, "%v5000 = f32[] constant(0)"))
    assert [i.name for i in module.entry.instructions] == [f"v{n}" for n in range(5000, -1, -1)]


@pytest.mark.parametrize(
    "attributes",
    [
        "body=%g, condition=%f",
        "false_computation=%g, true_computation=%f",
        "scatter=%g, select=%f",
        "branch_computations={%f, %g}",
        "called_computations={%f,%g}",
    ],
)
def test_callees_come_in_the_canonical_order(attributes):
    text = f"f {{ {ZERO} }} g {{ {ZERO} }} main {{ r = f32[] op(), {attributes} }}"
    for module in hlo.parse(text), hlo.parse(hlo.to_text(hlo.parse(text))):
        assert (module.entry.root.called, module.entry.root.attributes) == (("f", "g"), {})


@pytest.mark.parametrize(
    "value",
    [
        r'"a, metadata={op_name=\"b\"}, calls=%c"',
        '{note="x, to_apply=%c"}',
        "{a=1, metadata={b=2}}",
        '{kernel={\n"a":"}"\n}}',
        '"a\n}\nb"',
        "[2,4]<=[4,2]T(1,0)",
        "mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}",
        "s32[2]{0} {1, 2}",
        "pred[] true",
        "b01f_01io->b01f",
        '"http://a/*b"',
    ],
)
def test_unknown_opcodes_and_attributes_are_kept(value):
    line = f'ROOT %r = f32[] novel-op(), novel={value}, last=1, metadata={{op_name="}}"}}'
    root = hlo.parse(entry(line)).entry.root
    assert root.attributes == {"novel": value, "last": "1"}
    assert hlo.instruction_text(root) == line


def test_tuple_elements_and_index_comments_among_dumped_operands():
    root = "ROOT %r = f32[] op(%t#0, /*index=1*/%t#1)"
    assert hlo.parse(entry("%t = (f32[], f32[]) parameter(0)", root)).entry.root.operands == (
        "t#0",
        "t#1",
    )


def test_an_execution_thread_is_kept():
    text = DUMPED.replace("}\n\n%fused", '}, execution_thread="host"\n\n%fused')
    for module in hlo.parse(text), hlo.parse(hlo.to_text(hlo.parse(text))):
        assert module["sum"].attributes == {"execution_thread": '"host"'}


@pytest.mark.parametrize("text", [DUMPED.replace("\n", "\r\n"), "\ufeff" + DUMPED, DUMPED.strip()])
def test_line_ends_and_a_byte_order_mark_change_nothing(text):
    assert hlo.to_text(hlo.parse(text)).replace("\r", "") == hlo.to_text(hlo.parse(DUMPED))


def test_frame_tables_give_the_stack_innermost_first():
    module = hlo.parse(DUMPED)
    found = instructions(module)
    step, layer = hlo.Frame("model.py", 10, "step", 4), hlo.Frame("café.py", 3, "layer", 11)
    assert module.source(found["product"]) == ("jit(f)/mul", (layer, step))
    assert module.source(found["add"]).frames == (step,)
    assert module.source(found["zero"]) == ("", ())


@pytest.mark.parametrize(("parent", "lines"), [(3, [3]), (99, [3]), (2, [3, 10])])
def test_a_stack_ends_at_a_loop_or_a_missing_frame(parent, lines):
    module = hlo.parse(DUMPED.replace("parent_frame_id=2", f"parent_frame_id={parent}"))
    assert [f.line for f in module.source(instructions(module)["product"]).frames] == lines


def test_inline_source_positions():
    metadata = r'{op_name="a source_line=1 \"b\"" source_file="m.py" source_line=7 source_column=2}'
    module = hlo.parse(entry(f"{ZERO}, metadata={metadata}"))
    assert module.source(module.entry.root) == ('a source_line=1 "b"', (("m.py", 7, "", 2),))


@pytest.mark.parametrize("indent", ["  ", "\t"])
def test_stages_share_what_did_not_change(indent):
    parser, text = hlo.Parser(), DUMPED.replace("\n  ", f"\n{indent}")
    old, new = parser.parse(text), parser.parse(text.replace("multiply(", "divide("))
    assert [a is b for a, b in zip(old.computations, new.computations)] == [True, False, True]
    before, after = instructions(old), instructions(new)
    assert [name for name in before if before[name] is not after[name]] == ["product"]


def test_a_new_header_or_table_is_noticed():
    parser = hlo.Parser()
    parser.parse(DUMPED)
    module = parser.parse(DUMPED.replace("line=10", "line=11"))
    assert module.source(module["sum"].root).frames[0].line == 11
    assert parser.parse(DUMPED.replace("jit_f", "jit_g")).name == "jit_g"


def test_shorthands_are_read_again_in_each_stage():
    parser = hlo.Parser()
    for dtype in "f32", "s32":
        text = entry(f"%p = {dtype}[] parameter(0)", "ROOT %n = negate(%p)")
        assert parser.parse(text).entry.root.shape.dtype == dtype
        assert "_" in parser.parse(HAND_WRITTEN)


def test_equal_operations_are_one_object_however_they_are_written():
    lines = '%a = f32[] f(%z), k=1, metadata={op_name="a"}', "b = f32[] f(f32[] a),k = 1"
    _, a, b, c = hlo.parse(entry(ZERO, *lines, "%c = f32[] f(%z), k=2")).entry.instructions
    assert a.operation is b.operation
    assert a.operation is not c.operation


def test_old_stages_are_forgotten():
    parser, shapes = hlo.Parser(), []
    for size in range(70_001, 70_031):
        module = parser.parse(entry(f"ROOT %p = f32[{size}] parameter(0)"))
        shapes.append(weakref.ref(module.entry.root.shape))
    gc.collect()
    assert sum(shape() is not None for shape in shapes) == 2


@pytest.mark.parametrize(
    ("lines", "line", "reason"),
    [
        ([ZERO, "%n = f32[] negate(%y)"], 5, "'n' uses the instruction 'y', which is not defined"),
        ([f"{ZERO}, control-predecessors={{%y}}"], 4, "instruction 'y', which is not defined"),
        (["%c = f32[] call(), to_apply=%f"], 3, "computation 'f', which is not defined"),
        (["%c = f32[] call(), to_apply=%main"], 3, "'main' is part of a cycle"),
        (["%a = f32[] negate(%b)", "%b = f32[] negate(%a)"], 4, "'a' is part of a cycle"),
        ([ZERO, "%z = f32[] constant(1)"], 5, "'z' is defined twice"),
        ([f"ROOT {ZERO}", "ROOT %y = f32[] constant(1)"], 5, "second ROOT"),
        (["%p = f32[] parameter(1)"], 4, "parameter(0) is missing"),
        (["%p = f32[] parameter(x)"], 4, "parameter's number"),
        ([f"{ZERO}, k=1, metadata={{}}, k=2"], 4, "'k' is given twice"),
        ([f"{ZERO}, k={{1)"], 4, "expected '}'"),
        ([f'{ZERO}, k="a'], 4, "string never ends"),
        ([ZERO, "%d = dot(%z, %z)"], 5, "cannot infer the shape of this dot"),
        (["%p = f32[2,3]{0,0} parameter(0)"], 4, "each dimension once"),
        ([], 4, "expected an instruction"),
    ],
)
def test_errors_name_the_cause_and_the_line(lines, line, reason):
    with pytest.raises(hlo.ParseError) as caught:
        hlo.parse(entry(*lines))
    assert reason in caught.value.reason
    assert caught.value.line == line


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (DUMPED.replace("%sum (", "ENTRY %sum ("), "second ENTRY"),
        (DUMPED.replace("%fused (", "%sum ("), "'sum' is defined twice"),
        ("module @jit_f {\n  func.func public @main() {}\n}\n", "StableHLO"),
        ("", "empty"),
    ],
)
def test_errors_of_a_whole_module(text, reason):
    with pytest.raises(hlo.ParseError, match=reason):
        hlo.parse(text)


def test_an_error_shows_the_file_and_a_caret():
    with pytest.raises(hlo.ParseError) as caught:
        hlo.parse(entry("%a = f32[] add(%b; %c)"), "stage.txt")
    assert str(caught.value).splitlines() == [
        "stage.txt:4:20: expected ',' or ')'",
        "    %a = f32[] add(%b; %c)",
        "                     ^",
    ]


def test_a_dump_cut_off_anywhere_says_so():
    for length in range(len("HloModule"), len(DUMPED.rstrip())):
        with pytest.raises(hlo.ParseError, match="cut off"):
            hlo.parse(DUMPED[:length])


def test_the_package_imports_without_its_semantics():
    check = "import sys, hlo; sys.exit(bool({'ml_dtypes', 'hlo.semantics'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", check], check=True)
