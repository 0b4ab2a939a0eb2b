"""Equal carries in one stage. A signature cannot see round a cycle, so the solver finds them."""

from collections import defaultdict
from collections.abc import Hashable

import coalgebra
from covan_jax.engine.graph.actions import Kind
from covan_jax.engine.graph.nodes import Class, Context, Loop, Node
from covan_jax.engine.graph.systems import State, state_of, system_from

_LOOKAHEAD = 4  # steps, in which nearly all carries that differ show it


def twin_carries(loops: list[Loop]) -> dict[Node, Class]:
    """For a carry, the class of the first that is bisimilar to it, in its loop or an equal loop."""
    loops = sorted(loops, key=lambda loop: loop.depth)
    carries = {loop: [node for node in loop.cycle() if node.live] for loop in loops}
    if not _may_have_twins([node.cls for nodes in carries.values() for node in nodes]):
        return {}
    system, states = system_from((n.cls for nodes in carries.values() for n in nodes), _describe)
    blocks = coalgebra.bisimulation(system)
    kinds: dict[Context | None, Hashable] = {}
    first: dict[Hashable, Class] = {}
    twins = {}
    for loop, nodes in carries.items():
        own = [blocks[states[node.cls]] for node in nodes]
        kind = kinds[loop.test] = kinds.get(loop.parent), frozenset(own)
        for node, block in zip(nodes, own):
            if first.setdefault((kind, block), node.cls) is not node.cls:
                twins[node] = first[kind, block]
    return twins


def _describe(cls: Class) -> State:
    """What is made outside all loops has been classified already."""
    settled = not cls.node.context.loop and cls.action.kind is not Kind.CARRY
    return State(cls, []) if settled else state_of(cls)


def _may_have_twins(carries: list[Class]) -> bool:
    alike = defaultdict(list)
    for carry in dict.fromkeys(carries):
        alike[carry.action, carry.operands[0], carry.views[0]].append(carry)
    for group in alike.values():
        if len(group) > 1 and len({_shape_of(carry, _LOOKAHEAD) for carry in group}) < len(group):
            return True
    return False


def _shape_of(cls: Class, steps: int) -> Hashable:
    observation, successors = _describe(cls)
    if not steps:
        return observation
    return observation, frozenset((k, _shape_of(other, steps - 1)) for k, other in successors)
