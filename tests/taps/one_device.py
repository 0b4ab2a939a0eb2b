"""The oracle for sharded taps: the same jaxpr on one device, with a thread for each mapped one."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from covan_jax.capture import internals
from covan_jax.taps.executables import on_host
from tests.taps.eager import Eager


def _axes(entry):
    return entry if isinstance(entry, tuple) else () if entry is None else (entry,)


class OneDevice(Eager):
    """Every mapped device must take the same branches."""

    def __init__(self, fn, *args):
        self.tensors, self.sizes, self.place = defaultdict(list), {}, {}
        leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(args)]
        jaxpr = internals.traced_jaxpr(jax.jit(fn).trace(*args))
        self.outputs = self.run(jaxpr, leaves, 0)

    def step(self, equation, xs, inner):
        name, params = equation.primitive.name, equation.params
        if name in ("sharding_constraint", "reshard", "pvary"):
            return xs
        if name == "shard_map":
            return self.shard_map(equation, xs, inner[0][1])
        if name == "axis_index":
            return [np.int32(self.rank(params["axis_name"]))]
        if name.startswith(("psum", "ppermute", "all_", "reduce_scatter")):
            return [self.collective(name, x, params) for x in xs]
        whole = {key: None if key.endswith("sharding") else value for key, value in params.items()}
        return super().step(equation.replace(params=whole), xs, inner)

    def rank(self, axes, place=None):
        rank = 0
        for axis in _axes(axes):
            rank = rank * self.sizes[axis] + (place or self.place)[axis]
        return rank

    def collective(self, name, x, params):
        axes = _axes(params.get("axes", params.get("axis_name")))
        self.mail[tuple(self.place.items())] = np.asarray(x)
        self.barrier.wait()
        group = {
            self.rank(axes, dict(place)): theirs
            for place, theirs in self.mail.items()
            if all(axis in axes or at == self.place[axis] for axis, at in place)
        }
        self.barrier.wait()
        me, xs = self.rank(axes), [group[k] for k in sorted(group)]
        if name == "ppermute":
            return next((xs[a] for a, b in params["perm"] if b == me), np.zeros_like(x))
        if name == "all_to_all":
            parts = [np.split(x, len(xs), params["split_axis"])[me] for x in xs]
            return np.concatenate(parts, params["concat_axis"])
        if name == "all_gather":
            join = np.concatenate if params["tiled"] else np.stack
            return join(xs, params["all_gather_dimension"])
        if name == "reduce_scatter":
            part = np.split(sum(xs), len(xs), params["scatter_dimension"])[me]
            return part if params["tiled"] else part.squeeze(params["scatter_dimension"])
        return sum(xs)

    def shard_map(self, equation, xs, body):
        sizes, params = internals.manual_axes(equation), equation.params
        barrier, mail = threading.Barrier(int(np.prod([*sizes.values()])), timeout=120), {}
        wholes = [np.empty(var.aval.shape, var.aval.dtype) for var in equation.outvars]

        def device(place):
            own = object.__new__(type(self))
            own.tensors, own.sizes, own.place = defaultdict(list), sizes, dict(zip(sizes, place))
            own.barrier, own.mail = barrier, mail
            pieces = [
                np.asarray(x)[own.block(spec, var.aval.shape)]
                for x, spec, var in zip(xs, params["in_specs"], params["jaxpr"].invars)
            ]
            results = own.run(params["jaxpr"], pieces, body.start)
            for whole, spec, x in zip(wholes, params["out_specs"], results):
                whole[own.block(spec, np.shape(x))] = x
            return own.tensors

        with ThreadPoolExecutor(barrier.parties) as pool:
            made = list(pool.map(device, np.ndindex(*sizes.values())))
        for number in made[0]:
            for each in zip(*(tensors[number] for tensors in made), strict=True):
                stack = np.stack(list(map(on_host, each)))
                self.tensors[number].append(stack.reshape(*sizes.values(), *stack.shape[1:]))
        return wholes

    def block(self, spec, dims):
        ranks = map(self.rank, spec)
        return tuple(slice(rank * size, (rank + 1) * size) for rank, size in zip(ranks, dims))
