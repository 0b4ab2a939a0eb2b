"""Checks a rewritten sort by how it orders pairs of elements, however long it is."""

from math import inf, nan

import numpy as np

import hlo
from covan_jax.engine.check.evaluation import Evaluation
from covan_jax.engine.check.inputs import Array, Trial, bits, trials
from covan_jax.engine.check.regions import Region, Term
from covan_jax.modes import Positions
from hlo.semantics.comparison import identical

_PAIRS = 2048
_SPECIAL = Trial(-1, 1.0, True, ties=(-inf, -1.0, -0.0, 0.0, 1.0, inf, nan, -nan))


def same_sort(region: Region) -> bool:
    """Whether both sides are sorts that carry the same tensor, and put any pair in one order."""
    (old, old_path), (new, new_path) = region.old, region.new
    sorts = region.terms[old], region.terms[new]
    geometry = _geometry(sorts[0])
    if geometry is None or geometry != _geometry(sorts[1]):
        return False
    if old_path != new_path or sorts[0].modes != sorts[1].modes:
        return False
    if not all(_is_cheap(term) for n, term in enumerate(region.terms) if n not in (old, new)):
        return False
    for trial in (*trials(region.terms, _PAIRS), _SPECIAL):
        evaluation, pairs = Evaluation(region, frozenset(), trial), _pairs(*geometry, trial.seed)
        before, after = (_observe(evaluation, sort, *pairs) for sort in sorts)
        if not all(identical(a, b).all() for a, b in zip(before, after)):
            return False
    return True


def _geometry(term: Term) -> tuple[tuple[int, ...], int] | None:
    """A sort's dimensions, and the one that it sorts along."""
    action = term.action
    if action is None or action.bound is None or action.opcode != "sort":
        return None
    return action.shape.dims, hlo.ints(action.bound.instruction.attributes["dimensions"])[0]


def _is_cheap(term: Term) -> bool:
    bound = term.action.bound if term.action else None
    return bound is None or (bound.reads is not None and max(bound.reads, default=1) == 1)


def _pairs(dims: tuple[int, ...], axis: int, seed: int) -> tuple[Positions, Positions]:
    """Positions in one row, the earlier of each pair first."""
    random = bits(seed, np.arange(2 * _PAIRS)) % np.uint64(np.prod(dims))
    first, second = (list(np.unravel_index(at, dims)) for at in np.split(random.astype(int), 2))
    ends = np.sort([first[axis], second[axis]], axis=0)
    early, late = (
        np.ravel_multi_index((*first[:axis], end, *first[axis + 1 :]), dims) for end in ends
    )
    return np.asarray(early), np.asarray(late)


def _observe(evaluation: Evaluation, sort: Term, early: Positions, late: Positions) -> list[Array]:
    """Elements that it carries, and whether each pair changes places. Ties keep their order."""
    assert sort.action and sort.action.bound
    (less,) = sort.action.bound.called
    arguments = [evaluation.read(it, at) for it in sort.operands for at in (late, early)]
    return [arguments[2 * (sort.action.result or 0)], np.asarray(less.map(arguments))]
