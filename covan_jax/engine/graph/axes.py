"""What each opcode does along each dimension, as in an einsum.

A free axis only repeats the operation and a summed one is combined in no fixed order, so both may
be reordered, split and merged without changing the value. Any other role pins the axis down.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import hlo
from covan_jax.engine.graph.views import Dims

FREE, SUMMED = "free", "summed"

Attributes = Mapping[str, str]


class Axis(NamedTuple):
    role: str
    operands: dict[int, int]  # the dimension that it is in each operand that has it
    result: int | None


def covers(axes: Sequence[Axis] | None, operands: Sequence[Dims], result: Dims) -> bool:
    """Whether each axis has dimensions that exist, and of one size where it is free or summed."""
    for role, dims, out in axes or ():
        places = [(operands[k], d) for k, d in dims.items()] + [(result, out)] * (out is not None)
        if any(d is None or not 0 <= d < len(shape) for shape, d in places):
            return False
        if role in (FREE, SUMMED) and len({shape[d or 0] for shape, d in places} - {1}) > 1:
            return False
    return True


def _ints(attributes: Attributes, key: str) -> Dims:
    return hlo.ints(attributes.get(key, ""))


def _others(dims: Dims, *taken: Sequence[int]) -> list[int]:
    return [d for d in range(len(dims)) if not any(d in some for some in taken)]


def _aligned(roles: Sequence[str], operands: Sequence[Dims], result: Dims) -> list[Axis]:
    """Dimension `d` of the result comes from dimension `d` of every operand of its rank."""
    arrays = [k for k, dims in enumerate(operands) if len(dims) == len(result)]
    return [Axis(role, dict.fromkeys(arrays, d), d) for d, role in enumerate(roles)]


def _along(role: str) -> "Rule":
    def rule(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
        chosen = _ints(attributes, "dimensions") or _ints(attributes, "iota_dimension")
        return _aligned(
            [role if d in chosen else FREE for d in range(len(result))], operands, result
        )

    return rule


def _last(count: Callable[[Attributes], int]) -> "Rule":
    """For one that works on some last dimensions, and repeats along the others."""

    def rule(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
        inner = [f"{d} from the end" for d in range(count(attributes), 0, -1)]
        return _aligned([FREE] * (len(result) - len(inner)) + inner, operands, result)

    return rule


def _batched_call(
    attributes: Attributes, operands: Sequence[Dims], result: Dims
) -> list[Axis] | None:
    """JAX declares the leading dimensions along which a library's routine only repeats."""
    declared = re.search(r'num_batch_dims="(\d)"', attributes.get("frontend_attributes", ""))
    count = int(declared[1]) if declared else 0
    if not count or any(dims[:count] != result[:count] for dims in operands) or len(result) < count:
        return None
    axes = [Axis(FREE, dict.fromkeys(range(len(operands)), d), d) for d in range(count)]
    for k, dims in enumerate(operands):
        axes += [Axis(f"operand {k} at {d}", {k: d}, None) for d in range(count, len(dims))]
    return axes + [Axis(f"result at {d}", {}, d) for d in range(count, len(result))]


def _slice(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    spans = zip(hlo.slices(attributes["slice"]), operands[0], result)
    roles = [
        FREE if size == whole else f"{size} from {start} by {step if size > 1 else 1}"
        for (start, _, step), whole, size in spans
    ]
    return _aligned(roles, operands, result)


def _pad(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    amounts = hlo.padding(attributes.get("padding", ""))
    return _aligned([str(pad) if any(pad) else FREE for pad in amounts], operands, result)


def _dynamic(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis] | None:
    """A start index counts only where the piece is smaller than the whole."""
    arrays = len(operands) - len(result)
    if arrays not in (1, 2) or any(operands[arrays:]):
        return None
    sizes = enumerate(zip(operands[0], operands[1] if arrays == 2 else result))
    roles = [FREE if piece == whole else f"{piece} at index {d}" for d, (whole, piece) in sizes]
    return _aligned(roles, operands, result)


def _reduce(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    arrays, summed = range(len(operands) // 2), _ints(attributes, "dimensions")
    kept = enumerate(_others(operands[0], summed))
    return [
        *(Axis(FREE, dict.fromkeys(arrays, d), out) for out, d in kept),
        *(Axis(SUMMED, dict.fromkeys(arrays, d), None) for d in summed),
    ]


_POINT = hlo.WindowDim(1, 1, 0, 0, 1, 1, False)


def _windowed(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    window = hlo.window(attributes.get("window", ""))
    return _aligned([FREE if w == _POINT else str(tuple(w)) for w in window], operands, result)


def _dot(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    batch, summed = (
        [_ints(attributes, f"{side}_{kind}_dims") for side in ("lhs", "rhs")]
        for kind in ("batch", "contracting")
    )
    free = [dict(enumerate(pair)) for pair in zip(*batch)]
    free += [{k: d} for k in (0, 1) for d in _others(operands[k], batch[k], summed[k])]
    return [
        *(Axis(FREE, dims, out) for out, dims in enumerate(free)),
        *(Axis(SUMMED, dict(enumerate(pair)), None) for pair in zip(*summed)),
    ]


def _convolution(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    x, w, out = hlo.convolution_labels(attributes["dim_labels"])
    groups = [attributes.get(f"{kind}_group_count", "1") for kind in ("batch", "feature")]
    batched, grouped = groups[0] != "1", groups != ["1", "1"]
    axes = [
        Axis(f"batch {groups}" if batched else FREE, {0: x[0]}, out[0]),
        Axis(f"output {groups}" if grouped else FREE, {1: w[0]}, out[1]),
        Axis(f"input {groups}" if grouped else SUMMED, {0: x[1], 1: w[1]}, None),
    ]
    for d, window in enumerate(hlo.window(attributes.get("window", "")), 2):
        role = _spatial_role(window, operands[0][x[d]], result[out[d]])
        axes.append(Axis(role, {0: x[d], 1: w[d]}, None if role == SUMMED else out[d]))
    return axes


def _spatial_role(window: hlo.WindowDim, size: int, result: int) -> str:
    """TPUs write every dot as a convolution, with windows that only repeat or only sum."""
    n = window.size
    if window._replace(reversed=False) == _POINT:
        return FREE
    if size == 1 and window == (n, 1, n - 1, n - 1, 1, 1, True):
        return FREE
    if size == n == result and window == (n, n - 1, 0, 0, n, 1, False):
        return FREE
    if size == n and window == (n, 1, 0, 0, 1, 1, False):
        return SUMMED
    return str(tuple(window))


def _indexed(
    arrays: Sequence[int],
    operands: Sequence[Dims],
    pieces: Dims,
    numbers: Sequence[Dims],
    index_vector: int,
) -> list[tuple[str, dict[int, int], int | None]]:
    """The axes of a gather or scatter: role, operands' dimensions, dimension of the pieces."""
    window, collapsed, indexed, batching, index_batching = numbers
    whole, k = operands[0], len(arrays)
    in_pieces = dict(zip(_others(whole, collapsed, batching), window))
    axes: list[tuple[str, dict[int, int], int | None]] = []
    for d in _others(whole, batching):
        size = pieces[in_pieces[d]] if d in in_pieces else 1
        start = f"index {indexed.index(d)}" if d in indexed else "0"
        role = FREE if size == whole[d] and d not in indexed else f"{size} at {start}"
        axes.append((role, dict.fromkeys(arrays, d), in_pieces.get(d)))
    for d, piece in zip(_others(operands[k], [index_vector]), _others(pieces, window)):
        shared = (
            dict.fromkeys(arrays, batching[index_batching.index(d)]) if d in index_batching else {}
        )
        axes.append((FREE, shared | {k: d}, piece))
    if len(indexed) > 1:
        axes.append(("index", {k: index_vector}, None))
    return axes


def _gather(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    keys = "offset_dims collapsed_slice_dims start_index_map operand_batching_dims"
    numbers = [_ints(attributes, key) for key in [*keys.split(), "start_indices_batching_dims"]]
    axes = _indexed([0], operands, result, numbers, int(attributes["index_vector_dim"]))
    return [Axis(*axis) for axis in axes]


def _scatter(attributes: Attributes, operands: Sequence[Dims], result: Dims) -> list[Axis]:
    keys = (
        "update_window_dims inserted_window_dims scatter_dims_to_operand_dims input_batching_dims"
    )
    numbers = [_ints(attributes, key) for key in [*keys.split(), "scatter_indices_batching_dims"]]
    count, vector = len(operands) // 2, int(attributes["index_vector_dim"])
    axes = []
    for role, dims, piece in _indexed(range(count), operands, operands[-1], numbers, vector):
        updates = {} if piece is None else dict.fromkeys(range(count + 1, len(operands)), piece)
        axes.append(
            Axis(SUMMED if role == FREE and 0 not in dims else role, dims | updates, dims.get(0))
        )
    return axes


Rule = Callable[[Attributes, Sequence[Dims], Dims], list[Axis] | None]

RULES: dict[str, Rule] = {
    "all-gather": _along("gathered"),
    "all-reduce": _along(FREE),
    "all-to-all": _along("exchanged"),
    "cholesky": _last(lambda attributes: 2),
    "collective-broadcast": _along(FREE),
    "collective-permute": _along(FREE),
    "concatenate": _along("joined"),
    "convolution": _convolution,
    "custom-call": _batched_call,
    "dot": _dot,
    "dynamic-slice": _dynamic,
    "dynamic-update-slice": _dynamic,
    "fft": _last(lambda attributes: len(_ints(attributes, "fft_length"))),
    "gather": _gather,
    "iota": _along("counted"),
    "pad": _pad,
    "reduce": _reduce,
    "reduce-scatter": _along("scattered"),
    "reduce-window": _windowed,
    "reverse": _along("reversed"),
    "scatter": _scatter,
    "slice": _slice,
    "sort": _along("sorted"),
    "triangular-solve": _last(lambda attributes: 2),
}
