"""The origins of each final node: also of what XLA added, and without those of its duplicates."""

from collections import defaultdict

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.lineage.collectives import SUMS
from covan_jax.engine.lineage.follower import Follower
from covan_jax.engine.lineage.lineage import NOTHING, Numbers, union

MOVEMENT = frozenset({
    "arrange", "bitcast", "broadcast", "concatenate", "convert", "copy", "dynamic-slice",
    "dynamic-update-slice", "pad", "pass", "reshape", "reverse", "slice", "transpose",
})  # fmt: skip
_HANDING = Kind.CARRY, Kind.PASS, Kind.EXIT
_LOOPS_DEEP = 3


class Attribution:
    def __init__(self, follower: Follower) -> None:
        self.stage, self.graph, self.lineages = (
            follower.stage,
            follower.stage.graph,
            follower.lineages,
        )
        self.holdings, self.origins, self.fills = (
            follower.holdings,
            follower.origins,
            follower.fills,
        )
        self._fills_read: dict[Numbers, frozenset[int]] = {}
        self.computing = {
            fusion
            for fusion, action in zip(self.graph.fusions, self.graph.actions)
            if action.kind is Kind.WORK and action.opcode not in MOVEMENT and fusion
        }
        self.found = [lineage.origins for lineage in self.lineages]

    def run(self) -> list[Numbers]:
        needs = self._from_users()
        for node, lineage in enumerate(self.lineages):
            if lineage.cause and self.graph.actions[node].opcode in SUMS:
                self.found[node] = lineage.cause.origins
            elif not self.found[node]:
                moved, prepared = self._moved(node), needs.get(node, ())
                if self._base(node) is Kind.PARAMETER:  # no line made an argument
                    moved = union([moved, prepared])
                self.found[node] = moved or prepared or self._passed_on(node)
        return self.found

    def _from_users(self) -> dict[int, Numbers]:
        """XLA merges constants and helper steps, then copies them into each kernel again.

        Each copy keeps the origins that its own users need. Added data movement inside a
        computation takes the origins of what it prepares. Gives the needs of the rest.
        """
        graph, found = self.graph, self.found
        wanting = [
            not it.origins or bool(it.helps) or action.kind in _HANDING or self.stage.is_fill(node)
            for node, (it, action) in enumerate(zip(self.lineages, graph.actions))
        ]
        users: dict[int, list[int]] = defaultdict(list)
        needs: dict[int, Numbers] = {}
        outputs = set(graph.outputs)
        for node in reversed(range(len(graph))):
            if wanting[node]:
                served, fusion = users.pop(node, []), graph.fusions[node]
                needs[node] = union([self._need(user, needs) for user in served])
                if self.lineages[node].work:
                    found[node] = self._needed(node, () if node in outputs else needs[node])
                elif fusion in self.computing:
                    found[node] = union([found[u] for u in served if graph.fusions[u] is fusion])
            for operand in graph.operands[node]:
                if wanting[operand] and operand < node:
                    users[operand].append(node)
        return needs

    def _need(self, user: int, needs: dict[int, Numbers]) -> Numbers:
        # The users of a loop's counter say nothing of where it comes from.
        hands_on = self.graph.actions[user].kind in _HANDING and self.graph.shapes[user].dims
        return (needs[user] if hands_on else self.found[user]) or needs.get(user, ())

    def _needed(self, node: int, users: Numbers) -> Numbers:
        lineage = self.lineages[node]
        origins, helps = lineage.origins, tuple(sorted(set(users).intersection(lineage.helps)))
        if users and self.stage.is_fill(node):
            read = self._fills_read_by(users)
            return union([tuple(sorted(read.intersection(origins))), helps]) or users
        return union([origins, helps]) or lineage.helps

    def _fills_read_by(self, readers: Numbers) -> frozenset[int]:
        """With the readers themselves."""
        if readers not in self._fills_read:
            read, todo = set(), [it for reader in readers for it in self.origins[reader].operands]
            while todo:
                if (origin := todo.pop()) in self.fills and origin not in read:
                    read.add(origin)
                    todo += self.origins[origin].operands
            self._fills_read[readers] = frozenset(read).union(readers)
        return self._fills_read[readers]

    def _moved(self, node: int) -> Numbers:
        """Added data movement takes the origins of the tensor that it moves."""
        if self.stage.is_fill(node):
            return ()
        if self.lineages[node] is NOTHING and (held := self.holdings[self.stage.classes[node]]):
            return (held[0].origin,)
        return self._made_by(self.graph.operands[node][0], 0) if self.graph.operands[node] else ()

    def _made_by(self, node: int, depth: int) -> Numbers:
        """Through barriers, loops and branches. A carry is another tensor on each iteration."""
        graph = self.graph
        while graph.actions[node].kind is Kind.PASS or (
            graph.actions[node].moves is not None and not self.found[node]
        ):
            node = graph.operands[node][0]
        kind, operands = graph.actions[node].kind, graph.operands[node]
        if kind in (Kind.EXIT, Kind.BRANCH) and depth < _LOOPS_DEEP:
            sources = graph.operands[operands[0]][1:2] if kind is Kind.EXIT else operands[1:]
            return union(self._made_by(source, depth + 1) for source in sources) or self.found[node]
        if (
            kind is Kind.CARRY
            and graph.shapes[node].dtype[0] in "su"
            and not graph.shapes[node].dims
        ):
            return self.found[self.stage.bases[operands[1]]]  # a counter's users say nothing of it
        if kind is Kind.CARRY or self.stage.is_fill(node) or self._views_carry(node):
            return ()
        return self.lineages[node].own or self.found[node]

    def _views_carry(self, node: int) -> bool:
        return not self.lineages[node].work and self._base(node) is Kind.CARRY

    def _base(self, node: int) -> Kind:
        return self.graph.actions[self.stage.bases[node]].kind

    def _passed_on(self, node: int) -> Numbers:
        """What nothing computes with, as when it fills an output, takes its operand's."""
        return union(self.found[operand] for operand in self.graph.operands[node])
