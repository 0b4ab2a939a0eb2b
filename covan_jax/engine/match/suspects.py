"""Where a step changed a value: the nodes above the break that may be its cause."""

from collections.abc import Sequence

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.match.relation import Relation


def suspects(relation: Relation, olds: Sequence[Node], new: Node) -> set[Node]:
    """The nodes under an input that is not read as one of `olds` was.

    A swapped operand or a wrong axis can give a tensor that the old stage has too, transposed or
    for another use. It is then related, and the break shows only further on.
    """
    suspected: set[Node] = set()
    pending = [(olds, new)]
    while pending:
        olds, new = pending.pop()
        base = new.base
        same = any(relation.agree(o.cls, o.view.modes, new.cls, new.view.modes) for o in olds)
        if new in suspected or (same and base.cls not in relation.outcomes):
            continue
        while new is not base:
            suspected.add(new)
            (new,) = new.operands
        suspected.add(base)
        source = relation.source(base.cls)
        if same or not source:
            continue
        reads = base.operands[:1] if base.action.kind is Kind.CARRY else base.operands
        for old in olds:
            if old.cls is source[0]:
                pending += [(relation.change.old_operands(old.base), read) for read in reads]
    return suspected
