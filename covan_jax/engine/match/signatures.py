"""Finds the old class that does to old tensors what a new one does to their counterparts."""

from collections.abc import Sequence

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.classes import Quotient
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.views import View, on_devices
from covan_jax.engine.match.relation import Ref, through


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
