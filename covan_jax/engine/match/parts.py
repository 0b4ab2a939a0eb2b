"""Partial sums: a new tensor whose total over some devices is an old one.

A product or a reduction that is split along a summed axis starts one. Linear operations keep it
one, and an all-reduce or a reduce-scatter ends it. All this is read off labels, with no numbers.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import product

from covan_jax.engine.check.regions import EQUAL, Outcome, Verdict
from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.axes import SUMMED
from covan_jax.engine.graph.changes import Outline
from covan_jax.engine.graph.classes import Quotient
from covan_jax.engine.graph.devices import Mask, common, complement, either, mask_of, runs
from covan_jax.engine.graph.lifting import kept_by_each
from covan_jax.engine.graph.nodes import Class, Node
from covan_jax.engine.graph.tilings import tile
from covan_jax.engine.graph.views import View, on_devices
from covan_jax.engine.match.packing import packed
from covan_jax.engine.match.relation import Part, Ref, Relation, through
from covan_jax.engine.match.shards import Shards
from covan_jax.engine.match.signatures import old_class
from covan_jax.engine.match.tensors import Tensor
from covan_jax.modes import compose, extent, inverse, joined, plain, split
from hlo import opcodes, semantics

# The operands in which an operation is linear together; None for all.
_LINEAR: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(["add", "arrange", "concatenate", "exit", "negate", "pad", "reverse"]),
    **dict.fromkeys(["slice", "subtract"]),
    **dict.fromkeys(["divide", "dynamic-slice", "gather"], (0,)),
    "dynamic-update-slice": (0, 1),
    "reduce": (0, 1),
    "select": (1, 2),
}
_BILINEAR = opcodes.CONTRACTIONS | {"multiply"}
_NO_PART = Outcome(
    Verdict.UNKNOWN, "it was not seen to be a partial sum of the old one", presumed=False
)
_START = {"reduce": 1, "scatter": 0}  # the operand that every device counts
_IDEMPOTENT = "and", "maximum", "minimum", "or"


class Parts:
    def __init__(self, relation: Relation, quotient: Quotient, shards: Shards) -> None:
        self.relation, self.quotient, self.shards = relation, quotient, shards
        self.devices = quotient.actions.placement.devices

    def settle(self, new: Class) -> bool:
        """Whether the class is a part of an old one, or completes one and is now linked to it."""
        if new in self.relation.parts:
            return True
        if new.action.exchange:
            summing = new.action.opcode in opcodes.SUMMING_COLLECTIVES
            return summing and self._complete(new, new.action, new.operands[0], new.views[0])
        if found := packed(new):
            action = self.quotient.actions.all_reduce(new.action.shape, found.summed)
            return self._complete(new, action, found.summand, found.view)
        return bool(new.view.spread) and not new.literal and self._find(new)

    def is_summed(self, new: Class) -> bool:
        """Whether all that reads it are summing collectives which the partitioner added."""
        change = self.relation.change
        users = {user.action for user in change.new_users[new]}
        summing = all(action.opcode in opcodes.SUMMING_COLLECTIVES for action in users)
        return bool(users) and summing and not self._sums_by_hand

    @cached_property
    def _sums_by_hand(self) -> bool:
        return any(cls.action.opcode in opcodes.SUMMING_COLLECTIVES for cls in self.relation.gone)

    def of(self, cls: Class, shown: View) -> Part | None:
        """A tensor that the old stage has too is a part of whatever summed it there.

        Either way the devices must hold the same blocks of it as they did in that sum.
        """
        source = self.relation.source(cls)
        if source is None:
            return self.relation.parts.get(cls) if shown.spread == cls.view.spread else None
        old, into_old = source[0], source[1] or plain(cls.size)
        for user in self.relation.change.old_users[old] if shown.spread else ():
            exchange, combiner = user.action.exchange, user.action.combiner
            if user.action.opcode != "all-reduce" or not (
                exchange and exchange.uniform and combiner
            ):
                continue
            read = user.views[0]
            modes = through(into_old, inverse(read.modes), user.view.over(self.devices))
            alike = compose(shown.spread, into_old) == read.spread
            if user in self.relation.gone and alike and modes is not None:
                return Part(user, modes, exchange.involved, combiner)
        return None

    def note(self, new: Class, old: Class, total: View, summed: Mask, combiner: str) -> bool:
        """`total` is the view of the old class that the new one's own view sums to."""
        return self._note(new, new.view, old, total, summed, combiner)

    def _note(
        self, new: Class, shown: View, old: Class, total: View, summed: Mask, combiner: str
    ) -> bool:
        in_new, in_old = shown.over(self.devices), total.over(self.devices)
        modes = compose(inverse(in_new), in_old)
        if modes is None or through(in_new, modes) != in_old:
            return False
        self.relation.parts[new] = Part(old, modes, summed, combiner)
        return True

    def total(self, part: Part, shown: View) -> View | None:
        """The view of the old class that a view of its part sums to."""
        modes = compose(shown.modes, part.modes)
        return None if modes is None else on_devices(shown.dims, modes, shown.devices)

    def suppose(self, new: Class, old: Class) -> bool:
        """A carry that starts at zero and is summed after its loop is taken for a part."""
        users = self.relation.change.new_users
        after = [cls for user in users[new] if user.action.kind is Kind.EXIT for cls in users[user]]
        sums = [cls.action for cls in after if cls.action.opcode in opcodes.SUMMING_COLLECTIVES]
        if not sums or not sums[0].exchange or not is_zero(new.operands[0]):
            return False
        total, digits = old.view, sums[0].exchange.involved
        if self.relation.partitioned:
            tiled = (
                tile(total, tiling) for tiling in self.shards.tilings(old, total, new, new.view)
            )
            total = next((shown for shown in tiled if shown and self._alike(shown, digits)), total)
        fits = total.dims == new.view.dims and self._alike(total, digits)
        return fits and self.note(new, old, total, digits, "add")

    def take_arguments(self) -> None:
        """The caller of a program gives each device a summand of an unreduced argument."""
        change, placement = self.relation.change, self.quotient.actions.placement
        pairs = zip(change.old.parameters, change.new.parameters) if change.partitions else ()
        for old, new in pairs:
            if new.cls is old.cls:
                continue
            leaf = _leaf(new, change.new)
            tiling = placement.declared(new.instruction, leaf, new.view.dims)
            summed = placement.unreduced(new.instruction, leaf)
            if summed and tiling and (total := tile(old.view, tiling)):
                self.note(new.cls, old.cls, total, summed, "add")

    def is_result(self, old: Node, new: Node) -> bool:
        """Whether an output is to be left unreduced, and the new one is such a part of the old."""
        part, placement = self.relation.parts.get(new.cls), self.quotient.actions.placement
        if not part or part.summed != placement.unreduced(old.instruction, 0):
            return False
        tilings = self.shards.tilings(old.cls, old.view, new.cls, new.view)
        totals = [tile(old.view, tiling) for tiling in tilings]
        return part.old is old.cls and self.total(part, new.view) in totals

    def confirm(self, new: Class, old: Class, was: Tensor, now: Tensor) -> Outcome:
        """Whether the start or the update of such a carry is a part of the old one's."""
        if is_zero(was.cls) and is_zero(now.cls):
            return EQUAL
        supposed, part = self.relation.parts[new], self.of(*now)
        if not part or part[2:] != supposed[2:]:
            return _NO_PART
        places = through(new.view.modes, supposed.modes, inverse(old.view.modes), was.view.modes)
        same = part.old is was.cls and through(now.view.over(self.devices), part.modes) == places
        return EQUAL if same and old.view.devices == was.view.devices else _NO_PART

    def note_packed(self) -> None:
        """What a checked slice of a joint all-reduce has summed is a part of that slice."""
        relation = self.relation
        for new, (old, modes) in relation.sources.items():
            if found := packed(new):
                relation.outcomes.setdefault(new, EQUAL)
                in_old = through(new.view.modes, modes)
                if not relation.source(found.summand) and in_old is not None:
                    total = on_devices(new.view.dims, in_old, new.view.devices)
                    self._note(found.summand, found.view, old, total, found.summed, "add")

    def _complete(self, new: Class, action: Action, summand: Class, shown: View) -> bool:
        assert action.exchange is not None
        digits, part, devices = action.exchange.involved, self.of(summand, shown), self.devices
        if not action.exchange.uniform or not part or part.combiner != action.combiner:
            return False
        total = self.total(part, shown)
        kept = total and kept_by_each(action, total)
        if not kept or common(digits, part.summed, devices) != digits:
            return False
        rest = common(part.summed, complement(digits), devices)
        if extent(rest) > 1:
            return self.note(new, part.old, kept, rest, part.combiner)
        return self.relation.link(part.old, kept.over(devices), new, new.view.over(devices))

    def _find(self, new: Class) -> bool:
        sources = list(map(self._source, new.operands))
        if all(sources) and self._try(new, sources, None):
            return True
        parts = list(map(self.of, new.operands, new.views))
        for chosen in _linear_operands(new):
            first = next((part for k in chosen if (part := parts[k])), None)
            refs = first and self._as_parts(new, chosen, parts, first)
            if first and refs and self._try(new, refs, first.summed):
                return True
        return False

    def _source(self, cls: Class) -> Ref | None:
        fill = _chosen(cls)
        source = self.relation.source(fill)
        return source if fill is cls or not source else (source[0], joined([(cls.size, 0)]))

    def _as_parts(
        self, new: Class, chosen: tuple[int, ...], parts: list[Part | None], first: Part
    ) -> list[Ref | None] | None:
        """The chosen operands must be parts over the same devices, and the rest alike on them."""
        refs: list[Ref | None] = []
        for k, (operand, part) in enumerate(zip(new.operands, parts)):
            if k in chosen and part and part[2:] == (first.summed, "add"):
                refs.append((part.old, part.modes))
            elif is_zero(operand) if k in chosen else self._alike(new.views[k], first.summed):
                refs.append(self.relation.source(operand))
            else:
                return None
        return refs

    def _alike(self, shown: View, digits: Mask) -> bool:
        return extent(common(mask_of(shown.spread), digits, self.devices)) == 1

    def _try(self, new: Class, refs: list[Ref | None], summed: Mask | None) -> bool:
        """`summed` is that of the operands which are parts, if any is."""
        if summed and (found := old_class(self.quotient, new, new.action, refs)):
            return self.note(new, *found, summed, "add")
        combiner = new.action.combiner or "add"
        for digits in self._split_sums(new) if not summed or combiner == "add" else ():
            action = self.quotient.actions.summed(new.action, digits)
            if found := old_class(self.quotient, new, action, refs):
                both = either((digits, summed or ()), self.devices)
                return self.note(new, *found, both, combiner)
        return False

    def _split_sums(self, new: Class) -> Iterator[Mask]:
        """The sets of digits along which it may have shared out one of its sums."""
        action = new.action
        if not any(axis.role == SUMMED for axis in action.axes or ()):
            return
        if action.opcode in _START:
            start = _chosen(new.operands[_START[action.opcode]])
            repeatable = action.combiner in _IDEMPOTENT and start.action.fill
            if not (repeatable or (action.combiner == "add" and is_zero(start))):
                return
        spreads = [new.view.spread, *(shown.spread for shown in new.views)]
        sizes = runs([*spreads, *self.quotient.actions.placement.meshes], self.devices)
        digits = split(new.view.spread, sizes) or []
        for chosen in product(*[(0, 1) if extent(digit) > 1 else (0,) for digit in digits]):
            if any(chosen):
                yield mask_of(zip(sizes, chosen))


def _chosen(cls: Class) -> Class:
    """One device alone counts a scatter's start, and the others zero. Often it is zero too."""
    same = cls.action.opcode == "select" and cls.operands[1] is cls.operands[2]
    return cls.operands[1] if same and cls.operands[1].action.fill else cls


def _leaf(parameter: Node, outline: Outline) -> int:
    return [n for n in outline.parameters if n.instruction is parameter.instruction].index(
        parameter
    )


def _linear_operands(new: Class) -> list[tuple[int, ...]]:
    action = new.action
    if action.opcode in _BILINEAR:
        return [(0,), (1,)]
    if action.opcode not in _LINEAR or action.combiner not in (None, "add"):
        return []
    if action.opcode == "reduce" and action.combiner is None:
        return []
    if action.opcode == "divide" and action.shape.dtype[0] in "su":
        return []
    return [_LINEAR[action.opcode] or tuple(range(len(new.operands)))]


def is_zero(cls: Class) -> bool:
    action = cls.action
    if action.kind is not Kind.CONSTANT or not action.fill or not action.bound:
        return False
    return not semantics.constant(action.bound.instruction.operation).any()
