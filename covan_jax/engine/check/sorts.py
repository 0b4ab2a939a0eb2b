"""Checks a rewritten sort or top-k by how it orders pairs of elements, however long it is."""

from math import inf, nan
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.engine.check.evaluation import Evaluation
from covan_jax.engine.check.inputs import Array, Trial, bits, trials
from covan_jax.engine.check.regions import Region, Term
from covan_jax.modes import Positions, plain
from hlo.semantics import Bound
from hlo.semantics.comparison import identical
from hlo.semantics.elementwise import total_order

_PAIRS = 2048
_SPECIAL = Trial(-1, 1.0, True, ties=(-inf, -1.0, -0.0, 0.0, 1.0, inf, nan, -nan))


class _Sort(NamedTuple):
    """A term that orders each row, and has the first elements of each as its result."""

    term: Term
    bound: Bound
    result: int
    dims: tuple[int, ...]
    axis: int
    kept: tuple[int, ...]  # the result's dimensions


def same_sort(region: Region) -> bool:
    """Whether both sides are sorts that carry the same tensor, and put any pair in one order."""
    terms, (old_top, old_path), (new_top, new_path) = region
    old, new = _sort_at(region, old_top), _sort_at(region, new_top)
    if not old or not new or (old.dims, old.axis, old.kept) != (new.dims, new.axis, new.kept):
        return False
    if old_path != new_path or terms[old_top].modes != terms[new_top].modes:
        return False
    if not all(_is_cheap(term) for term in terms if term is not old.term and term is not new.term):
        return False
    for trial in (*trials(terms, _PAIRS), _SPECIAL):
        evaluation = Evaluation(region, frozenset(), trial)
        early, late = _pairs(old.dims, old.axis, trial.seed)
        before, after = (_observe(evaluation, sort, early, late) for sort in (old, new))
        if not all(identical(a, b).all() for a, b in zip(before, after)):
            return False
    return True


def _sort_at(region: Region, number: int) -> _Sort | None:
    term = region.terms[number]
    action = term.action
    if action is None or action.bound is None or term.devices > 1:
        return None
    bound, result, kept = action.bound, action.result or 0, action.shape.dims
    attributes = bound.instruction.attributes
    if action.opcode == "sort":
        return _Sort(term, bound, result, kept, hlo.ints(attributes["dimensions"])[0], kept)
    if action.opcode == "topk":
        return _Sort(term, bound, result, bound.operand_shapes[0].dims, len(kept) - 1, kept)
    if action.opcode == "slice" and hlo.slices(attributes["slice"]) == tuple(
        (0, n, 1) for n in kept
    ):
        (under, path), whole = term.operands[0], bound.operand_shapes[0]
        sort = _sort_at(region, under)
        in_order = {*path, region.terms[under].modes} == {plain(whole.size)}
        if sort and in_order and sort.kept == whole.dims:
            return sort._replace(kept=kept)
    return None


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


def _observe(evaluation: Evaluation, sort: _Sort, early: Positions, late: Positions) -> list[Array]:
    """Elements that it carries, and whether each pair changes places. Ties keep their order."""
    arguments = [evaluation.read(it, at) for it in sort.term.operands for at in (late, early)]
    instruction = sort.bound.instruction
    if instruction.opcode == "sort":
        return [arguments[2 * sort.result], np.asarray(sort.bound.called[0].map(arguments))]
    later, earlier = map(total_order, arguments)
    largest = instruction.attributes.get("largest", "true") == "true"
    carried = late % sort.dims[-1] if sort.result else arguments[0]
    return [carried, later > earlier if largest else later < earlier]
