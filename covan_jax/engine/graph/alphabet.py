"""The actions and labels of the stages that are to be compared, each kept once."""

from collections.abc import Hashable

from covan_jax.engine.graph.actions import PLACEMENT, Action, Form, Function, Kind, describe
from covan_jax.engine.graph.forms import loop_nest
from covan_jax.engine.graph.placement import Placement
from covan_jax.engine.graph.tilings import Tile
from covan_jax.engine.graph.views import View, plain_view, view
from hlo import Computation, Instruction, Operation, Shape, semantics, split_operand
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
            self._by_behaviour[key] = Action(kind, opcode, (opcode, name), shape, moves=moves)
        return self._by_behaviour[key]

    def argument(self, number: int, leaf: int, shape: Shape) -> Action:
        """A device's part of an argument is a view of the whole, and so in its class."""
        tiling = self.placement.tiling(number, leaf, shape)
        whole = tiling.padded if tiling else shape.dims
        key = Kind.PARAMETER, number, leaf, shape.dtype, shape.dims, tiling
        if key not in self._by_behaviour:
            placed = Tile(tiling).apply(plain_view(whole)) if tiling else plain_view(whole)
            name = "parameter", number, leaf, whole
            self._by_behaviour[key] = Action(Kind.PARAMETER, name[0], name, shape, placed=placed)
        return self._by_behaviour[key]

    def crossings(self, line: Instruction, given: list[Instruction]) -> list[Action]:
        """For each tensor, the silent step into or out of a `shard_map`, if the line is that."""
        actions = []
        for move, shape in zip(self.placement.crossings(line, given), line.shape.leaves()):
            action = Action(Kind.MOVE, "shard_map", "shard_map", shape, moves=(move,))
            actions.append(self._by_behaviour.setdefault((move, shape.dtype), action))
        return actions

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
        use = instruction.operation, operands, called, result
        action = self._of_use.get(use)
        if action is None:
            action = describe(instruction, operands, called, result)
            behaviour = (
                (action.kind, action.opcode, action.name, action.shape.dtype, action.shape.dims),
                (action.moves, str(action.axes), result),
                tuple((shape.dtype, shape.dims) for shape in operands if action.moves is None),
            )
            if action.moves is None and behaviour not in self._by_behaviour:
                action.bound = semantics.Bound(instruction, operands, module)
            action = self._of_use[use] = self._by_behaviour.setdefault(behaviour, action)
            if instruction.opcode in _SELF_CONTAINED and result is None:
                self.of_operation[instruction.operation] = action
        return action

    def form(self, action: Action, views: tuple[View, ...], order: int) -> Form | None:
        """`order` compares the classes of two operands, to settle a tie between their places."""
        if action.placed:
            return Form(self.label(action.name), False, action.placed)
        if action.axes is None and not action.elementwise:
            read = tuple((operand.dims, operand.modes) for operand in views)
            dims = action.shape.dims
            repeats = action.fill and action.shape.size > 1
            shown = view(dims, ((action.shape.size, 0),)) if repeats else plain_view(dims)
            label: Hashable = action.name, read, dims
            if action.kind in (Kind.CONSTANT, Kind.ARRANGE):  # a flat array, whatever its shape
                label = action.name, tuple(operand.modes for operand in views)
            return Form(self.label(label), False, shown)
        nests = [loop_nest(action.axes, views, action.shape.dims)]
        if action.commutative:
            mirrored = action.axes and [
                axis._replace(operands={1 - k: d for k, d in axis.operands.items()})
                for axis in action.axes
            ]
            nests.append(loop_nest(mirrored, views[::-1], action.shape.dims))
        choices = [
            (nest[0], order * (-1 if swapped else 1), nest[1].modes, bool(swapped))
            for swapped, nest in enumerate(nests)
            if nest is not None
        ]
        if not choices:
            return None
        loops, _, modes, swapped = min(choices)
        return Form(self.label((action.name, loops)), swapped, view(action.shape.dims, modes))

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
