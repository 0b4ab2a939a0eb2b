"""Composes one step: the lineages of a stage from those of the stage before, and its events."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.lineage.collectives import joined_cause, new_causes
from covan_jax.engine.lineage.events import EventLog
from covan_jax.engine.lineage.fates import Decisions
from covan_jax.engine.lineage.lineage import (
    BISIMILAR,
    CHECKED,
    INFERRED,
    NOTHING,
    Lineage,
    Numbers,
    union,
)
from covan_jax.engine.match.pairing import Pairing, Rewrite
from covan_jax.engine.match.relation import Verdict
from covan_jax.record.tables import EventKind, Fate
from hlo import Instruction


class Step:
    """A node that nothing uses has the lineage `NOTHING`."""

    def __init__(
        self,
        old: Quotient,
        new: Quotient,
        inherited: list[Lineage],
        pairing: Pairing,
        log: EventLog,
        decisions: Decisions,
    ) -> None:
        self.old, self.new, self.before, self.after = old, new, old.graph, new.graph
        self.inherited, self.pairing, self.log, self.decisions = inherited, pairing, log, decisions
        self.lineages = [NOTHING] * len(new.graph)
        self.kept = [0] * len(inherited)  # how many new nodes carry on each old one
        self.replaced: set[int] = set()  # old nodes whose work others took over
        self.recomputed: set[int] = set()  # the literals among those that became no constant

    def run(self, doubtful: set[int]) -> list[Lineage]:
        """The `doubtful` classes do not hold the values that they held before."""
        lineages = self.lineages
        created = self._inherit()
        for rewrite in self.pairing.rewrites:
            self._rewrite(rewrite)
        self._absorb()
        self._note_created(created)
        self._note_removed()
        self._note_duplicated()
        self._note_fused()
        for node, cause in new_causes(self.old, self.new, self.pairing, self.inherited).items():
            # However later passes remake a collective, it is the partitioner that added it.
            added = self.log.stage if cause.stage is None else cause.stage
            lineages[node] = replace(
                lineages[node], cause=replace(cause, stage=added), created=added
            )
        for node, found in enumerate(self.new.classes) if doubtful else ():
            if found in doubtful and lineages[node] is not NOTHING:
                lineages[node] = replace(lineages[node], evidence=INFERRED)
        return lineages

    def _event(
        self,
        kind: EventKind,
        origins: Numbers,
        olds: Iterable[int],
        news: Iterable[int],
        evidence: int = BISIMILAR,
    ) -> Numbers:
        before = map(self.before.instructions.__getitem__, olds)
        return self.log.add(
            kind, origins, before, map(self.after.instructions.__getitem__, news), evidence
        )

    def _remember(self, node: int, event: Numbers) -> None:
        lineage = self.lineages[node]
        self.lineages[node] = replace(lineage, history=lineage.history + event)

    def _inherit(self) -> list[int]:
        """Gives the nodes that carry on none."""
        before, after, lineages, kept = self.before, self.after, self.lineages, self.kept
        inherited, fresh, created = self.inherited, Lineage(created=self.log.stage), []
        results = {rewrite.result for rewrite in self.pairing.rewrites}
        old_instructions, old_actions = before.instructions, before.actions
        nodes = zip(self.pairing.partners, after.instructions, after.actions)
        for node, (partners, instruction, action) in enumerate(nodes):
            if not partners:
                if partners is not None:
                    lineages[node] = fresh
                    created.append(node)
                continue
            old = partners[0]
            if len(partners) == 1:
                kept[old] += 1
                lineages[node] = inherited[old]
            else:
                lineages[node] = self._merge(partners, node)
            was = old_instructions[old]
            if was.operation is not instruction.operation and _opcode(was) != _opcode(instruction):
                lineages[node] = replace(lineages[node], created=self.log.stage)
            elif old_actions[old] is action:
                continue
            if node not in results and lineages[node].work and not self.new.is_fill(node):
                self._remember(node, self._event("rewritten", lineages[node].work, [old], [node]))
        return created

    def _merge(self, partners: list[int], node: int) -> Lineage:
        for old in partners:
            self.kept[old] += 1
        parts = sorted(
            map(self.inherited.__getitem__, partners), key=lambda it: (not it.own, it.own)
        )
        own, origins = union(it.own for it in parts), union(it.origins for it in parts)
        merged = [it.own[0] for it in parts if it.own and it.own[0] != own[0]]
        history = parts[0].history
        if not self.new.is_fill(node):
            history = union(it.history for it in parts)
            history += self._event("merged", origins, sorted(partners), [node]) if merged else ()
        if merged:
            self.decisions.merge(merged, own[0], self.log.stage)
        helps, evidence = union(it.helps for it in parts), max(it.evidence for it in parts)
        return replace(
            parts[0],
            own=own,
            origins=origins,
            helps=helps,
            history=history,
            evidence=evidence,
            cause=joined_cause(it.cause for it in parts),
        )

    def _rewrite(self, rewrite: Rewrite) -> None:
        lineages, result = self.lineages, self.inherited[rewrite.old[0]]
        gone = [n for n in rewrite.old[1:] if not self.kept[n] and n not in self.pairing.no_ops]
        self.replaced.update(gone)
        if any(self.after.actions[node].opcode == "iota" for node in rewrite.helpers):
            self.recomputed.update(gone)
        taken = [self.inherited[old] for old in gone if not self.old.is_fill(old)]
        origins, helps = union(it.origins for it in taken), union(it.helps for it in taken)
        history = union(it.history for it in taken)
        checked = CHECKED if rewrite.verdict is Verdict.EQUAL else INFERRED
        evidence = max([checked, *(it.evidence for it in taken)])
        folded = (
            rewrite.result is not None and self.after.actions[rewrite.result].kind is Kind.CONSTANT
        )
        if folded and self.before.actions[rewrite.old[0]].kind is not Kind.CONSTANT:
            self.decisions.fold(result.own, self.log.stage)
        work = union([origins, helps, result.work])
        steps = [
            self.inherited[old].own
            for old in gone
            if self.before.actions[old].moves is None and not self.old.is_fill(old)
        ]
        served = union([*steps, helps, result.own or result.work, result.helps])
        news = rewrite.helpers if rewrite.result is None else [*rewrite.helpers, rewrite.result]
        event = self._event(
            "folded" if folded else "rewritten",
            work,
            sorted([*gone, rewrite.old[0]]),
            news,
            checked,
        )
        for node in news:
            it = lineages[node]
            if node == rewrite.result:
                it = replace(
                    it, origins=union([it.origins, origins]), helps=union([it.helps, helps])
                )
            else:  # what only brings a shard to where it is needed does none of the work
                it = replace(
                    it, helps=union([it.helps, origins if rewrite.partitioned else served])
                )
            lineages[node] = replace(
                it,
                history=union([it.history, history]) + event,
                evidence=max(it.evidence, evidence),
            )

    def _absorb(self) -> None:
        """Vanished data movement belongs to what reads through it, a round trip to its tensor."""
        lineages = self.lineages
        for old, users in self.pairing.absorbed.items():
            gone = self.inherited[old]
            if self.kept[old] or old in self.replaced or not gone.origins or self.old.is_fill(old):
                continue
            self.replaced.add(old)
            event = self._event("rewritten", gone.origins, [old], users)
            for user in set(users):
                it = lineages[user]
                lineages[user] = replace(
                    it, origins=union([it.origins, gone.origins]), history=it.history + event
                )
        for old, maker in self.pairing.round_trips.items():
            if not self.kept[old]:
                origins = union([lineages[maker].origins, self.inherited[old].own])
                lineages[maker] = replace(lineages[maker], origins=origins)

    def _note_created(self, nodes: list[int]) -> None:
        for node in nodes:
            runs = self.after.actions[node].kind is not Kind.PASS and not self.new.is_fill(node)
            if runs and not self.lineages[node].history:
                self._remember(node, self._event("created", (), [], [node]))

    def _note_removed(self) -> None:
        for old in [old for old, kept in enumerate(self.kept) if not kept]:
            lineage, action = self.inherited[old], self.before.actions[old]
            if not lineage.origins:
                continue
            fate = self._fate(old)
            self.decisions.lose(lineage.own, lineage.origins, fate, self.log.stage)
            if (
                old not in self.replaced
                and action.kind is not Kind.PASS
                and not self.old.is_fill(old)
            ):
                checked = fate == "no-op" and action.moves is None
                self._event(
                    "removed", lineage.origins, [old], [], CHECKED if checked else BISIMILAR
                )

    def _fate(self, old: int) -> Fate:
        if old in self.pairing.no_ops:
            return "no-op"
        if old not in self.replaced and old not in self.pairing.absorbed:
            return "dead"
        folded = self.old.literal[self.old.classes[old]] and old not in self.recomputed
        return "folded" if folded else "rewritten"

    def _note_duplicated(self) -> None:
        if max(self.kept, default=0) < 2:
            return
        copies, actions = defaultdict(list), self.after.actions
        for node, partners in enumerate(self.pairing.partners):
            if partners and self.kept[partners[0]] > 1 and actions[node].kind is Kind.WORK:
                copies[partners[0]].append(node)
        for old, nodes in copies.items():
            event = self._event("duplicated", self.inherited[old].work, [old], nodes[:4])
            for node in nodes:
                self._remember(node, event)

    def _note_fused(self) -> None:
        """A fusion is new if it holds what no fusion held, or what several did."""
        members, were, partners = defaultdict(list), self.before.fusions, self.pairing.partners
        for node, fusion in enumerate(self.after.fusions):
            if fusion is not None and partners[node] is not None:
                members[fusion].append(node)
        for fusion, nodes in members.items():
            olds = [it[0] for it in map(partners.__getitem__, nodes) if it and len(it) == 1]
            homes = set(map(were.__getitem__, olds))
            if len(homes) < 2 and None not in homes:
                continue
            olds = [old for old in olds if not self.old.is_fill(old)] or olds
            before = [were[old] or self.before.instructions[old] for old in olds]
            event = self.log.add(
                "fused", union(self.inherited[old].origins for old in olds), before, [fusion]
            )
            for node in nodes:
                it = self.lineages[node]
                self.lineages[node] = replace(it, history=it.history + event, fused=self.log.stage)


def _opcode(instruction: Instruction) -> str:
    """Making an instruction asynchronous does not make it another."""
    return instruction.operation.opcode.removesuffix("-start")
