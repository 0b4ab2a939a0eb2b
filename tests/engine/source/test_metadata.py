import re

import jax
import jax.numpy as jnp
import pytest

import hlo
from covan_jax.engine.source import read_source
from tests.engine.source import programs
from tests.engine.source.helpers import read


def layers(x):
    for _ in range(3):
        x = x + 1.5
    for _ in range(2):
        x = jnp.tanh(x) ** 3 * x[0]
    return x


def test_metadata_groups_instructions_as_the_capture_does():
    def groups(found):
        members = {}
        for id, number in found.source.equation_of.items():
            members.setdefault(number, []).append(found.instructions()[id].opcode)
        equations = found.source.equations
        return sorted(
            (equations[n].primitive, found.code(equations[n])[0], sorted(opcodes))
            for n, opcodes in members.items()
        )

    guessed = read(layers, programs.SQUARE, captured=False)
    assert groups(guessed) == groups(read(layers, programs.SQUARE))
    assert len(guessed.named("add")) == 3
    assert all(len(guessed.stack(each)) == 1 for each in guessed.source.equations)


@pytest.mark.skipif(jax.__version_info__ < (0, 8), reason="calls have no metadata")
def test_frames_in_a_shared_function_come_from_the_call_site():
    def fn(x):
        low = jnp.where(x > 0.2, x, 0.0)
        return jnp.where(low > 0.5, low, 0.0)

    found = read(fn, programs.SQUARE, captured=False)
    assert [found.code(each) for each in found.named("select_n")] == [
        ["low = jnp.where(x > 0.2, x, 0.0)"],
        ["return jnp.where(low > 0.5, low, 0.0)"],
    ]


def label(name, line):
    return f'metadata={{op_name="jit(f)/{name}" source_file="/home/ada/net.py" source_line={line}}}'


FUSED = f"""HloModule jit_f, num_partitions=2
body {{
  p = f32[4] parameter(0)
  s = f32[4] sine(p), {label("jvp(block)/sin", 3)}
  ROOT n = f32[4] negate(s), {label("transpose(jvp(block))/neg[axes=(0/1)]", 4)}
}}
ENTRY main {{
  x = f32[4] parameter(0), metadata={{op_name="x"}}
  f = f32[4] fusion(x), kind=kLoop, calls=body, {label("transpose(jvp(block))/neg[axes=(0/1)]", 4)}
  c = f32[4] copy(f)
  ROOT t = s32[4] convert(f), {label("convert_element_type", 5)}
}}"""


def test_an_optimised_module_gives_the_equations_inside_its_fusions(tmp_path):
    source = read_source(tmp_path, hlo.parse(FUSED))
    assert [(e.primitive, e.scope, e.direction, e.inputs, e.results) for e in source.equations] == [
        ("sin", "jvp(block)", "forward", (), ("f32[4]",)),
        ("neg", "transpose(jvp(block))", "backward", (0,), ("f32[4]",)),
        ("convert_element_type", "", "forward", (1,), ("i32[4]",)),
    ]
    assert source.equation_of == {"s": 0, "n": 1, "f": 1, "t": 2}
    assert [(f.file, f.line) for f in source.frames] == [
        ("net.py", 3),
        ("net.py", 4),
        ("net.py", 5),
    ]
    assert (source.program.name, source.program.devices) == ("f", 2)
    assert "/ada" not in source.scrub(FUSED)


def test_no_metadata_gives_no_equations(tmp_path):
    source = read_source(tmp_path, hlo.parse(re.sub(", metadata=.*", "", FUSED)))
    assert (source.equations, source.frames, source.equation_of) == ([], [], {})
