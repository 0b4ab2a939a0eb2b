"""Relates two stages: one sweep over the fresh classes, bridging each place where it breaks."""

from covan_jax.engine.check.checker import Checker
from covan_jax.engine.check.regions import DIFFERENT, EQUAL, Outcome
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.classes import Quotient
from covan_jax.engine.graph.nodes import Class, Context, Loop, Node
from covan_jax.engine.graph.tilings import Tiling
from covan_jax.engine.graph.views import View, plain_view, view
from covan_jax.engine.match.definitions import name_of
from covan_jax.engine.match.guesses import guess_the_rest, pair_elided
from covan_jax.engine.match.loops import LoopPairing, Pairs, other_length
from covan_jax.engine.match.packing import read_by
from covan_jax.engine.match.partings import Path, describe_parting, path_to_parting, slices_parting
from covan_jax.engine.match.parts import Parts
from covan_jax.engine.match.proofs import Prover
from covan_jax.engine.match.proposals import NEARBY, Proposal, Proposals, type_of
from covan_jax.engine.match.relation import Relation
from covan_jax.engine.match.signatures import but_for_an_operand, link_padded_exit, old_class
from covan_jax.engine.match.tensors import Tensor, in_step, operands_of, same_action
from covan_jax.modes import Modes

_LOST = 12  # a chain of unrelated classes this long will not be closed by a nearby pair
_SURE = 3  # for how many steps two classes must be used alike to be linked without a check
_CLIMB = 3  # how many users above a parting are tried as the top of its rewrite


def relate(change: Change, quotient: Quotient, checker: Checker, refuted: bool = False) -> Relation:
    relation = Relation(change, refuted)
    _Matcher(relation, quotient, checker).run()
    return relation


class _Matcher:
    def __init__(self, relation: Relation, quotient: Quotient, checker: Checker) -> None:
        self.relation, self.change, self.quotient = relation, relation.change, quotient
        self.anchors = self._anchors()
        self.prover = Prover(relation, quotient.actions, checker)
        anchored = [(old, new) for old, new, _ in self.anchors]
        self.proposals = Proposals(relation, anchored, self.prover.orders.may_be)
        self.parts = Parts(relation, quotient, self.prover.orders.shards)
        self.loop_pairing = LoopPairing(relation, sized=not relation.partitioned)
        self.chain: dict[Class, int] = {}  # the longest path of unrelated classes up to each
        self.carries: dict[Loop, Pairs] = {}  # the hypotheses, by new loop
        # Loops that XLA made, or changed out of recognition. Only their results can be checked.
        self.unpaired: set[Context] = set()
        self.abandoned: set[Class] = set()  # their users gave no hint of what they are
        self.unverified: dict[Class, Outcome] = {}  # in a rewrite that no check confirmed

    def run(self) -> None:
        relation = self.relation
        pair_elided(relation)
        self.parts.take_arguments()
        for new in relation.fresh:
            if not relation.source(new) and not self._look_up(new):
                self._bridge(new)
        self._try_anchors()
        self._close_loops()
        self._close_anchors()
        self._shrink_rewrites()
        self.parts.note_packed()
        guess_the_rest(relation, self.unverified)

    def _anchors(self) -> list[tuple[Node, Node, Node | None]]:
        """The old and the new node in each place that must keep its value, and what reads it."""
        old, new = self.change.old, self.change.new
        anchors: list[tuple[Node, Node, Node | None]] = [*self.change.edges]
        if len(old.outputs) == len(new.outputs):
            anchors += [(a, b, None) for a, b in zip(old.outputs, new.outputs) if a is not b]
        return [
            (a, b, user) for a, b, user in anchors if a.cls is not b.cls or a.view is not b.view
        ]

    def _try_anchors(self) -> None:
        """An old tensor in another's place needs no fresh class, so the sweep does not meet it."""
        links = len(self.relation.images)
        for old, new, _ in self.anchors:
            self.prover.tensors(Tensor.of(old), Tensor.of(new))
        if len(self.relation.images) > links:
            lost = (new for new in self.relation.fresh if not self.relation.source(new))
            self._sweep_again([new for new in lost if new not in self.abandoned and not new.loop])

    def _look_up(self, new: Class) -> bool:
        """Link a class to the old one with its signature, if its operands are related."""
        found = self._with_signature(new)
        places = found and in_step(found[1], new.view)
        if found and places and self.relation.link(found[0], places[0], new, places[1]):
            return True
        return self.parts.settle(new) or link_padded_exit(self.relation, new)

    def _with_signature(self, new: Class) -> tuple[Class, View] | None:
        sources = list(map(self.relation.source, new.operands))
        return old_class(self.quotient, new, new.action, sources)

    def _shrink_rewrites(self) -> None:
        """Links that were found late may leave a part of a checked rewrite as it was."""
        relation = self.relation
        for new in relation.fresh:
            source = relation.source(new)
            if not source:
                self._look_up(new)
            elif relation.outcomes.get(new) is EQUAL and new.operands:
                found = self._with_signature(new)
                if found and found[0] is source[0]:
                    del relation.outcomes[new]
                elif source[0].action.opcode != new.action.opcode:
                    self._find_unchanged(new, source[0])

    def _find_unchanged(self, new: Class, source: Class) -> None:
        """A no-op that the pass left alone is the old no-op, and not what both give back."""
        for old in self.relation.aliases.get(source, ()):
            if same_action(old, new) and all(
                map(self.prover.known, operands_of(old), operands_of(new))
            ):
                del self.relation.sources[new], self.relation.outcomes[new]
                self.prover.assume(Tensor(old, old.view), Tensor(new, new.view))
                return

    def _bridge(self, new: Class) -> None:
        # A literal is settled from above, by the first user that tells where it belongs.
        if new.literal:
            return
        if new.node.context.loop in self.unpaired:
            self.abandoned.add(new)
            if new.action.kind is Kind.CARRY and new.loop:
                self.unpaired.add(new.loop.test)
        elif new.action.kind is Kind.CARRY and new.loop:
            self._pair_loop(new.loop)
            self.chain[new] = _LOST
        elif self.relation.partitioned and self.parts.is_summed(new):  # its total will tell
            self._lengthen_chain(new)
        elif self.relation.partings and self._misreads(new):  # a fault seldom comes alone
            return
        elif not self._try_nearby(new) and self.chain[new] >= _LOST:
            self._anchor_by_users(new, _SURE)

    def _misreads(self, new: Class) -> bool:
        """Link a class to the old one that it is but for one operand."""
        found, now = but_for_an_operand(self.relation, self.quotient, new), Tensor(new, new.view)
        if found is None:
            return False
        outcome = self.prover.in_place(found.old, now, thorough=True)
        path = [(found.old.cls, new), *slices_parting(found.wanted, found.read)]
        if not outcome.equal:
            self._assume(found.old, now, outcome, path)
        return bool(self.relation.source(new))

    def _lengthen_chain(self, new: Class) -> None:
        unrelated = (operand for operand in read_by(new) if not self.relation.source(operand))
        self.chain[new] = 1 + max((self.chain.get(cls, 0) for cls in unrelated), default=0)

    def _try_nearby(self, new: Class) -> bool:
        source = self.relation.source
        self._lengthen_chain(new)
        under = self.relation.region_under(new, 8 * NEARBY) if self.chain[new] < _LOST else None
        return under is not None and any(
            self.prover.classes(old, new)[0].equal and source(new)
            for old in self.proposals.by_inputs(new, under[1])
        )

    def _anchor_by_users(self, top: Class, sure: int) -> None:
        """Under a class that is lost, find the first one whose users say what it is."""
        while not self.relation.source(top):
            region = self._unrelated_under(top, self.abandoned)
            if not self._anchor_one(region, sure):
                self.abandoned.update(region)
                return
            self._sweep_again(region)
            if sure == _SURE and self.chain.get(top, 0) < _LOST:
                return

    def _sweep_again(self, region: list[Class]) -> None:
        self.prover.failed.clear()
        for new in region:
            if self.relation.source(new) or self._look_up(new) or new.literal:
                continue
            if not (self.relation.partings and self._misreads(new)):
                self._try_nearby(new)

    def _unrelated_under(self, top: Class, left_out: set[Class]) -> list[Class]:
        region, pending = set(), [top]
        while pending:
            new = pending.pop()
            if not (new in region or new in left_out or new.literal or self.relation.source(new)):
                region.add(new)
                pending += new.operands[:1] if new.action.kind is Kind.CARRY else new.operands
        return sorted(region, key=self._position)

    def _position(self, new: Class) -> int:
        return self.change.positions[new]

    def _anchor_one(self, region: list[Class], sure: int) -> bool:
        doubtful: list[tuple[Proposal, Modes, Class, Outcome]] = []
        for new in region:
            if self.relation.change.complete and not doubtful and self._is_misread(new):
                return True
            if not (proposal := self._propose(new, sure)):
                continue
            outcome, modes = self.prover.classes(proposal.old, new, thorough=True)
            if outcome.equal and self.relation.source(new):
                return True
            if proposal.steps >= sure and not outcome.equal:
                doubtful.append((proposal, modes, new, outcome))
            if len(doubtful) > 2:
                break
        if not doubtful:
            return False
        proposal, modes, new, outcome = min(doubtful, key=lambda choice: choice[0].mismatch)
        outcome = outcome._replace(presumed=not proposal.rivals)
        return self._assume(*self._flat(proposal.old, modes, new), outcome)

    def _is_misread(self, new: Class) -> bool:
        """Only if its users then fit too, for it may be a step of a larger rewrite."""
        found = but_for_an_operand(self.relation, self.quotient, new)
        users = self.change.old_users[found.old.cls] if found else []
        names = {user.action.name for user in self.change.new_users[new]}
        return bool(users) and names == {u.action.name for u in users} and self._misreads(new)

    def _propose(self, new: Class, sure: int) -> Proposal | None:
        if new.action.kind is Kind.CARRY:
            return None
        proposal = self.proposals.by_users(new, min(sure, 2))
        if proposal and proposal.steps >= sure:
            return proposal
        alike = self.proposals.but_for_constants(new)
        return Proposal(alike, _SURE, 0) if alike else proposal

    def _flat(self, old: Class, modes: Modes, new: Class) -> tuple[Tensor, Tensor]:
        """Two classes as tensors, given a map from the new array into the old."""
        if old.size != new.size:
            return Tensor(old, old.view), Tensor(new, new.view)
        return Tensor(old, view((old.size,), modes)), Tensor(new, plain_view((new.size,)))

    def _assume(self, was: Tensor, now: Tensor, outcome: Outcome, path: Path | None = None) -> bool:
        """Link a pair that no check confirmed, so that what follows it can be related."""
        new, outcome = now.cls, self._located(was.cls, now.cls, outcome, path)
        under = self.relation.region_under(new, len(self.relation.fresh))
        region = [cls for cls in (under[0] if under else ()) if cls not in self.relation.parts]
        self.unverified = dict.fromkeys(region, outcome) | self.unverified
        self.prover.assume(was, now)
        self.relation.outcomes[new] = outcome
        return bool(self.relation.source(new))

    def _located(
        self, old: Class, new: Class, outcome: Outcome, path: Path | None = None
    ) -> Outcome:
        """A difference, with where the two sides part."""
        if not outcome.different:
            return outcome
        at, parting = describe_parting(path or path_to_parting(self.relation, old, new))
        self.relation.partings.setdefault(at, parting)
        return outcome._replace(cause=f"{outcome.cause}, first at {name_of(at)} ({parting})")

    def _pair_loop(self, loop: Loop) -> None:
        """Suppose that carries are equal. `_close_loops` confirms it, by induction."""
        if loop in self.carries:
            return
        paired = self.loop_pairing.pair(loop)
        self.carries[loop] = paired[1] if paired else {}
        if not paired:
            self.unpaired.add(loop.test)
            return
        relation = self.relation
        relation.loops[loop] = paired[0]
        for new, old in paired[1].items():
            if not self.parts.suppose(new, old):
                self.prover.assume(Tensor(old, old.view), Tensor(new, new.view))
        self._link_counted(paired[0], loop)
        # A rewrite of its update may have shown that an old carry never changes.
        for old in self.loop_pairing.old_carries(paired[0]):
            start = old.operands[0]
            if not relation.image(old) and relation.image(start) == (start, None):
                self.prover.tensors(Tensor(old, old.view), Tensor(start, old.views[0]))

    def _link_counted(self, old: Loop, new: Loop) -> None:
        """Conditions on two counters are equal if both hold for just so many iterations."""
        if old.declared or new.declared or old.trip_count != new.trip_count:
            return
        was, now = old.condition, new.condition
        counter = now.cls.operands[0]
        if counter.action.kind is Kind.CARRY and not self.relation.source(counter):
            self.abandoned.update([counter, counter.operands[1]])
            self.relation.link(was.cls, was.view.modes, now.cls, now.view.modes)
            self.relation.outcomes[now.cls] = EQUAL

    def _close_loops(self) -> None:
        """The starts, updates and conditions of paired carries must be equal."""
        for loop, old_loop in self.relation.loops.items():
            condition = self._anchor(Tensor.of(old_loop.condition), Tensor.of(loop.condition))
            if condition.equal and other_length(old_loop, loop):
                condition = DIFFERENT._replace(cause="it runs another number of times")
            for carry in (node.cls for node in loop.cycle() if node.live):
                self._doubt(carry, "condition", condition)
            for new, old in self.carries[loop].items():
                for part, *pair in zip(("start", "update"), operands_of(old), operands_of(new)):
                    self._doubt(new, part, self._carried(old, new, *pair))

    def _carried(self, old: Class, new: Class, was: Tensor, now: Tensor) -> Outcome:
        """What two carries are given must be related as they were supposed to be."""
        if new in self.relation.parts:
            return self.parts.confirm(new, old, was, now)
        tilings = self.prover.orders.tilings(Tensor(old, old.view), Tensor(new, new.view))
        return self._anchor(was, now, tilings[:1])

    def _doubt(self, carry: Class, part: str, outcome: Outcome) -> None:
        if not outcome.equal and not self.relation.outcomes.get(carry, EQUAL).different:
            cause = f"the loop's {part} is not shown equal, as {outcome.cause}"
            self.relation.outcomes[carry] = outcome._replace(cause=cause)

    def _close_anchors(self) -> None:
        for old, new, user in self.anchors:
            if not user and self.parts.is_result(old, new):
                continue
            outcome = self._anchor(Tensor.of(old), Tensor.of(new))
            if user and (old.cls, new.cls) in self.relation.misplaced:
                self.relation.outcomes[user.cls] = outcome
        self.abandoned.clear()
        for node in self.change.new.effects:
            self._anchor_by_users(node.cls, 0)

    def _anchor(self, old: Tensor, new: Tensor, tilings: list[Tiling] | None = None) -> Outcome:
        """Two tensors that are equal unless XLA changed a value."""
        relation = self.relation
        if self.prover.tensors(old, new, tilings=tilings).equal:
            return EQUAL
        self._anchor_by_users(new.cls, _SURE)
        while not relation.source(new.cls) and self._mend_parting(old.cls, new.cls):
            self._sweep_again(self._unrelated_under(new.cls, set()))
        outcome = self.prover.tensors(old, new, thorough=True, tilings=tilings)
        if outcome.equal or not (in_step(old.view, new.view) or relation.partitioned):
            return outcome
        if relation.source(new.cls):
            outcome = relation.misplaced[old.cls, new.cls] = self._located(
                old.cls, new.cls, outcome
            )
            return outcome
        self._assume(old, new, outcome)
        return relation.outcomes[new.cls]

    def _mend_parting(self, old: Class, new: Class) -> bool:
        """Link a pair at or just above where two tensors part, and below their top."""
        below = [
            (a, b)
            for a, b in path_to_parting(self.relation, old, new)[:0:-1]
            if type_of(a) == type_of(b) and not (b.literal or b.loop or self.relation.source(b))
        ]
        failures = []
        for a, b in below[:_CLIMB]:
            outcome, modes = self.prover.classes(a, b, thorough=True)
            if outcome.equal:
                return bool(self.relation.source(b))
            failures.append((*self._flat(a, modes, b), outcome))
        if not failures:
            return False
        outcomes = [outcome for *_, outcome in failures]
        if len(below) < _CLIMB:  # the rewrite may reach up to the top
            outcomes.append(self.prover.classes(old, new, thorough=True)[0])
        if outcomes[-1].equal:
            return False
        # A part may differ where the whole does not, so a difference counts only if it lasts.
        outcome = next((outcome for outcome in outcomes if not outcome.different), outcomes[0])
        return self._assume(*failures[0][:2], outcome)
