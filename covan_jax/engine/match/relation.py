"""What is known of how the classes of one stage stand to those of the next."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from covan_jax.engine.check.regions import Outcome
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.devices import Mask
from covan_jax.engine.graph.nodes import Class, Loop, by_number
from covan_jax.engine.graph.views import View
from covan_jax.engine.match.packing import read_by
from covan_jax.modes import Modes, compose, extent, inverse, plain
from hlo import opcodes

_FILLING = opcodes.MOVEMENT | opcodes.COLLECTIVES | {"select"}

Ref = tuple[Class, Modes | None]
"""A class of the other stage, and the map into its array. None is the identity."""


class Part(NamedTuple):
    """Summed over some devices, the elements of a new class are those of an old one."""

    old: Class
    modes: Modes  # from the new array into the old
    summed: Mask
    combiner: str


@dataclass(eq=False)
class Relation:
    """A class that both stages have is its own source and its own image.

    The tables hold the rest. Classes that are linked stay so, though a source may give way to an
    equal one that fits better.
    """

    change: Change
    refuted: bool = False  # an earlier attempt at this step met a value that changed
    sources: dict[Class, Ref] = field(default_factory=dict)  # by fresh class
    images: dict[Class, Ref] = field(default_factory=dict)  # by gone class
    # By old class: the others that turned out to be its tensor again.
    aliases: dict[Class, list[Class]] = field(default_factory=dict)
    # New classes that no signature matched, and what the check of their rewrite gave.
    outcomes: dict[Class, Outcome] = field(default_factory=dict)
    # New classes with an old one that only looks like them, such as a shard and its whole.
    guesses: dict[Class, Class] = field(default_factory=dict)
    # Old and new classes in one place, such as an output, though each is another tensor.
    misplaced: dict[tuple[Class, Class], Outcome] = field(default_factory=dict)
    # The new classes at which a witness says that values part, and how.
    partings: dict[Class, str] = field(default_factory=dict)
    loops: dict[Loop, Loop] = field(default_factory=dict)  # by new loop
    interposed: set[Class] = field(default_factory=set)  # of neither stage: see `link_shard`
    parts: dict[Class, Part] = field(default_factory=dict)  # by fresh class with no source

    def __post_init__(self) -> None:
        self.fresh, self.gone = self.change.fresh, self.change.gone
        self.partitioned = self.change.partitions

    def source(self, new: Class) -> Ref | None:
        """An old class with its tensor."""
        return self.sources.get(new) if new in self.fresh else (new, None)

    def image(self, old: Class) -> Ref | None:
        """A new class with its tensor."""
        return self.images.get(old) if old in self.gone else (old, None)

    def is_related(self, cls: Class) -> bool:
        """Of a class of either stage."""
        if cls in self.fresh:
            return cls in self.sources
        return cls not in self.gone or cls in self.images

    def link(self, old: Class, old_modes: Modes, new: Class, new_modes: Modes) -> bool:
        """Note that two views are one tensor. False if strides cannot say how."""
        back = compose(inverse(new_modes), old_modes)
        forth = compose(inverse(old_modes), new_modes)
        if back is None or forth is None:
            return False
        old_size, new_size = extent(old_modes), extent(new_modes)
        # Only a map onto a whole array is of use: of two sizes, the larger repeats the smaller.
        if not self.source(new) and extent(back) == old_size:
            self.sources[new] = old, None if back == plain(new_size) else back
        if not self.image(old) and extent(forth) == new_size:
            self.images[old] = new, None if forth == plain(old_size) else forth
            if (source := self.source(new)) and source[0] is not old:
                self.aliases.setdefault(source[0], []).append(old)
        return bool(self.source(new) or self.image(old))

    def link_shard(self, old: Class, whole: View, new: Class, shown: View, action: Action) -> None:
        """Where no index map leads from a shard to its whole, as when it has padding.

        Its source is then a class of neither stage, which a check defines by the whole. The padding
        is anything, unless the shard was made to fill it with something.
        """
        if not self.source(new):
            operands, views = [old], [whole]
            if new.action.opcode in _FILLING:
                operands.append(Class((), new.action, new.operands, new.views, new.view, new.node))
                views.append(shown)
            shard = Class((), action, tuple(operands), tuple(views), shown, old.node)
            self.sources[new] = shard, None
            self.interposed.update([shard, *operands[1:]])
        if not self.image(old):
            self.images[old] = old, None

    def representative(self, cls: Class) -> tuple[Class, tuple[Modes, ...]]:
        """The class that stands for all those of either stage with this tensor, and the way in."""
        path: tuple[Modes | None, ...] = ()
        if source := self.sources.get(cls):
            cls, path = source[0], source[1:]
        image = self.images.get(cls)
        if image and (source := self.source(image[0])) and source[0] is not cls:
            cls, path = source[0], (*path, image[1], source[1])
        return cls, tuple([modes for modes in path if modes is not None])

    def agree(self, old: Class, old_modes: Modes, new: Class, new_modes: Modes) -> bool:
        """Whether two views are already known to be one tensor."""
        source, image = self.source(new), self.image(old)
        if image and image[0] is new and through(old_modes, image[1]) == new_modes:
            return True
        if source is None:
            return False
        if source[0] is old:
            return through(new_modes, source[1]) == old_modes
        (old, old_path), (new, new_path) = self.representative(old), self.representative(new)
        modes = through(old_modes, *old_path)
        return old is new and modes is not None and modes == through(new_modes, *new_path)

    def region_under(self, top: Class, limit: int) -> tuple[list[Class], set[Class]] | None:
        """A class with the unrelated ones under it, in order, and the old ones they start from.

        Literals are left out. None past the limit.
        """
        region, frontier, pending = {top}, set(), list(read_by(top))
        while pending:
            cls = pending.pop()
            if self.is_related(cls):
                frontier.add(whole_of(self.representative(cls)[0]))
            elif cls not in region and not cls.literal:
                region.add(cls)
                if len(region) > limit:
                    return None
                pending += read_by(cls)
        return sorted(region, key=by_number), {cls for cls in frontier if not cls.literal}

    def doubts(self) -> Iterable[Outcome]:
        return (o for o in (*self.outcomes.values(), *self.misplaced.values()) if not o.equal)

    @cached_property
    def tainted(self) -> dict[Class, Outcome]:
        """The new classes that depend on a rewrite which changed a value, or may well have.

        If a step was refuted and no check now says where, it may be any that is not confirmed.
        """
        suspect = self.refuted and not any(outcome.different for outcome in self.doubts())
        pending = [
            (cls, outcome)
            for cls, outcome in reversed(self.outcomes.items())
            if outcome.different
            or not outcome.presumed
            or (suspect and not outcome.equal and cls.action.kind is not Kind.ELIDED)
        ]
        tainted: dict[Class, Outcome] = {}
        while pending:
            cls, outcome = pending.pop()
            if cls not in tainted:
                tainted[cls] = outcome
                pending += [(user, outcome) for user in self.change.new_users[cls]]
        return tainted


def whole_of(cls: Class) -> Class:
    return cls.operands[0] if cls.action.kind is Kind.SHARD else cls


def through(modes: Modes | None, *maps: Modes | None) -> Modes | None:
    """A view, followed through the maps of some `Ref`s."""
    for step in maps:
        if modes is not None and step is not None:
            modes = compose(modes, step)
    return modes
