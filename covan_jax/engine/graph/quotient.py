"""A stage's tensors, in classes of those that are bisimilar up to an index map."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import NamedTuple

import coalgebra
from covan_jax.engine.graph.actions import Action, Form, Kind, misfit
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.loops import Loop
from covan_jax.engine.graph.views import View, plain_view, view
from covan_jax.modes import extent
from hlo import parse_shape, semantics

_UNIQUE = Kind.CARRY, Kind.ELIDED
_CONSTANT = Kind.CONSTANT  # looking up a member of an enum is slow


class Definition(NamedTuple):
    """How the first node of a class is computed."""

    action: Action
    classes: tuple[int, ...]  # of the operands
    views: tuple[View, ...]  # of the operands, on their classes
    view: View  # of the result, on this class
    node: int


_definition = partial(tuple.__new__, Definition)  # skips a call into Python


def observe(
    actions: Actions, action: Action, classes: tuple[int, ...], views: tuple[View, ...]
) -> tuple[tuple[int, ...], View] | None:
    """A state's signature, which is its label and its successors, and its view on its class."""
    order = (classes[0] > classes[1]) - (classes[0] < classes[1]) if action.commutative else 0
    try:
        form: Form | None = action.forms[views, order]
    except KeyError:
        form = action.forms[views, order] = actions.form(action, views, order)
    if form is None:
        return None
    label, swapped, shown = form
    return (label, *(classes[::-1] if swapped else classes)), shown


def repeated(actions: Actions, signature: tuple[int, ...], repeat: int) -> tuple[int, ...]:
    """Two effects are two, however alike, so each repetition has a label of its own."""
    return (actions.label((signature[0], repeat)), *signature[1:]) if repeat else signature


class Quotient:
    """A class stands for a flat array, of which each of its nodes is a view.

    Classes are numbered in the order of their first nodes.
    """

    def __init__(self, graph: Graph, actions: Actions) -> None:
        self.graph, self.actions = graph, actions
        # A sweep cannot see round a cycle, so it is told which carries the solver found equal.
        self._refine({})
        if twins := self._twin_carries():
            del self.live
            self._refine(twins)

    def _refine(self, twins: dict[int, int]) -> None:
        self.sweep = coalgebra.Sweep()
        self.definitions: list[Definition] = []
        self.classes: list[int] = []  # by node
        self.views: list[View] = []
        self.bases: list[int] = []  # the nearest node below that is not silent
        self.loop_of: dict[int, Loop] = {}  # by the class of a carry or an exit
        self.repeats: dict[int, int] = {}  # by the class of an effect: how many like it came before
        self._twins, self._effects = twins, Counter[Hashable]()
        self._classify_nodes()
        for loop in self.graph.loops:
            self._close(loop)

    def __len__(self) -> int:
        return len(self.definitions)

    def _classify_nodes(self) -> None:
        classes, views, bases = self.classes, self.views, self.bases
        definitions, classify = self.definitions, self.sweep.classify
        leaves: dict[Action, tuple[int, View]] = {}
        for node, (action, operands) in enumerate(zip(self.graph.actions, self.graph.operands)):
            base = node
            if action.moves is not None:
                (x,) = operands
                found, shown, base = classes[x], action.moved.get(views[x]), bases[x]
                if shown is None:
                    found, shown = self._move(node, action, found, views[x])
            elif action.kind is _CONSTANT:
                found, shown = leaves.get(action) or leaves.setdefault(
                    action, self._classify(node, action, ())
                )
            elif len(operands) == 2 and not action.effect:
                # `_classify` written out for the commonest case.
                x, y = operands
                a, b, read = classes[x], classes[y], (views[x], views[y])
                form = action.forms.get((read, (a > b) - (a < b) if action.commutative else 0))
                if form is None:
                    found, shown = self._classify(node, action, operands)
                else:
                    label, swapped, shown = form
                    found = classify((label, b, a) if swapped else (label, a, b))
                    if found == len(definitions):
                        definitions.append(_definition((action, (a, b), read, shown, node)))
            else:
                found, shown = self._classify(node, action, operands)
            classes.append(found)
            views.append(shown)
            bases.append(base)

    def _classify(self, node: int, action: Action, operands: tuple[int, ...]) -> tuple[int, View]:
        if action.kind in _UNIQUE:
            definition = Definition(action, (), (), plain_view(action.shape.dims), node)
            return self._intern((-1, self._twins.get(node, node)), definition), definition.view
        classes = tuple(map(self.classes.__getitem__, operands))
        views = tuple(map(self.views.__getitem__, operands))
        observed = observe(self.actions, action, classes, views)
        if observed is None:
            classes, views = zip(*(self._arrange(node, c, v) for c, v in zip(classes, views)))
            observed = observe(self.actions, action, classes, views)
            if observed is None:  # plain views always line up
                raise misfit(self.graph.instructions[node])
        signature, shown = observed
        if action.effect:
            self.repeats[len(self)] = repeat = self._effects[signature]
            self._effects[signature] += 1
            signature = repeated(self.actions, signature, repeat)
        found = self.sweep.classify(signature)
        if found == len(self.definitions):
            self.definitions.append(_definition((action, classes, views, shown, node)))
        return found, shown

    def _intern(self, signature: tuple[int, ...], definition: Definition) -> int:
        found = self.sweep.classify(signature)
        if found == len(self.definitions):
            self.definitions.append(definition)
        return found

    def _move(self, node: int, action: Action, found: int, source: View) -> tuple[int, View]:
        modes, strided = source.modes, True
        for move in action.moves or ():
            moved = move.apply(modes)
            if moved is None:
                found, arranged = self._arrange(node, found, view(move.source, modes))
                moved, strided = move.apply(arranged.modes), False
                if moved is None:
                    raise misfit(self.graph.instructions[node])
            modes = moved
        shown = view(action.shape.dims, modes)
        if strided:
            action.moved[source] = shown
        return found, shown

    def _arrange(self, node: int, found: int, source: View) -> tuple[int, View]:
        """A class whose array is this view written out."""
        shown = plain_view(source.dims)
        if source is shown or len(source.modes) < 2:
            return found, source
        dtype = self.definitions[found].action.shape.dtype
        shape = parse_shape(f"{dtype}[{','.join(map(str, source.dims))}]")
        action = self.actions.structural(Kind.ARRANGE, shape)
        observed = observe(self.actions, action, (found,), (source,))
        assert observed is not None
        return self._intern(
            observed[0], Definition(action, (found,), (source,), shown, node)
        ), shown

    def _close(self, loop: Loop) -> None:
        for node in (*loop.carries, *loop.exits):
            found, operands = self.classes[node], self.graph.operands[node]
            if self.graph.actions[node].moves is None and self.definitions[found].node == node:
                self.loop_of[found] = loop
                self.definitions[found] = self.definitions[found]._replace(
                    classes=tuple(self.classes[node] for node in operands),
                    views=tuple(self.views[node] for node in operands),
                )

    def carries(self, loop: Loop) -> list[int]:
        """The live classes that go round a loop."""
        nodes = (node for node in loop.carries if self.graph.actions[node].kind is Kind.CARRY)
        return [
            found
            for found in dict.fromkeys(map(self.classes.__getitem__, nodes))
            if self.live[found]
        ]

    def _twin_carries(self) -> dict[int, int]:
        """For a carry, the first that is bisimilar to it, in its loop or in an equal loop."""
        loops = sorted(self.graph.loops, key=lambda loop: loop.carries[:1])
        carried = [self.definitions[found] for loop in loops for found in self.carries(loop)]
        if len({(it.action, it.classes[0], it.views[0]) for it in carried}) == len(carried):
            return {}
        states = [
            found for found in range(self.classes[carried[0].node], len(self)) if self.live[found]
        ]
        blocks = dict(
            zip(states, coalgebra.bisimulation(coalgebra.System(*self.system(states, 0))))
        )
        first: dict[Hashable, int] = {}
        kinds: dict[Loop | None, Hashable] = {None: None}
        twins = {}
        for loop in loops:
            kinds[loop] = (
                kinds[loop.parent],
                frozenset(blocks[found] for found in self.carries(loop)),
            )
            for found in self.carries(loop):
                node = self.definitions[found].node
                if first.setdefault((kinds[loop], blocks[found]), node) != node:
                    twins[node] = first[kinds[loop], blocks[found]]
        return twins

    def size(self, found: int) -> int:
        return extent(self.definitions[found].view.modes)

    def is_fill(self, node: int) -> bool:
        """Whether it is a scalar constant or a broadcast of one. XLA shares those freely."""
        action = self.definitions[self.classes[node]].action
        return action.kind is _CONSTANT and (action.uniform or action.shape.size <= 1)

    def carried_over(self, graph: Graph) -> "Quotient | None":
        """The same classes for a graph with the same nodes, as after a pass that only annotates."""
        old = self.graph
        if (graph.actions, graph.operands, graph.roots()) != (
            old.actions,
            old.operands,
            old.roots(),
        ):
            return None
        same = copy(self)
        loops = dict(zip(old.loops, graph.loops))
        same.graph, same.loop_of = graph, {c: loops[loop] for c, loop in self.loop_of.items()}
        return same

    @cached_property
    def live(self) -> list[bool]:
        """By class: whether an output or an effect depends on it."""
        live, todo = [False] * len(self), [self.classes[node] for node in self.graph.roots()]
        while todo:
            found = todo.pop()
            if not live[found]:
                live[found] = True
                todo += self.definitions[found].classes
        return live

    @cached_property
    def users(self) -> list[list[int]]:
        """By class: the live classes that read it."""
        users: list[list[int]] = [[] for _ in self.definitions]
        for found, (definition, live) in enumerate(zip(self.definitions, self.live)):
            if live:
                for operand in definition.classes:
                    users[operand].append(found)
        return users

    @cached_property
    def literal(self) -> list[int]:
        """By class: how many steps compute it from printed constants alone, or 0 if none do."""
        steps: list[int] = []
        for action, classes, _, _, _ in self.definitions:
            if not classes:
                steps.append(action.kind is _CONSTANT or action.opcode == "iota")
            elif not steps[classes[0]] or action.kind is Kind.CARRY or action.effect:
                steps.append(0)
            else:
                below = [steps[operand] for operand in classes]
                steps.append(min(below) and 1 + max(below))
        return steps

    @cached_property
    def rounding(self) -> dict[int, float]:
        """By class: the coarsest precision that a silent conversion gives it."""
        rounding: dict[int, float] = {}
        for action, found in zip(self.graph.actions, self.classes):
            if action.opcode == "convert" and action.moves is not None:
                rounding[found] = max(rounding.get(found, 0), semantics.epsilon(action.shape.dtype))
        return rounding

    def system(
        self, states: Sequence[int], first: int, outside: Callable[[int], Hashable] = int
    ) -> tuple[list[Hashable], list[tuple[int, Hashable, int]]]:
        """Some classes as states numbered from `first`. Others are observed as `outside`."""
        numbers = {found: first + n for n, found in enumerate(states)}
        observations: list[Hashable] = []
        transitions: list[tuple[int, Hashable, int]] = []
        for found in states:
            action, classes, views, _, node = self.definitions[found]
            label: Hashable = self.sweep.signatures[found][0]
            if action.kind is Kind.CARRY:
                label = action, views, self.loop_of[found].depth
            elif action.kind is Kind.ELIDED or action.effect:
                label = id(self), node
            else:
                classes = self.sweep.signatures[found][1:]
            # Which of two equally read operands comes first depends on their numbers.
            unordered = action.commutative and action.elementwise and views[0] is views[1]
            edges = [(0 if unordered else k, operand) for k, operand in enumerate(classes)]
            seen = frozenset((k, outside(c)) for k, c in edges if c not in numbers)
            observations.append((label, seen))
            transitions += [(numbers[found], k, numbers[c]) for k, c in edges if c in numbers]
        return observations, transitions
