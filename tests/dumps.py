"""Making, disguising, damaging and judging XLA's dumps."""

import math
import random
import re
from collections import defaultdict

import jax
import numpy as np

import hlo
from covan_jax.modes import inverse, locate
from hlo import semantics


def write_dump(fn, args, folder, **options):
    """As a user gets it from XLA's flags, with nothing of covan's in it."""
    options |= {"xla_dump_hlo_pass_re": ".*", "xla_dump_large_constants": True}
    lowered = jax.jit(fn, keep_unused=True).lower(*args)
    lowered.compile(compiler_options={"xla_dump_to": str(folder), **options})
    return folder


def rewrite_dump(dump, folder, change=lambda text, stage: text, stages=None):
    folder.mkdir()
    for stage in stages or hlo.open_dump(dump).stages:
        (folder / stage.path.name).write_text(change(stage.read(), stage))
    return folder


def only_ends(dump, folder):
    stages = hlo.open_dump(dump).stages
    return rewrite_dump(dump, folder, stages=[stages[0], stages[-1]])


def disguise(text, stage):
    """No metadata, and other names in every stage."""
    module = hlo.parse(text)
    names = [c.name for c in module.computations]
    names += [step.name for c in module.computations for step in c.instructions]
    fresh = dict(zip(names, random.Random(stage.path.name).sample(range(10**6), len(names))))
    lines = [text.partition("\n")[0]]
    for computation in module.computations:
        lines.append(f"{'ENTRY ' * (computation is module.entry)}%{computation.name} {{")
        lines += [hlo.instruction_text(step, metadata=False) for step in computation.instructions]
        lines.append("}")
    return re.sub(r"%([\w.-]+)", lambda name: f"%n{fresh[name[1]]}", "\n".join(lines) + "\n")


def tensors(text, args):
    """By instruction id: the results of each time that it ran."""
    seen = defaultdict(list)

    def watch(id, instruction, operands, value):
        seen[id].append(jax.tree.leaves(value))

    semantics.run(hlo.parse(text), jax.tree.leaves(args), watch)
    return seen


def element_order(link):
    """What a link says, whichever array its two maps happen to share."""
    known = link.origin_modes is not None and link.modes is not None
    size = math.prod(n for n, _ in link.modes) if known else 0
    places = (
        locate(inverse(link.modes), locate(link.origin_modes, np.arange(size))) if known else ()
    )
    return link.origin, link.result, link.origin_result, list(places)


def false_links(record, first, last, tolerance=1e-4):
    """The claims of `same_value` that the numbers refute, element by element."""
    false = []
    for instruction in record.tables.instructions:
        for link in instruction.same_value if instruction.id in last else ():
            origin = record.tables.origins[link.origin].id
            got = np.ravel(last[instruction.id][0][link.result]).astype(complex)
            wanted = [
                np.ravel(run[link.origin_result]).astype(complex) for run in first.get(origin, ())
            ]
            if link.origin_modes is None:
                got, wanted = np.sort(got), map(np.sort, wanted)
            else:
                got = got[
                    locate(inverse(link.modes), locate(link.origin_modes, np.arange(got.size)))
                ]
            close = [np.allclose(got, it, tolerance, tolerance, equal_nan=True) for it in wanted]
            if close and not any(close):
                false.append((instruction.id, origin))
    return false


def mutations(text):
    """Every way to swap operands, change a constant or change an axis in one line of a module."""
    module = hlo.parse(text)
    lines, where = text.split("\n"), hlo.instruction_lines(text)
    for computation in module.computations:
        shapes = {step.name: step.shape for step in computation.instructions}
        for step in computation.instructions:
            number = where[step.name] - 1
            for line in _mutated(step, lines[number], [shapes.get(name) for name in step.operands]):
                if line != lines[number]:
                    yield step, "\n".join([*lines[:number], line, *lines[number + 1 :]])


def _mutated(step, line, operands):
    ordered = ("compare", "concatenate", "divide", "dot", "power", "select", "subtract")
    if step.opcode in ordered and len(operands) > 1 and operands[-1] is operands[-2]:
        a, b = step.operands[-2:]
        yield line.replace(f"%{a}, %{b})", f"%{b}, %{a})")
    if step.opcode == "constant" and step.shape.dtype == "f32" and not step.shape.dims:
        value = float(step.operation.literal)
        changed = value * 1.25 if 0 < abs(value) < np.inf else 0.25
        yield line.replace(f"constant({step.operation.literal})", f"constant({changed})")
    if step.opcode in ("broadcast", "reduce", "reverse") and operands[0] is not None:
        dims = step.shape.dims if step.opcode == "broadcast" else operands[0].dims
        axes = hlo.ints(step.attributes["dimensions"])
        for other in range(len(dims)) if len(axes) == 1 else ():
            if dims[other] == dims[axes[0]] and (
                step.opcode != "reduce" or abs(other - axes[0]) == 1
            ):
                yield line.replace(f"dimensions={{{axes[0]}}}", f"dimensions={{{other}}}")
