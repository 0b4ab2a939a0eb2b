"""Small sharded programs of many kinds. Each gives (fn, args), and needs 8 devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Devices:
    """A mesh, with seeded arrays on it."""

    def __init__(self, axis_type=AxisType.Auto, **axes):
        grid = np.array(jax.devices()[:8]).reshape(*axes.values())
        self.mesh = Mesh(grid, tuple(axes), axis_types=(axis_type,) * len(axes))
        self.rng = np.random.default_rng(0)

    def on(self, *axes, **options):
        return NamedSharding(self.mesh, P(*axes, **options))

    def normal(self, shape, *axes):
        return jax.device_put(self.rng.normal(0, 0.3, shape).astype("float32"), self.on(*axes))

    def integers(self, below, shape, *axes):
        return jax.device_put(self.rng.integers(below, size=shape, dtype="int32"), self.on(*axes))

    def keep(self, x, *axes):
        return lax.with_sharding_constraint(x, self.on(*axes))

    def manual(self, in_specs, out_specs, **options):
        options = {"mesh": self.mesh, "in_specs": in_specs, "out_specs": out_specs, **options}
        return lambda body: jax.shard_map(body, **options)


def _ring(size):
    return [(i, (i + 1) % size) for i in range(size)]


def small_decoder():
    """A training step, with parameters split two ways, and layers scanned and recomputed."""
    d = Devices(data=4, model=2)
    layers, width, hidden, vocabulary, batch, length = 3, 32, 96, 64, 8, 12

    def normalise(x, gain):
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * (1 + gain)

    def layer(x, p):
        h = normalise(x, p["before"])
        q = (h @ p["q"]).reshape(batch, length, 2, 2, 8)
        k = (h @ p["k"]).reshape(batch, length, 2, 8)
        v = (h @ p["v"]).reshape(batch, length, 2, 8)
        scores = jnp.einsum("btkgd,bskd->bkgts", q, k) * 8**-0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bkgts,bskd->btkgd", weights, v).reshape(x.shape)
        x = d.keep(x + mixed @ p["o"], "data")
        h = normalise(x, p["after"])
        return d.keep(x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], "data"), None

    def loss(params, tokens):
        x = d.keep(params["embed"][tokens[:, :-1]], "data")
        x, _ = lax.scan(jax.checkpoint(layer), x, params["layers"])
        logits = jax.nn.log_softmax(x @ params["unembed"])
        return -jnp.take_along_axis(logits, tokens[:, 1:, None], -1).mean()

    def step(params, tokens):
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), value

    outward = {"q": width, "k": 16, "v": 16, "gate": hidden, "up": hidden}
    stack = {k: d.normal((layers, width, n), None, "data", "model") for k, n in outward.items()}
    for name, size in ("o", width), ("down", hidden):
        stack[name] = d.normal((layers, size, width), None, "model", "data")
    params = {
        "embed": d.normal((vocabulary, width), "model", "data"),
        "layers": stack | {name: d.normal((layers, width)) for name in ("before", "after")},
        "unembed": d.normal((width, vocabulary), "data", "model"),
    }
    return step, (params, d.integers(vocabulary, (batch, length + 1), "data"))


def halo_stencil():
    """Neighbours' rows are exchanged, and 30 rows do not divide among 4 devices."""
    d = Devices(rows=4, columns=2)

    def smooth(field, kernel):
        blurred = lax.conv(field[None, None, 1:-1], kernel[None, None], (1, 1), "SAME")[0, 0]
        drift = jnp.roll(blurred, 3, axis=0) - blurred[::-1]
        return jnp.tanh(drift).cumsum(1), blurred.max(0)

    return smooth, (d.normal((32, 20), "rows", "columns"), d.normal((3, 3)))


def expert_layer():
    d = Devices(expert=8)

    def loss(router, up, down, x):
        gates = jax.nn.softmax(x @ router)
        sent = d.keep(jnp.einsum("gte,gtd->egtd", gates, x), "expert")
        hidden = jax.nn.gelu(jnp.einsum("egtd,edh->egth", sent, up))
        back = d.keep(jnp.einsum("egth,ehd->egtd", hidden, down), None, "expert")
        return (back.sum(0) ** 2).mean()

    weights = d.normal((16, 8)), d.normal((8, 16, 24), "expert"), d.normal((8, 24, 16), "expert")
    return jax.value_and_grad(loss, (0, 1, 2)), (*weights, d.normal((8, 6, 16), "expert"))


def ring_product():
    """Hand-written communication between two parts that the partitioner splits."""
    d = Devices(ring=8)

    @d.manual(P(None, "ring"), P(None, "ring"))
    def product(x, w):
        me, total = lax.axis_index("ring"), 0.0
        for turn in range(8):
            total += x @ lax.dynamic_slice_in_dim(w, (me - turn) % 8 * 4, 4)
            x = lax.ppermute(x, "ring", _ring(8))
        return total

    def forward(x, w):
        return jax.nn.softmax(product(jnp.sin(x), w))

    return forward, (d.normal((10, 32), None, "ring"), d.normal((32, 48), None, "ring"))


def pipeline():
    """Each stage hands its microbatch to the next."""
    d = Devices(stage=4, data=2)

    @d.manual((P("stage"), P(None, "data")), P(None, "data"), check_vma=False)
    def forward(w, batches):
        stage = lax.axis_index("stage")

        def tick(received, batch):
            h = jnp.tanh(jnp.where(stage == 0, batch, received) @ w[0])
            return lax.ppermute(h, "stage", _ring(4)[:-1]), h

        padded = jnp.pad(batches, [(0, 3), (0, 0), (0, 0)])
        _, outputs = lax.scan(tick, jnp.zeros_like(batches[0]), padded)
        return lax.psum(jnp.where(stage == 3, outputs[3:], 0), "stage")

    def loss(w, batches):
        return (forward(w, batches) ** 2).mean()

    arguments = d.normal((4, 12, 12), "stage"), d.normal((5, 6, 12), None, "data")
    return jax.value_and_grad(loss), arguments


def sequence_parallel():
    d = Devices(data=2, model=4)

    def loss(up, down, x):
        h = d.keep(jax.nn.standardize(x), "data", "model")
        h = d.keep(jax.nn.gelu(h @ up), "data", None, "model")
        return jnp.square(d.keep(x + h @ down, "data", "model")).mean()

    weights = d.normal((10, 24), None, "model"), d.normal((24, 10), "model")
    return jax.value_and_grad(loss, (0, 1)), (*weights, d.normal((4, 16, 10), "data", "model"))


def ring_attention():
    d = Devices(heads=2, sequence=4)
    spec = P("heads", "sequence")

    @d.manual(spec, spec)
    def attend(q, k, v):
        def turn(_, carry):
            total, weight, k, v = carry
            scores = jnp.exp(jnp.einsum("htd,hsd->hts", q, k))
            total += jnp.einsum("hts,hsd->htd", scores, v)
            weight += scores.sum(-1, keepdims=True)
            return total, weight, *lax.ppermute((k, v), "sequence", _ring(4))

        total, weight, _, _ = lax.fori_loop(0, 4, turn, (q * 0, q[..., :1] * 0, k, v))
        return total / weight

    return attend, tuple(d.normal((4, 20, 6), *spec) for _ in range(3))


def split_embedding():
    d = Devices(data=2, vocabulary=4)

    def loss(table, tokens):
        logits = jnp.tanh(table[tokens]) @ table.T
        picked = jnp.take_along_axis(logits, tokens[..., None], -1)[..., 0]
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    arguments = d.normal((40, 12), "vocabulary"), d.integers(40, (6, 7), "data")
    return jax.value_and_grad(loss), arguments


def heat_equation():
    d = Devices(rows=4, columns=2)

    def diffuse(field):
        def step(_, u):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return u.at[1:-1, 1:-1].set(0.2 * (around + u[1:-1, 1:-1]))

        return lax.fori_loop(0, 5, step, field)

    return diffuse, (d.normal((24, 14), "rows", "columns"),)


def spatial_convolutions():
    d = Devices(batch=2, height=4)

    def loss(first, second, images):
        h = jax.nn.relu(lax.conv(images, first, (2, 2), "SAME"))
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")
        return jnp.square(lax.conv(h, second, (1, 1), "VALID")).mean()

    kernels = d.normal((4, 3, 3, 3)), d.normal((5, 4, 3, 3))
    images = d.normal((2, 3, 32, 16), "batch", None, "height")
    return jax.value_and_grad(loss, (0, 1)), (*kernels, images)


def fsdp_adam():
    d = Devices(data=8)

    def loss(params, x):
        return jnp.square(jnp.tanh(d.keep(x @ params[0], "data")) @ params[1] - x).mean()

    def step(params, means, squares, x):
        gradients = jax.grad(loss)(params, x)
        scale = lax.rsqrt(1 + sum(jnp.vdot(g, g) for g in gradients))
        means = [0.9 * m + 0.1 * scale * g for m, g in zip(means, gradients)]
        squares = [0.99 * s**2 + 0.01 * g**2 for s, g in zip(squares, gradients)]
        updates = [m / (jnp.sqrt(s) + 1e-2) for m, s in zip(means, squares)]
        return [p - 0.01 * u for p, u in zip(params, updates)], means, squares

    state = [[d.normal((16, 24), "data"), d.normal((24, 16), "data")] for _ in range(3)]
    return step, (*state, d.normal((32, 16), "data"))


def partly_manual():
    d = Devices(data=2, model=4)

    @d.manual((P(None, "model"), P("model")), P(), axis_names={"model"})
    def product(x, w):
        return lax.psum(jnp.sin(x) @ w, "model")

    def forward(x, w):
        return jnp.tanh(product(x, w)).sum(0)

    return forward, (d.normal((6, 16), "data", "model"), d.normal((16, 10), "model"))


def explicit_axes():
    d = Devices(AxisType.Explicit, data=4, model=2)

    def forward(x, up, down):
        h = jax.nn.relu(x @ up)
        return jnp.einsum("bh,hd->bd", h, down, out_sharding=d.on("data", "model")).sum(0)

    weights = d.normal((6, 20), None, "model"), d.normal((20, 6), "model")
    return forward, (d.normal((12, 6), "data"), *weights)


def unreduced_axes():
    """Two partial sums are added before they are reduced."""
    d = Devices(AxisType.Explicit, data=2, model=4)

    def forward(x, y, w):
        partial = d.on("data", None, unreduced={"model"})
        first = jnp.einsum("bh,hd->bd", x, w, out_sharding=partial)
        second = jnp.einsum("bh,hd->bd", y, w, out_sharding=partial)
        return jnp.tanh(jax.sharding.reshard(first + second, d.on("data")))

    x, y = (d.normal((6, 16), "data", "model") for _ in range(2))
    return forward, (x, y, d.normal((16, 10), "model"))


def routed_experts():
    d = Devices(expert=8)

    @d.manual(P("expert"), P("expert"))
    def experts(w, x):
        received = lax.all_to_all(x, "expert", 1, 0, tiled=True)
        return lax.all_to_all(jnp.tanh(received @ w[0]), "expert", 0, 1, tiled=True)

    def loss(w, x):
        return jnp.square(experts(w, x) - x).mean()

    return jax.value_and_grad(loss), (d.normal((8, 6, 6), "expert"), d.normal((16, 8, 6), "expert"))


def ranking():
    d = Devices(rows=2, columns=4)

    def rank(scores):
        return jnp.sort(scores), lax.top_k(scores, 3), scores.argmax(1), scores.argmin(0)

    return rank, (d.normal((6, 32), "rows", "columns"),)


def spectrum():
    d = Devices(rows=8)

    def low_pass(field):
        waves = jnp.fft.fft(field) * jnp.exp(-jnp.arange(12.0) / 4)
        return d.keep(jnp.fft.ifft(waves).real, "rows")

    return low_pass, (d.normal((16, 12), "rows"),)


def uneven_shards():
    d = Devices(rows=4, columns=2)

    def forward(x, w):
        h = d.keep(jnp.exp(x[:13, :7]), "rows", "columns")
        joined = d.keep(jnp.concatenate([h, h[:5] * 2]), "rows", "columns")
        return (joined.T @ joined @ w).sum(1), joined.min(0), joined.reshape(9, 14).mean(1)

    return forward, (d.normal((16, 8), "rows", "columns"), d.normal((7, 5)))


def dropout():
    d = Devices(data=4, model=2)

    def forward(seed, x, w):
        first, second = jax.random.split(jax.random.key(seed))
        kept = jax.random.bernoulli(first, 0.8, (8, 12))
        return jnp.where(kept, x @ w, 0) + jax.random.uniform(second, (8, 12))

    arguments = d.normal((8, 6), "data"), d.normal((6, 12), None, "model")
    return forward, (d.integers(100, ()), *arguments)


def long_accumulation():
    """For a GPU, XLA sums the gradients over the devices once, after the loop."""
    d = Devices(data=8)

    def step(w, batches):
        def add_gradient(total, x):
            return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

        return lax.scan(add_gradient, jnp.zeros_like(w), batches)[0]

    return step, (d.normal((4, 3)), d.normal((130, 16, 4), None, "data"))


def shifted_stages():
    """A pipeline without `shard_map`, whose permutes XLA moves into the next iteration."""
    d = Devices(stage=4, data=2)

    def loss(weights, batches):
        def tick(state, x):
            state = d.keep(jnp.concatenate([x[None], state[:-1]]), "stage", "data")
            state = jax.vmap(lambda w, h: jnp.tanh(h @ w))(weights, state)
            return state, state[-1]

        return lax.scan(tick, jnp.zeros((4, 4, 8)), batches)[1].sum()

    return jax.grad(loss), (d.normal((4, 8, 8), "stage"), d.normal((7, 4, 8), None, "data"))


def batched_cholesky():
    d = Devices(data=8)

    def factor(a):
        return lax.linalg.cholesky(a + 4 * jnp.eye(3), symmetrize_input=False)

    return factor, (d.normal((16, 3, 3), "data"),)


PROGRAMS = [
    small_decoder, halo_stencil, expert_layer, ring_product, pipeline, sequence_parallel,
    ring_attention, split_embedding, heat_equation, spatial_convolutions, fsdp_adam, partly_manual,
    explicit_axes, routed_experts, ranking, spectrum, uneven_shards, dropout,
]  # fmt: skip
if hasattr(jax.sharding, "reshard"):
    PROGRAMS.append(unreduced_axes)
