"""The actions and labels of the stages that are to be compared, each kept once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from covan_jax.engine.graph.actions import PLACEMENT, Action, Form, Function, Kind, describe
from covan_jax.engine.graph.devices import Mask, either
from covan_jax.engine.graph.exchanges import from_summands, to_summands
from covan_jax.engine.graph.forms import loop_nest
from covan_jax.engine.graph.lifting import nest_on_devices
from covan_jax.engine.graph.placement import Placement
from covan_jax.engine.graph.tilings import Tile, Untile
from covan_jax.engine.graph.views import View, plain_view, view, written_out
from covan_jax.modes import joined
from hlo import Computation, Instruction, Module, Operation, Shape, semantics, split_operand
from hlo.semantics.interpreter import Computations

# The operation alone tells what these do, whatever the shapes of their operands.
_SELF_CONTAINED = (semantics.ELEMENTWISE - {"clamp", "compare", "convert", "select"}) | {
    "broadcast",
    "constant",
    "reshape",
    "transpose",
}


class Actions:
    def __init__(self) -> None:
        self.placement = Placement()
        self.of_operation: dict[Operation, Action] = {}
        self._of_use: dict[Hashable, Action] = {}
        self._by_behaviour: dict[Hashable, Action] = {}
        self._labels: dict[Hashable, int] = {}
        self._functions: dict[Hashable, Function] = {}

    def label(self, description: Hashable) -> int:
        return self._labels.setdefault(description, len(self._labels))

    def structural(self, kind: Kind, shape: Shape, name: Hashable = None) -> Action:
        """The action of a state that is no instruction of its own."""
        key = kind, name, shape.dtype, shape.dims
        if key not in self._by_behaviour:
            moves = () if kind in (Kind.PASS, Kind.COPY) else None
            opcode = kind.name.lower()
            action = Action(kind, opcode, (opcode, name), shape, moves=moves)
            action.elementwise = kind in (Kind.EXIT, Kind.BRANCH)
            self._by_behaviour[key] = action
        return self._by_behaviour[key]

    def argument(self, number: int, leaf: int, shape: Shape) -> Action:
        """A device's part of an argument is a view of the whole, and so in its class."""
        tiling, summed = (
            self.placement.tiling(number, leaf, shape),
            self.placement.summed(number, leaf),
        )
        key = Kind.PARAMETER, number, leaf, shape.dtype, shape.dims, tiling, summed
        if key not in self._by_behaviour:
            whole = tiling.padded if tiling else shape.dims
            placed = Tile(tiling).apply(plain_view(whole)) if tiling else plain_view(whole)
            if tiling and summed:  # a summand is a tensor of its own
                spread = either((*tiling.tiles, summed), tiling.devices)
                placed = written_out(shape.dims, spread, tiling.devices)
            name = "parameter", number, leaf, whole, summed
            self._by_behaviour[key] = Action(Kind.PARAMETER, name[0], name, shape, placed=placed)
        return self._by_behaviour[key]

    def crossings(self, line: Instruction, operands: Sequence[Shape]) -> list[list[Action]]:
        """For each tensor, its steps into or out of a `shard_map`, if the line is such a border."""
        steps, crossings = [], self.placement.crossings(line, operands)
        for (entering, tiling, summed), given, shape in zip(
            crossings, operands, line.shape.leaves()
        ):
            move = Tile(tiling) if entering else Untile(tiling)
            action = Action(Kind.MOVE, "shard_map", "shard_map", shape, moves=(move,))
            steps.append([self._by_behaviour.setdefault((move, shape.dtype), action)])
            if summed and entering:
                steps[-1].append(self._collective(to_summands(shape, summed, tiling.devices)))
            elif summed:
                steps[-1].insert(0, self.all_reduce(given, summed))
        return steps

    def all_reduce(self, shape: Shape, summed: Mask) -> Action:
        return self._collective(from_summands(shape, summed, self.placement.devices))

    def _collective(self, module: Module) -> Action:
        return self.of(module.entry.root, (module.entry.parameters[0].shape,), module)

    def of(
        self,
        instruction: Instruction,
        operands: tuple[Shape, ...],
        module: Computations,
        result: int | None = None,
    ) -> Action:
        """The action that gives the instruction's value, or leaf `result` of its tuple."""
        called: tuple[Function, ...] = ()
        if instruction.called:
            called = tuple([self._function(module[name], module) for name in instruction.called])
        devices = self.placement.devices
        use = instruction.operation, operands, called, result, devices
        action = self._of_use.get(use)
        if action is None:
            action = describe(instruction, operands, called, result, devices)
            behaviour = (
                (action.kind, action.opcode, action.name, action.shape.dtype, action.shape.dims),
                (action.moves, str(action.axes), action.devices, action.exchange, result),
                tuple((shape.dtype, shape.dims) for shape in operands if action.moves is None),
            )
            if action.moves is None and behaviour not in self._by_behaviour:
                action.bound = semantics.Bound(instruction, operands, module)
            if action.exchange:
                self.placement.meshes.add(action.exchange.involved)
            action = self._of_use[use] = self._by_behaviour.setdefault(behaviour, action)
            if instruction.opcode in _SELF_CONTAINED and result is None:
                self.of_operation[instruction.operation] = action
        return action

    def summed(self, action: Action, digits: Mask) -> Action:
        """The sum of what an action gives on the devices that differ in these digits."""
        if (action, digits) not in self._by_behaviour:
            self._by_behaviour[action, digits] = replace(action, summed=digits, forms={})
        return self._by_behaviour[action, digits]

    def form(self, action: Action, views: tuple[View, ...], order: int) -> Form | None:
        """`order` compares the classes of two operands, to settle a tie between their places."""
        dims = action.shape.dims
        if action.placed:
            return Form(self.label(action.name), False, action.placed)
        if action.kind is Kind.ARRANGE:  # a flat array, whatever its shape
            (source,) = views
            modes = joined([*(digit for digit in source.spread if digit[1]), *source.local])
            shown = written_out(dims, source.spread, source.devices)
            return Form(self.label((action.name, modes)), False, shown)
        on_devices = action.devices > 1 or any(operand.spread for operand in views)
        if action.summed and not on_devices:
            return None
        if action.axes is None and not action.elementwise and not on_devices:
            read = tuple((operand.dims, operand.modes) for operand in views)
            repeats = action.fill and action.shape.size > 1
            shown = view(dims, ((action.shape.size, 0),)) if repeats else plain_view(dims)
            label = (action.name, ()) if action.kind is Kind.CONSTANT else (action.name, read, dims)
            return Form(self.label(label), False, shown)
        sides = [(action.axes, views)]
        if action.commutative:
            mirrored = action.axes and [
                axis._replace(operands={1 - k: d for k, d in axis.operands.items()})
                for axis in action.axes
            ]
            sides.append((mirrored, views[::-1]))
        if on_devices:
            nests = [nest_on_devices(action, axes, read) for axes, read in sides]
        else:
            nests = [loop_nest(axes, read, dims) for axes, read in sides]
        choices = [
            (nest[0], order * (-1 if swapped else 1), nest[1].modes, bool(swapped), nest[1])
            for swapped, nest in enumerate(nests)
            if nest is not None
        ]
        if not choices:
            return None
        loops, _, _, swapped, shown = min(choices)
        return Form(self.label((action.name, loops)), swapped, shown)

    def _function(self, computation: Computation, module: Computations) -> Function:
        key = computation, *[self._function(module[name], module) for name in computation.called]
        if key not in self._functions:
            combiner = semantics.combiner(computation, module)
            self._functions[key] = combiner or self._term(computation, module), combiner
        return self._functions[key]

    def _term(self, computation: Computation, module: Computations) -> int:
        terms: dict[str, int] = {}
        for step in computation.instructions:
            reads = map(split_operand, step.operands)
            operands = tuple((terms[name], path) for name, path in reads)
            kept = tuple(item for item in step.attributes.items() if item[0] not in PLACEMENT)
            called = tuple(self._function(module[name], module) for name in step.called)
            shape = tuple((leaf.dtype, leaf.dims) for leaf in step.shape.leaves())
            opcode = "bitcast" if step.opcode == "bitcast-convert" else step.opcode
            term = opcode, shape, step.operation.literal, kept, called, operands
            terms[step.name] = self.label(term)
        return terms[computation.root.name]
