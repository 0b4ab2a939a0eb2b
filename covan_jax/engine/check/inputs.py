"""Pseudo-random inputs for a region. An element is a hash of its position, so none is stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covan_jax.engine.check.regions import Term
from covan_jax.engine.graph.actions import Kind
from covan_jax.modes import Positions
from hlo import semantics

Array = NDArray[Any]

ALL_DEVICES = 8  # up to so many, each trial looks at them all
FEWEST_TRIALS = 4  # of a region that has inputs
_MAX_CONSTANT_SCALES = 6
_MAX_TIES = 8  # of the smallest, and of the largest
_ELEMENTS_PER_CHECK = 48  # a scalar is tried at least this often


class Trial(NamedTuple):
    """How the inputs are drawn, once."""

    seed: int
    scale: float  # floats lie between this and 0
    signed: bool  # or between this and its negative
    spread: float = 0.0  # and are smaller by up to this many powers of ten
    bound: int = 4  # integers lie below this; 0 for their whole range
    ties: tuple[float, ...] = ()  # if given, every input is one of these
    density: float = 0.5  # the share of predicates that are true
    integer: int | None = None  # if given, every integer is this


def trials(terms: Sequence[Term], size: int) -> list[Trial]:
    """Inputs at every scale that matters: `min(x, 6)` and `min(x, 7)` agree on small ones."""
    if all(term.action for term in terms):
        return [Trial(0, 1.0, False)]
    actions = [term.action for term in terms if term.action]
    opcodes, given = {it.opcode for it in actions}, {it.dtype[0] for it in terms if not it.action}
    constants = sorted({value for term in terms for value in _scalars(term)})
    lengths = {n for action in actions for n in action.shape.dims}
    lengths |= {term.size for term in terms if term.action is None}
    bounds = sorted(n for n in lengths if n > 4) or [16]
    magnitudes = sorted({2.0 ** math.ceil(math.log2(abs(c))) for c in constants if c} - {1.0})
    step = -(-len(magnitudes) // _MAX_CONSTANT_SCALES) or 1
    ties = tuple(sorted({c + offset for c in (0, 1, *constants) for offset in (0, 1, -1)}))
    kinds = [
        Trial(0, 1.0, False, bound=bounds[0]),
        Trial(0, 2.0, True),
        Trial(0, 30.0, True, spread=6.0, bound=0),
        Trial(0, 1.0, True, ties=ties),
        *(Trial(0, 2 * m, True, 1.0, min(int(2 * m) + 2, 2**62)) for m in magnitudes[::-step]),
    ]
    if given & {"s", "u"}:
        kinds += [Trial(0, 1.0, False, bound=n) for n in bounds[1:][-3:]]
    # On balanced inputs a long maximum is always positive, and a long `any` always true.
    if any(action.combiner not in (None, "add") for action in actions):
        kinds.append(Trial(0, -1.0, False))
        shares = [0.7 / n for n in bounds[:2] + bounds[2:][-1:]] if "p" in given else []
        kinds += [Trial(0, 1.0, True, density=it) for share in shares for it in (share, 1 - share)]
    if opcodes & {"compare", "is-finite"} and not opcodes & {"convolution", "dot"}:
        kinds.append(Trial(0, 1.0, True, ties=(*ties[:4], math.inf, -math.inf, math.nan)))
    # One scalar can decide the whole result, as a predicate or an index does.
    deciding = any(t.action is None and t.size < 8 and t.dtype[0] in "psu" for t in terms)
    count = max(len(kinds), _ELEMENTS_PER_CHECK // (min(size, 3) if deciding else size))
    chosen = [kinds[n % len(kinds)] for n in range(count)]
    if deciding and "compare" in opcodes:  # as that an index is in bounds: too rare for chance
        by_size = sorted({int(tie) for tie in ties}, key=abs)
        integers = dict.fromkeys(by_size[:_MAX_TIES] + by_size[-_MAX_TIES:])
        chosen += [Trial(0, 1.0, True, integer=integer) for integer in integers]
    return [trial._replace(seed=n) for n, trial in enumerate(chosen)]


def _scalars(term: Term) -> list[float]:
    """An integer stays one, since a float cannot hold the largest."""
    action = term.action
    if not action or action.kind is not Kind.CONSTANT or not action.bound or term.size != 1:
        return []
    if action.shape.dtype[0] not in "sufb" or not action.shape.size:
        return []
    value = semantics.constant(action.bound.instruction.operation).flat[0]
    if action.shape.dtype[0] in "su":
        return [int(value)]
    return [float(value)] if abs(value) < 1e100 else []


def bits(seed: int, positions: Positions) -> NDArray[np.uint64]:
    """The SplitMix64 generator, which can start anywhere."""
    state = positions.astype(np.uint64)
    state += np.uint64((seed * 0xD1342543DE82EF95 + 1) % 2**64)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def some_devices(devices: int, seed: int) -> Positions:
    """All of a few. Of many, two: in the first trial the first and the last, and then any."""
    if devices <= ALL_DEVICES:
        return np.arange(devices)
    drawn = (bits(~seed, np.arange(2)) % np.uint64(devices)).astype(np.int64)
    return drawn if seed else np.array([0, devices - 1])


def draw(trial: Trial, number: int, dtype: str, positions: Positions) -> Array:
    """Elements of input `number`."""
    held, seed = semantics.working_dtype(dtype), trial.seed * 100_003 + number + 1
    if held.kind == "c":
        real, imaginary = (draw(trial, number + k * 50_000, "f64", positions) for k in (0, 1))
        return np.asarray(real + 1j * imaginary)
    random = bits(seed, positions)
    uniform = ((random >> np.uint64(40)) + 0.5) * 2.0**-24
    if held.kind == "b":
        return np.asarray(uniform < trial.density)
    if held.kind != "f":
        return _integers(trial, random, held.kind == "i").astype(held)
    if trial.ties:
        # Two large integers can be one float32, and a bitcast shows that.
        ties = np.array(trial.ties, float).astype(np.float32 if dtype == "f32" else float)
        values = ties.astype(float)[random % np.uint64(len(trial.ties))]
    else:
        values = (2 * uniform - 1 if trial.signed else uniform) * trial.scale
    if trial.spread:
        powers = (random & np.uint64(255)) * (-trial.spread * math.log2(10) / 256)
        values *= np.exp2(np.floor(powers))
    return semantics.convert(values, dtype)


def _integers(trial: Trial, random: NDArray[np.uint64], signed: bool) -> Array:
    if trial.integer is not None:
        return np.full(random.shape, trial.integer % 2**64, np.uint64).astype(np.int64)
    if trial.ties:
        whole = [int(tie) % 2**64 for tie in trial.ties if math.isfinite(tie)]
        return (
            np.array(whole, np.uint64)
            .take((random % np.uint64(len(whole))).astype(int))
            .astype(np.int64)
        )
    if not trial.bound:
        return random.astype(np.int64)
    below = (random % np.uint64(trial.bound)).astype(np.int64)
    if signed and trial.scale < 0:
        return -1 - below
    return np.where(random >> np.uint64(62), below, -below) if signed and trial.signed else below
