"""Writes into each final instruction where it came from."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from covan_jax.engine.graph.listing import Listing, Row
from covan_jax.engine.graph.nodes import Node, is_fill
from covan_jax.engine.lineage.follower import Follower
from covan_jax.engine.lineage.lineage import BISIMILAR, NOTHING, Lineage, Numbers, Support, union
from covan_jax.engine.tabulate.constraints import blamed, choose_constraints
from covan_jax.engine.tabulate.copies import causes_of_copy
from covan_jax.engine.tabulate.links import Links
from covan_jax.record.tables import Instruction, Link, Origin
from hlo import leaves, opcodes


class Annotator:
    """`attributed` has the origins of each node."""

    def __init__(
        self,
        follower: Follower,
        listing: Listing,
        instructions: list[Instruction],
        attributed: Mapping[Node, Numbers],
    ) -> None:
        self.follower, self.lineages, self.passes = follower, follower.lineages, follower.log.passes
        self.listing, self.instructions, self.attributed = listing, instructions, attributed
        self._supports = [BISIMILAR] * len(instructions)
        self._fused = [0] * len(instructions)  # the latest stage that fused any part of each
        self._known_links: dict[Hashable, tuple[Link, ...]] = {}
        devices = follower.graph.quotient.actions.placement.devices
        self._found = Links(follower.holdings, listing.owners, devices)
        self._equations = _Equations(follower.origins)

    def run(self) -> None:
        choose_constraints(self.follower)
        instructions, rows = self.instructions, self.listing.rows
        nodes: list[tuple[Node, ...]] = [()] * len(rows)
        for row in self.listing.all_rows:
            nodes[row.number] += row.nodes
        inside = defaultdict(list)
        for row in rows:
            own = nodes[row.number]
            if len(own) == 1:
                self._from_node(row.number, own[0])
            elif own:
                self._from_nodes(row.number, own)
            if row.parent:
                inside[row.parent.number].append(row.number)
        for number in sorted(inside, reverse=True):
            if instructions[number].opcode in opcodes.WRAPPERS:
                self._from_parts(number, inside[number])
        first_users = _first_users(rows)
        for row, instruction, own in zip(rows, instructions, nodes):
            if not own and instruction.opcode not in opcodes.WRAPPERS:
                self._from_others(row, first_users[row.number])
            support = self._supports[row.number]
            instruction.evidence = support.evidence
            if support.cause:
                instruction.reason = self.follower.log.reason(support)
            instruction.equations = self._equations[instruction.origins]
            instruction.same_value = self._same_value(instruction, row)
        self._lend_equations()

    def _from_node(self, number: int, node: Node) -> None:
        instruction, lineage = self.instructions[number], self.lineages.get(node, NOTHING)
        instruction.origins, instruction.history = self.attributed[node], lineage.history
        self._supports[number], self._fused[number] = self._support(node), lineage.fused or 0
        if lineage.created is not None or lineage.cause:
            self._note_maker(instruction, [node], [lineage])

    def _from_nodes(self, number: int, nodes: Sequence[Node]) -> None:
        instruction = self.instructions[number]
        lineages = [self.lineages[node] for node in nodes if node.live]
        if 0 < len(lineages) < len(nodes):  # a loop's counter, say, is not read after it
            nodes = [node for node in nodes if node.live]
        instruction.origins = union([self.attributed[node] for node in nodes])
        instruction.history = union([lineage.history for lineage in lineages])
        self._supports[number] = min(map(self._support, nodes))
        self._fused[number] = max([lineage.fused or 0 for lineage in lineages], default=0)
        self._note_maker(instruction, nodes, lineages)

    def _note_maker(
        self, instruction: Instruction, nodes: Sequence[Node], lineages: list[Lineage]
    ) -> None:
        """The pass that made the instruction, if one did, and what it was made for."""
        created = [lineage.created for lineage in lineages if lineage.created is not None]
        causes = [blamed(lineage.cause) for lineage in lineages if lineage.cause]
        if created and (instruction.role != "control" or len(created) == len(lineages)):
            instruction.created_by = self.passes[max(created)]
            moves = instruction.role in ("move", "collective")
            if moves or instruction.opcode in ("bitcast", "copy"):
                instruction.added = all(lineage.cause or not lineage.work for lineage in lineages)
        if instruction.added and instruction.opcode in opcodes.COPIES:
            causes += [self.attributed[cause] for node in nodes for cause in causes_of_copy(node)]
        if causes:
            instruction.caused_by = self._equations[union(causes)]

    def _support(self, node: Node) -> Support:
        """What takes its origins from the tensor that it moves is no surer of them."""
        lineage, base = self.lineages.get(node, NOTHING), self.lineages.get(node.base, NOTHING)
        return base.support if base.support.cause and not lineage.work else lineage.support

    def _from_parts(self, number: int, inside: list[int]) -> None:
        """A fusion or a call is all that is in it, but for the constants that the rest reads."""
        instruction, instructions = self.instructions[number], self.instructions
        self._fused[number] = max([self._fused[part] for part in inside])
        inside = [n for n in inside if instructions[n].origins or instructions[n].history]
        self._supports[number] = min([self._supports[part] for part in inside], default=BISIMILAR)
        parts = [instructions[part] for part in inside]
        parts = [p for p in parts if p.role != "literal" or p.opcode not in opcodes.FILLS] or parts
        instruction.origins = union([part.origins for part in parts])
        instruction.history = union([part.history for part in parts])
        working = [part for part in parts if part.role != "plumbing"] or parts
        instruction.added = bool(working) and all(part.added for part in working)
        instruction.caused_by = union(
            [part.caused_by for part in working if instruction.added or part.role == "collective"]
        )
        if instruction.added:  # what matters of a wrapped copy is who made the copy
            instruction.created_by = working[-1].created_by
        elif instruction.role == "fusion":
            instruction.created_by = self.passes[self._fused[number]] or None

    def _from_others(self, row: Row, user: int | None) -> None:
        """Tuples and the like do no work. They take the origins of what they belong to."""
        instructions, instruction = self.instructions, self.instructions[row.number]
        if row.applied and instruction.parent is not None:
            others = [instruction.parent]
        elif row.fusion and instruction.opcode == "parameter":
            others = [] if user is None else [user]
        elif opcodes.is_continuation(instruction.opcode):
            others, start = [instruction.operands[0]], instructions[instruction.operands[0]]
            instruction.added, instruction.caused_by = start.added, start.caused_by
            instruction.created_by, instruction.history = start.created_by, start.history
        elif row.fusion or isinstance(row.value, Node):
            others = [self.listing.owners[node] for node in leaves(row.value)]
        else:
            others = []
        if others:
            instruction.origins = union([instructions[other].origins for other in others])
            self._supports[row.number] = min(map(self._supports.__getitem__, others))

    def _lend_equations(self) -> None:
        """JAX shares constants among equations, so a fill may have none but those of its users."""
        instructions, lent = self.instructions, defaultdict(list)
        bare = {
            number
            for number, fill in enumerate(instructions)
            if not fill.equations
            and fill.kernel == number
            and fill.opcode in ("broadcast", "fusion")
        }
        for user in instructions if bare else ():
            if user.role != "plumbing":
                for operand in bare.intersection(user.operands):
                    lent[operand].append(user.equations)
        for number, equations in lent.items():
            instructions[number].equations = union(equations)

    def _same_value(self, instruction: Instruction, row: Row) -> tuple[Link, ...]:
        if isinstance(row.value, Node):
            return self._links(row, row.value, 0)
        if instruction.role in ("applied", "plumbing") or instruction.opcode == "while":
            return ()
        results = enumerate(leaves(row.value))
        return tuple(link for result, node in results for link in self._links(row, node, result))

    def _links(self, row: Row, node: Node, result: int) -> tuple[Link, ...]:
        # Every zero holds the value of every other, so a fill names only its own origins.
        among = self.attributed[node] if is_fill(node) else None
        # What XLA takes out of a branch in a loop also runs on iterations that skip its origin.
        guarded = self.lineages.get(node, NOTHING).own if row.guarded else ()
        key = node.cls, node.view, result, among, guarded
        links = self._known_links.get(key)
        if links is None:
            found = self._found.of(node, result, among)
            links = self._known_links[key] = tuple(
                [link for held, link in found if not held.guarded or held.origin in guarded]
            )
        return links


class _Equations(dict[Numbers, Numbers]):
    """By origins: their equations."""

    def __init__(self, origins: Sequence[Origin]) -> None:
        self._of_origin = [origin.equation for origin in origins]

    def __missing__(self, origins: Numbers) -> Numbers:
        numbers = set(map(self._of_origin.__getitem__, origins))
        equations = self[origins] = tuple(sorted([n for n in numbers if n is not None]))
        return equations


def _first_users(rows: list[Row]) -> list[int | None]:
    users: list[int | None] = [None] * len(rows)
    for row in reversed(rows):
        for operand in row.operands:
            users[operand] = row.number
    return users
