"""Which first-stage tensors each class holds, and in what order."""

from collections.abc import Iterable
from typing import NamedTuple

from covan_jax.engine.graph.actions import Kind, shard_of
from covan_jax.engine.graph.classes import Transfer
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.tilings import Untile
from covan_jax.engine.graph.views import Dims
from covan_jax.engine.match.relation import Relation
from covan_jax.modes import Modes, compose, extent, inverse, joined, split


class Held(NamedTuple):
    origin: int
    result: int
    dims: Dims
    devices: int  # more than 1 inside a `shard_map`
    modes: Modes | None  # into the class's array; none where the order is not known
    guarded: bool  # in a branch in a loop, so that it has a value on some iterations only
    padded: bool = False  # `dims` reach past the tensor's own


class Holdings:
    """A class stands for one value for ever, so what it holds is only added to."""

    def __init__(self) -> None:
        self._held: dict[
            Class, dict[int, tuple[Held, ...]]
        ] = {}  # by origin, for each of its results

    def of(self, cls: Class, among: Iterable[int] | None = None) -> list[Held]:
        """In the order of the origins; only of those `among`, which are sorted, if given."""
        by_origin = self._held.get(cls, {})
        origins = sorted(by_origin) if among is None else among
        return [held for origin in origins for held in by_origin.get(origin, ())]

    def add(self, cls: Class, held: Held) -> None:
        by_origin = self._held.setdefault(cls, {})
        results = by_origin.get(held.origin, ())
        if not results or all(other.result != held.result for other in results):
            by_origin[held.origin] = (*results, held)

    def follow(self, relation: Relation) -> None:
        """Nothing reaches a class whose value a rewrite changed."""
        reached = set(relation.tainted)
        for old, (new, modes) in relation.images.items():
            if new not in relation.tainted and new is not old and old in self._held:
                self._copy(old, new, modes)
                reached.add(new)
        # An old class has one image, though XLA may have rewritten its twins in different ways.
        for new, (old, modes) in relation.sources.items():
            if old.action.kind is Kind.SHARD:
                if new not in relation.tainted:
                    self._copy_padded(old, new)
            elif new not in reached and new is not old and old.size == new.size:
                self._copy(old, new, modes and inverse(modes))

    def transfer(self, transfers: Iterable[Transfer]) -> None:
        for old, new, modes in transfers:
            if modes is not None:
                self._copy(old, new, modes)

    def forget(self, classes: Iterable[Class]) -> None:
        for cls in classes:
            self._held.pop(cls, None)

    def _copy_padded(self, shard: Class, new: Class) -> None:
        """Of the tensors that have the whole's dimensions, in any order, or repeat it."""
        old, whole = shard.operands[0], shard.views[0]
        padded = Untile(shard_of(shard.action).tiling).apply(shard.view)
        if not padded or padded.spread or whole.spread:
            return
        before, after = split(whole.modes, whole.dims), split(padded.modes, padded.dims)
        if before is None or after is None:
            return
        grown = {was: now for was, now in zip(before, zip(padded.dims, after)) if was}
        for held in self.of(old):
            parts = None if held.modes is None else split(held.modes, held.dims)
            if parts is None or any(extent(p) > 1 and p not in grown for p in parts):
                continue
            pairs = [grown.get(part, (size, part)) for part, size in zip(parts, held.dims)]
            dims = tuple(size for size, _ in pairs)
            modes = joined(digit for _, part in pairs for digit in part)
            if extent(modes) == new.size:
                self.add(new, held._replace(dims=dims, modes=modes, padded=dims != held.dims))

    def _copy(self, old: Class, new: Class, modes: Modes | None) -> None:
        """`modes` leads from the old array into the new; none is the identity."""
        if modes is None and old in self._held and new not in self._held:
            self._held[new] = self._held[old].copy()
            return
        for held in self.of(old):
            if modes is not None and held.modes is not None:
                held = held._replace(modes=compose(held.modes, modes))
            self.add(new, held)
