"""Checks of taps on eight devices, which need a process of their own. Name some to run them."""

import json
import sys
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import covan_jax as covan
from covan_jax.taps.executables import on_host, same_bits
from covan_jax.taps.holders import Holders
from tests import sharded_programs
from tests.sharded_programs import Devices
from tests.taps.lines import line
from tests.taps.one_device import OneDevice


def tap_everything(fn, args, tolerance=2e-4):
    """Every live equation against the same function on one device. Counts how they were got."""
    step, expected = covan.track(fn), OneDevice(fn, *args).tensors
    (first := step.tap(0))(*args)
    (prepared,) = first._prepared.values()  # `step.provenance` would analyse it once more
    equations = prepared.reader.compilation.record.tables.equations
    numbers = [n for n, it in enumerate(equations) if it.fate != "dead"]
    outputs, taps = step.tap(*numbers)(*args)
    plain = step(*args)
    assert same_bits(outputs, plain)
    for ours, theirs in zip(jax.tree.leaves(outputs), jax.tree.leaves(plain)):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
    ways = Counter()
    for number in numbers:
        for x, y, about in zip(taps[number], expected[number], taps.about[number], strict=True):
            assert isinstance(x, jax.Array), about
            x, y = on_host(x), on_host(y)
            assert (x.shape, x.dtype) == (y.shape, y.dtype), about
            x, y = x.astype(complex), y.astype(complex)
            typical = np.abs(y[np.abs(y) < 1e8]).max(initial=0)
            np.testing.assert_allclose(
                x, y, tolerance, tolerance * typical + 1e-7, err_msg=str(about)
            )
            if equations[number].fate == "computed":
                ways["recomputed" if about.recomputed else "read"] += 1
    return ways


def every_line(name):
    ways = tap_everything(*getattr(sharded_programs, name)())
    print(name, dict(ways))
    assert ways["read"] >= ways["recomputed"]


def several_results():
    """`top_k` and `argmax` are one instruction each, with a float and an index."""
    assert not tap_everything(*sharded_programs.ranking())["recomputed"]


def recomputed(name):
    """As if XLA had eliminated every tensor."""
    with mock.patch.object(Holders, "ranked", return_value=[]):
        assert not tap_everything(*getattr(sharded_programs, name)())["read"]


def tapped(fn, args, *selectors):
    step = covan.track(fn)
    outputs, taps = step.tap(*selectors)(*args)
    assert same_bits(outputs, step(*args))
    return step, outputs, taps


def blocks():
    """Even and uneven, on a mesh whose devices are in another order."""
    d = Devices(rows=4, columns=2)
    d.mesh = Mesh(d.mesh.devices.ravel()[[3, 1, 4, 0, 5, 7, 2, 6]].reshape(4, 2), d.mesh.axis_names)

    def f(x):
        even = checkpoint_name(jnp.sin(x), "even")
        uneven = checkpoint_name(jnp.exp(d.keep(even[:13], "rows", "columns")), "uneven")
        return even, d.keep(uneven, "rows", "columns").sum(1)

    x = d.normal((16, 6), "rows", "columns")
    step, (even, _), taps = tapped(f, [x], "even", "uneven")
    assert same_bits(taps["even"], even) and taps["even"][0].sharding == x.sharding
    np.testing.assert_allclose(taps["uneven"][0], np.exp(np.asarray(even)[:13]), 1e-6)
    assert taps["uneven"][0].sharding.spec == P(None, "columns")
    assert not any(about.recomputed for (about,) in taps.about.values())
    _, results = step.postprocess("even", jnp.max)(x)
    assert results["even"] == [even.max()]

    place = step.locate("even").tensors[0].places[0]
    assert (place.sharding, place.dims, place.arrangement) == (
        "P('rows','columns')",
        (4, 3),
        "same",
    )
    indices = x.sharding.devices_indices_map(x.shape)
    assert [tuple(slice(*ends) for ends in block) for block in place.blocks] == [
        indices[device] for device in d.mesh.devices.flat
    ]
    location = step.locate("uneven")
    assert location.tensors[0].places[0].blocks[-1] == ((12, 13), (3, 6))
    assert "padded" in str(location) and json.dumps(location.to_dict())


def partial_sums():
    """Only where nothing holds the total, which is here made so by hiding it."""
    d = Devices(data=2, model=4)

    def f(x, w):
        return jnp.tanh(checkpoint_name(x @ w, "product"))

    x, w = d.normal((6, 16), "data", "model"), d.normal((16, 10), "model")
    step, _, taps = tapped(f, [x, w], "product")
    np.testing.assert_allclose(taps["product"][0], np.asarray(x) @ np.asarray(w), atol=1e-6)
    (about,), places = taps.about["product"], step.locate("product").tensors[0].places
    assert (places[0].summed_over, places[-1].summed_over) == ((), ("model",))
    assert not (about.summed or about.recomputed)

    def only_summands(holders, origin, result, ranked=Holders.ranked):
        return [holder for holder in ranked(holders, origin, result) if holder.is_partial_sum]

    with mock.patch.object(Holders, "ranked", only_summands):
        step, _, summed = tapped(f, [x, w], "product")
        assert "partial sum over model" in " ".join(str(step.locate("product")).split())
    assert summed.about["product"][0].summed and "summed" in str(summed)
    np.testing.assert_allclose(summed["product"], taps["product"], atol=1e-6)


def precision():
    """A copy that was rounded for the journey does not stand for the tensor."""
    d = Devices(data=8)

    def f(x):
        fine = checkpoint_name(jnp.sin(x), "fine")
        return d.keep(d.keep(fine.astype("bfloat16"), "data")) * 3

    x = d.normal((16, 4), "data")
    step, _, taps = tapped(f, [x], "fine")
    np.testing.assert_allclose(taps["fine"][0], np.sin(x), 1e-6)
    assert {place.sharding for place in step.locate("fine").tensors[0].places} == {"P('data',None)"}


def gathered():
    """The split in which a tensor is made comes first."""
    d = Devices(data=8)

    def f(x):
        return d.keep(checkpoint_name(d.keep(jnp.sin(x), "data"), "waves")) * 3

    x = d.normal((16, 4), "data").astype("bfloat16")
    step, _, taps = tapped(f, [x], "waves")
    assert taps["waves"][0].sharding.is_equivalent_to(x.sharding, 2)
    assert "P('data',None); also replicated" in " ".join(str(step.locate("waves")).split())


def own_ways():
    """Devices that take different branches, and leave a loop at different times."""
    d = Devices(a=2, b=4)

    @d.manual(P("a", "b"), P("a", "b"), check_vma=False)
    def f(x):
        me = lax.axis_index("b")
        x = lax.cond(me == 1, lambda x: checkpoint_name(jnp.sin(x), "branch"), jnp.cos, x)
        x = checkpoint_name(x, "joined")

        def body(state):
            return state[0] + 1, checkpoint_name(jnp.tanh(state[1]), "loop")

        return lax.while_loop(lambda state: state[0] < me, body, (0, x))[1]

    x = d.normal((2, 12), "a", "b")
    own, me = np.asarray(x).reshape(2, 4, 1, 3), np.arange(4).reshape(4, 1, 1)
    for hidden in mock.patch.dict({}), mock.patch.object(Holders, "ranked", return_value=[]):
        with hidden:
            _, _, taps = tapped(lambda x: f(x), [x], "branch", "joined", "loop")
        np.testing.assert_allclose(taps["branch"], [np.where(me == 1, np.sin(own), 0)], 1e-5)
        (about,) = taps.about["branch"]
        assert about.manual_axes == ("a", "b")
        assert about.absent == ((0, 0), (0, 2), (0, 3), (1, 0), (1, 2), (1, 3))
        value = np.where(me == 1, np.sin(own), np.cos(own))
        np.testing.assert_allclose(taps["joined"], [value], 1e-5)
        assert len(taps["loop"]) == 3
        for k, made in enumerate(taps["loop"]):
            value = np.tanh(value)
            np.testing.assert_allclose(made, np.where(me > k, value, 0), 1e-5)


def nested():
    """The outer map's axes come first. A map's line gives its results, and no operand."""
    d = Devices(a=2, b=4)

    def inner(x):
        return checkpoint_name(jnp.sin(x) + lax.axis_index("a"), "inside")

    def outer(x):
        return jax.shard_map(inner, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})(x)

    def f(x, y):
        x = d.manual(P(None, "b"), P(None, "b"), axis_names={"b"})(outer)(x)
        y = d.manual(P(), P())(lambda y: jnp.exp(checkpoint_name(y, "given")))(y)
        return x, y

    args = d.normal((6, 8), "a", "b"), d.normal((5,))
    selector = line(f, "jnp.exp")
    step, (x, y), taps = tapped(f, args, "inside", selector)
    assert taps.about["inside"][0].manual_axes == ("b", "a")
    assert same_bits(taps["inside"], np.asarray(x).reshape(2, 3, 4, 2).transpose(2, 0, 1, 3))
    assert [it.shape for it in taps[selector]] == [(2, 4, 5), (2, 4, 5), (5,)]
    assert same_bits(taps[selector][-1], y)
    assert step.locate("inside").tensors[0].places[0].sharding == "per device"
    assert not step.locate("given").tensors[0].places


def collectives_and_keys():
    d = Devices(a=2, b=4)

    @d.manual((P(), P(("b", "a"))), P(("b", "a")))
    def f(seed, x):
        key = jax.random.fold_in(jax.random.key(seed), lax.axis_index("b"))
        _, noise = lax.scan(lambda _, k: (0, jax.random.uniform(k)), 0, jax.random.split(key))
        rows = lax.all_gather(x * noise, "b")
        return lax.psum_scatter(jnp.sin(rows), "b")

    tap_everything(lambda *args: f(*args), [d.integers(9, ()), d.normal((16, 2), ("b", "a"))])


def interfaces():
    """Donated, uncommitted and unreduced arrays, and a program with effects, under `set_mesh`."""
    d = Devices(AxisType.Explicit, data=2, model=4)
    seen = []

    def f(x, w, scale):
        h = checkpoint_name(jnp.sin(x * scale), "h")
        jax.debug.callback(seen.append, scale)
        return h, jnp.dot(h, w, out_sharding=P("data", None, unreduced={"model"}))

    x, w = d.normal((6, 16), "data", "model"), d.normal((16, 10), "model")
    with jax.set_mesh(d.mesh):
        (h, product), taps = covan.track(jax.jit(f, donate_argnums=0)).tap("h")(x, w, 2.0)
        total = jax.sharding.reshard(product, P())
    jax.effects_barrier()
    assert len(seen) == 1 and not x.is_deleted()
    assert same_bits(taps["h"], h) and taps["h"][0].sharding == h.sharding
    np.testing.assert_allclose(total, np.asarray(h) @ np.asarray(w), atol=1e-6)

    def g(product):
        return checkpoint_name(jnp.tanh(jax.sharding.reshard(product, P("data"))), "result")

    with jax.set_mesh(d.mesh):
        _, result, taps = tapped(g, [product], "result")
        tapped(lambda x, w: jnp.dot(jnp.sin(x), w, out_sharding=product.sharding), [x, w], 0)
    np.testing.assert_allclose(taps["result"], [result], atol=1e-6)


def refusals():
    d = Devices(data=8)

    @d.manual(P("data"), P("data"))
    def f(x):
        return lax.fori_loop(0, 1 << 20, lambda _, x: checkpoint_name(jnp.sin(x), "many"), x)

    with pytest.raises(covan.CovanError, match="past the limit"):  # one device's log would fit
        covan.track(lambda x: f(x)).tap("many")(d.normal((8, 256), "data"))


def gspmd():
    jax.config.update("jax_use_shardy_partitioner", False)
    every_line("routed_experts")
    blocks()


def nnx_model():
    from flax import nnx

    d = Devices(data=4, model=2)

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)
            self.drop = nnx.Dropout(0.25, rngs=rngs)

        def __call__(self, x):
            hidden = checkpoint_name(nnx.gelu(self.up(x)), "hidden")
            return x + self.down(self.drop(hidden))

    def make():
        model = nnx.vmap(Layer)(nnx.Rngs(0).fork(split=3))
        model.up.kernel[...] = jax.device_put(model.up.kernel[...], d.on(None, None, "model"))
        model.down.kernel[...] = jax.device_put(model.down.kernel[...], d.on(None, "model"))
        return model

    @nnx.jit
    def train(model, x):
        def loss(model):
            y = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, model)
            return jnp.square(y).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        parameters = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients))
        return value

    x, step, ours, theirs = d.normal((12, 8), "data"), covan.track(train), make(), make()
    value, taps = step.tap("hidden", direction="forward")(ours, x)
    assert same_bits((value, nnx.state(ours)), (train(theirs, x), nnx.state(theirs)))
    assert [(it.iteration, it.recomputed) for it in taps.about["hidden"]] == [
        ((k,), False) for k in range(3)
    ]
    assert taps["hidden"][2].sharding.spec == P("data", "model")
    _, alone = step.tap("hidden", direction="forward")(
        nnx.vmap(Layer)(nnx.Rngs(0).fork(split=3)), np.asarray(x)
    )
    np.testing.assert_allclose(taps["hidden"], alone["hidden"], atol=1e-5)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for command in sys.argv[1:]:
        check, *names = command.split(":")
        globals()[check](*names)
