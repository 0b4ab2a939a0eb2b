"""One graph for a whole compilation. Going from a stage to the next costs what changed."""

from collections.abc import Iterable

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.changes import Change, Outline
from covan_jax.engine.graph.classes import Quotient, Transfer, transfer
from covan_jax.engine.graph.limits import check_limits
from covan_jax.engine.graph.nodes import Class, Node, by_number, reachable
from covan_jax.engine.graph.twins import twin_carries
from covan_jax.engine.graph.unfolding import Unfolding
from hlo import Module, leaves
from hlo.source import FrameTables


class Graph:
    """`advance` opens a change and `commit` closes it. In between, the change has both stages.

    A rewired node keeps its class, which supposes that its new operands have the values of its
    old ones. Whoever commits has established that, or has called `redo`.
    """

    def __init__(self) -> None:
        actions = Actions()
        self.quotient = Quotient(actions)
        self.unfolding = Unfolding(actions)
        self.outline = Outline([], [], [], [], FrameTables())
        self.module: Module

    @staticmethod
    def of(module: Module) -> "Graph":
        graph = Graph()
        graph.commit(graph.advance(module), ())
        return graph

    def advance(self, module: Module, reuse: bool = True) -> Change:
        """Go on to another module. Without `reuse`, all its nodes are new."""
        check_limits(module)
        self.module = module
        partitions = self.quotient.actions.placement.advance(module)
        reuse = reuse and not partitions
        if not reuse:
            self.unfolding.clear()
        self.unfolding.update(module)
        new, rewired = self._outline(), self.unfolding.rewired
        born, died = _update_liveness(self.outline, new, rewired)
        change = Change(self.outline, new, born, died, rewired, self.unfolding.added, not reuse)
        change.partitions = partitions
        if not _in_order(born, change.added):
            return self.redo(change)
        self.quotient.classify_all(born)
        for loop in new.loops:
            self.quotient.close(loop, only_fresh=True)
        return change

    def redo(self, change: Change) -> Change:
        """The same step with nothing supposed."""
        for node, operands in change.rewired.items():
            node.operands = operands
        for node in change.born:
            node.live = False
        old_nodes = reachable(change.old.roots())
        for node in old_nodes:
            node.live, node.users = True, []
        for node in old_nodes:
            for operand in node.operands:
                operand.users.append(node)
        return self.advance(self.module, reuse=False)

    def commit(self, change: Change, superseded: Iterable[Class]) -> list[Transfer]:
        """Forget the old stage, and those of its classes whose values others now stand for."""
        redefined = bool(change.fresh)
        for cls, gain in change.gains.items():
            cls.members += gain
        for cls in superseded:
            self.quotient.forget(cls)
        self.outline = change.new
        replaced = (
            user for old, new, user in change.edges if (old.cls, old.view) != (new.cls, new.view)
        )
        transfers = self.quotient.repair(replaced)
        self._close_loops()
        if redefined or transfers or change.edges:
            while twins := twin_carries(self.outline.loops):
                transfers += self._merge_carries(twins)
        self.unfolding.release_removed()
        return transfers

    def _outline(self) -> Outline:
        unfolding = self.unfolding
        return Outline(
            list(leaves(tuple(unfolding.arguments))),
            unfolding.outputs,
            list(unfolding.effects),
            list(unfolding.loops.values()),
            self.module.frame_tables,
        )

    def _close_loops(self) -> None:
        for loop in reversed(self.outline.loops):
            self.quotient.close(loop)

    def _merge_carries(self, twins: dict[Node, Class]) -> list[Transfer]:
        transfers = []
        for carry, cls in twins.items():
            former, carry.cls = carry.cls, cls
            former.members -= 1
            cls.members += 1
            transfers.append(transfer(former, carry.view, carry))
        transfers += self.quotient.repair(user for carry in twins for user in carry.users)
        self._close_loops()
        return transfers


def _update_liveness(
    old: Outline, new: Outline, rewired: dict[Node, tuple[Node, ...]]
) -> tuple[list[Node], list[Node]]:
    """Count references from the edges that changed. Gives the nodes that are born, and that die."""
    needed, unneeded = new.roots(), old.roots()
    roots = set(needed)
    for node, operands in rewired.items():
        for operand in node.operands:
            operand.users.append(node)
        for operand in operands:
            operand.users.remove(node)
        needed += node.operands
        unneeded += operands
    born, died = [], []
    while needed:
        node = needed.pop()
        if not node.live:
            node.live = True
            born.append(node)
            for operand in node.operands:
                operand.users.append(node)
            needed += node.operands
            needed += node.siblings

    def is_needed(node: Node) -> bool:
        return bool(node.users) or node in roots

    def kill(node: Node) -> None:
        node.live = False
        died.append(node)
        for operand in node.operands:
            operand.users.remove(node)
        unneeded.extend(node.operands)
        unneeded.extend(node.siblings)

    in_loops = []
    while unneeded:
        node = unneeded.pop()
        if node.live and node not in roots:
            if not node.users and not (node.siblings and any(map(is_needed, node.siblings))):
                kill(node)
            elif node.context.loop or node.action.kind is Kind.CARRY:
                in_loops.append(node)
    # Counting cannot see that a whole cycle has died.
    if any(node.live for node in in_loops):
        for node in reachable(node for node in in_loops if node.live) - reachable(roots):
            kill(node)
    if stillborn := set(born).intersection(died):
        born = [node for node in born if node not in stillborn]
        died = [node for node in died if node not in stillborn]
    return sorted(born, key=by_number), sorted(died, key=by_number)


def _in_order(born: list[Node], added: list[Node]) -> bool:
    """Whether operands come first, which only a node that died and is revived can break."""
    first = added[0].number if added else float("inf")
    for node in born:
        if node.number >= first:
            break
        forward = node.action.kind is Kind.CARRY
        if forward or any(operand.number > node.number for operand in node.operands):
            return False
    return True
