"""`land` says where an operand's elements go. The whole evaluation shows where they went."""

import numpy as np
import pytest

from hlo.semantics import Bound
from tests.hlo.semantics.oracle import entry

_SET = "set {\na = f32[] parameter(0)\nROOT b = f32[] parameter(1)\n}"
_SCATTER = "f32[7,5] scatter(p0, p1, p2), to_apply=set, "


def _apart(rng, *shape):
    """Indices below 5 that all differ, so that no update hides another."""
    return rng.permutation(5)[: np.prod(shape)].reshape(shape)


# name: the instruction, and for each operand its type or, if it is an index, a way to draw it
CASES = {
    "concatenated rows": (
        "f32[6,3] concatenate(p0, p1, p2), dimensions={0}",
        [(2, 3), (1, 3), (3, 3)],
    ),
    "concatenated inside": (
        "f32[2,5,2] concatenate(p0, p1), dimensions={1}",
        [(2, 3, 2), (2, 2, 2)],
    ),
    "padded": ("f32[6,8] pad(p0, p1), padding=1_2x0_1_1", [(3, 4), ()]),
    "padded and cut": ("f32[3,5] pad(p0, p1), padding=-1_1x-1_-1_1", [(3, 4), ()]),
    "updated at starts that may need clamping": (
        "f32[7,5] dynamic-update-slice(p0, p1, p2, p3)",
        [(7, 5), (2, 3), *[lambda rng: rng.integers(-2, 9, ())] * 2],
    ),
    "scattered rows": (
        _SCATTER + "update_window_dims={1}, inserted_window_dims={0},"
        " scatter_dims_to_operand_dims={0}, index_vector_dim=1",
        [(7, 5), lambda rng: _apart(rng, 3, 1), (3, 5)],
    ),
    "scattered columns, with the window first": (
        _SCATTER + "update_window_dims={0}, inserted_window_dims={1},"
        " scatter_dims_to_operand_dims={1}, index_vector_dim=2",
        [(7, 5), lambda rng: _apart(rng, 2, 2), (4, 2, 2)],
    ),
    "scattered points, with the coordinates first and reversed": (
        _SCATTER + "update_window_dims={}, inserted_window_dims={0,1},"
        " scatter_dims_to_operand_dims={1,0}, index_vector_dim=0",
        [(7, 5), lambda rng: np.stack([_apart(rng, 4), _apart(rng, 4)]), (4,)],
    ),
    "scattered in batches": (
        _SCATTER + "update_window_dims={1}, inserted_window_dims={}, input_batching_dims={0},"
        " scatter_indices_batching_dims={0}, scatter_dims_to_operand_dims={1}, index_vector_dim=1",
        [(7, 5), lambda rng: rng.integers(4, size=(7, 1)), (7, 2)],
    ),
    "scattered out of bounds": (
        _SCATTER + "update_window_dims={1}, inserted_window_dims={0},"
        " scatter_dims_to_operand_dims={0}, index_vector_dim=1",
        [(7, 5), lambda rng: 3 * _apart(rng, 4, 1) - 3, (4, 5)],
    ),
}


def _operands(kinds, rng):
    """No two floats are equal, so each can be found in the result."""
    return [
        np.asarray(kind(rng), np.int32)
        if callable(kind)
        else 1000.0 * k + np.arange(np.prod(kind, dtype=int)).reshape(kind)
        for k, kind in enumerate(kinds)
    ]


def _bound(line, operands):
    parameters = [
        f"p{k} = {'s32' if x.dtype == np.int32 else 'f32'}[{','.join(map(str, x.shape))}]"
        f" parameter({k})"
        for k, x in enumerate(operands)
    ]
    module = entry(*parameters, f"r = {line}", callees=_SET)
    *given, root = module.entry.instructions
    return Bound(root, [it.shape for it in given], module)


@pytest.mark.parametrize("name", CASES)
def test_an_element_lands_where_the_evaluation_puts_it(name):
    line, kinds = CASES[name]
    for seed in range(10):
        operands = _operands(kinds, np.random.default_rng(seed))
        bound = _bound(line, operands)
        result = bound.compute([np.asarray(x) for x in operands]).reshape(-1)

        def read(k, positions, operands=operands):
            return operands[k].reshape(-1)[positions]

        assert bound.pieces
        for k in bound.pieces:
            elements = operands[k].reshape(-1)
            shown = np.flatnonzero(np.isin(elements, result))
            assert result[bound.land(k, shown, read)].tolist() == elements[shown].tolist(), seed
            # The checker reads the result wherever any lands, even one that was dropped.
            anywhere = bound.land(k, np.arange(elements.size), read)
            assert ((anywhere >= 0) & (anywhere < result.size)).all(), seed
