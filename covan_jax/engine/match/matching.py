"""Relates two stages: one sweep over the new one, bridging each place where it breaks."""

from collections import defaultdict

from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.loops import Loop
from covan_jax.engine.graph.quotient import Quotient, observe, repeated
from covan_jax.engine.graph.views import View, view
from covan_jax.engine.match import cycles
from covan_jax.engine.match.likeness import find_likenesses, partitions
from covan_jax.engine.match.proofs import Prover
from covan_jax.engine.match.proposals import NEARBY, Proposals
from covan_jax.engine.match.relation import Relation, Verdict
from covan_jax.modes import Modes, compose, plain

_LOST = 12  # a chain of unrelated classes this long will not be closed by a nearby pair
_SURE = 3  # for how many steps two classes must be used alike to be linked without a check


def relate(old: Quotient, new: Quotient, checker: Checker) -> Relation:
    relation = Relation(old, new, partitions(old, new))
    _Matcher(relation, checker).run()
    return relation


class _Matcher:
    def __init__(self, relation: Relation, checker: Checker) -> None:
        self.relation, self.old, self.new = relation, relation.old, relation.new
        self.prover, self.proposals = Prover(relation, checker), Proposals(relation)
        self.chain: dict[int, int] = {}  # the longest path of unrelated classes up to each
        self.loops: dict[Loop, Loop | None] = {}
        self.carries: dict[int, int] = {}
        self.abandoned: set[int] = set()
        self.unverified: set[int] = set()

    def run(self) -> None:
        self._pair_elided()
        source, image, find = self.relation.source, self.relation.image, self.old.sweep.find
        same = [-1] * len(self.new)  # the old class with the same array, element for element
        for new, signature in enumerate(self.new.sweep.signatures):
            # Most signatures are an old one with the classes renamed, and most have two operands.
            if (label := signature[0]) < 0 or source[new] is not None:
                old = None
            elif len(signature) == 3:
                old = find((label, same[signature[1]], same[signature[2]]))
            else:
                old = find((label, *map(same.__getitem__, signature[1:])))
            if old is not None:
                same[new], source[new] = old, (old, None)
                image[old] = image[old] or (new, None)
                continue
            if source[new] is None and not self._look_up(new) and self.new.live[new]:
                self._bridge(new)
            if (found := source[new]) and found[1] is None:
                same[new] = found[0]
        if self.relation.partitioned:
            self.unverified = {new for new, found in enumerate(source) if found is None}
        else:
            self._close_anchors()
        find_likenesses(self.relation, self.unverified)

    def _look_up(self, new: int) -> bool:
        """Link a class to the old one with its signature, if its operands are related."""
        action, classes, views, shown, _ = self.new.definitions[new]
        source, label = self.relation.source, self.new.sweep.signatures[new][0]
        if label < 0:
            return False
        mapped = []
        for k, operand in enumerate(classes):
            found = source[operand]
            if found is None:
                return False
            mapped.append(found[0])
            if found[1] is not None:
                if (modes := compose(views[k].modes, found[1])) is None:
                    return False
                views = (*views[:k], view(views[k].dims, modes), *views[k + 1 :])
        observed = observe(self.new.actions, action, tuple(mapped), views)
        if observed is None:
            return False
        repeat = self.new.repeats.get(new, 0)
        old = self.old.sweep.find(repeated(self.new.actions, observed[0], repeat))
        return old is not None and self.relation.link(old, observed[1].modes, new, shown.modes)

    def _bridge(self, new: int) -> None:
        # A literal is settled from above, by the first user that tells where it belongs.
        if self.relation.partitioned or self.new.literal[new]:
            return
        if self.new.definitions[new].action.kind is Kind.CARRY:
            self._pair_loop(self.new.loop_of[new])
            self.chain[new] = _LOST
        elif not self._try_nearby(new) and self.chain[new] >= _LOST:
            self._re_anchor(new, _SURE)

    def _try_nearby(self, new: int) -> bool:
        source = self.relation.source
        below = (self.chain.get(c, 0) for c in self.new.definitions[new].classes if not source[c])
        self.chain[new] = 1 + max(below, default=0)
        opened = self.relation.open_region(new, 8 * NEARBY) if self.chain[new] < _LOST else None
        return opened is not None and any(
            self.prover.classes(old, new)[0] is Verdict.EQUAL and source[new] is not None
            for old in self.proposals.by_inputs(new, opened[1])
        )

    def _re_anchor(self, top: int, sure: int) -> None:
        """Under a class that is lost, find the first one whose users say what it is."""
        while self.relation.source[top] is None:
            region = self._not_abandoned(top)
            if not self._anchor_one(region, sure):
                self.abandoned.update(region)
                return
            self.prover.failed.clear()
            for new in region:
                if self.relation.source[new] is None and not self._look_up(new):
                    self._try_nearby(new)
            if sure == _SURE and self.chain[top] < _LOST:
                return

    def _not_abandoned(self, top: int) -> list[int]:
        region, todo = set(), [top]
        while todo:
            new = todo.pop()
            if (
                new in region
                or new in self.abandoned
                or self.relation.source[new]
                or self.new.literal[new]
            ):
                continue
            region.add(new)
            todo += [operand for operand in self.new.definitions[new].classes if operand < new]
        return sorted(region)

    def _anchor_one(self, region: list[int], sure: int) -> bool:
        doubtful = []
        for new in region:
            if self.new.definitions[new].action.kind is Kind.CARRY:
                continue
            if proposal := self.proposals.by_future(new, min(sure, 2)):
                old, steps = proposal
                verdict, modes = self.prover.classes(old, new, thorough=True)
                if verdict is Verdict.EQUAL and self.relation.source[new] is not None:
                    return True
                if steps >= sure and verdict is not Verdict.EQUAL:
                    doubtful.append((old, modes, new, verdict))
                if len(doubtful) > 2:
                    break
        for old, modes, new, verdict in doubtful[:1]:
            self._assume(old, modes, new, plain(self.new.size(new)), verdict)
            return self.relation.source[new] is not None
        return False

    def _assume(
        self, old: int, old_modes: Modes, new: int, new_modes: Modes, verdict: Verdict
    ) -> None:
        """Link a pair that no check confirmed, so that what follows it can be related."""
        opened = self.relation.open_region(new, len(self.new))
        self.unverified.update(opened[0] if opened else ())
        self.relation.link(old, old_modes, new, new_modes)
        # What is no longer looked at has no claim to the benefit of the doubt.
        self.relation.verdicts[new] = Verdict.DIFFERENT if self.prover.weary else verdict

    def _pair_loop(self, loop: Loop) -> None:
        """Suppose that carries are equal. `_close_anchors` confirms it, by induction."""
        if loop in self.loops:
            return
        taken = {other for other in self.loops.values() if other}
        other = self.loops[loop] = cycles.find_loop(self.relation, loop, taken)
        for new, old in cycles.pair_carries(self.relation, other, loop).items() if other else ():
            if self.relation.source[new]:
                continue
            identity = plain(self.new.size(new))
            self.relation.link(old, identity, new, identity)
            self.carries[new] = old

    def _pair_elided(self) -> None:
        """Constants that the dump leaves out can only be paired by their type, name and order."""
        unpaired, elided = defaultdict(list), Kind.ELIDED
        for old, it in enumerate(self.old.definitions):
            if it.action.kind is elided:
                unpaired[it.action].append((self.old.graph.instructions[it.node].name, old))
        for new, (action, _, _, shown, node) in enumerate(self.new.definitions) if unpaired else ():
            if alike := unpaired.get(action):
                named = [
                    pair for pair in alike if pair[0] == self.new.graph.instructions[node].name
                ]
                alike.remove(pair := (named or alike)[0])
                self.relation.link(pair[1], shown.modes, new, shown.modes)
                self.relation.verdicts[new] = Verdict.UNKNOWN

    def _close_anchors(self) -> None:
        """Outputs must be equal, and so must the start, update and condition of paired carries."""
        old, new, verdicts = self.old, self.new, self.relation.verdicts
        for carry, other in self.carries.items():
            before, after = old.definitions[other], new.definitions[carry]
            for pair in zip(before.classes, before.views, after.classes, after.views):
                verdict = self._anchor(*pair)
                if verdict is not Verdict.EQUAL and verdicts.get(carry) is not Verdict.DIFFERENT:
                    verdicts[carry] = verdict
        if len(old.graph.outputs) == len(new.graph.outputs):
            for a, b in zip(old.graph.outputs, new.graph.outputs):
                self._anchor(old.classes[a], old.views[a], new.classes[b], new.views[b])
        self.abandoned.clear()
        for node in new.graph.effects:
            self._re_anchor(new.classes[node], 0)

    def _anchor(self, old: int, old_view: View, new: int, new_view: View) -> Verdict:
        pair = old, old_view, new, new_view
        if self.prover.views(*pair) is Verdict.EQUAL:
            return Verdict.EQUAL
        self._re_anchor(new, _SURE)
        verdict = self.prover.views(*pair, thorough=True)
        if verdict is not Verdict.EQUAL and old_view.size == new_view.size:
            if self.relation.source[new] is None:
                self._assume(old, old_view.modes, new, new_view.modes, verdict)
            else:
                self.relation.misplaced.append((old, new))
        return verdict
