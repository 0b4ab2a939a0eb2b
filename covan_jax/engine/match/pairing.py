"""From classes to instructions: which old node each new one carries on.

Equal value is not equal origin, since a recomputation is bisimilar to its forward twin. So nodes
are paired from the outputs down, each by the users that it has.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.loops import Loop
from covan_jax.engine.match.groups import Groups
from covan_jax.engine.match.relation import Relation, Verdict
from covan_jax.engine.match.suspects import suspects
from covan_jax.engine.match.twins import mergeable_twins


@dataclass
class Rewrite:
    """Old nodes that new ones replace, down to the tensors that both stages have."""

    old: list[int]  # the result first
    result: int | None  # the new node that carries it on, if one does
    helpers: list[int]  # the new nodes on the way to that
    inputs: list[int]  # old nodes, with the silent steps that lead to them
    verdict: Verdict
    partitioned: bool  # the new nodes only bring a shard to where it is needed


@dataclass
class Pairing:
    # By new node: the old ones whose tensor it takes over. None if nothing uses it.
    partners: list[list[int] | None]
    rewrites: list[Rewrite] = field(default_factory=list)
    # Old nodes that only gave back a tensor under them, or cancelled with one that did.
    no_ops: set[int] = field(default_factory=set)
    # Those that worked to get it back, like `log(exp(x))`, and the new node that makes it.
    round_trips: dict[int, int] = field(default_factory=dict)
    # Old data movement, and the new nodes that now read through it.
    absorbed: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))


def pair_nodes(relation: Relation, leap: bool = False) -> Pairing:
    """A `leap` spans many passes, among which XLA merged all the twins that it could."""
    return _Pairer(relation, leap).run()


class _Pairer:
    def __init__(self, relation: Relation, leap: bool) -> None:
        self.twins = mergeable_twins(relation.old) if leap else {}
        self.relation, self.old, self.new = relation, relation.old, relation.new
        self.before, self.after = self.old.graph, self.new.graph
        self.pairing = Pairing([None] * len(self.after))
        self.partners = self.pairing.partners
        self.groups = Groups(relation)

    def run(self) -> Pairing:
        self._pair_roots()
        partners, old_groups, new_groups = self.partners, self.groups.old, self.groups.new
        old_actions, old_operands = self.before.actions, self.before.operands
        actions, operands_of = self.after.actions, self.after.operands
        bodies = defaultdict(list)  # by their last nodes
        for loop in self.after.loops:
            if loop.exits:
                bodies[loop.exits[0] - 1].append(loop)
        careful = self._careful_groups()
        for node in range(len(actions) - 1, -1, -1):
            if node in bodies:
                for loop in bodies[node]:
                    self._pair_loop(loop)
            found = partners[node]
            if found is None:
                continue
            # Most nodes are as they were, and so are their operands.
            if (
                len(found) == 1
                and old_actions[found[0]] is actions[node]
                and new_groups[node] not in careful
            ):
                for old, new in zip(old_operands[found[0]], operands_of[node]):
                    group = new_groups[new]
                    if (
                        old_actions[old] is not actions[new]
                        or old_groups[old] != group
                        or group in careful
                    ):
                        break
                    if (known := partners[new]) is None:
                        partners[new] = [old]
                    elif old not in known:
                        known.append(old)
                else:
                    continue
            if actions[node].kind is not Kind.CARRY:
                self._pair_operands(node)
        return self.pairing

    def _careful_groups(self) -> set[int]:
        """Those of which more is to be said than that they are as they were."""
        classes = [*self.relation.verdicts, *self.relation.likeness, *self.new.loop_of]
        groups = {self.groups.new[self.new.definitions[found].node] for found in classes}
        return groups | self.groups.crowded | {self.groups.old[node] for node in self.twins}

    def _pair_operands(self, node: int) -> None:
        before, after, operands = self.before, self.after, self.after.operands[node]
        groups = [self.groups.new[operand] for operand in operands]
        for old in self.partners[node] or self._unasked(node):
            olds = before.operands[old]
            if after.actions[node].moves is not None and before.actions[old].moves is not None:
                self._align(olds[0], operands[0], node)
            elif [self.groups.old[it] for it in olds] == groups and not self._changed(old, node):
                for pair in zip(olds, operands):
                    self._align(*pair, node)
            else:
                self._rewritten(old, node)
        for operand in operands:
            self.partners[operand] = self.partners[operand] or []

    def _pair_roots(self) -> None:
        before, after = self.before, self.after
        for olds, news in (before.outputs, after.outputs), (before.parameters, after.parameters):
            for old, new in zip(olds, news) if len(olds) == len(news) else ():
                self._edge(old, new, new)
        for node in after.roots():
            self.partners[node] = self.partners[node] or []

    def _pair_loop(self, loop: Loop) -> None:
        """A carry looks ahead, so it is paired as soon as the loop's exits are."""
        before, after, partners = self.before, self.after, self.partners
        carries = [
            node
            for node in loop.carries
            if after.actions[node].kind is Kind.CARRY and self.new.live[self.new.classes[node]]
        ]
        known = {old for node in carries for old in partners[node] or ()}
        loops = [other for other in before.loops if not known.isdisjoint(other.carries)]
        for group in dict.fromkeys(self.groups.new[node] for node in carries):
            news = [node for node in carries if self.groups.new[node] == group]
            members = self.groups.members.get(group, [])
            olds = [old for old in members if any(old in it.carries for it in loops)] or members[:1]
            for number, node in enumerate(news):
                for old in () if partners[node] else olds[number :: len(news)] or olds[:1]:
                    self._add(old, node)
                for old in list(partners[node] or ()):
                    for pair in zip(before.operands[old], after.operands[node]):
                        self._edge(*pair, node)
                for reached in (node, *after.operands[node]):
                    partners[reached] = partners[reached] or []

    def _edge(self, old: int, new: int, user: int) -> None:
        """An output, or what a carry starts from or becomes."""
        if self.groups.old[old] == self.groups.new[new]:
            self._align(old, new, user)
        elif self.groups.new[new] < 0:
            self._replace(old, None, [new], Verdict.UNKNOWN)
        if (self.old.classes[old], self.new.classes[new]) in self.relation.misplaced:
            blamed = sorted(suspects(self.relation, [old], new))
            self.pairing.rewrites.append(Rewrite([old], None, blamed, [], Verdict.DIFFERENT, False))

    def _add(self, old: int, new: int) -> None:
        found = self.partners[new]
        if not found:
            self.partners[new] = list(self.twins.get(old, (old,)))
        elif old not in found:
            found += self.twins.get(old, (old,))

    def _unasked(self, node: int) -> list[int]:
        """A node whose users are all new carries on the first old one with its tensor."""
        silent = self.after.actions[node].moves is not None
        if (
            not silent
            and self.groups.new[node] >= 0
            and not self.new.literal[self.new.classes[node]]
        ):
            for old in self.groups.members.get(self.groups.new[node], ())[:1]:
                self._add(old, node)
        return self.partners[node] or []

    def _changed(self, old: int, new: int) -> bool:
        """Whether more than a signature stands between the two."""
        found = self.new.classes[new]
        if found in self.relation.verdicts or found in self.relation.likeness:
            return True
        return self.before.actions[old].name != self.after.actions[new].name

    def _align(self, old: int, new: int, user: int) -> None:
        """Two nodes in one place: pair off the silent steps under them, down to the first pair."""
        before, after = self.before, self.after
        while True:
            a, b = before.actions[old], after.actions[new]
            if a.moves is None:
                lower = (
                    self._given_back(old, new)
                    if self.groups.old[old] in self.groups.crowded
                    else None
                )
                if lower is not None:
                    old = lower
                    continue
                if b.moves is None or (a.kind is Kind.WORK and self.new.is_fill(new)):
                    return self._add(old, new)
                old_goes = False
            elif a is b:
                return self._add(old, new)
            elif b.moves is None or self._comes_later(self.before, old, b):
                old_goes = True
            elif self._comes_later(self.after, new, a):
                old_goes = False
            elif self._replaces(old, new):
                return self._add(old, new)
            else:
                old_goes = a.kind is not Kind.MOVE
            if old_goes:
                old = self._vanish(old, user)
            else:
                self.partners[new] = self.partners[new] or []
                new = after.operands[new][0]

    @staticmethod
    def _comes_later(graph: Graph, node: int, action: Action) -> bool:
        while graph.actions[node].moves is not None:
            node = graph.operands[node][0]
            if graph.actions[node] is action:
                return True
        return False

    def _replaces(self, old: int, new: int) -> bool:
        a, b = self.before.actions[old], self.after.actions[new]
        annotation = self.before.instructions[old].opcode == "custom-call"
        if a.kind is not b.kind:
            return annotation and b.kind is Kind.COPY
        return (a.opcode == "convert") == (b.opcode == "convert")

    def _vanish(self, old: int, user: int) -> int:
        """Drop a silent step, with those under it that it undoes. Gives the next one down."""
        before, views = self.before, self.old.views
        steps, lower = [old], before.operands[old][0]
        shown = self.old.classes[old], views[old].modes, before.shapes[old].dtype
        while (self.old.classes[lower], views[lower].modes, before.shapes[lower].dtype) != shown:
            if before.actions[lower].moves is None:
                self.pairing.absorbed[old].append(user)
                return before.operands[old][0]
            steps.append(lower)
            lower = before.operands[lower][0]
        self.pairing.no_ops.update(steps)
        return before.operands[old][0]

    def _given_back(self, old: int, new: int) -> int | None:
        """The node under a no-op that has its tensor. Those on the way there cancel out."""
        base = self.new.bases[new]
        source = self.relation.source[self.new.classes[base]]
        survives = source is not None and source[0] == self.old.classes[old]
        if survives or self.before.actions[old].kind is Kind.CARRY:
            return None
        gone, inputs = self.groups.under([old], {self.groups.old[old]})
        lower = inputs.get(self.groups.old[old])
        if not lower or self.old.literal[self.old.classes[lower[0]]]:
            return None
        self.pairing.no_ops.update(self._shortest_ways(old, gone, lower))
        worked = lower[0] not in self.before.operands[old]
        if worked and self.after.actions[base].kind is Kind.WORK:
            self.pairing.round_trips[old] = base
        return lower[0]

    def _shortest_ways(self, top: int, gone: list[int], ends: list[int]) -> list[int]:
        """In `where(False, tanh(x), x)` the select gives `x` back, and the tanh is just dead."""
        operands, silent = self.before.operands, self.old.bases
        steps = dict.fromkeys(ends, 0)
        for node in sorted([top, *gone]):
            below = [steps[operand] for operand in operands[node] if operand in steps]
            if below:
                steps[node] = min(below) + (silent[node] == node)
        ways, todo = [], [top]
        while todo:
            ways.append(node := todo.pop())
            least = min((steps[it] for it in operands[node] if it in steps), default=None)
            todo += {
                it
                for it in operands[node]
                if it in gone and it not in ways and steps.get(it, -1) == least
            }
        return ways + [
            node for node in gone if self.old.literal[self.old.classes[node]] and node not in steps
        ]

    def _rewritten(self, old: int, new: int) -> None:
        found = self.new.classes[new]
        verdict = self.relation.verdicts.get(found)
        if verdict is None:
            verdict = Verdict.UNKNOWN if found in self.relation.likeness else Verdict.EQUAL
        operands = self.after.operands[new]
        olds = {self.groups.old[o]: o for o in self.before.operands[old]}
        if olds.keys() == {self.groups.new[o] for o in operands} and not self._changed(old, new):
            for operand in operands:  # they only changed places
                self._align(olds[self.groups.new[operand]], operand, new)
        else:
            self._replace(old, new, list(operands), verdict)

    def _replace(self, root: int, result: int | None, todo: list[int], verdict: Verdict) -> None:
        """Record a rewrite, and go on pairing from its inputs."""
        after, seen = self.after, set()
        edges = [(o, result) for o in todo if self.groups.new[o] >= 0 and result is not None]
        while todo:
            node = todo.pop()
            if node not in seen and self.groups.new[node] < 0:
                seen.add(node)
                self.partners[node] = self.partners[node] or []
                todo += after.operands[node]
                edges += [(o, node) for o in after.operands[node] if self.groups.new[o] >= 0]
        wanted = {self.groups.new[operand] for operand, _ in edges}
        gone, inputs = self.groups.under([root], wanted)
        if self.groups.old[root] in wanted:  # the new nodes only give their input back
            inputs[self.groups.old[root]] = [root]
        for operand, user in edges:
            alike = inputs.get(self.groups.new[operand], ())
            for old in alike:
                self._align(old, operand, user)
            if verdict is not Verdict.EQUAL and self.relation.tainted:
                group = self.groups.new[operand]
                twins = {self.new.bases[it] for it, _ in edges if self.groups.new[it] == group}
                # An input that has gained a twin may have been made out of something else.
                seen |= suspects(self.relation, alike if len(twins) <= len(alike) else (), operand)
        used = [old for group in wanted for old in inputs.get(group, ())]
        rewrite = Rewrite(
            [root, *gone], result, sorted(seen), used, verdict, self.relation.partitioned
        )
        self.pairing.rewrites.append(rewrite)
