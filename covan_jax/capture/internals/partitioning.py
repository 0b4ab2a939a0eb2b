"""How an executable's arguments and results are split, in the forms in which XLA takes that."""

# mypy: disable-error-code="attr-defined, no-any-return, no-untyped-call"

from typing import Any, NamedTuple

from jax._src.interpreters import pxla
from jax._src.lib import xla_client

_OUTPUT_FIELD, _PARAMETER_FIELD = 12, 14  # of HloModuleProto


def assigned_devices(compiled: Any) -> list[Any]:
    """The devices that it runs on, by the number of their partition."""
    return list(compiled._executable._unloaded_executable.device_list)


class Shardings(NamedTuple):
    """XLA's, for each leaf. A program on one device has none."""

    parameters: list[Any]
    results: list[Any]

    @staticmethod
    def of(compiled: Any, added_ranks: list[int]) -> "Shardings":
        """An executable's own, and for more results, of which each device has one row."""
        devices = len(assigned_devices(compiled))
        if devices == 1:
            return Shardings([], [])
        parameters, results = (
            list(map(xla_client.HloSharding.from_proto, protos))
            for protos in pxla.get_op_sharding_from_executable(compiled.runtime_executable())
        )
        rows = ([devices] + [1] * (rank - 1) for rank in added_ranks)
        return Shardings(parameters, [*results, *map(xla_client.HloSharding.iota_tile, rows)])

    def module_fields(self) -> bytes:
        """What to append to a serialised module, whose text has no place for them."""
        if not self.results:
            return b""
        output = xla_client.OpSharding()
        output.type = xla_client.OpSharding.Type.TUPLE
        output.tuple_shardings = [sharding.to_proto() for sharding in self.results]
        parameters = (_field(_PARAMETER_FIELD, sharding.to_proto()) for sharding in self.parameters)
        return b"".join([_field(_OUTPUT_FIELD, output), *parameters])


def _field(number: int, message: Any) -> bytes:
    payload = message.SerializeToString()
    header, length = [number << 3 | 2], len(payload)
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length]) + payload


def for_shardy(sharding: Any, rank: int, devices: int) -> tuple[str, str]:
    """An HLO sharding as the text of a mesh of its own, and of the axes of each dimension."""
    if sharding.is_replicated():
        return f'["all"={devices}]', f"[{', '.join(['{}'] * rank)}]"
    if sharding.is_unreduced():
        return f'["all"={devices}]', f'[{", ".join(["{}"] * rank)}], unreduced={{"all"}}'
    order = list(sharding.tile_assignment_devices())
    axes = _axes(sharding.tile_assignment_dimensions(), order)
    by_stride = sorted((axis for each in axes for axis in each), key=lambda axis: -axis[1])
    mesh = ", ".join(f'"by{stride}"={size}' for size, stride in by_stride)
    names = ["{" + ", ".join(f'"by{stride}"' for _, stride in each) + "}" for each in axes]
    unreduced = "".join(
        f", unreduced={names[k]}"
        for k, kind in enumerate(sharding.subgroup_types(), rank)
        if kind == xla_client.OpSharding.Type.UNREDUCED
    )
    return f"[{mesh}]", f"[{', '.join(names[:rank])}]{unreduced}"


def _axes(tiles: list[int], order: list[int]) -> list[list[tuple[int, int]]]:
    """For each dimension of a grid of devices: the sizes and strides of the axes along it."""
    axes = []
    for count in tiles:
        line, order = order[:: len(order) // count], order[: len(order) // count]
        along = []
        while len(line) > 1:
            size = next((n for n in range(2, len(line)) if line[n] != n * line[1]), len(line))
            along.append((size, line[1]))
            line = line[::size]
        axes.append(along[::-1])
    return axes
