"""Unfolds a module into a graph: each call site gets its own nodes, and tuples dissolve."""

from collections.abc import Sequence
from dataclasses import dataclass

from covan_jax.engine.graph.actions import COLLECTIVES, Action, Kind, result_shape
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.graph import Graph, Row, Value, element, pick
from covan_jax.engine.graph.limits import check_limits
from covan_jax.engine.graph.loops import Loop, simplify_loop
from covan_jax.engine.graph.templates import template_of
from hlo import Computation, Instruction, Module, Shape, leaves, semantics, shaped_like

_COMBINED = COLLECTIVES - {"all-to-all", "ragged-all-to-all"}


def unfold(module: Module, actions: Actions, listed: bool = False) -> Graph:
    check_limits(module)
    unfolding = _Unfolding(actions, listed)
    graph, site = unfolding.graph, _Site(module)
    arguments = [unfolding.parameter(p, n, site) for n, p in enumerate(module.entry.parameters)]
    graph.parameters = list(leaves(tuple(arguments)))
    graph.outputs = list(leaves(unfolding.computation(module.entry, arguments, site)))
    return graph


@dataclass(slots=True)
class _Site:
    """Where a computation is being unfolded."""

    module: Module
    fusion: Instruction | None = None
    library_call: Instruction | None = None  # which all the nodes belong to
    loop: Loop | None = None
    prefix: str = ""
    row: Row | None = None


class _Unfolding:
    def __init__(self, actions: Actions, listed: bool) -> None:
        self.actions, self.listed, self.graph = actions, listed, Graph()
        self.earlier, actions.templates = actions.templates, {}

    def computation(
        self, computation: Computation, arguments: Sequence[Value], site: _Site
    ) -> Value:
        values: dict[str, Value] = {}
        rows: dict[str, Row] = {}
        graph, known, lookup = self.graph, self.actions.of_operation.get, values.__getitem__
        listed, owner = self.listed and site.library_call is None, site.library_call
        for instruction in computation.instructions:
            operation, names = instruction.operation, instruction.operands
            try:
                if len(names) == 2:  # written out for speed
                    operands: tuple[Value, ...] = values[names[0]], values[names[1]]
                else:
                    operands = (values[names[0]],) if len(names) == 1 else tuple(map(lookup, names))
            except KeyError:
                operands = tuple(element(values, name) for name in names)
            inner = self._list(instruction, rows, site) if listed else site
            if (action := known(operation)) is not None:
                value: Value = len(graph.actions)
                graph.actions.append(action)
                graph.operands.append(operands if operation.shape.size else ())
                graph.shapes.append(operation.shape)
                graph.instructions.append(owner or instruction)
                graph.fusions.append(site.fusion)
            elif (opcode := operation.opcode) == "parameter":
                value = arguments[int(operation.literal)]
            elif opcode == "get-tuple-element":
                value = pick(operands[0], int(operation.attributes["index"]))
            elif opcode == "tuple":
                value = operands
            else:
                value = _RULES.get(opcode, _Unfolding._work)(self, instruction, operands, inner)
            values[instruction.name] = value
            if listed:
                row = rows[instruction.name]
                row.value, row.nodes = value, range(row.nodes.start, len(graph))
        return values[computation.root.name]

    def _list(self, instruction: Instruction, rows: dict[str, Row], site: _Site) -> _Site:
        """Add the instruction's row, and give the site of what it calls."""
        around = site.row
        fusion = around and (around.fusion or (around if site.fusion else None))
        operands = tuple(rows[name.partition("#")[0]] for name in instruction.operands)
        if around and instruction.opcode == "parameter":
            number = int(instruction.operation.literal)
            operands = around.operands[number : number + 1] if site.fusion else ()
        row = Row(site.prefix + instruction.name, instruction, around, fusion, operands)
        row.nodes = range(len(self.graph), 0)
        if around and site.loop:
            row.guarded = around.guarded or around.instruction.opcode == "conditional"
        self.graph.rows.append(row)
        rows[instruction.name] = row
        if not instruction.called:
            return site
        prefix = f"{row.id}/" if instruction.opcode == "call" else site.prefix
        return _Site(site.module, site.fusion, None, site.loop, prefix, row)

    def _list_applied(self, instruction: Instruction, site: _Site) -> None:
        for name in instruction.called:
            rows: dict[str, Row] = {}
            for step in site.module[name].instructions:
                inner = self._list(step, rows, site)
                rows[step.name].applied = True
                self._list_applied(step, inner)

    def node(
        self, action: Action, operands: tuple[int, ...], shape: Shape, at: Instruction, site: _Site
    ) -> int:
        graph = self.graph
        graph.actions.append(action)
        graph.operands.append(operands)
        graph.shapes.append(shape)
        graph.instructions.append(site.library_call or at)
        graph.fusions.append(site.fusion)
        return len(graph.actions) - 1

    def _laid_out(self, value: Value, shape: Shape) -> Value:
        """Actions know no layout, and a bitcast needs that of its operand."""
        for node, leaf in zip(leaves(value), shape.leaves()):
            self.graph.shapes[node] = leaf
        return value

    def parameter(self, instruction: Instruction, number: int, site: _Site) -> Value:
        made = (
            self.node(
                self.actions.structural(Kind.PARAMETER, leaf, (number, k)),
                (),
                leaf,
                instruction,
                site,
            )
            for k, leaf in enumerate(instruction.shape.leaves())
        )
        return shaped_like(instruction.shape, made)

    def _work(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        opcode = instruction.operation.opcode
        if opcode.endswith(("-done", "-update")) and opcode not in ("recv-done", "send-done"):
            return operands[0]
        shape = result_shape(instruction)
        flat = tuple(leaves(operands)) if tuple in map(type, operands) else operands
        if instruction.called and self.listed and site.library_call is None:
            self._list_applied(instruction, site)
        if not shape.elements:  # an empty tuple is the result of a pure effect
            made = self._result(instruction, flat, shape, None, site)
            return () if shape.is_tuple else made
        # Combining collectives changes no tensor, so each part is a state of its own.
        apart = opcode.removesuffix("-start") in _COMBINED
        results = (
            self._result(instruction, flat[k : k + 1] if apart else flat, leaf, k, site)
            for k, leaf in enumerate(shape.leaves())
        )
        return shaped_like(shape, results)

    def _result(
        self, at: Instruction, operands: tuple[int, ...], shape: Shape, k: int | None, site: _Site
    ) -> int:
        graph = self.graph
        action = self.actions.of(at, tuple(map(graph.shapes.__getitem__, operands)), site.module, k)
        node = self.node(action, () if action.kind is Kind.CONSTANT else operands, shape, at, site)
        if action.effect:
            graph.effects.append(node)
        return node

    def _each(self, kind: Kind, value: Value, at: Instruction, site: _Site) -> Value:
        """A new node for each tensor of a value."""
        if isinstance(value, tuple):
            return tuple(self._each(kind, element, at, site) for element in value)
        shape = self.graph.shapes[value]
        return self.node(self.actions.structural(kind, shape), (value,), shape, at, site)

    def _copy(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        if type(operands[0]) is int:
            shape = result_shape(instruction)
            return self.node(
                self.actions.structural(Kind.COPY, shape), operands, shape, instruction, site
            )
        copied = self._each(Kind.COPY, operands[0], instruction, site)
        return self._laid_out(copied, result_shape(instruction))

    def _barrier(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        return self._each(Kind.PASS, operands[0], instruction, site)

    def _call(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        return self.computation(site.module[instruction.called[0]], operands, site)

    def _fusion(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        graph, module, fusion = self.graph, site.module, site.fusion or instruction
        body = module[instruction.called[0]]
        key = _with_callees(body, module) if body.called else body
        reusable = not self.listed and tuple not in map(type, operands)
        if reusable and (template := self.earlier.get(key)):
            self.actions.templates[key] = template
            return template.add_to(graph, operands, fusion)
        first = len(graph.actions)
        inside = _Site(module, fusion, site.library_call, site.loop, site.prefix, site.row)
        value = self.computation(body, operands, inside)
        if reusable:
            self.actions.templates[key] = template_of(graph, first, operands, value)
        return value

    def _custom_call(
        self, instruction: Instruction, operands: tuple[Value, ...], site: _Site
    ) -> Value:
        shapes = [self.graph.shapes[node] for node in leaves(operands)]
        body = semantics.library_body(instruction, shapes) if len(shapes) == len(operands) else None
        if body is None:
            return self._work(instruction, operands, site)
        inside = _Site(body, site.fusion, site.library_call or instruction, site.loop)
        first = len(self.graph)
        value = self.computation(body.entry, operands, inside)
        if len(self.graph) == first:  # an annotation
            return self._each(Kind.PASS, value, instruction, site)
        return self._laid_out(value, instruction.shape)

    def _scope(self, computation: Computation, argument: Value, site: _Site) -> Value:
        first = len(self.graph)
        value = self.computation(computation, [argument], site)
        self.graph.scopes.append(range(first, len(self.graph)))
        return value

    def _conditional(
        self, instruction: Instruction, operands: tuple[Value, ...], site: _Site
    ) -> Value:
        branches = [
            leaves(self._scope(site.module[name], argument, site))
            for name, argument in zip(instruction.called, operands[1:])
        ]
        made = (
            self.node(
                self.actions.structural(Kind.BRANCH, leaf),
                (operands[0], *results),
                leaf,
                instruction,
                site,
            )
            for leaf, *results in zip(instruction.shape.leaves(), *branches)
        )
        return shaped_like(instruction.shape, made)

    def _while(self, instruction: Instruction, operands: tuple[Value, ...], site: _Site) -> Value:
        graph = self.graph
        carried = self._each(Kind.CARRY, operands[0], instruction, site)
        loop = Loop(
            instruction, site.module, site.loop, list(leaves(operands[0])), list(leaves(carried))
        )
        inside = _Site(site.module, site.fusion, site.library_call, loop, site.prefix, site.row)
        condition, body = (site.module[name] for name in instruction.called)
        loop.condition = self._scope(condition, carried, inside)
        updated = self._scope(body, carried, inside)
        for carry, start, update in zip(loop.carries, loop.inputs, leaves(updated)):
            graph.operands[carry] = start, update, loop.condition
        final = self._each(Kind.EXIT, carried, instruction, site)
        loop.exits = list(leaves(final))
        simplify_loop(loop, graph.actions, graph.operands, self.actions)
        graph.loops.append(loop)
        return final


def _with_callees(computation: Computation, module: Module) -> tuple[object, ...]:
    return computation, *[_with_callees(module[name], module) for name in computation.called]


_RULES = {
    "async-start": _Unfolding._call,
    "call": _Unfolding._call,
    "conditional": _Unfolding._conditional,
    "copy": _Unfolding._copy,
    "copy-start": _Unfolding._copy,
    "custom-call": _Unfolding._custom_call,
    "fusion": _Unfolding._fusion,
    "fusion-start": _Unfolding._fusion,
    "opt-barrier": _Unfolding._barrier,
    "while": _Unfolding._while,
}
