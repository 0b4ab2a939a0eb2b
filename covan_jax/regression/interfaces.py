"""What two programs are given and what they return, which equal HLO does not show.

JAX leaves out the arguments that are not read, and newer releases pass large constants as
parameters. So the first parameter of one module need not be the first parameter of another.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import hlo
from covan_jax.findings import Finding, Involved, Place
from covan_jax.record.tables import Instruction, Origin, Signature
from covan_jax.regression.sides import Pair, Side
from covan_jax.terminal import listed
from hlo import opcodes

_PARAMETER = re.compile(r"\w*")  # of the Python function, in a name such as state['params']
_JAXPR_ARGUMENTS = re.compile(r"^\{ lambda [^;]*;(.*?)\. let", re.M | re.S)
_VARIABLE = re.compile(r"(?<!\S)\w+:")
_CALLBACK = re.compile(r"python_\w+_callback")
_PASSING_ON = opcodes.PLUMBING | opcodes.CONTROL_FLOW | {"call"}


class Interfaces:
    """Compares the parameters, the results' paths and the callbacks of two programs.

    Attributes:
        labels: For each new parameter, the number of the old one that is given the same array, or
            a label of its own.
        doubts: Why it cannot be told whether something is the same.
        differ: Whether the results' paths or the callbacks do. Parameters do by their labels.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.labels: list[Hashable] = list(range(len(pair.new.final.entry.parameters)))
        self.doubts: list[str] = []
        self._changes: list[tuple[str, list[int]]] = []  # in words, and the new equations
        old, new = (side.tables.program.signature for side in (pair.old, pair.new))
        if old and new:
            self._compare_results(old, new)
            self._compare_callbacks(old, new)
        self.differ = bool(self._changes)
        if old and new:
            self._compare_signatures(old, new)
        else:
            self._compare_names()
            if _has_callback(pair.new):
                self.doubts.append("One side does not hold what its Python callbacks compute.")

    def findings(self) -> Iterator[Finding]:
        new = self._pair.new
        by_place: dict[Place | None, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for words, equations in self._changes:
            for equation in equations:
                by_place[new.places[equation]][words].append(equation)
            if not equations:
                by_place[None][words] = []
        for place, changes in by_place.items():
            equations = sorted({number for own in changes.values() for number in own})
            message, involved = listed(list(changes), 2), Involved(equations=tuple(equations))
            weight = len(new.common_id)  # as for other values
            yield Finding("program", "change", message, place, weight=weight, new=involved)

    def _compare_signatures(self, old: Signature, new: Signature) -> None:
        if (len(old.hoisted), len(old.read)) != (len(new.hoisted), len(new.read)):
            return  # the modules differ
        first_argument = len(self.labels) - len(new.read)
        first_constant = first_argument - len(new.hoisted)
        for number, (was, now) in enumerate(zip(old.hoisted, new.hoisted), first_constant):
            if not (was and now):
                self.doubts.append("A constant is spread over several hosts, and is not compared.")
            elif was != now:
                self._note_parameter(number, "reads another constant array")
        numbers = {old.arguments[k]: n for n, k in enumerate(old.read, first_argument)}
        known = set(old.arguments) & set(new.arguments)
        for number, (was_at, now_at) in enumerate(zip(old.read, new.read), first_argument):
            was, now = old.arguments[was_at], new.arguments[now_at]
            renamed = was_at == now_at and known.isdisjoint((was, now))
            if was != now and not renamed:
                words = _in_place_of(new.names[now_at], old.names[was_at], now, was)
                self._note_parameter(number, f"reads {words}", numbers.get(now))

    def _note_parameter(self, number: int, words: str, old_number: int | None = None) -> None:
        side = self._pair.new
        parameters = (side.first or side.final).entry.parameters
        if len(self.labels) == 1 and parameters[0].shape.is_tuple:  # of all the arguments
            self.differ = True
            self._changes.append((words, []))
        else:
            self.labels[number] = ("other", number) if old_number is None else old_number
            self._changes.append((words, _readers(side, parameters[number])))

    def _compare_names(self) -> None:
        """A dump, or a record of format 1, has only the names of the arguments that are read."""
        sides = self._pair.old, self._pair.new
        olds, news = (_parameter_names(side) for side in sides)
        if len(olds) != len(news):
            return
        if any(_is_given_constants(side) for side in sides):
            self.doubts.append(
                "Large constants are passed as parameters. One side does not hold their digests, "
                "so they are not compared."
            )
        if any(_reads_every_argument(side) for side in sides):
            return
        signatures = (side.tables.program.signature for side in sides)
        known = {name for signature in signatures if signature for name in signature.names}
        for number, (was, now) in enumerate(zip(olds, news)):
            if was == now or not (was and now):
                continue
            one_parameter = _PARAMETER.findall(was)[0] == _PARAMETER.findall(now)[0]
            if known.issuperset((was, now)) or (one_parameter and not known):
                self._note_parameter(number, f"reads {now} in place of {was}")
            else:
                self.doubts.append(
                    f"It reads {now} in place of {was}. One side does not list its arguments, so "
                    "that may be another argument or only another name."
                )
                return

    def _compare_results(self, old: Signature, new: Signature) -> None:
        known, pair = set(old.results) & set(new.results), self._pair
        if len(old.results) != len(new.results) or old.results == new.results:
            return
        outputs = pair.relation.outputs[-len(new.results) :]  # after any tokens
        for number, (was, now) in enumerate(zip(old.results, new.results)):
            if was != now and not known.isdisjoint((was, now)):
                equations = pair.new.equations(outputs[number : number + 1])
                self._changes.append((f"gives {now} in place of {was}", equations))

    def _compare_callbacks(self, old: Signature, new: Signature) -> None:
        programs = self._pair.old.tables.program, self._pair.new.tables.program
        pythons = {program.versions.get("python", "").rpartition(".")[0] for program in programs}
        if len(old.callbacks) != len(new.callbacks):
            return
        for was, (equation, now) in zip(old.callbacks.values(), new.callbacks.items()):
            if was != now and len(pythons) > 1:
                self.doubts.append("The code of callbacks is not compared between two Pythons.")
            elif was != now:
                self._changes.append(("calls back to other Python code or data", [equation]))


def _in_place_of(now: str, was: str, *paths: str) -> str:
    """By their names, unless those are alike and the positions are not."""
    if now == was or not (now and was):
        now, was = (f"argument {path}" for path in paths)
    return f"{now} in place of {was}"


def _readers(side: Side, parameter: hlo.Instruction) -> list[int]:
    """The equations that compute with a parameter."""
    rows: Sequence[Origin | Instruction] = side.tables.origins if side.first else side.instructions
    number = next(number for number, row in enumerate(rows) if row.id == parameter.name)
    sources, readers = {number}, []
    for number, row in enumerate(rows):
        if not sources.isdisjoint(row.operands) and row.opcode not in _PASSING_ON:
            if side.equation_of[number] is None:
                sources.add(number)
            else:
                readers.append(number)
    return side.equations(readers)


def _has_callback(side: Side) -> bool:
    """One that gives values, unlike a print."""
    return any(
        _CALLBACK.search(instruction.attributes.get("custom_call_target", ""))
        and _arrays_in(instruction.shape)
        for computation in side.final.computations
        for instruction in computation.instructions
    )


def _arrays_in(shape: hlo.Shape) -> list[hlo.Shape]:
    return [leaf for leaf in shape.leaves() if leaf.dtype != "token"]


def _arrays(parameters: Iterable[hlo.Instruction]) -> list[hlo.Instruction]:
    return [parameter for parameter in parameters if _arrays_in(parameter.shape)]


def _parameter_names(side: Side) -> list[str]:
    module = side.first or side.final
    return [module.source(parameter).op_name for parameter in module.entry.parameters]


def _is_given_constants(side: Side) -> bool:
    """JAX names every argument, and none of the constants that it puts before them."""
    program, module = side.tables.program, side.first or side.final
    if program.stablehlo:
        return "jax.const = true" in program.stablehlo
    names = [module.source(parameter).op_name for parameter in _arrays(module.entry.parameters)]
    return any(names) and not names[0]


def _reads_every_argument(side: Side) -> bool:
    """Then a module with as many parameters is given the same arrays, whatever their names."""
    program = side.tables.program
    if program.signature:
        return len(program.signature.read) == len(program.signature.arguments)
    arguments = _JAXPR_ARGUMENTS.findall(program.jaxpr)  # the program's come after its helpers'
    count = len(_arrays(side.final.entry.parameters))
    return bool(arguments) and len(_VARIABLE.findall(arguments[-1])) == count
