"""The loop nest of an operation that every device runs: the device's digits are more loops.

So an operation on shards gets the label of that operation on the whole.
"""

from collections.abc import Sequence
from math import prod

from covan_jax.engine.graph.actions import Action
from covan_jax.engine.graph.axes import FREE, SUMMED, Axis
from covan_jax.engine.graph.devices import Mask, runs, table
from covan_jax.engine.graph.exchanges import NOBODY
from covan_jax.engine.graph.forms import Loops, loop_nest
from covan_jax.engine.graph.tilings import Tile, Tiling, Untile
from covan_jax.engine.graph.views import Dims, View, on_devices, view, written_out
from covan_jax.modes import extent, fit, joined, plain, split
from hlo import opcodes


def nest_on_devices(
    action: Action, axes: Sequence[Axis] | None, views: Sequence[View]
) -> tuple[Loops, View] | None:
    """As `loop_nest`."""
    devices = max([action.devices, *(shown.devices for shown in views)])
    dims, exchange, summed = action.shape.dims, action.exchange, action.summed
    if exchange is None:
        if action.devices > 1:
            return _pinned(action, views, devices)
        nest = _nest(action, axes, views, dims, devices, summed, SUMMED, placed=False)
        return nest if nest or summed else _last_resort(action, views, devices)
    if action.opcode in opcodes.SUMMING_COLLECTIVES and exchange.uniform:
        return _sum(action, views[0]) or _last_resort(action, views, devices)
    if received := _received(action, views[0]):
        return _nest(action, axes, [received], dims, devices, (), FREE, placed=True)
    placed = action.opcode != "all-gather" or not exchange.uniform
    role = f"peers {exchange.pattern.hex()}"
    nest = _nest(action, axes, views, dims, devices, exchange.involved, role, placed)
    return nest or _last_resort(action, views, devices)


def _received(action: Action, sent: View) -> View | None:
    """What a permutation gives, as a view of its operand, if it only exchanges mesh axes."""
    assert action.exchange is not None
    senders = action.exchange.peers[:, 0]
    if action.opcode != "collective-permute" or (senders == NOBODY).any():
        return None
    spread = fit(table(sent.spread, action.devices)[senders])
    if spread is None or extent(spread) != extent(sent.spread):
        return None
    return on_devices(sent.dims, joined([*spread, *sent.local]), action.devices)


def kept_by_each(action: Action, total: View) -> View | None:
    """What a summing collective leaves on each device, of the sum."""
    tiling = _scattering(action, total.dims)
    return tiling and Tile(tiling).apply(total)


def whole_sum(action: Action, dims: Dims, kept: View) -> View | None:
    """The sum, of these dimensions, from what each device keeps."""
    tiling = _scattering(action, dims)
    return tiling and Untile(tiling).apply(kept)


def _scattering(action: Action, whole: Dims) -> Tiling | None:
    exchange, dims = action.exchange, action.shape.dims
    if not exchange or not exchange.uniform:
        return None
    ranks = fit(exchange.ranks) if dims != whole else ()
    if ranks is None:
        return None
    return Tiling(action.devices, dims, tuple(ranks if a < b else () for a, b in zip(dims, whole)))


def _sum(action: Action, operand: View) -> tuple[Loops, View] | None:
    """A reduce-scatter is a view of an all-reduce."""
    assert action.exchange is not None
    axes = [Axis(FREE, {0: d}, d) for d in range(len(operand.dims))]
    digits = action.exchange.involved
    nest = _nest(action, axes, [operand], operand.dims, action.devices, digits, SUMMED, False)
    kept = nest and kept_by_each(action, nest[1])
    return (nest[0], kept) if nest and kept else None


def _nest(
    action: Action,
    axes: Sequence[Axis] | None,
    views: Sequence[View],
    dims: Dims,
    devices: int,
    special: Mask,
    role: str,
    placed: bool,
) -> tuple[Loops, View] | None:
    """The `special` digits have this role. Unless they are `placed`, the result repeats on them."""
    if action.elementwise:
        repeated = [((prod(dims), 0),) if not shown.dims else shown.local for shown in views]
        spreads = [shown.spread or ((devices, 0),) for shown in views]
        wide = [view((devices, *dims), joined([*a, *b])) for a, b in zip(spreads, repeated)]
        nest = loop_nest(None, wide, (devices, *dims))
        return nest and (nest[0], on_devices(dims, nest[1].modes, devices))
    shapes, result = [shown.dims for shown in views], dims
    if axes is None:
        axes = [Axis(f"{shapes} to {dims}", dict.fromkeys(range(len(views)), 0), 0)]
        shapes, result = [(prod(shape),) for shape in shapes], (prod(dims),)
    sizes = runs([special], devices)
    wide_axes = []
    for d, digit in enumerate(split(special or ((devices, 0),), sizes) or ()):
        everywhere = dict.fromkeys(range(len(views)), d)
        if not digit[0][1]:
            wide_axes.append(Axis(FREE, everywhere, d))
            continue
        name = role if role == SUMMED else f"{role} {sum(a.role != FREE for a in wide_axes)}"
        wide_axes.append(Axis(name, everywhere, d if placed else None))
        if not placed:
            wide_axes.append(Axis(FREE, {}, d))
    for name, operands, out in axes:
        shifted = {k: d + len(sizes) for k, d in operands.items()}
        wide_axes.append(Axis(name, shifted, None if out is None else out + len(sizes)))
    wide = [view((*sizes, *shape), shown.over(devices)) for shape, shown in zip(shapes, views)]
    nest = loop_nest(wide_axes, wide, (*sizes, *result))
    return nest and (nest[0], on_devices(dims, nest[1].modes, devices))


def _last_resort(action: Action, views: Sequence[View], devices: int) -> tuple[Loops, View] | None:
    """Writing the operands out mends their own digits, but not those of meshes that disagree."""
    if all(shown.local == plain(prod(shown.dims)) for shown in views):
        return _pinned(action, views, devices)
    return None


def _pinned(action: Action, views: Sequence[View], devices: int) -> tuple[Loops, View]:
    """One loop that only this very action has."""
    role = f"{id(action)} on {[shown.dims for shown in views]}"
    loops = ((role, devices, tuple(shown.over(devices) for shown in views)),)
    return loops, written_out(action.shape.dims, plain(devices), devices)
