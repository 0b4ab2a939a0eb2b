"""Finds the old class that does to old tensors what a new one does to their counterparts."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.classes import Quotient
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.views import View, on_devices
from covan_jax.engine.match.relation import Ref, Relation, through
from covan_jax.engine.match.tensors import Tensor
from hlo import opcodes


def old_class(
    quotient: Quotient, new: Class, action: Action, sources: Sequence[Ref | None]
) -> tuple[Class, View] | None:
    """With the view of it that the action gives, if each operand is read as its source."""
    if not new.signature:
        return None
    operands, views = [], []
    for source, shown in zip(sources, new.views):
        modes = source and through(shown.modes, source[1])
        if source is None or modes is None:
            return None
        operands.append(source[0])
        views.append(on_devices(shown.dims, modes, shown.devices))
    observed = quotient.observe(action, tuple(operands), tuple(views))
    old = observed and quotient.find(quotient.repeated(observed[0], new.repeat))
    if not observed or not old or not (old.members or old.action.kind is Kind.ARRANGE):
        return None
    return old, observed[1]


def link_padded_exit(relation: Relation, new: Class) -> bool:
    """A carry that has padding has it after the loop too."""
    source = relation.source(new.operands[0]) if new.action.kind is Kind.EXIT else None
    if source is None or source[0].action.kind is not Kind.SHARD:
        return False
    for old in relation.change.old_users[source[0].operands[0]]:
        if old.action.kind is Kind.EXIT:
            relation.link_shard(old, old.view, new, new.view, source[0].action)
            return True
    return False


class Misread(NamedTuple):
    """An old tensor that a new class would be, if it read one operand in place of another."""

    old: Tensor
    wanted: Class
    read: Class


def but_for_an_operand(relation: Relation, quotient: Quotient, new: Class) -> Misread | None:
    """If there is just one. Another slice of one tensor is likelier than another tensor."""
    sources = [source for source in map(relation.source, new.operands) if source]
    read = [cls for cls, _ in sources if not cls.literal]
    if len(read) < 2 or len(sources) < len(new.operands):
        return None
    users = (user for cls in read for user in relation.change.old_users[cls])
    found = set()
    for old in {user for user in users if user.action.name == new.action.name}:
        for wanted, (k, (given, modes)) in product(old.operands, enumerate(sources)):
            if wanted.size == given.size and wanted not in read and not relation.image(old):
                changed = [*sources[:k], (wanted, modes), *sources[k + 1 :]]
                seen = old_class(quotient, new, new.action, changed)
                if seen and seen[0] is old:
                    found.add(Misread(Tensor(*seen), wanted, given))
    best = {each for each in found if _origin(each.wanted) is _origin(each.read)} or found
    return best.pop() if len(best) == 1 else None


def _origin(cls: Class) -> Class:
    while cls.action.opcode in opcodes.PARTIAL_READS:
        cls = cls.operands[0]
    return cls
