"""Why XLA added a copy, read off the final graph."""

from collections.abc import Iterable

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Node
from hlo.opcodes import IN_PLACE


def causes_of_copy(copy: Node) -> list[Node]:
    """A change of layout serves what reads it. Any other copy keeps a write from a read."""
    (source,) = copy.operands
    if (
        copy.action.kind is not Kind.COPY
        or copy.shape.minor_to_major != source.shape.minor_to_major
    ):
        return _readers([copy]) or [source.base]
    buffer = _buffer(copy)
    writers = [node for node in buffer if node.action.opcode in IN_PLACE]
    updates = [node.operands[1].base for node in buffer if node.action.kind is Kind.CARRY]
    written = [node for node in updates if node.action.kind is Kind.WORK]
    return [*writers, *_readers(buffer), *written] or [source.base]


def _readers(nodes: Iterable[Node]) -> list[Node]:
    """The work that reads these, through silent steps."""
    readers, pending = [], list(nodes)
    while pending:
        for user in pending.pop().users:
            if user.action.silent:
                pending.append(user)
            elif user.action.kind is Kind.WORK:
                readers.append(user)
    return readers


def _buffer(copy: Node) -> set[Node]:
    """The nodes that could all live in one buffer but for the copies among them.

    It ends at a write in place, except where a loop brings that write round to its readers.
    """
    buffer, pending = set(), [copy]
    while pending:
        node = pending.pop()
        if node in buffer:
            continue
        buffer.add(node)
        if node.action.kind is Kind.CARRY:
            pending.append(node.operands[1])
        elif node.action.moves == () and node.operands[0].action.kind is not Kind.CONSTANT:
            pending += node.operands
        if node.action.opcode not in IN_PLACE:
            pending += [user for user in node.users if _takes_buffer(user, node)]
    return buffer


def _takes_buffer(user: Node, node: Node) -> bool:
    if user.action.kind is Kind.CARRY:
        return node in user.operands[:2]
    return user.operands[0] is node and (user.action.moves == () or user.action.opcode in IN_PLACE)
