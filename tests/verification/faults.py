"""Plants one fault in one stage of a dump."""

import random
import re
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import hlo
from hlo.semantics import Unsupported, run

ORDERED = {"compare", "concatenate", "divide", "dot", "power", "select", "subtract"}


def program():
    """Its tensors are square, so most changes of an axis leave a valid module."""

    def loss(w, v, x):
        def layer(h, _):
            scores = jax.nn.softmax(h @ w / 3.0, axis=0)
            return jnp.tanh(scores.T @ h - 0.5 * h), scores.sum(1)

        h, sums = jax.lax.scan(layer, x, length=3)
        centred = h - h.mean(0)
        h = centred * jax.lax.rsqrt((centred**2).mean(0) + 0.1) * v
        return (jnp.where(h > 0.25, h, h / 7.0) @ w).max(1).sum() + (sums * v).sum()

    rng = np.random.default_rng(0)
    w, x = rng.normal(0, 0.6, (2, 6, 6)).astype("float32")
    return jax.value_and_grad(loss, (0, 1)), (w, rng.normal(size=6).astype("float32"), x)


def swapped(it, shapes):
    if it.opcode in ORDERED and len(it.operands) > 1:
        *rest, a, b = it.operands
        if a != b and shapes[a] is shapes[b]:
            return replace(it, operands=(*rest, b, a))
    return None


def other_constant(it, shapes):
    if it.opcode == "constant" and it.shape.dtype == "f32" and not it.shape.dims:
        literal = repr(1.5 * float(it.operation.literal) or 0.5)
        return replace(it, operation=replace(it.operation, literal=literal))
    return None


def other_axis(it, shapes):
    """Exchanges two axes of one length wherever the instruction names them."""
    key = {"dot": "lhs_contracting_dims"}.get(it.opcode, "dimensions")
    if it.opcode not in ("broadcast", "dot", "reduce", "transpose"):
        return None
    dims = it.shape.dims if it.opcode == "broadcast" else shapes[it.operands[0]].dims
    if len(dims) < 2 or dims[-1] != dims[-2] or dims[-1] == 1:
        return None
    exchange = {str(len(dims) - 1): str(len(dims) - 2), str(len(dims) - 2): str(len(dims) - 1)}
    axes = re.sub(r"\d+", lambda found: exchange.get(found[0], found[0]), it.attributes[key])
    return replace(it, operation=replace(it.operation, attributes={**it.attributes, key: axes}))


def outputs(text, arguments):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(run(hlo.parse(text), arguments))])


def plant(source, folder, arguments, seed):
    """Copies the dump with a fault that changes an output. Gives its pass and its instruction.

    For odd seeds the fault lasts for as long as later stages keep the instruction as it was.
    """
    rng, stages = random.Random(seed), hlo.open_dump(source).stages
    while True:
        number, change = (
            rng.randrange(1, len(stages)),
            rng.choice([swapped, other_constant, other_axis]),
        )
        text = stages[number].read()
        instructions = [it for c in hlo.parse(text).computations for it in c.instructions]
        shapes = {it.name: it.shape for it in instructions}
        # Newer releases name a tuple's element `tuple#k`, with no instruction for it.
        for it in instructions:
            shapes.update((f"{it.name}#{k}", part) for k, part in enumerate(it.shape.elements))
        it, faulty = rng.choice(
            [(it, new) for it in instructions if (new := change(it, shapes))] or [(None, None)]
        )
        if it is None:
            continue
        line = text.split("\n")[hlo.instruction_lines(text)[it.name] - 1]
        wrong = f"  {hlo.instruction_text(faulty)}"
        try:
            before, after = outputs(text, arguments), outputs(text.replace(line, wrong), arguments)
        except Unsupported:
            continue
        if not np.allclose(before, after, rtol=1e-3, atol=1e-5, equal_nan=True):
            break
    shutil.copytree(source, folder)
    for stage in stages[number : None if seed % 2 else number + 1]:
        if line not in (text := stage.read()):
            break
        (folder / stage.path.name).write_text(text.replace(line, wrong))
    return stages[number].pass_name, number, faulty
