"""Where a step changed a value: the nodes above the break that may be its cause."""

from collections.abc import Sequence

from covan_jax.engine.match.relation import Relation


def suspects(relation: Relation, olds: Sequence[int], new: int) -> set[int]:
    """The nodes under an input that is not read as one of `olds` was.

    A swapped operand or a wrong axis can give a tensor that the old stage has too, transposed or
    for another use. It is then related, and the break shows only further on.
    """
    before, after = relation.old, relation.new
    found: set[int] = set()
    todo = [(olds, new)]
    while todo:
        olds, new = todo.pop()
        base, modes = after.bases[new], after.views[new].modes
        same = any(
            relation.agree(before.classes[old], before.views[old].modes, after.classes[new], modes)
            for old in olds
        )
        if new in found or (same and after.classes[base] not in relation.verdicts):
            continue
        while new != base:
            found.add(new)
            (new,) = after.graph.operands[new]
        found.add(base)
        source = relation.source[after.classes[base]]
        for old in olds if source and not same else ():
            if source and before.classes[old] == source[0]:
                operands = before.graph.operands[before.bases[old]]
                todo += [
                    (operands, operand) for operand in after.graph.operands[base] if operand < base
                ]
    return found
