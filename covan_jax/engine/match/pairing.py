"""From classes to instructions: which old node each new one carries on.

Equal value is not equal origin, since a recomputation is bisimilar to its forward twin. So nodes
are paired from the outputs down, each by the users that it has.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain

from covan_jax.engine.check.regions import EQUAL, Outcome, unknown
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Node, by_number, is_fill
from covan_jax.engine.match.groups import Edge, Groups
from covan_jax.engine.match.relation import Relation
from covan_jax.engine.match.silent import ShardSteps, Steps
from covan_jax.engine.match.suspects import suspects
from covan_jax.engine.match.twins import mergeable_twins

_UNRELATED = unknown("no old tensor was shown equal to it")


@dataclass
class Rewrite:
    """Old nodes that new ones replace, down to the tensors that both stages have."""

    old: list[Node]  # users first, so the result is the first
    result: Node | None  # the new node that carries it on, if one does
    helpers: list[Node]  # the new nodes on the way to that
    inputs: list[Node]  # old nodes, with the silent steps that lead to them
    outcome: Outcome
    partitioned: bool  # the new nodes only bring a shard to where it is needed


@dataclass
class Delivery:
    """New nodes that only bring a tensor to the devices that need it, or sum its parts."""

    nodes: list[Node]  # operands first
    tensor: Node  # the old one
    reader: Node | None  # the old node that needs it so; none for an output
    outcome: Outcome


@dataclass
class Pairing:
    # By new node: the old ones whose tensor it takes over. Left out are a node that is born with
    # none, and a survivor that carries on itself alone and that nothing else carries on.
    partners: dict[Node, list[Node]] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    # Old nodes that only gave back a tensor under them, or cancelled with one that did.
    no_ops: set[Node] = field(default_factory=set)
    # Those that worked to get it back, like `log(exp(x))`, and the new node that makes it.
    round_trips: dict[Node, Node] = field(default_factory=dict)
    # Old data movement, and the new nodes that now read through it.
    absorbed: dict[Node, list[Node]] = field(default_factory=lambda: defaultdict(list))


def pair_nodes(relation: Relation, skips_passes: bool = False) -> Pairing:
    """Among passes that were not dumped, XLA merged all the twins that it could."""
    return _Pairer(relation, skips_passes).run()


class _Pairer:
    """`pending` has the pairs whose operands are still to be paired, in any order."""

    def __init__(self, relation: Relation, skips_passes: bool) -> None:
        self.relation, self.change = relation, relation.change
        self.twins = mergeable_twins(self.change.died) if skips_passes else {}
        self.groups = Groups(relation)
        self.pairing = Pairing()
        self.partners = self.pairing.partners
        self.pending: list[tuple[Node, Node]] = []
        self.steps = ShardSteps(self.groups) if relation.partitioned else Steps()
        self.reader: Node | None = None  # the old node whose operands are being paired

    def run(self) -> Pairing:
        old, new = self.change.old, self.change.new
        for olds, news in (old.outputs, new.outputs), (old.parameters, new.parameters):
            if len(olds) == len(news):
                for a, b in zip(olds, news):
                    if a is not b:
                        self._edge(a, b, b)
        self.pending += [(node, node) for node in self.change.rewired if node.live]
        self._drain()
        for node in reversed(self.change.born):
            if node not in self.partners and not self.steps.delivered(node):
                self._pair_unasked(node)
        self._pair_leftovers()
        self._settle_survivors()
        self.pairing.rewrites.sort(key=_position, reverse=True)
        return self.pairing

    def _drain(self) -> None:
        old_operands, pending = self.change.old_operands, self.pending
        while pending:
            old, new = pending.pop()
            self.reader = old
            olds, news = old_operands(old), new.operands
            if (
                old.action is new.action
                and old.cls is new.cls
                and new.cls not in self.relation.outcomes
            ):
                for a, b in zip(olds, news):
                    if a.cls is not b.cls:
                        break
                else:  # most nodes are as they were
                    for a, b in zip(olds, news):
                        self._align(a, b, new)
                    continue
            self._pair_operands(old, new)

    def _pair_operands(self, old: Node, new: Node) -> None:
        olds, news, group = self.change.old_operands(old), new.operands, self.groups.of
        if old.action.silent and new.action.silent:
            self._align(olds[0], news[0], new)
        elif old.action.kind is new.action.kind is Kind.CARRY:
            for a, b in zip(olds, news):
                self._edge(a, b, new)
            if outcome := self.relation.outcomes.get(new.cls):
                self.pairing.rewrites.append(
                    Rewrite([old], new, [], [], outcome, self.relation.partitioned)
                )
        elif self._changed(old, new):
            self._replace(old, new, list(news), self._outcome(new))
        elif list(map(group, olds)) == list(map(group, news)):
            for a, b in zip(olds, news):
                self._align(a, b, new)
        elif set(map(group, olds)) == set(map(group, news)):  # they only changed places
            by_group = {group(operand): operand for operand in olds}
            for operand in news:
                self._align(by_group[group(operand)], operand, new)
        else:
            self._replace(old, new, list(news), self._outcome(new))

    def _edge(self, old: Node, new: Node, user: Node) -> None:
        """An output, or what a carry starts from or becomes."""
        misplaced = self.relation.misplaced.get((old.cls, new.cls))
        if self.groups.of(old) is self.groups.of(new):
            self._align(old, new, user)
        elif not self.groups.is_shared(new):
            self._replace(old, None, [new], self.relation.outcomes.get(new.base.cls, _UNRELATED))
        if misplaced:
            blamed = sorted(suspects(self.relation, [old], new), key=by_number)
            self.pairing.rewrites.append(Rewrite([old], None, blamed, [], misplaced, False))

    def _add(self, old: Node, new: Node) -> None:
        partners = self.partners.get(new)
        if partners is None:
            partners = self.partners[new] = []
        elif old in partners:
            return
        for twin in self.twins.get(old, (old,)):
            partners.append(twin)
            if twin is not new:
                self.pending.append((twin, new))

    def _pair_unasked(self, node: Node) -> None:
        """A node whose users are all new carries on the first old one with its tensor."""
        if node.action.silent or node.cls.literal or not self.groups.is_shared(node):
            return
        if old := self.groups.first_old_member(self.groups.of(node)):
            self._add(old, node)
            self._drain()

    def _pair_leftovers(self) -> None:
        """A step that a rewrite left as it was, though nothing that read it is left."""
        news = [node for node in self.change.born if node not in self.partners and node.operands]
        if not news:
            return
        group = self.groups.of

        def outline(node: Node, operands: tuple[Node, ...]) -> Hashable:
            return node.action, group(node), *[(o.action, group(o)) for o in operands]

        taken = set(chain.from_iterable(self.partners.values()))
        left = [old for old in self.change.died[::-1] if old not in taken]
        olds = {outline(old, self.change.old_operands(old)): old for old in left}
        for node in news:
            if node not in self.partners and (old := olds.pop(outline(node, node.operands), None)):
                self._add(old, node)
                self._drain()

    def _settle_survivors(self) -> None:
        """A survivor carries on itself too, if a user that does so still reads it."""
        partners, was_live = self.partners, self.change.was_live
        taken = dict.fromkeys(chain.from_iterable(partners.values()))
        for old in [old for old in taken if old.live]:
            partners.setdefault(old, [] if old.action.silent else [old])
        doubtful = {node for node, olds in partners.items() if node not in olds and was_live(node)}
        roots = set(self.change.old.roots()) & set(self.change.new.roots()) if doubtful else set()

        def is_read(node: Node) -> bool:
            return node in roots or any(
                user not in doubtful and was_live(user) and node in self.change.old_operands(user)
                for user in node.users
            )

        pending = [node for node in doubtful if is_read(node)]
        while pending:
            if (node := pending.pop()) in doubtful:
                doubtful.remove(node)
                partners[node].insert(0, node)
                pending += node.operands

    def _changed(self, old: Node, new: Node) -> bool:
        """Whether more than a signature stands between the two."""
        return new.cls in self.relation.outcomes or old.action.name != new.action.name

    def _outcome(self, new: Node) -> Outcome:
        return self.relation.outcomes.get(new.cls, EQUAL)

    def _align(self, old: Node, new: Node, user: Node) -> None:
        """Two nodes in one place: pair off the silent steps under them, down to the first pair."""
        steps = self.steps
        while True:
            a, b = old.action, new.action
            if delivered := steps.delivered(new):
                return self._deliver(old, new, *delivered)
            if not a.silent:
                collapsed = self.groups.collapsed and self.groups.of(old) in self.groups.collapsed
                if collapsed and (lower := self._given_back(old, new)):
                    old = lower
                    continue
                if not b.silent or (a.kind is Kind.WORK and is_fill(new)):
                    return self._add(old, new)
                old_goes = False
            elif steps.alike(old, new) and steps.alike(old.operands[0], new.operands[0]):
                return self._add(old, new)
            elif steps.lies_under(old, new):  # XLA adds its steps next to the user
                old_goes = False
            elif steps.lies_under(new, old):
                old_goes = True
            elif steps.alike(old, new):
                return self._add(old, new)
            elif not b.silent or steps.comes_later(old, new):
                old_goes = True
            elif steps.comes_later(new, old):
                old_goes = False
            elif _replaces(old, new):
                return self._add(old, new)
            else:
                old_goes = a.kind is not Kind.MOVE
            if old_goes:
                self._vanish(old, user)
                (old,) = old.operands
            else:
                (new,) = new.operands

    def _deliver(self, old: Node, new: Node, helpers: list[Node], edges: list[Edge]) -> None:
        delivery = Delivery([*helpers, new], old, self.reader, self._outcome(new))
        self.pairing.deliveries.append(delivery)
        for operand, user in edges:
            if self.groups.of(operand) is self.groups.of(new):
                self._align(old, operand, user)

    def _vanish(self, old: Node, user: Node) -> None:
        """Drop a silent step, with those under it that it undoes."""
        steps, (lower,) = [old], old.operands
        shown = old.cls, old.view.modes, old.shape.dtype
        while (lower.cls, lower.view.modes, lower.shape.dtype) != shown:
            if not lower.action.silent:
                self.pairing.absorbed[old].append(user)
                return
            steps.append(lower)
            (lower,) = lower.operands
        self.pairing.no_ops.update(steps)

    def _given_back(self, old: Node, new: Node) -> Node | None:
        """The node under a no-op that has its tensor. Those on the way there cancel out."""
        source, operands = self.relation.source(new.base.cls), self.change.old_operands(old)
        if source and source[0] is old.cls:
            return None
        group = self.groups.of(old)
        if old.action.kind in (Kind.CARRY, Kind.EXIT):  # it was shown never to change
            return operands[0] if self.groups.of(operands[0]) is group else None
        between, inputs = self.groups.under(old, {group})
        lower = inputs.get(group)
        if not lower or lower[0].cls.literal:
            return None
        self.pairing.no_ops.update(self._shortest_ways(old, between, lower))
        if lower[0] not in operands and new.base.action.kind is Kind.WORK:
            self.pairing.round_trips[old] = new.base
        return lower[0]

    def _shortest_ways(self, top: Node, between: list[Node], ends: list[Node]) -> list[Node]:
        """In `where(False, tanh(x), x)` the select gives `x` back, and the tanh is just dead."""
        operands, steps = self.change.old_operands, dict.fromkeys(ends, 0)
        for node in [*reversed(between), top]:
            if below := [steps[operand] for operand in operands(node) if operand in steps]:
                steps[node] = min(below) + (not node.action.silent)
        ways, inner = [top], set(between)
        for node in ways:
            least = min((steps[o] for o in operands(node) if o in steps), default=None)
            nearest = {o for o in operands(node) if o in inner and steps.get(o, -1) == least}
            inner -= nearest
            ways += nearest
        return ways + [node for node in between if node.cls.literal and node not in steps]

    def _replace(self, root: Node, result: Node | None, tops: list[Node], outcome: Outcome) -> None:
        """Record a rewrite, and go on pairing from its inputs."""
        groups = self.groups
        helpers, edges = groups.over(tops, result)
        wanted = dict.fromkeys(groups.of(operand) for operand, _ in edges)
        replaced, inputs = groups.under(root, set(wanted))
        if groups.of(root) in wanted:  # the new nodes only give their input back
            inputs[groups.of(root)] = [root]
        for operand, user in edges:
            alike = inputs.get(groups.of(operand), [])
            for old in alike:
                self._align(old, operand, user)
            if not outcome.equal and self.relation.tainted:
                twins = {node.base for node, _ in edges if groups.of(node) is groups.of(operand)}
                # An input that has gained a twin may have been made out of something else.
                helpers |= suspects(
                    self.relation, alike if len(twins) <= len(alike) else (), operand
                )
        used = [old for group in wanted for old in inputs.get(group, ())]
        ordered, partitioned = sorted(helpers, key=by_number), self.relation.partitioned
        self.pairing.rewrites.append(
            Rewrite([root, *replaced], result, ordered, used, outcome, partitioned)
        )


def _position(rewrite: Rewrite) -> int:
    return max((node.number for node in (*rewrite.helpers, rewrite.result) if node), default=0)


def _replaces(old: Node, new: Node) -> bool:
    a, b = old.action, new.action
    if a.kind is not b.kind:
        return old.instruction.opcode == "custom-call" and b.kind is Kind.COPY  # an annotation
    return (a.opcode == "convert") == (b.opcode == "convert")
