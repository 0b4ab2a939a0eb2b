"""A tensor is a view of a class."""

from math import prod
from typing import NamedTuple

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class, Node
from covan_jax.engine.graph.views import View
from covan_jax.modes import Modes


class Tensor(NamedTuple):
    cls: Class
    view: View

    @staticmethod
    def of(node: Node) -> "Tensor":
        return Tensor(node.cls, node.view)


def in_step(old: View, new: View) -> tuple[Modes, Modes] | None:
    """Their maps on the same positions, if they have as many."""
    devices = max(old.devices, new.devices)
    if prod(old.dims) != prod(new.dims) or {old.devices, new.devices} - {1, devices}:
        return None
    return old.over(devices), new.over(devices)


def operands_of(cls: Class) -> list[Tensor]:
    return list(map(Tensor, cls.operands, cls.views))


def same_action(old: Class, new: Class) -> bool:
    a, b = old.action, new.action
    if a.kind in (Kind.CARRY, Kind.ELIDED) or not old.operands:
        return False
    alike = a is b or (
        a.name == b.name
        and a.exchange is b.exchange
        and a.axes == b.axes
        and a.shape.dims == b.shape.dims
    )
    return alike and [view.dims for view in old.views] == [view.dims for view in new.views]
