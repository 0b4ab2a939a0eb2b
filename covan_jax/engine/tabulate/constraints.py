"""Chooses the constraints and the arguments that each collective is blamed on."""

from functools import cache

from msgspec.structs import replace

from covan_jax.engine.lineage.follower import Follower
from covan_jax.engine.lineage.lineage import Cause, Numbers, Region, union


def choose_constraints(follower: Follower) -> None:
    """Of the annotations in a cause's regions, those that the user wrote."""
    origins = follower.origins

    def is_written(number: int) -> bool:
        """With explicit axes, JAX puts an annotation after every operation."""
        origin = origins[number]
        return (
            origin.opcode == "custom-call"
            and origin.equation is not None
            and not any(
                origins[operand].equation == origin.equation
                and (origins[operand].opcode != "custom-call" or operand not in follower.silent)
                for operand in origin.operands
            )
        )

    @cache
    def constraints(region: Region) -> Numbers:
        return tuple(filter(is_written, sorted(region.annotations)))

    def settled(cause: Cause | None) -> Cause | None:
        if cause is None:
            return None
        arguments = tuple(sorted(set().union(*(region.arguments for region in cause.regions))))
        chosen = union(map(constraints, cause.regions))
        return replace(cause, constraints=chosen, arguments=arguments)

    for node, lineage in follower.lineages.items():
        if lineage.cause:
            pieces = tuple(piece._replace(cause=settled(piece.cause)) for piece in lineage.pieces)
            follower.lineages[node] = replace(lineage, cause=settled(lineage.cause), pieces=pieces)


def blamed(cause: Cause) -> Numbers:
    """If only an output's sharding asks for it, there is no line but the one that makes it."""
    return union([cause.origins, cause.constraints]) or cause.tensor
