"""A training step with the sizes of Llama 3.1 405B and no arrays, on all the devices there are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS, WIDTH, HIDDEN, VOCABULARY = 126, 16384, 53248, 128256
KV_HEADS, GROUP, HEAD, BATCH, LENGTH = 8, 16, 128, 64, 4096


def normalise(x, gain):
    wide = x.astype("float32")
    scaled = wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
    return scaled.astype(x.dtype) * (1 + gain)


def attend(h, p):
    q = (h @ p["q"]).reshape(BATCH, LENGTH, KV_HEADS, GROUP, HEAD)
    k, v = ((h @ p[name]).reshape(BATCH, LENGTH, KV_HEADS, HEAD) for name in "kv")
    scores = jnp.einsum("btkgd,bskd->bkgts", q, k) * HEAD**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e9))
    return jnp.einsum("bkgts,bskd->btkgd", weights, v).reshape(h.shape) @ p["o"]


def program():
    devices = np.array(jax.devices())
    mesh = Mesh(devices.reshape(-1, min(8, len(devices) // 4)), ("data", "model"))

    def array(shape, *axes, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))

    def by_batch(x):
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P("data")))

    def layer(x, p):
        x = by_batch(x + attend(normalise(x, p["before"]), p))
        h = normalise(x, p["after"])
        return by_batch(x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]), None

    def loss(params, tokens):
        x = by_batch(params["embed"][tokens[:, :-1]])
        x, _ = lax.scan(jax.checkpoint(layer), x, params["layers"])
        logits = jax.nn.log_softmax((x @ params["unembed"]).astype("float32"))
        return -jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()

    def step(params, tokens):
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), value

    outward = {"q": WIDTH, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD, "gate": HIDDEN, "up": HIDDEN}
    layers = {name: array((LAYERS, WIDTH, n), None, "data", "model") for name, n in outward.items()}
    for name, size in ("o", WIDTH), ("down", HIDDEN):
        layers[name] = array((LAYERS, size, WIDTH), None, "model", "data")
    params = {
        "embed": array((VOCABULARY, WIDTH), "model", "data"),
        "layers": layers | {name: array((LAYERS, WIDTH)) for name in ("before", "after")},
        "unembed": array((WIDTH, VOCABULARY), "data", "model"),
    }
    tokens = array((BATCH, LENGTH + 1), "data", dtype="int32")
    return jax.jit(step, donate_argnums=0), (params, tokens)
