import random
from math import prod

import numpy as np
import pytest

from covan_jax.engine.graph.views import Move, bitcast, plain_view, transposition
from covan_jax.modes import compose, extent, inverse, joined, locate, plain
from hlo import parse_shape


def _random_view(rng, size):
    """A map and, by NumPy, the positions that it should give."""
    factors = [f for f in (2, 2, 2, 3, 3, 5) if size % f == 0]
    dims, left = [], size
    for factor in rng.sample(factors, len(factors)):
        if left % factor == 0 and rng.random() < 0.7:
            dims.append(factor)
            left //= factor
    dims = (*dims, left)
    order = tuple(rng.sample(range(len(dims)), len(dims)))
    shown = plain_view(dims)
    for move in transposition(dims, order):
        shown = move.apply(shown)
    return shown.modes, np.arange(size).reshape(dims).transpose(order).ravel()


@pytest.mark.parametrize("seed", range(5))
def test_maps_agree_with_numpy(seed):
    rng, composed = random.Random(seed), 0
    for _ in range(100):
        size = rng.choice([8, 24, 72, 360])
        (first, a), (then, b) = _random_view(rng, size), _random_view(rng, size)
        everywhere = np.arange(size)
        assert np.array_equal(locate(first, everywhere), a)
        assert np.array_equal(locate(inverse(first), a), everywhere)
        if (both := compose(first, then)) is not None:
            composed += 1
            assert np.array_equal(locate(both, everywhere), b[a])
    assert composed > 30


def test_equal_maps_are_written_alike():
    assert joined([(2, 12), (1, 5), (3, 4), (4, 1)]) == plain(24)
    assert compose(((3, 1), (2, 3)), ((2, 1), (3, 2))) == plain(6)


def test_a_broadcast_repeats_elements():
    modes = Move((3,), (1,), (2, 3, 4)).apply(plain_view((3,))).modes
    wanted = np.broadcast_to(np.arange(3)[:, None], (2, 3, 4))
    assert np.array_equal(locate(modes, np.arange(24)), wanted.ravel())
    assert extent(modes) == 3


def test_strides_cannot_follow_every_reshape():
    (turn,) = transposition((4, 6), (1, 0))
    (turn_again,) = transposition((4, 6), (1, 0))
    assert turn_again.apply(turn.apply(plain_view((24,)))) is None


def test_a_bitcast_reads_through_tiles():
    source, result = "s32[4,256]{1,0:T(4,128)}", "s32[2,4,128]{2,1,0:T(4,128)}"
    shown = plain_view((1024,))
    for move in bitcast(parse_shape(source), parse_shape(result)):
        shown = move.apply(shown)
    wanted = np.arange(1024).reshape(4, 2, 128).transpose(1, 0, 2)
    assert np.array_equal(locate(shown.modes, np.arange(prod(wanted.shape))), wanted.ravel())
