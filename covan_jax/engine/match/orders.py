"""Proposes which element of a new tensor is which of an old one. Nothing here decides."""

from math import prod

from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.placement import Placement
from covan_jax.engine.graph.tilings import Tiling, tile
from covan_jax.engine.graph.views import View
from covan_jax.engine.match.relation import Relation
from covan_jax.engine.match.shards import Shards
from covan_jax.engine.match.tensors import Tensor
from covan_jax.modes import Modes, compose, extent, inverse, plain


class Orders:
    def __init__(self, relation: Relation, placement: Placement) -> None:
        self.relation, self.shards = relation, Shards(placement)

    def may_be(self, old: Class, new: Class) -> bool:
        """Whether their sizes allow it: one may repeat the other, or have padding."""
        return old.size == new.size or self.comparable(old, new) is not None

    def comparable(self, old: Class, new: Class) -> tuple[Tensor, Tensor] | None:
        """Views of two classes of different sizes that may have the same dimensions in order."""
        if old.view.dims == new.view.dims:
            return Tensor(old, old.view), Tensor(new, new.view)
        users = self.relation.change.new_users[new] if self.relation.partitioned else None
        for shown in () if users is None else _shown_as(new, users):
            if self.shards.by_shape(old.view, shown):
                return Tensor(old, old.view), Tensor(new, shown)
        return None

    def tilings(self, old: Tensor, new: Tensor) -> list[Tiling]:
        return self.shards.tilings(*old, *new) if self.relation.partitioned else []

    def index_maps(self, old: Class, new: Class) -> tuple[Modes, ...]:
        """Index maps under which some instruction of each stage shows the tensor in one order."""
        change = self.relation.change
        olds, news = _shown_as(old, change.old_users[old]), _shown_as(new, change.new_users[new])
        pairs = sorted(((a, b) for b in news for a in olds), key=lambda p: p[0].dims != p[1].dims)
        if self.relation.partitioned:
            tilings = ((a, b, t) for a, b in pairs for t in self.shards.tilings(old, a, new, b))
            tiled = [(tile(a, tiling), b) for a, b, tiling in tilings]
            pairs = [(a, b) for a, b in tiled if a and a.devices == b.devices] + pairs
        orders = dict.fromkeys(
            compose(inverse(b.modes), a.modes) for a, b in pairs if a.size == b.size
        )
        return tuple(
            [modes for modes in orders if modes is not None and extent(modes) == new.size][:3]
        ) or (plain(new.size),)


def _shown_as(cls: Class, users: list[Class]) -> list[View]:
    """The views of a class, without repeated elements, that it is made in or used in."""
    views = [cls.view]
    for user in users[:4]:
        views += [view for operand, view in zip(user.operands, user.views) if operand is cls]
    return [
        view for view in dict.fromkeys(views) if extent(view.local) == prod(view.dims)
    ] or views[:1]
