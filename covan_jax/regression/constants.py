"""Edits that change a constant, such as an epsilon: every later tensor differs, but no step."""

from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.graph import Graph


def pair_up_to_constants(old: Graph, new: Graph) -> dict[int, int] | None:
    """By new node the old one in its place. None if more than constants differ."""
    ends = (old.parameters, new.parameters), (old.effects, new.effects), (old.outputs, new.outputs)
    todo = [pair for olds, news in ends for pair in zip(olds, news)]
    if any(len(olds) != len(news) for olds, news in ends) or any(
        _change(old, a, new, b) for a, b in todo
    ):
        return None
    partners: dict[int, int] = {}
    while todo:
        a, b = todo.pop()
        if partners.get(b) == a:
            continue
        was, now = old.actions[a], new.actions[b]
        constants = was.kind is now.kind is Kind.CONSTANT and was.shape.dims == now.shape.dims
        if not (constants or was is now) or len(old.operands[a]) != len(new.operands[b]):
            return None
        # A constant serves all that ask for its value, so it alone may have several partners.
        if partners.setdefault(b, a) != a and constant_under(new, b) is None:
            return None
        todo += zip(old.operands[a], new.operands[b])
    return partners


def changed_constants(old: Graph, a: int, new: Graph, b: int) -> list[str]:
    """In words, the constants that node `b` computes with, in place of those of `a`."""
    operands = zip(old.operands[a], new.operands[b]) if new.actions[b].moves is None else ()
    return list(filter(None, (_change(old, was, new, now) for was, now in operands)))


def constant_under(graph: Graph, node: int) -> int | None:
    """The constant that the node is a view of."""
    while graph.actions[node].moves is not None:
        node = graph.operands[node][0]
    return node if graph.actions[node].kind is Kind.CONSTANT else None


def _change(old: Graph, a: int, new: Graph, b: int) -> str:
    was, now = constant_under(old, a), constant_under(new, b)
    if was is None or now is None or old.actions[was].name == new.actions[now].name:
        return ""
    if old.shapes[was].dims or new.shapes[now].dims:
        return "another constant array"
    before, after = old.instructions[was].operation, new.instructions[now].operation
    return f"{after.literal} in place of {before.literal}"
