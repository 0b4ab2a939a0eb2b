"""Tries to establish that a proposed pair is one tensor, and links it if so."""

from collections.abc import Iterator

from covan_jax.engine.check.checker import Checker
from covan_jax.engine.check.evaluation import viewed
from covan_jax.engine.check.regions import Cut, cut
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.quotient import Definition, Quotient
from covan_jax.engine.graph.views import View
from covan_jax.engine.match.proposals import FAR, NEARBY, kind_of
from covan_jax.engine.match.relation import Relation, Verdict
from covan_jax.modes import Modes, compose, inverse, plain

_MAX_DESCENT = 50
_PATIENCE = 10_000_000  # the cost of failed checks that one step may take: about a second

Attempts = tuple[tuple[int, int], ...]
"""(most terms, steps below the related classes), to be tried in turn."""
_WEARY = ((6, 0),)
_QUICK = ((3 * NEARBY, 0),)
_SYMMETRY = ((NEARBY, 1), (NEARBY, 3))  # two views of one class, as of `x + x.T`
_NO_OP = (*_QUICK, (NEARBY, 1))  # which may rest on a range, as in `abs(exp(x))`
_THOROUGH = ((FAR, 0), (FAR, 1), (FAR, 3), (FAR, 8), (FAR, 40))


class Prover:
    """A thorough attempt is for a pair that must be equal unless XLA changed a value."""

    def __init__(self, relation: Relation, checker: Checker) -> None:
        self.relation, self.checker = relation, checker
        self.failed: set[tuple[int, View, int, View]] = set()
        self._patience = checker.wasted + _PATIENCE

    @property
    def weary(self) -> bool:
        """So much has differed that only small regions are still looked at."""
        return self.checker.wasted > self._patience

    def _cuts(self, old: int, new: int, attempts: Attempts) -> Iterator[Cut]:
        for limit, depth in _WEARY if self.weary else attempts:
            found = cut(self.relation, old, new, limit, depth)
            if found is None or not (attempts is _THOROUGH or _plausible(found)):
                return
            yield found

    def classes(self, old: int, new: int, thorough: bool = False) -> tuple[Verdict, Modes]:
        """Two classes, up to an index map from the new array into the old."""
        relation = self.relation
        before, after = relation.old.definitions[old], relation.new.definitions[new]
        size = relation.new.size(new)
        if self._by_operands(old, new, 0, thorough):
            return Verdict.EQUAL, ()
        if size != relation.old.size(old):
            same_dims = before.view.dims == after.view.dims
            return self.views(
                old, before.view, new, after.view, thorough
            ) if same_dims else Verdict.UNKNOWN, ()
        guesses = self._guesses(old, new)
        result = Verdict.UNKNOWN, guesses[0]
        for found in self._cuts(old, new, _THOROUGH if thorough else _QUICK):
            verdict, modes = self.checker.order(found.region, size, guesses)
            if verdict is Verdict.EQUAL and relation.link(old, modes, new, plain(size)):
                relation.verdicts.setdefault(new, verdict)
                self._find_no_ops(found, old)
                return verdict, modes
            if verdict is not Verdict.DIFFERENT:
                break
            result = verdict, modes
        return result

    def views(
        self,
        old: int,
        old_view: View,
        new: int,
        new_view: View,
        thorough: bool = False,
        descent: int = 0,
    ) -> Verdict:
        """Two tensors, element by element."""
        relation, pair = self.relation, (old, old_view, new, new_view)
        claim = old, old_view.modes, new, new_view.modes
        types = kind_of(relation.old, old)[1], kind_of(relation.new, new)[1]
        if old_view.size != new_view.size or types[0] != types[1]:
            return Verdict.UNKNOWN
        if not old_view.size or relation.agree(*claim):
            return Verdict.EQUAL
        if pair in self.failed and not thorough:
            return Verdict.UNKNOWN
        source, result = relation.source[new], Verdict.UNKNOWN
        unsettled = thorough or source is None or relation.image[old] is None
        if unsettled and self._by_operands(old, new, descent) and relation.agree(*claim):
            return Verdict.EQUAL
        attempts: Attempts = _QUICK
        if source and (source[0] == old or relation.image[old] is None):
            attempts = _SYMMETRY if source[0] == old else _NO_OP
        for found in self._cuts(old, new, _THOROUGH if thorough else attempts):
            region = viewed(found.region, old_view.modes, new_view.modes)
            verdict = self.checker.equal(region, old_view.size)
            if verdict is Verdict.EQUAL:
                if relation.link(*claim) and source is None:
                    relation.verdicts.setdefault(new, verdict)
                self._find_no_ops(found, old)
                return verdict
            if verdict is not Verdict.DIFFERENT:
                break
            result = verdict
        self.failed.add(pair)
        return result

    def _by_operands(self, old: int, new: int, descent: int, thorough: bool = False) -> bool:
        """The same action on operands that are equal. This keeps a rewrite as small as it was."""
        before, after = self.relation.old.definitions[old], self.relation.new.definitions[new]
        if descent > _MAX_DESCENT or not _same_action(before, after):
            return False
        olds = list(zip(before.classes, before.views))
        news = list(zip(after.classes, after.views))
        orders = (
            [news, news[::-1]] if after.action.commutative and after.action.elementwise else [news]
        )
        orders.sort(key=lambda order: -sum(self._known(*a, *b) for a, b in zip(olds, order)))
        if len(orders) == 2 and any(self._known(*a, *b) for a, b in zip(olds, orders[0])):
            orders.pop()
        return any(
            all(
                self.views(*a, *b, thorough, descent + 1) is Verdict.EQUAL
                for a, b in zip(olds, order)
            )
            for order in orders
        ) and self.relation.link(old, before.view.modes, new, after.view.modes)

    def _known(self, old: int, old_view: View, new: int, new_view: View) -> bool:
        return self.relation.agree(old, old_view.modes, new, new_view.modes)

    def _guesses(self, old: int, new: int) -> tuple[Modes, ...]:
        """Index maps under which some instruction of each stage shows the tensor in one order."""
        olds, news = _shown_as(self.relation.old, old), _shown_as(self.relation.new, new)
        pairs = sorted(((a, b) for b in news for a in olds), key=lambda p: p[0].dims != p[1].dims)
        guesses = (compose(inverse(b.modes), a.modes) for a, b in pairs)
        found = dict.fromkeys(modes for modes in guesses if modes is not None)
        return tuple(found)[:3] or (plain(self.relation.new.size(new)),)

    def _find_no_ops(self, found: Cut, root: int) -> None:
        """Inside a rewritten region, the old classes that were only one of its inputs again."""
        relation, stage = self.relation, self.relation.old
        inner = [c for c in found.expanded if c >= 0 and c != root and not stage.literal[c]]
        for old in sorted(inner) if len(inner) <= NEARBY else ():
            for given in sorted(key for key in found.old_inputs if 0 <= key < old):
                image = relation.image[given]
                if relation.image[old] or not image or kind_of(stage, old) != kind_of(stage, given):
                    continue
                part, size = cut(relation, old, image[0], NEARBY), stage.size(old)
                if part and given in part.old_inputs and size == relation.new.size(image[0]):
                    verdict, modes = self.checker.order(
                        part.region, size, self._guesses(old, image[0])
                    )
                    if verdict is Verdict.EQUAL:
                        relation.link(old, modes, image[0], plain(size))


def _plausible(found: Cut) -> bool:
    """A rewrite may drop inputs or add some, but it does not exchange them."""
    return found.old_inputs <= found.new_inputs or found.new_inputs <= found.old_inputs


def _same_action(before: Definition, after: Definition) -> bool:
    a, b = before.action, after.action
    if a.kind in (Kind.CARRY, Kind.ELIDED) or not before.classes:
        return False
    alike = a is b or (a.name == b.name and a.axes == b.axes and a.shape.dims == b.shape.dims)
    return alike and [v.dims for v in before.views] == [v.dims for v in after.views]


def _shown_as(stage: Quotient, found: int) -> list[View]:
    """The views of a class, without repeated elements, that it is made in or used in."""
    views = [stage.definitions[found].view]
    for user in stage.users[found][:4]:
        _, classes, read, *_ = stage.definitions[user]
        views += [view for operand, view in zip(classes, read) if operand == found]
    size = stage.size(found)
    return [view for view in dict.fromkeys(views) if view.size == size] or views[:1]
