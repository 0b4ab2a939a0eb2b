"""The meshes of a program. With GSPMD, nothing that XLA is given has the names of their axes."""

from collections.abc import Iterable
from typing import Any

import jax

from .lowering import Lowered


def meshes(lowered: Lowered, equations: Iterable[Any]) -> list[dict[str, int]]:
    """The sizes of each one's axes; those of the arguments first."""
    given = lowered._lowering.compile_args
    holders = [*given["in_shardings"], *given["out_shardings"]]
    holders += [value for equation in equations for value in equation.params.values()]
    found = [it.mesh if isinstance(it, jax.sharding.NamedSharding) else it for it in holders]
    kinds = jax.sharding.Mesh, jax.sharding.AbstractMesh
    shapes = dict.fromkeys(mesh.shape_tuple for mesh in found if isinstance(mesh, kinds))
    return [{str(name): int(size) for name, size in shape} for shape in shapes if shape]
