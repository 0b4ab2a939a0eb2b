"""Follows the first stage's instructions through a compilation, two stages at a time."""

from collections.abc import Mapping, Sequence

from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.lineage import values
from covan_jax.engine.lineage.events import EventLog
from covan_jax.engine.lineage.fates import Decisions
from covan_jax.engine.lineage.lineage import INFERRED, NOTHING, Lineage, Numbers
from covan_jax.engine.lineage.listing import Listing
from covan_jax.engine.lineage.step import Step
from covan_jax.engine.match.matching import relate
from covan_jax.engine.match.pairing import Pairing, pair_nodes
from covan_jax.record.tables import Origin


class Follower:
    def __init__(self, first: Graph, actions: Actions, equation_of: Mapping[str, int]) -> None:
        self.actions, self.checker = actions, Checker()
        self.stage = Quotient(first, actions)
        self.log = EventLog()
        self.events = self.log.events
        self.decisions = Decisions()
        listing = Listing(first)
        owners, used = listing.owners, first.used()
        self.origins = _origins(listing, equation_of)
        self.tracked = set(owners)
        kinds = list(enumerate(owners))
        self.fills = self.tracked - {it for node, it in kinds if not self.stage.is_fill(node)}
        self.silent = self.tracked - {it for node, it in kinds if first.actions[node].moves is None}
        self.unused = self.tracked - {owners[node] for node in used}
        self.lineages = [NOTHING] * len(first)
        for node in used:
            own = (owners[node],)
            elided = first.actions[node].kind is Kind.ELIDED
            self.lineages[node] = Lineage(own, own, evidence=INFERRED * elided)
        held: list[list[values.Held]] = [[] for _ in range(len(self.stage))]
        for origin, result, node in listing.tensors():
            view = self.stage.views[node]
            held[self.stage.classes[node]].append(
                values.Held(origin, result, view.size, view.modes, listing.rows[origin].guarded)
            )
        self.holdings = list(map(tuple, held))

    def advance(self, graph: Graph, number: int, leap: bool = False) -> None:
        """Go on to stage `number`. A `leap` spans passes that were not dumped."""
        old = self.stage
        same = old.carried_over(graph)
        self.stage = same or Quotient(graph, self.actions)
        doubtful: set[int] = set()
        if same and graph.fusions == old.graph.fusions:
            return
        if same:
            pairing = Pairing(
                [None if it is NOTHING else [node] for node, it in enumerate(self.lineages)]
            )
        else:
            relation = relate(old, self.stage, self.checker)
            pairing, doubtful = pair_nodes(relation, leap), relation.tainted
            self._note_swept(relation.image, number)
            self.holdings = values.carry_over(self.holdings, relation)
        self.log.begin(number)
        step = Step(old, self.stage, self.lineages, pairing, self.log, self.decisions)
        self.lineages = step.run(doubtful)

    def _note_swept(self, images: Sequence[object], number: int) -> None:
        """What was dead from the start is settled by the pass that sweeps it away."""
        for held, image in zip(self.holdings, images) if self.unused else ():
            if image is None:
                swept = [h.origin for h in held if h.origin in self.unused]
                self.decisions.lose(swept, swept, "dead", number)

    def merged_into(self) -> dict[int, int]:
        return {origin: into for origin, (into, _) in self.decisions.merged.items()}

    def settle(self, passes: Sequence[str], attributed: Sequence[Numbers]) -> None:
        """Give each origin its fate, given the origins of each final node."""
        worked = set().union(*{id(origins): origins for origins in attributed}.values())
        computed = {lineage.own[0] for lineage in self.lineages if lineage.own}
        # A constant that is still there, but for other lines' sake, is gone for its own.
        self.decisions.fold((computed & self.fills) - worked, len(passes) - 1)
        for number in self.tracked:
            origin = self.origins[number]
            origin.fate, stage = self.decisions.of(number, number in computed, number in worked)
            origin.decided_by = None if stage is None else passes[stage]
            if number in self.unused and stage is None:
                origin.fate, origin.decided_by = "dead", "dce" if len(passes) > 2 else passes[-1]


def _origins(listing: Listing, equation_of: Mapping[str, int]) -> list[Origin]:
    graph, owners = listing.graph, listing.owners
    operands: list[dict[int, None]] = [{} for _ in listing.rows]
    for node, owner in enumerate(owners):
        for operand in graph.operands[node] if graph.actions[node].kind is not Kind.EXIT else ():
            while graph.actions[operand].kind is Kind.PASS:
                operand = graph.operands[operand][0]
            if owners[operand] != owner:
                operands[owner][owners[operand]] = None
    return [
        Origin(
            row.id,
            row.instruction.opcode,
            str(row.instruction.shape),
            tuple(read),
            equation_of.get(row.id),
            None,
            None,
        )
        for row, read in zip(listing.rows, operands)
    ]
