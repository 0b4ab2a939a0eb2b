"""The oracle for taps: every equation of a jaxpr, run eagerly and in order."""

from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from covan_jax.capture.marks import bodies


def size(jaxpr):
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    return sum(1 + sum(size(body) for _, body in bodies(it)) for it in inner.eqns)


class Body(NamedTuple):
    eager: "Eager"
    jaxpr: object
    start: int  # the number of its first equation

    def __call__(self, *xs):
        return self.eager.run(self.jaxpr, xs, self.start)


class Eager:
    """`tensors[n]` lists what equation `n` made, each time that it ran."""

    def __init__(self, fn, *args):
        self.tensors = defaultdict(list)
        self.outputs = self.run(jax.jit(fn).trace(*args).jaxpr, jax.tree.leaves(args), 0)

    def run(self, jaxpr, arguments, number):
        constants = jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

        def get(atom):
            return (
                np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            inner, start = [], number + 1
            for key, body in bodies(equation):
                inner.append((key, Body(self, body, start)))
                start += size(body)
            results = self.step(equation, list(map(get, equation.invars)), inner)
            self.tensors[number] += results
            values.update(zip(equation.outvars, results))
            number = start
        return list(map(get, jaxpr.outvars))

    def step(self, equation, xs, inner):
        name, params = equation.primitive.name, equation.params
        if name == "cond":
            return inner[int(xs[0])][1](*xs[1:])
        if name == "while":
            a, b, runs = params["cond_nconsts"], params["body_nconsts"], dict(inner)
            state = xs[a + b :]
            while runs["cond_jaxpr"](*xs[:a], *state)[0]:
                state = runs["body_jaxpr"](*xs[a : a + b], *state)
            return state
        if name == "scan":
            return self.scan(equation, xs, inner[0][1])
        if inner and name != "custom_linear_solve":
            return inner[0][1](*xs)
        results = equation.primitive.bind(*xs, **params)
        return list(results) if equation.primitive.multiple_results else [results]

    def scan(self, equation, xs, body):
        inner, params = equation.params["jaxpr"].jaxpr, equation.params
        end = sum(np.ndim(x) == var.aval.ndim for x, var in zip(xs, inner.invars))
        count = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars))
        state, rows, way = xs[end - count : end], [], -1 if params["reverse"] else 1
        for at in range(params["length"])[::way]:
            results = body(*xs[: end - count], *state, *(x[at] for x in xs[end:]))
            state = results[:count]
            rows.append(results[count:])
        return [*state, *map(np.stack, zip(*rows[::way]))]


def assert_taps_equal_eager(step, fn, args, numbers, tolerance=2e-4):
    """Also checks that the outputs are those of the untapped program. Returns the taps."""
    eager = Eager(fn, *args)
    outputs, taps = step.tap(*numbers)(*args)
    for ours, theirs in zip(jax.tree.leaves(outputs), jax.tree.leaves(jax.jit(fn)(*args))):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
    for number in numbers:
        assert len(taps[number]) == len(eager.tensors[number]), number
        for tapped, expected, about in zip(taps[number], eager.tensors[number], taps.about[number]):
            assert tapped.shape == np.shape(expected), about
            assert tapped.dtype == jax.numpy.result_type(expected), about
            tapped, expected = np.asarray(tapped, float), np.asarray(expected, float)
            typical = np.abs(expected[np.abs(expected) < 1e8]).max(initial=0)
            np.testing.assert_allclose(
                tapped, expected, tolerance, tolerance * typical + 1e-7, err_msg=str(about)
            )
    return taps
