"""What is known of how the classes of one stage stand to those of the next."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from covan_jax.engine.graph.quotient import Quotient
from covan_jax.modes import Modes, compose, extent, inverse, plain

Ref = tuple[int, Modes | None]
"""A class of the other stage, and the map into its array. None is the identity."""


class Verdict(Enum):
    EQUAL = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


@dataclass(eq=False)
class Relation:
    old: Quotient
    new: Quotient
    partitioned: bool  # the step gives each device its own part of the program
    source: list[Ref | None] = field(init=False)  # by new class: an old one with its tensor
    image: list[Ref | None] = field(init=False)  # by old class: a new one with its tensor
    # New classes that no signature matched, and what the check of their rewrite gave.
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    # New classes with an old one that only looks like them, such as a shard and its whole.
    likeness: dict[int, int] = field(default_factory=dict)
    # Pairs that stand in one place, such as an output, though each is another tensor.
    misplaced: list[tuple[int, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.source = [None] * len(self.new)
        self.image = [None] * len(self.old)

    def link(self, old: int, old_modes: Modes, new: int, new_modes: Modes) -> bool:
        """Note that two views are one tensor. False if strides cannot say how."""
        back = compose(inverse(new_modes), old_modes)
        forth = compose(inverse(old_modes), new_modes)
        if back is None or forth is None:
            return False
        old_size, new_size = extent(old_modes), extent(new_modes)
        # Only a map onto a whole array is of use: of two sizes, the larger repeats the smaller.
        if self.source[new] is None and extent(back) == old_size:
            self.source[new] = old, None if back == plain(new_size) else back
        if self.image[old] is None and extent(forth) == new_size:
            self.image[old] = new, None if forth == plain(old_size) else forth
        return self.source[new] is not None or self.image[old] is not None

    def representative(self, old: int) -> tuple[int, tuple[Modes, ...]]:
        """The old class that new ones name in its place, and the maps that lead into it."""
        image = self.image[old]
        source = image and self.source[image[0]]
        if not image or not source or source[0] == old:
            return old, ()
        return source[0], tuple(modes for modes in (image[1], source[1]) if modes is not None)

    def agree(self, old: int, old_modes: Modes, new: int, new_modes: Modes) -> bool:
        """Whether two views are already known to be one tensor."""
        source, image = self.source[new], self.image[old]
        if image and image[0] == new and through(old_modes, image[1]) == new_modes:
            return True
        if source is None:
            return False
        wanted = through(new_modes, source[1])
        if source[0] == old:
            return wanted == old_modes
        (old, path), (other, other_path) = self.representative(old), self.representative(source[0])
        if old != other or wanted is None:
            return False
        found = through(old_modes, *path)
        return found is not None and found == through(wanted, *other_path)

    def open_region(self, new: int, limit: int) -> tuple[list[int], set[int]] | None:
        """The unrelated new classes under one, in order, and the old ones that they start from."""
        region, frontier, todo = set(), set(), [new]
        while todo:
            found = todo.pop()
            if (source := self.source[found]) is not None:
                frontier.add(source[0])
            elif found not in region and not self.new.literal[found]:
                region.add(found)
                if len(region) > limit:
                    return None
                todo += self.new.definitions[found].classes
        return sorted(region), {found for found in frontier if not self.old.literal[found]}

    def gone_region(self, old: int, limit: int) -> tuple[set[int], set[int]] | None:
        """An old class with the unrelated ones under it, and the related ones they start from."""
        region, frontier, todo = {old}, set(), list(self.old.definitions[old].classes)
        while todo:
            found = todo.pop()
            if self.old.literal[found]:
                continue
            if self.image[found] is not None:
                frontier.add(self.representative(found)[0])
            elif found not in region:
                region.add(found)
                if len(region) > limit:
                    return None
                todo += self.old.definitions[found].classes
        return region, frontier

    @cached_property
    def tainted(self) -> set[int]:
        """The new classes that depend on a rewrite which changed a value."""
        tainted: set[int] = set()
        todo = [new for new, verdict in self.verdicts.items() if verdict is Verdict.DIFFERENT]
        while todo:
            if (found := todo.pop()) not in tainted:
                tainted.add(found)
                todo += self.new.users[found]
        for found, definition in enumerate(self.new.definitions) if tainted else ():
            if not tainted.isdisjoint(definition.classes):  # `users` leaves out the unused
                tainted.add(found)
        return tainted


def through(modes: Modes | None, *maps: Modes | None) -> Modes | None:
    """A view, followed through the maps of some `Ref`s."""
    for step in maps:
        if modes is not None and step is not None:
            modes = compose(modes, step)
    return modes
