"""Puts nodes in classes of those that are bisimilar up to an index map."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from covan_jax.engine.graph.actions import Action, Kind, misfit
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.devices import Mask, either
from covan_jax.engine.graph.indices import Indices
from covan_jax.engine.graph.nodes import Class, Loop, Node, Signature
from covan_jax.engine.graph.views import View, written_out
from covan_jax.modes import Modes, compose, extent, inverse
from hlo import array_type, parse_shape


class Transfer(NamedTuple):
    """A live node left one class for another, so the new array has the old one's elements."""

    old: Class
    new: Class
    modes: Modes | None  # from the old array into the new; none where strides cannot say


class Quotient:
    """The classes, by their signatures.

    Between two stages, live nodes with one signature are in one class, and a class is defined by
    its members. A class with no members stays, for a later pass may make its tensor again.
    """

    def __init__(self, actions: Actions) -> None:
        self.actions = actions
        self._classes: dict[Signature, Class] = {}
        self._effects: dict[Class, Node] = {}  # two effects are two, however alike
        self.indices = Indices()
        self.find: Callable[[Signature], Class | None] = self._classes.get

    def observe(
        self, action: Action, operands: tuple[Class, ...], views: tuple[View, ...]
    ) -> tuple[Signature, View] | None:
        """A state's signature and its view on its class. None if the views do not line up."""
        order = 0
        if action.commutative and operands[0] is not operands[1]:
            order = 1 if operands[0].number > operands[1].number else -1
        try:
            form = action.forms[views, order]
        except KeyError:
            form = action.forms[views, order] = self.actions.form(action, views, order)
        if form is None:
            return None
        label, swapped, shown = form
        scalar = shown.spread and action.shape.size == 1 and not action.summed
        if scalar and (index := self.indices.observe(action, operands, views, shown.devices)):
            return (self.actions.label(index[0]),), index[1]
        return (label, *(operands[::-1] if swapped else operands)), shown

    def classify_all(self, nodes: list[Node]) -> None:
        """Operands come first. A carry differs between the devices on which its update does."""
        spreads: dict[Node, Mask] = {}
        devices = self.actions.placement.devices
        while True:
            for node in nodes:
                self.classify(node, spreads.get(node, ()) if spreads else ())
            settled = True
            for node in nodes if devices > 1 else ():
                if node.action.kind is Kind.CARRY:
                    own = node.view.spread
                    spreads[node] = either((own, *(o.view.spread for o in node.operands)), devices)
                    settled &= extent(spreads[node]) == extent(own)
            if settled:
                return

    def classify(self, node: Node, spread: Mask = ()) -> None:
        """Its operands have their classes already. A carry's are filled in by `close`."""
        action = node.action
        if action.silent:
            (operand,) = node.operands
            node.base = operand.base
            if shown := action.moved.get(operand.view):
                node.cls, node.view = operand.cls, shown
            else:
                node.cls, node.view = self._move(node, operand.cls, operand.view)
            return
        node.base = node
        if action.kind in _UNIQUE:
            node.view = written_out(action.shape.dims, spread, self.actions.placement.devices)
            node.cls = Class((), action, (), (), node.view, node)
            return
        operands = tuple([operand.cls for operand in node.operands])
        views = tuple([operand.view for operand in node.operands])
        observed = self.observe(action, operands, views)
        if observed is None:
            operands, views = zip(*[self._arrange(node, *pair) for pair in zip(operands, views)])
            observed = self.observe(action, operands, views)
            if observed is None:  # plain views always line up
                raise misfit(node.instruction)
        signature, node.view = observed
        if action.effect:
            node.cls = self._effect(signature, operands, views, node)
        elif (cls := self._classes.get(signature)) is None:
            node.cls = self._add(Class(signature, action, operands, views, node.view, node))
        else:
            node.cls = cls
            if node.live and not cls.node.live:  # the next rewrite will be of this node
                cls.action, cls.operands, cls.views = action, operands, views
                cls.view, cls.node = node.view, node

    def close(self, loop: Loop, only_fresh: bool = False) -> None:
        """Define a loop's live carries by their starts, their updates and the condition."""
        for node in (*loop.carries, *loop.exits)[::-1]:  # of twins, the first decides
            if node.live and not node.action.silent and not (only_fresh and node.cls.members):
                cls = node.cls
                cls.loop, cls.node = loop, node
                cls.operands = tuple([operand.cls for operand in node.operands])
                cls.views = tuple([operand.view for operand in node.operands])

    def forget(self, cls: Class) -> None:
        if self._classes.get(cls.signature) is cls:
            del self._classes[cls.signature]

    def repair(self, nodes: Iterable[Node]) -> list[Transfer]:
        """Classify again nodes whose operands have other classes now, but the same values.

        One that is alone in its class keeps the class, and so its users need no repair.
        """
        transfers, pending = [], dict.fromkeys(nodes)
        while pending:
            wave, pending = pending, {}
            for node in wave:
                if node.action.kind is Kind.CARRY:
                    continue
                former, shown = node.cls, node.view
                self.classify(node)
                if node.view is shown and (node.cls is former or self._redefine(former, node)):
                    continue
                if not node.action.silent:
                    former.members -= 1
                    node.cls.members += 1
                if node.cls is not former:
                    transfers.append(transfer(former, shown, node))
                pending.update(dict.fromkeys(node.users))
        return transfers

    def _redefine(self, former: Class, node: Node) -> bool:
        new = node.cls
        alone = former.members == 1 and not new.members and not node.action.silent
        if not alone or bool(former.literal) != bool(new.literal):
            return False
        self.forget(former)
        former.signature, former.repeat = new.signature, new.repeat
        former.operands, former.views, former.view = new.operands, new.views, new.view
        former.action, former.node = new.action, node
        node.cls = self._add(former)
        if node.action.effect:
            self._effects[former] = node
        return True

    def _add(self, cls: Class) -> Class:
        self._classes[cls.signature] = cls
        return cls

    def _effect(
        self, signature: Signature, operands: tuple[Class, ...], views: tuple[View, ...], node: Node
    ) -> Class:
        """The first class with this signature that no other effect is in."""
        repeat = 0
        while cls := self._classes.get(self.repeated(signature, repeat)):
            other = self._effects[cls]
            if other is node or other.removed or other.cls is not cls:
                break
            repeat += 1
        else:
            signature = self.repeated(signature, repeat)
            cls = self._add(Class(signature, node.action, operands, views, node.view, node))
            cls.repeat = repeat
        self._effects[cls] = node
        return cls

    def repeated(self, signature: Signature, repeat: int) -> Signature:
        """Each repetition of an effect has a label of its own."""
        if not repeat:
            return signature
        return self.actions.label((signature[0], repeat)), *signature[1:]

    def _move(self, node: Node, cls: Class, source: View) -> tuple[Class, View]:
        shown, strided = source, True
        for move in node.action.moves or ():
            moved = move.apply(shown)
            if moved is None:
                cls, arranged = self._arrange(node, cls, shown.reshaped(move.source))
                moved, strided = move.apply(arranged), False
                if moved is None:
                    raise misfit(node.instruction)
            shown = moved
        shown = shown.reshaped(node.action.shape.dims)
        if strided:
            node.action.moved[source] = shown
        return cls, shown

    def _arrange(self, node: Node, cls: Class, source: View) -> tuple[Class, View]:
        """A class whose array is this view written out. It never has members."""
        shown = written_out(source.dims, source.spread, source.devices)
        if source is shown or len(source.modes) < 2:
            return cls, source
        shape = parse_shape(array_type(cls.action.shape.dtype, source.dims))
        action = self.actions.structural(Kind.ARRANGE, shape)
        observed = self.observe(action, (cls,), (source,))
        assert observed is not None
        arranged = self._classes.get(observed[0]) or self._add(
            Class(observed[0], action, (cls,), (source,), shown, node)
        )
        return arranged, shown


def transfer(former: Class, shown: View, node: Node) -> Transfer:
    """For a node that had the view `shown` on the class `former`."""
    devices = max(shown.devices, node.view.devices)
    modes = compose(inverse(shown.over(devices)), node.view.over(devices))
    whole = modes is not None and extent(modes) == node.cls.size
    return Transfer(former, node.cls, modes if whole else None)


_UNIQUE = Kind.CARRY, Kind.ELIDED
