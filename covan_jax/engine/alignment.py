"""Which instruction of one module is which of another, by the relation that links two stages."""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from covan_jax.engine.check.checker import Checker
from covan_jax.engine.check.regions import unknown
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.listing import Listing, Row
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.match.guesses import guess_the_rest
from covan_jax.engine.match.pairing import pair_nodes
from covan_jax.engine.match.relation import Relation
from covan_jax.engine.match.steps import step
from covan_jax.record.constants import is_withheld
from hlo import Computation, Instruction, Module, Operation, leaves

_OTHER_SHAPES = unknown("the arguments have other shapes")
_WITHHELD = '"array of constants"'


def align(old: Module, new: Module) -> "Alignment":
    graph = Graph.of(_comparable(old))
    return Alignment(Listing(graph), _comparable(new))


def _comparable(module: Module) -> Module:
    """A constant that is known by its digest alone becomes a call that has the digest for a name.

    Then it is related to the constants with that digest, and is an input to any check.
    """

    def line(old: Instruction) -> Instruction:
        if not is_withheld(old.operation.literal):
            return old
        attributes = {"custom_call_target": _WITHHELD, "digest": old.operation.literal}
        return replace(old, operation=Operation("custom-call", old.shape, attributes))

    def computation(old: Computation) -> Computation:
        if not any(is_withheld(each.operation.literal) for each in old.instructions):
            return old
        lines = {each: line(each) for each in old.instructions}
        return replace(old, instructions=tuple(lines.values()), root=lines[old.root])

    computations = {old: computation(old) for old in module.computations}
    parts = tuple(computations.values())
    return replace(module, computations=parts, entry=computations[module.entry])


class Alignment:
    """Instructions are numbered as a record's `origins` are, or its final `instructions`."""

    def __init__(self, old: Listing, module: Module) -> None:
        self._old, graph = old, old.graph
        self._relation = step(graph, module, Checker(), reuse=False)
        _guess_across_shapes(self._relation)
        self._pairing = pair_nodes(self._relation)
        self._new = Listing(graph)

    @cached_property
    def partners(self) -> dict[int, list[int]]:
        """By new instruction that makes a tensor: the old ones in its place."""
        olds, partners = self._old.owners, self._pairing.partners
        found: dict[int, list[int]] = {}
        for node, number in self._new.owners.items():
            if node in partners:
                found.setdefault(number, [olds[other] for other in partners[node]])
        return found

    @cached_property
    def used(self) -> tuple[set[int], set[int]]:
        """The old and the new instructions that an output depends on."""
        change = self._relation.change
        olds, news = self._old.owners, self._new.owners
        return {olds[node] for node in change.died}, {news[node] for node in change.born}

    @cached_property
    def outputs(self) -> list[int]:
        """The new instruction that makes each output."""
        return [self._new.owners[node] for node in self._relation.change.new.outputs]

    @cached_property
    def other_values(self) -> dict[int, list[str]]:
        """The new instructions at which the values part, each with what it reads otherwise."""
        relation, owners = self._relation, self._new.owners
        parted: dict[int, list[str]] = {}
        for node in relation.change.born:
            olds = self._pairing.partners.get(node, [])[:1]
            if changes := [text for old in olds for text in _other_constants(old, node)]:
                parted.setdefault(owners[node], changes)
        if not self._differ_in_constants_alone:
            for cls, words in relation.partings.items():
                parted.setdefault(owners[cls.node], [words])
        return parted

    @cached_property
    def inferred(self) -> bool:
        """Whether some pairs rest on how the two graphs look, with no check for or against them."""
        unknown = any(not outcome.different for outcome in self._relation.doubts())
        return unknown and not self._differ_in_constants_alone

    @cached_property
    def _differ_in_constants_alone(self) -> bool:
        partners = self._pairing.partners

        def is_copy(new: Node) -> bool:
            olds = partners.get(new, [])
            return (
                len(olds) == 1
                and olds[0].action is new.action
                and all(map(fits, olds[0].operands, new.operands))
            )

        def fits(old: Node, new: Node) -> bool:
            return old in partners.get(new, ()) or (_is_constant(old) and _is_constant(new))

        return all(_is_constant(node) or is_copy(node) for node in self._relation.change.born)

    @cached_property
    def doubts(self) -> dict[str, str]:
        """By the id of a new instruction: why no check confirmed its counterpart."""
        rows, owners = self._new.rows, self._new.owners
        return {
            rows[owners[node]].id: rewrite.outcome.cause
            for rewrite in self._pairing.rewrites
            if not rewrite.outcome.equal
            for node in (*rewrite.helpers, rewrite.result)
            if node and node.base.action.kind not in (Kind.CONSTANT, Kind.ELIDED)
        }

    @cached_property
    def counterparts(self) -> dict[str, str]:
        """By id, for every new instruction that has one, down to tuples, calls and dead code.

        The steps of a rewrite have the instruction whose tensor the rewrite gives.
        """
        nodes = {new: olds[0] for new, olds in self._pairing.partners.items()}
        for rewrite in self._pairing.rewrites:
            nodes = dict.fromkeys(rewrite.helpers, rewrite.old[0]) | nodes
        was_live = self._relation.change.was_live

        def identity(row: Row, old: bool) -> Hashable:
            """What makes no live tensor is known by its opcode and by the tensors that it has."""
            bases = [node.base for node in leaves(row.value)]
            if old:
                return row.instruction.opcode, *[n if was_live(n) else n.action for n in bases]
            return row.instruction.opcode, *[nodes.get(n, n.action) for n in bases]

        pairs: dict[Row | None, Row | None] = {None: None}
        waiting: dict[Hashable, deque[Row]] = defaultdict(deque)
        makers: dict[Node, Row] = {}
        for row in self._old.all_rows:
            makers.update(dict.fromkeys(row.nodes, row))
            if not row.applied and not any(map(was_live, row.nodes)):
                waiting[row.parent, identity(row, old=True)].append(row)
        for row in self._new.all_rows:
            if made := [nodes[node] for node in row.nodes if node in nodes]:
                pairs[row] = makers[made[-1]]
            elif row.parent in pairs and (
                alike := waiting[pairs[row.parent], identity(row, old=False)]
            ):
                pairs[row] = alike.popleft()
        return {new.id: old.id for new, old in pairs.items() if new and old}


def _guess_across_shapes(relation: Relation) -> None:
    """No check relates programs whose arguments have other shapes, so their graphs have to."""
    old, new = relation.change.old.parameters, relation.change.new.parameters
    if [node.shape.dims for node in old] != [node.shape.dims for node in new]:
        unrelated = (cls for cls in relation.fresh if not relation.source(cls))
        guess_the_rest(relation, dict.fromkeys(unrelated, _OTHER_SHAPES))


def _is_constant(node: Node) -> bool:
    base = node.base
    if base.action.opcode == "custom-call":
        return base.instruction.attributes.get("custom_call_target") == _WITHHELD
    return base.action.kind is Kind.CONSTANT


def _other_constants(old: Node, new: Node) -> list[str]:
    """In words, the constants that one operation now computes with."""
    if old.action is not new.action or new.action.silent:
        return []
    pairs = [(a.base, b.base) for a, b in zip(old.operands, new.operands)]
    if new.action.commutative and {a.cls for a, _ in pairs} == {b.cls for _, b in pairs}:
        return []
    changes = []
    for was, now in pairs:
        if _is_constant(was) and _is_constant(now) and was.action.name != now.action.name:
            before, after = was.instruction.operation, now.instruction.operation
            scalars = not was.shape.dims and not now.shape.dims
            changes.append(
                f"{after.literal} in place of {before.literal}"
                if scalars
                else "another constant array"
            )
    return changes
