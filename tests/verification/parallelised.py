"""A training step, and hand-written parallel versions of it with one fault each.

`python -m tests.verification.parallelised [FAULT...]` checks what is said of them, on 8 devices.
"""

import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import covan_jax as covan


def arguments():
    rng = np.random.default_rng(0)
    shapes = {"up": (6, 16), "down": (16, 6), "bias": (6,), "head": (6, 8)}
    params = {name: rng.normal(0, 0.4, shape).astype("float32") for name, shape in shapes.items()}
    return params, rng.normal(size=(8, 6)).astype("float32")


def forward(params, x):
    hidden = jax.nn.gelu(x @ params["up"])
    mixed = hidden @ params["down"]
    x = jnp.tanh(mixed + params["bias"]) + x
    return jax.nn.softmax(x @ params["head"]) * jnp.arange(8)


def gradient(params, x):
    return jax.grad(lambda params: jnp.square(forward(params, x)).mean())(params)


def _on_mesh(body, in_specs, out_specs):
    mesh = Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("data", "model"))
    return jax.shard_map(body, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def tensor_parallel(fault):
    def body(params, x):
        hidden = jax.nn.gelu(x @ params["up"])
        mixed = hidden @ params["down"]  # no_psum
        if fault == "early_bias":
            mixed = lax.psum(mixed + params["bias"], "model") - params["bias"]  # early_bias
        elif fault == "wrong_axis":
            mixed = lax.psum(mixed, "data")  # wrong_axis
        elif fault == "mean":
            mixed = lax.pmean(mixed, "model")  # mean
        elif fault != "no_psum":
            mixed = lax.psum(mixed, "model")
        if fault == "psum_twice":
            mixed = lax.psum(mixed, "model")  # psum_twice
        x = jnp.tanh(mixed + params["bias"]) + x
        logits = x @ params["head"]
        if fault == "shifted":
            logits = lax.ppermute(logits, "model", [(i, (i + 1) % 4) for i in range(4)])
        logits = lax.all_gather(logits, "model", axis=1, tiled=True)  # shifted
        return jax.nn.softmax(logits) * jnp.arange(8)

    specs = {"up": P(None, "model"), "down": P("model"), "bias": P(), "head": P(None, "model")}
    return _on_mesh(body, (specs, P("data")), P("data")), forward


def data_parallel(fault):
    def body(params, x):
        local = gradient(params, x)
        if fault == "summed_gradient":
            return lax.psum(local, ("data", "model"))  # summed_gradient
        return local if fault == "no_pmean" else lax.pmean(local, ("data", "model"))

    return _on_mesh(body, (P(), P(("data", "model"))), P()), gradient


def swapped_axes(fault):
    def mapped(params, x):
        specs = (P(), P(("data", "model"))), P(("model", "data"))
        return _on_mesh(forward, *specs)(params, x)  # out_specs

    return mapped, forward


# How each is made, what is said, and the text of OTHER's line.
FAULTS = {
    "no_psum": (tensor_parallel, "sum over `model` of PROGRAM's `dot_general`", "mixed = "),
    "early_bias": (tensor_parallel, "its `add` comes before the sum", "bias"),
    "wrong_axis": (tensor_parallel, "but its `psum` is over `data`", "mixed = "),
    "mean": (tensor_parallel, "is 1/4 of OTHER's", "mixed = "),
    "psum_twice": (tensor_parallel, "is 4 times OTHER's", "mixed = "),
    "shifted": (tensor_parallel, "4 blocks along axis 1 in another order", "head"),
    "summed_gradient": (data_parallel, "is 8 times OTHER's", ""),
    "no_pmean": (data_parallel, "a pmean is missing", ""),
    "out_specs": (swapped_axes, "8 blocks along axis 0 in another order", "softmax"),
}


def check(fault):
    make, said, other_text = FAULTS[fault]
    parallel, plain = make(fault)
    result = covan.verify_against((parallel, arguments()), (plain, arguments()))
    finding, source = result.findings[0], inspect.getsource(sys.modules[__name__])
    print(result)
    assert result.verdict == "mismatch" and said in finding.message
    assert finding.place.source.endswith(f"# {fault}") or f"# {fault}\n" not in source
    assert other_text in result.other.source(result.other_lines(finding)[0])


def check_correct():
    for parallel, plain in tensor_parallel(None), data_parallel(None):
        result = covan.verify_against((parallel, arguments()), (plain, arguments()))
        print(result)
        assert result.verdict == "same" and [it.kind for it in result.findings] == ["rounding"]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for name in sys.argv[1:] or ["correct", *FAULTS]:
        check_correct() if name == "correct" else check(name)
