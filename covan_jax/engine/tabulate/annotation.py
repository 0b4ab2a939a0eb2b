"""Writes into each final instruction where it came from."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from covan_jax.engine.graph.graph import Row
from covan_jax.engine.lineage.follower import Follower
from covan_jax.engine.lineage.lineage import EVIDENCE, INFERRED, NOTHING, Numbers, union
from covan_jax.engine.lineage.listing import Listing
from covan_jax.engine.lineage.values import Held
from covan_jax.engine.tabulate.copies import CopyCauses
from covan_jax.record.tables import Evidence, Instruction, Link
from hlo import leaves

_WRAPPERS = frozenset({"async-start", "call", "fusion", "fusion-start"})
_COPIES = frozenset({"copy", "copy-start", "transpose"})


class Annotator:
    def __init__(
        self,
        follower: Follower,
        listing: Listing,
        instructions: list[Instruction],
        attributed: Sequence[Numbers],
        passes: Sequence[str],
    ) -> None:
        self.stage, self.lineages = follower.stage, follower.lineages
        self.holdings, self.origins = follower.holdings, follower.origins
        self.listing, self.instructions = listing, instructions
        self.attributed, self.passes = attributed, passes
        self.copies = CopyCauses(self.stage.graph)
        self._known_links: dict[Hashable, tuple[Link, ...]] = {}
        self._known_equations: dict[Numbers, Numbers] = {}

    def run(self) -> None:
        instructions, rows = self.instructions, self.listing.rows
        nodes, inside = defaultdict(list), defaultdict(list)
        for node, owner in enumerate(self.listing.owners):
            nodes[owner].append(node)
        for number, instruction in enumerate(instructions):
            if number in nodes:
                self._from_nodes(instruction, nodes[number])
            if instruction.parent is not None:
                inside[instruction.parent].append(instruction)
        for number in reversed(range(len(instructions))):
            if instructions[number].opcode in _WRAPPERS:
                self._from_parts(instructions[number], rows[number], inside[number])
        first_users = {operand: it for it in reversed(instructions) for operand in it.operands}
        for number, (row, instruction) in enumerate(zip(rows, instructions)):
            if number not in nodes and instruction.opcode not in _WRAPPERS:
                self._from_others(instruction, row, first_users.get(number))
            instruction.equations = self._equations(instruction.origins)
            instruction.same_value = self._same_value(instruction, row)
        self._lend_equations()

    def _from_nodes(self, instruction: Instruction, nodes: list[int]) -> None:
        lineages = [it for it in map(self.lineages.__getitem__, nodes) if it is not NOTHING]
        instruction.origins = union([self.attributed[node] for node in nodes])
        instruction.history = union([it.history for it in lineages])
        instruction.evidence = EVIDENCE[max(map(self._evidence, nodes))]
        created = [it.created for it in lineages if it.created is not None]
        causes = [it.cause.origins for it in lineages if it.cause]
        if created and (instruction.role != "control" or len(created) == len(lineages)):
            instruction.created_by = self.passes[max(created)]
            moves = instruction.role in ("move", "collective") or instruction.opcode in (
                "bitcast",
                "copy",
            )
            instruction.added = moves and all(it.cause or not it.work for it in lineages)
        if instruction.added and instruction.opcode in _COPIES:
            causes += [self.attributed[cause] for node in nodes for cause in self.copies.of(node)]
        if causes:
            instruction.caused_by = self._equations(union(causes))

    def _evidence(self, node: int) -> int:
        """What takes its origins from the tensor that it moves is no surer of them."""
        lineage, base = self.lineages[node], self.lineages[self.stage.bases[node]]
        return INFERRED if base.evidence == INFERRED and not lineage.work else lineage.evidence

    def _from_parts(self, instruction: Instruction, row: Row, inside: list[Instruction]) -> None:
        """A fusion or a call is all that is in it, but for the constants that the rest reads."""
        parts = [part for part in inside if part.origins or part.history]
        instruction.evidence = _weakest(parts)
        parts = [
            it for it in parts if it.role != "literal" or it.opcode not in ("broadcast", "constant")
        ] or parts
        instruction.origins = union([part.origins for part in parts])
        instruction.history = union([part.history for part in parts])
        working = [part for part in parts if part.role != "plumbing"] or parts
        instruction.added = bool(working) and all(part.added for part in working)
        instruction.caused_by = union(
            [it.caused_by for it in working if instruction.added or it.role == "collective"]
        )
        if instruction.added:  # what matters of a wrapped copy is who made the copy
            instruction.created_by = working[-1].created_by
        elif instruction.role == "fusion":
            fused = max([self.lineages[node].fused or 0 for node in row.nodes], default=0)
            instruction.created_by = self.passes[fused] or None

    def _from_others(self, instruction: Instruction, row: Row, user: Instruction | None) -> None:
        """Tuples and the like do no work. They take the origins of what they belong to."""
        instructions = self.instructions
        if row.applied and instruction.parent is not None:
            others = [instructions[instruction.parent]]
        elif instruction.opcode.endswith(("-done", "-update")):
            start = instructions[instruction.operands[0]]
            instruction.added, instruction.caused_by = start.added, start.caused_by
            instruction.created_by, instruction.history = start.created_by, start.history
            others = [start]
        elif row.fusion and instruction.opcode == "parameter":
            others = [user] if user else []
        else:
            tensors = list(leaves(row.value)) if row.fusion or isinstance(row.value, int) else []
            others = [instructions[self.listing.owners[node]] for node in tensors]
        instruction.origins = union([other.origins for other in others])
        instruction.evidence = _weakest(others)

    def _lend_equations(self) -> None:
        """JAX shares constants among equations, so a fill may have none but those of its users."""
        lent = defaultdict(list)
        for instruction in self.instructions:
            for operand in instruction.operands if instruction.role != "plumbing" else ():
                if not self.instructions[operand].equations:
                    lent[operand].append(instruction.equations)
        for number, equations in lent.items():
            fill = self.instructions[number]
            if fill.kernel == number and fill.opcode in ("broadcast", "fusion"):
                fill.equations = union(equations)

    def _same_value(self, instruction: Instruction, row: Row) -> tuple[Link, ...]:
        if isinstance(row.value, int):
            return self._links(row, row.value, 0)
        if instruction.role in ("applied", "plumbing") or instruction.opcode == "while":
            return ()
        results = enumerate(leaves(row.value))
        return tuple(link for result, node in results for link in self._links(row, node, result))

    def _links(self, row: Row, node: int, result: int) -> tuple[Link, ...]:
        found, view = self.stage.classes[node], self.stage.views[node]
        # Every zero holds the value of every other, so a fill names only its own origins.
        among = self.attributed[node] if self.stage.is_fill(node) else None
        # What XLA takes out of a branch in a loop also runs on iterations that skip its origin.
        guarded = self.lineages[node].own if row.guarded else ()
        key = found, view, result, among, guarded
        if key not in self._known_links:
            self._known_links[key] = tuple(
                Link(it.origin, it.modes, view.modes, result, it.result)
                for it in sorted(set(self._held(found, among)), key=lambda it: it[:2])
                if it.size == view.size and (not it.guarded or it.origin in guarded)
            )
        return self._known_links[key]

    def _held(self, found: int, among: Numbers | None) -> Iterable[Held]:
        chosen = set(among or ())
        return (it for it in self.holdings[found] if among is None or it.origin in chosen)

    def _equations(self, origins: Numbers) -> Numbers:
        if origins not in self._known_equations:
            equations = (self.origins[origin].equation for origin in origins)
            self._known_equations[origins] = tuple(
                sorted({it for it in equations if it is not None})
            )
        return self._known_equations[origins]


def _weakest(instructions: Sequence[Instruction]) -> Evidence:
    return max([it.evidence for it in instructions], key=EVIDENCE.index, default="bisimilar")
