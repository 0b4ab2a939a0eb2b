"""The devices of a sharded program: puts tensors on them, and evaluates equations there."""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from covan_jax.capture import internals
from covan_jax.errors import CovanError
from covan_jax.record.tables import Shard
from covan_jax.taps.executables import Compilation, reduced
from covan_jax.taps.replay import Block, Replayed, Statement


class Devices:
    """In the order of their partitions, which is the row-major order of each of their meshes."""

    def __init__(self, compilation: Compilation) -> None:
        self._devices, compiled = np.array(compilation.devices), compilation.compiled
        shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
        meshes = (each.mesh for each in shardings if isinstance(each, NamedSharding))
        self._default = next((m for m in meshes if m.size == len(self)), None) or Mesh(
            self._devices, "devices"
        )
        self.are_local = all(d.process_index == jax.process_index() for d in self._devices)
        self._jitted: dict[Statement, Callable[..., Any]] = {}

    def __len__(self) -> int:
        return len(self._devices)

    def places(self, block: Block) -> list[tuple[int, ...]]:
        """Each device's coordinates along the manual axes."""
        if not block.manual:
            return [()] * len(self)
        mesh = self._mesh(block)
        along = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes).reshape(-1, len(self))))
        return list(zip(*(along[axis].tolist() for axis in block.manual)))

    def evaluate(self, statement: Statement, operands: list[Any]) -> list[Any]:
        """Run one equation. In a `shard_map`, it takes and gives every device's values."""
        equation, block = statement.equation, statement.block
        if (len(self) == 1 and not block.manual) or not self.are_local:
            return internals.evaluate(equation, operands)
        avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        with equation.ctx.manager:
            around = jax.sharding.get_abstract_mesh()
        mesh = self._mesh(block, around, *(aval.sharding.mesh for aval in avals))
        if statement not in self._jitted:
            self._jitted[statement] = jax.jit(_function(statement, mesh))
        shardings = [
            _kept(x, block, mesh) or _typed(aval, block, mesh) for x, aval in zip(operands, avals)
        ]
        try:
            placed = jax.device_put(operands, shardings)
            with jax.set_mesh(mesh):
                return list(map(reduced, self._jitted[statement](*placed)))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise CovanError(
                f"no kernel holds the result of {equation.primitive.name} (equation "
                f"{statement.number}), and JAX cannot compute it on its own: {error}"
            ) from error

    def sharding(self, value: Replayed, statement: Statement, result: int) -> Any:
        """For a tapped tensor: as its type says, or else as the kernels had it."""
        if len(self) == 1:
            return None
        block, aval = statement.block, statement.equation.outvars[result].aval
        mesh = self._mesh(block, aval.sharding.mesh)
        if value.shard is None or mesh.explicit_axes:
            return _kept(value.array, block, mesh) or _typed(aval, block, mesh)
        entries = _entries(value.shard, aval.shape, mesh, tuple(block.manual))
        return NamedSharding(mesh, PartitionSpec(*block.manual, *entries))

    def _mesh(self, block: Block, *candidates: Any) -> Mesh:
        """That of the outermost `shard_map`, or else the first that is not empty."""
        meshes = [*(params["mesh"] for params in _maps_around(block)), *candidates]
        mesh = next((mesh for mesh in meshes if not mesh.empty), self._default)
        return Mesh(self._devices.reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)


def _maps_around(block: Block) -> list[dict[str, Any]]:
    """Their parameters, outermost first."""
    parents = filter(None, (outer.parent for outer in block.path))
    return [parent.equation.params for parent in parents if parent.kind == "shard_map"]


def _kept(x: Any, block: Block, mesh: Mesh) -> Any:
    """Where types say nothing of shardings, an array that is on the mesh stays as it is."""
    is_there = isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == mesh
    return x.sharding if is_there and not block.manual and not mesh.explicit_axes else None


def _typed(aval: Any, block: Block, mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*block.manual, *aval.sharding.spec.partitions))


def _function(statement: Statement, mesh: Mesh) -> Callable[..., Any]:
    manual = tuple(statement.block.manual)
    leading = tuple(range(len(manual)))

    def on_one_device(*operands: Any) -> list[Any]:
        own = [jax.lax.squeeze(x, leading) for x in operands]
        results = internals.evaluate(statement.equation, own)
        return [jax.lax.expand_dims(x, leading) for x in results]

    if not manual:
        return on_one_device
    spec = PartitionSpec(*manual)
    return jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=spec,
        out_specs=spec,
        axis_names=frozenset(manual),
        check_vma=_maps_around(statement.block)[-1]["check_vma"],
    )


@lru_cache(256)
def _entries(shard: Shard, dims: tuple[int, ...], mesh: Mesh, manual: tuple[str, ...]) -> list[Any]:
    """The axes that split each dimension. JAX has no words for an uneven split, or part of one."""
    starts = np.array(shard.starts).reshape(*mesh.axis_sizes, len(dims))
    coordinates = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes)))
    entries = []
    for k, (length, size) in enumerate(zip(dims, shard.dims)):
        start = starts[..., k]
        steps = {
            axis: start[at == 1].min()
            for axis, at in coordinates.items()
            if at.any() and axis not in manual
        }
        axes = sorted((axis for axis in steps if steps[axis]), key=steps.__getitem__, reverse=True)
        tile, count = np.zeros_like(start), 1
        for axis in axes:
            tile, count = tile * mesh.shape[axis] + coordinates[axis], count * mesh.shape[axis]
        fits = axes and count * size == length and np.array_equal(tile * size, start)
        entries.append(tuple(axes) if fits else None)
    return entries
