"""What became of the equations that have no instruction in the first stage.

Where the jaxpr feeds a surviving equation from a vanished one, the HLO shows what feeds it instead:
an earlier tensor (the steps between were no-ops), an equal equation's, or a constant.
"""

from collections import defaultdict, deque
from collections.abc import Iterable

import hlo
from covan_jax.capture.schema import ARGUMENT, Capture, Value
from covan_jax.engine.source.labels import Labels
from covan_jax.record.tables import Equation, Fate
from hlo import opcodes

Tensor = tuple[int, int]

_CONSTANT = -2  # beside equations and ARGUMENT, what can feed an instruction
_RANKED: tuple[Fate, ...] = ("no-op", "merged", "rewritten", "folded", "unknown", "dead")
_LOOPS = {"scan", "while"}
_WRITES = {"addupdate", "swap"}  # to a `Ref`, whose reads the data flow does not show
_BOUNDARIES = opcodes.CONTROL_FLOW | {"custom-call"}
# One of these alone changes a tensor though not its type, so its consumer took its work over.
_INVOLUTIONS = {"conj", "neg", "not", "rev", "transpose"}


def decide_fates(
    capture: Capture, equations: list[Equation], entry: hlo.CallSite, labels: Labels
) -> None:
    """Set `fate`, `decided_by` and `same_as`, and correct the labels of shared constants."""
    _Fates(capture, equations, entry, labels).decide()


class _Fates:
    """`_made` is always the inverse of `_labels`. A fate only ever moves up `_RANKED`."""

    def __init__(
        self, capture: Capture, equations: list[Equation], entry: hlo.CallSite, labels: Labels
    ) -> None:
        self._capture = capture
        self._rows = capture.equations
        self._equations = equations
        self._entry = entry
        self._labels = labels
        self._stands_for: dict[Tensor, Tensor] = {}
        self._made: defaultdict[int, list[hlo.Instance]] = defaultdict(list)
        for instance, equation in labels.items():
            self._made[equation].append(instance)
        self._constant: set[int] = set()  # equations that depend on no argument
        for index, row in enumerate(self._rows):
            if (
                not row.returned
                and row.primitive != "new_ref"
                and all(map(self._is_constant, row.operands))
            ):
                self._constant.add(index)
        self._disown_leftovers()
        self._disown_fills_of_calls()
        self._adopt_returned_fills()
        self._alive = set(self._made)
        for index in reversed(range(len(self._rows))):
            if index in self._alive and (parent := self._rows[index].parent) is not None:
                self._alive.add(parent)
        # Loops, branches and maps that were unrolled, decided or inlined: tensors pass through.
        self._dissolved = {
            index
            for index, row in enumerate(self._rows)
            if row.returned
            and not any(i.opcode in _BOUNDARIES for _, i in self._made.get(index, ()))
        }

    def decide(self) -> None:
        for index in sorted(self._made.keys() - self._dissolved):
            row = self._rows[index]
            consumed = [*row.operands, *(value for body in row.returned for value in body)]
            filled = all(map(_is_literal, self._made[index]))
            if not row.call and not filled and any(map(self._is_gone, consumed)):
                self._explain(consumed, self._feeds_of(index))
        outputs = self._capture.outputs
        if any(map(self._is_gone, outputs)):
            self._explain(outputs, self._feeds(self._entry, (self._entry.computation.root.name,)))
        self._decide_the_rest()

    def _disown_leftovers(self) -> None:
        """If `x * 1` goes and others use its constant, the constant may keep the product's name."""
        for index, made in list(self._made.items()):
            if index not in self._constant and all(map(_is_literal, made)):
                for instance in self._made.pop(index):
                    del self._labels[instance]

    def _disown_fills_of_calls(self) -> None:
        """A constant with no name is no work of the call around it, and its fate is its own."""
        for index, made in self._made.items():
            if self._rows[index].call:
                for instance in filter(_is_literal, made):
                    del self._labels[instance]
                made[:] = [instance for instance in made if instance in self._labels]

    def _adopt_returned_fills(self) -> None:
        """The export folds `zeros(4)` to a constant with no name, which a kernel then fills in."""
        root = self._entry.computation.root
        names = root.operands if root.opcode == "tuple" else (root.name,)
        outputs = self._capture.outputs
        if len(names) != len(outputs):
            return
        for value, name in zip(outputs, names):
            if value is None or value[0] == ARGUMENT:
                continue
            for fill in hlo.producers(self._entry, (name,)):
                if value[0] not in self._made and fill not in self._labels and _is_literal(fill):
                    self._labels[fill] = value[0]
                    self._made[value[0]].append(fill)

    def _is_constant(self, value: Value) -> bool:
        return value is None or value[0] in self._constant

    def _is_gone(self, value: Value) -> bool:
        if value is None or value[0] == ARGUMENT:
            return False
        return value[0] not in self._made or value[0] in self._dissolved

    def _feeds_of(self, index: int) -> set[int]:
        feeds: set[int] = set()
        for instance in self._made[index]:
            feeds |= self._feeds(instance.site, instance.instruction.operands)
            if instance.instruction.opcode in opcodes.CONTROL_FLOW:
                for body in instance.callees:
                    feeds |= self._feeds(body, (body.computation.root.name,))
        return feeds

    def _feeds(self, site: hlo.CallSite, names: tuple[str, ...]) -> set[int]:
        feeds = set()
        for producer in hlo.producers(site, names, self._passes_on):
            if _is_literal(producer):
                feeds.add(_CONSTANT)
            if producer in self._labels:
                feeds.add(self._labels[producer])
            elif producer.instruction.opcode == "parameter":
                feeds.add(ARGUMENT)
        return feeds

    def _passes_on(self, instance: hlo.Instance) -> bool:
        """Whether it is a sharding annotation of a call, or a remnant of a dissolved loop."""
        equation = self._labels.get(instance)
        if equation in self._dissolved:
            return not _is_literal(instance)
        of_call = equation is None or self._rows[equation].call
        return of_call and instance.instruction.opcode == "custom-call"

    def _explain(self, consumed: list[Value], feeds: set[int]) -> None:
        direct = {value for value in consumed if value and not self._is_gone(value)}
        for value in consumed:
            if value is None or not self._is_gone(value) or value in self._stands_for:
                continue
            # Of several tensors that it could stand for, take one that has no other reason to feed.
            chains = self._chains(value, feeds) or self._undone(value, feeds)
            chains.sort(key=lambda c: (self._type(c[0]) != self._type(c[-1]), c[0] in direct))
            if chains and self._is_unread_carry(chains[0]):
                continue
            if chains:
                self._bypass(chains[0])
            elif (twin := self._twin(value[0], feeds)) is not None:
                self._stands_for[value] = twin, value[1]
                self._settle(value[0], "merged", twin)
            elif value[0] in self._constant:
                self._settle(value[0], "folded")
            elif self._equations[value[0]].stablehlo_lines:
                folded = _CONSTANT in feeds and not any(map(self._is_constant, consumed))
                self._settle(value[0], "folded" if folded else "unknown")
            else:  # it lowered to nothing, as reading a whole `Ref` does
                self._settle(value[0], "no-op")

    def _chains(self, last: Tensor, feeds: set[int]) -> list[list[Tensor]]:
        """The ways from a tensor in `feeds` to `last` through vanished equations."""
        following: dict[Tensor, Tensor | None] = {last: None}
        pending, chains = deque([last]), []
        while pending:
            tensor = pending.popleft()
            if self._is_gone(tensor):
                for earlier in self._before(tensor):
                    if earlier and earlier not in following:
                        following[earlier] = tensor
                        pending.append(earlier)
            elif tensor[0] in feeds:
                chain = [tensor]
                while step := following[chain[-1]]:
                    chain.append(step)
                chains.append(chain)
        return chains

    def _undone(self, last: Tensor, feeds: set[int]) -> list[list[Tensor]]:
        """As in `real(complex(x, y))`, where others still need the step that is undone."""
        chains = []
        for undone in self._before(last):
            if undone is None or undone[0] == ARGUMENT or self._is_gone(undone):
                continue
            for earlier in self._before(undone):
                if earlier and earlier[0] in feeds and self._type(earlier) == self._type(last):
                    chains.append([earlier, last])
        return chains

    def _is_unread_carry(self, chain: list[Tensor]) -> bool:
        """The export hands on a carry unchanged if nothing reads it, in the loop or after it."""
        start, loop = chain[0], chain[0][0]
        if start[1] >= 0 or loop == ARGUMENT or self._rows[loop].primitive not in _LOOPS:
            return False
        body = self._rows[loop].returned[-1]
        results = {(loop, position) for position, value in enumerate(body) if value == chain[-1]}
        read = {operand for index in self._made for operand in self._rows[index].operands}
        used = {operand for row in self._rows for operand in row.operands} | set(
            self._capture.outputs
        )
        return bool(results) and start not in read and used.isdisjoint(results)

    def _before(self, tensor: Tensor) -> Iterable[Value]:
        if tensor in self._stands_for:
            return [self._stands_for[tensor]]
        row, position = self._rows[tensor[0]], tensor[1]
        if position < 0:
            return [row.operands[~position]]
        if row.primitive in _LOOPS and tensor[0] not in self._alive:  # it never ran
            return [
                operand
                for operand in row.operands
                if operand and self._type(operand) == self._type(tensor)
            ]
        if row.returned:
            return [body[position] for body in row.returned if position < len(body)]
        return row.operands

    def _bypass(self, chain: list[Tensor]) -> None:
        """The chain's consumer reads its first tensor."""
        start, *steps = chain
        unchanged = flips = 0  # the first `unchanged` steps give `start` back
        restored = set()
        for count, step in enumerate(steps, 1):
            if step not in self._stands_for and self._rows[step[0]].primitive in _INVOLUTIONS:
                flips += 1
            if flips != 1 and self._type(step) == self._type(start):
                unchanged = count
                restored.add(count)
        maker = start[0] if start[0] != ARGUMENT and start[1] >= 0 else None
        for count, step in enumerate(steps, 1):
            if count == unchanged:
                self._stands_for[step] = start
            if count <= unchanged:
                self._settle(step[0], "no-op", maker if count in restored else None)
            else:
                lowered = self._equations[step[0]].stablehlo_lines
                self._settle(step[0], "rewritten" if lowered else "no-op")

    def _twin(self, index: int, feeds: set[int]) -> int | None:
        def work(number: int) -> object:
            row = self._rows[number]
            operands = [value and self._stands_for.get(value, value) for value in row.operands]
            return row.primitive, row.results, operands

        if index in self._constant:
            return None
        return min(
            (feed for feed in feeds if feed >= 0 and work(feed) == work(index)), default=None
        )

    def _type(self, tensor: Tensor) -> str:
        index, position = tensor
        if index == ARGUMENT:
            return self._capture.arguments[position]
        row = self._rows[index]
        return row.results[position] if position >= 0 else row.received[~position]

    def _settle(self, index: int, fate: Fate, same_as: int | None = None) -> None:
        equation = self._equations[index]
        if index in self._alive:
            return
        if equation.fate is None or _RANKED.index(fate) < _RANKED.index(equation.fate):
            equation.fate, equation.same_as = fate, same_as
            equation.decided_by = "stablehlo-export"

    def _decide_the_rest(self) -> None:
        """Users come before their operands, and equations before the call around them."""
        consumed = {value[0] for row in self._rows for value in row.operands if value}
        consumed.update(v[0] for row in self._rows for body in row.returned for v in body if v)
        written = {
            operand[0]
            for row in self._rows
            if row.primitive in _WRITES
            for operand in row.operands[1:]
            if operand
        }
        has_children = {row.parent for row in self._rows}
        needed: set[int] = set()
        for index in reversed(range(len(self._rows))):
            row, equation = self._rows[index], self._equations[index]
            if index not in self._alive and equation.fate is None:
                if not row.used:
                    self._settle(index, "dead")
                    if not equation.stablehlo_lines:
                        equation.decided_by = "jax-dce"
                elif index in needed and index in self._constant and not row.call:
                    self._settle(index, "folded")
                elif index not in has_children:
                    unneeded: Fate = "unknown" if index in written else "dead"
                    self._settle(index, unneeded if index in consumed else "no-op")
            if equation.fate != "dead":
                needed.update(value[0] for value in row.operands if value)
        for index in reversed(range(len(self._rows))):
            parent, fate = self._rows[index].parent, self._equations[index].fate
            if parent is not None and fate and self._rows[parent].used:
                self._settle(parent, fate)


def _is_literal(instance: hlo.Instance) -> bool:
    """Whether it is a constant, or a broadcast of one."""
    site, instruction = instance
    if instruction.opcode == "broadcast":
        instruction = site.by_name[hlo.split_operand(instruction.operands[0])[0]]
    return instruction.opcode == "constant"
