"""A transpose that XLA moves past the elementwise work after it.

XLA wraps that work in a move and its inverse, and a later pass cancels the inverse against the
program's own move. The move that is left does what the program's did.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.changes import Change
from covan_jax.engine.graph.nodes import Node, by_number
from covan_jax.engine.lineage.lineage import Lineage
from covan_jax.engine.match.pairing import Pairing


def sunk_moves(
    change: Change, pairing: Pairing, old: dict[Node, Lineage], new: Callable[[Node], Lineage]
) -> Iterator[tuple[Node, Node | None]]:
    """Each old move that went in this way, with the node that carries it on, if that is left."""
    added_no_ops = [
        node
        for node in sorted(pairing.no_ops, key=by_number)
        if node.action.opcode == "transpose" and node in old and not old[node].work
    ]
    cancelled = Counter((old[node].created, node.shape.dims) for node in added_no_ops)
    for inverse in added_no_ops:
        (move,) = change.old_operands(inverse)
        if move not in pairing.no_ops or move.live or not old[move].own:
            continue
        added = (
            node
            for node in _moves_after(pairing.absorbed.get(move, []))
            if node.action.opcode == move.action.opcode
            and node.shape.dims == move.shape.dims
            and new(node).created == old[inverse].created
        )
        heir = min(added, key=by_number, default=None)
        # In `(x.T + 1).T` the move that would be left cancels too, so they are no-ops after all.
        itself = int(inverse.shape.dims == move.shape.dims)
        if heir or cancelled[old[inverse].created, move.shape.dims] == itself:
            yield move, heir


def _moves_after(readers: list[Node]) -> Iterator[Node]:
    """Those that follow the readers with no other work in between."""
    pending = [user for reader in readers for user in reader.users]
    while pending:
        node = pending.pop()
        if node.live and node.action.kind is Kind.MOVE:
            yield node
            pending += node.users
