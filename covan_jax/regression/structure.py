"""How two optimised programs differ, in terms of the user's lines. One rule for each question."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import hlo
from covan_jax.findings import Finding, Involved, Place, Severity
from covan_jax.record.payloads import KERNEL
from covan_jax.record.record import Record
from covan_jax.regression import costs
from covan_jax.regression.costs import Charge, type_name
from covan_jax.regression.passes import Passes
from covan_jax.regression.sides import Pair, Side
from covan_jax.regression.spelling import settings
from covan_jax.terminal import listed, size
from hlo import semantics

_PRECISION_SETTINGS = ("operand_precision", "algorithm", "result_accuracy")


class Change(NamedTuple):
    """One occurrence. Those that read alike on one line become one finding."""

    severity: Severity
    message: str  # with {} where the details go
    place: Place | None
    old: Sequence[int]  # instructions
    new: Sequence[int]
    weight: float
    details: Sequence[str] = ()
    maker: str | None = None  # the pass that is answerable unless an earlier one is
    repeats: int = 1


def compare_structure(pair: Pair, passes: Passes) -> list[Finding]:
    findings = [
        finding for kind, rule in _RULES.items() for finding in _count(kind, rule, pair, passes)
    ]
    return findings or list(_count("kernel", _other_changes, pair, passes))


def _count(
    kind: str, rule: Callable[[Pair], Iterable[Change]], pair: Pair, passes: Passes
) -> Iterator[Finding]:
    alike = defaultdict(list)
    for change in rule(pair):
        alike[change.severity, change.message, change.place].append(change)
    for (severity, message, place), changes in alike.items():
        changes.sort(key=lambda change: -change.weight)
        olds = sorted({number for change in changes for number in change.old})
        news = sorted({number for change in changes for number in change.new})
        common_ids = set().union(*map(pair.old.common_ids, olds), *map(pair.new.common_ids, news))
        details = list(dict.fromkeys(detail for change in changes for detail in change.details))
        maker = passes.both_run("layout") if kind == "layout" else changes[0].maker
        yield Finding(
            kind,
            severity,
            message.replace("{}", listed(details, 3), 1),
            place,
            passes.blame(common_ids, maker),
            sum(change.repeats for change in changes),
            sum(change.weight for change in changes),
            _rows(pair.old, olds),
            _rows(pair.new, news),
        )


def _rows(side: Side, instructions: list[int]) -> Involved:
    each = map(side.instructions.__getitem__, instructions)
    equations = {
        number
        for instruction in each
        for number in (*instruction.equations, *instruction.caused_by)
    }
    return Involved(tuple(instructions), tuple(sorted(equations)))


def _place(side: Side, instruction: int) -> Place | None:
    return side.place(side.instructions[instruction].equations)


def _traffic(side: Side, instruction: int) -> int:
    return side.record.bytes_of(instruction) * side.record.runs(instruction)


def _in_loop(side: Side, instruction: int) -> bool:
    controls = side.record.controls(instruction)
    return any(side.instructions[control].opcode == "while" for control in controls)


def _maker(side: Side, instruction: int) -> str | None:
    return side.instructions[side.instructions[instruction].kernel].created_by


def _unmatched(
    pair: Pair, listing: Callable[[Record], Iterable[Charge]], key: Callable[[Charge], Hashable]
) -> Iterator[tuple[Side, Charge]]:
    """The costs that one side alone has. They cancel by common id, and failing that by line."""
    sides = pair.old, pair.new
    left = [list(listing(side.record)) for side in sides]
    homes: tuple[Callable[[Side, Charge], Hashable], ...] = (
        lambda side, charge: side.common_ids(charge.instruction),
        lambda side, charge: side.place(charge.equations),
    )
    for home in homes:
        keys = [
            [
                (home(side, charge), key(charge), _in_loop(side, charge.instruction))
                for charge in own
            ]
            for side, own in zip(sides, left)
        ]
        common = Counter(keys[0]) & Counter(keys[1])
        left = [_without(own, named, common.copy()) for own, named in zip(left, keys)]
    return ((side, charge) for side, own in zip(sides, left) for charge in own)


def _without(own: list[Charge], keys: Sequence[Hashable], dropped: Counter[Any]) -> list[Charge]:
    kept = []
    for charge, key in zip(own, keys):
        dropped[key] -= 1
        if dropped[key] < 0:
            kept.append(charge)
    return kept


def _gained_or_lost(
    pair: Pair, side: Side, charge: Charge, messages: tuple[str, str], detail: str
) -> Change:
    instruction, gained = side.instructions[charge.instruction], side is pair.new
    message = messages[0] if gained else messages[1]
    if _in_loop(side, charge.instruction):
        message += ", inside a loop"
        if instruction.executions:
            message += f" ({instruction.executions:,} runs a call)"
    rows = ([], [charge.instruction]) if gained else ([charge.instruction], [])
    return Change(
        "worse" if gained else "better",
        message,
        side.place(charge.equations),
        *rows,
        charge.bytes * side.record.runs(charge.instruction),
        [detail],
        _maker(side, charge.instruction),
    )


def _copies(pair: Pair) -> Iterator[Change]:
    for side, charge in _unmatched(pair, costs.copies, lambda charge: charge.bytes):
        detail = f"{charge.what} ({size(charge.bytes)})"
        yield _gained_or_lost(pair, side, charge, ("new copy of {}", "copy of {} removed"), detail)


def _collectives(pair: Pair) -> Iterator[Change]:
    """Of a combined one, only the tensors that are new or gone, unless they are just regrouped."""
    key = attrgetter("what", "bytes")
    wholes = list(_unmatched(pair, costs.collectives, key))

    def parts(record: Record) -> Iterator[Charge]:
        return costs.parts(record, (charge for side, charge in wholes if side.record is record))

    for side, charge in list(_unmatched(pair, parts, key)) or wholes:
        messages = f"new {charge.what} of {{}}", f"{charge.what} of {{}} removed"
        axes = " and ".join(f"`{it}`" for it in side.record.transfers[charge.instruction][0].axes)
        detail = f"{size(charge.bytes)} over {axes}" if axes else size(charge.bytes)
        yield _gained_or_lost(pair, side, charge, messages, detail)


def _materialised(pair: Pair) -> Iterator[Change]:
    messages = "newly written to memory: {}", "no longer written to memory: {}"
    for side, charge in _unmatched(pair, costs.tensors, lambda charge: charge.bytes):
        yield _gained_or_lost(pair, side, charge, messages, f"{charge.what} ({size(charge.bytes)})")


def _library_calls(pair: Pair) -> Iterator[Change]:
    for side, charge in _unmatched(pair, costs.library_calls, lambda charge: charge.what):
        change = _gained_or_lost(
            pair, side, charge, ("now calls {}", "no longer calls {}"), charge.what
        )
        yield change._replace(severity="change")


def _fusion(pair: Pair) -> Iterator[Change]:
    for producer, consumer, others in _separated(pair.old, pair.new):
        change = _fused(pair.old, producer, consumer, "worse", "no longer fused with {}")
        yield change._replace(old=[producer, consumer], new=others)
    for producer, consumer, others in _separated(pair.new, pair.old):
        change = _fused(pair.new, producer, consumer, "better", "now fused with {}")
        yield change._replace(old=others, new=[producer, consumer])


def _fused(side: Side, producer: int, consumer: int, severity: Severity, message: str) -> Change:
    place, user = _place(side, producer), _place(side, consumer)
    if user is None or user == place:
        named = f"its own {side.instructions[consumer].opcode}"
    else:
        named = f"line {user.line}" if place and place.file == user.file else str(user)
    weight, maker = _traffic(side, producer), _maker(side, producer)
    return Change(severity, message, place, (), (), weight, [named], maker)


def _separated(side: Side, other: Side) -> Iterator[tuple[int, int, list[int]]]:
    """Neighbours in a kernel of one side, which no kernel of the other side has together."""
    seen = set()
    for consumer in side.computing:
        instruction = side.instructions[consumer]
        if instruction.kernel == consumer:
            continue
        for producer in [costs.producer(side.record, operand) for operand in instruction.operands]:
            ends = side.common_ids(producer), side.common_ids(consumer)
            if side.instructions[producer].role == "compute" and ends not in seen:
                seen.add(ends)
                there = [[n for s in end for n in other.computing_at.get(s, ())] for end in ends]
                makers, users = ({other.instructions[n].kernel for n in end} for end in there)
                if makers and users and makers.isdisjoint(users):
                    yield producer, consumer, there[0] + there[1]


def _by_value(side: Side) -> dict[tuple[int, str], list[int]]:
    """Arithmetic by its tensor, named by the least common id that has it, and by its opcode."""
    by_value = defaultdict(list)
    for number in side.computing:
        instruction = side.instructions[number]
        held = (
            [side.common_id[link.origin] for link in instruction.same_value] if side.first else []
        )
        if common_ids := held or side.common_ids(number):
            by_value[min(common_ids), instruction.opcode].append(number)
    return by_value


def _twins(pair: Pair) -> Iterator[tuple[list[int], list[int]]]:
    before, after = _by_value(pair.old), _by_value(pair.new)
    return ((before[key], news) for key, news in after.items() if key in before)


def _recomputation(pair: Pair) -> Iterator[Change]:
    for olds, news in _twins(pair):
        was = sum(map(pair.old.record.runs, olds))
        now = sum(map(pair.new.record.runs, news))
        if was != now:
            message = f"{{}} computed {_times(now)} a call, before {_times(was)}"
            instruction = pair.new.instructions[news[0]]
            weight = abs(now - was) * pair.new.record.bytes_of(news[0])
            maker = _maker(pair.new, news[0]) if now > was else _maker(pair.old, olds[0])
            severity: Severity = "worse" if now > was else "better"
            place = _place(pair.new, news[0])
            yield Change(severity, message, place, olds, news, weight, [instruction.opcode], maker)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _arithmetic(side: Side, instruction: int) -> tuple[float, str]:
    """The coarsest rounding of its operands and result, and their types and settings in words."""
    row = side.record.parsed(instruction)
    shapes = [
        row.shape,
        *(side.record.parsed(n).shape for n in side.instructions[instruction].operands),
    ]
    floats = sorted({s.dtype for s in shapes if not s.is_tuple and s.dtype[:1] in ("f", "b", "c")})
    chosen = [
        f"{key}={row.attributes[key]}" for key in _PRECISION_SETTINGS if key in row.attributes
    ]
    return max(map(semantics.epsilon, floats), default=0), " ".join(["/".join(floats), *chosen])


def _precision(pair: Pair) -> Iterator[Change]:
    for olds, news in _twins(pair):
        (fine, was), (coarse, now) = _arithmetic(pair.old, olds[0]), _arithmetic(pair.new, news[0])
        if was != now and fine and coarse:
            instruction = pair.new.instructions[news[0]]
            yield Change(
                "worse" if coarse > fine else "change",
                f"{{}} computed in {now}, before in {was}",
                _place(pair.new, news[0]),
                olds,
                news,
                _traffic(pair.new, news[0]),
                [instruction.opcode],
                instruction.created_by,
            )


def _in_memory(shape: hlo.Shape) -> list[int]:
    return [shape.dims[axis] for axis in reversed(shape.minor_to_major) if shape.dims[axis] > 1]


def _layouts(pair: Pair) -> Iterator[Change]:
    """Of tensors that both sides write. XLA may change a layout by reordering the dimensions."""
    written = [
        {charge.instruction for charge in costs.tensors(side.record)}
        for side in (pair.old, pair.new)
    ]
    for olds, news in _twins(pair):
        was, now = pair.old.record.parsed(olds[0]).shape, pair.new.record.parsed(news[0]).shape
        if olds[0] not in written[0] or news[0] not in written[1] or was.is_tuple or now.is_tuple:
            continue
        if was.dims == now.dims:
            orders = [
                [a for a in shape.minor_to_major if shape.dims[a] > 1] for shape in (was, now)
            ]
        else:
            orders = [_in_memory(was), _in_memory(now)]
        if orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]):
            detail = f"{pair.new.instructions[news[0]].opcode} writes {now}, before {was}"
            place, weight = _place(pair.new, news[0]), _traffic(pair.new, news[0])
            yield Change("change", "{}", place, olds, news, weight, [detail])


def _all_instructions(record: Record) -> Iterator[Charge]:
    for number, instruction in enumerate(record.tables.instructions):
        if instruction.role != "plumbing":
            parsed = record.parsed(number)
            form = f"{instruction.opcode} {type_name(parsed.shape.leaves())}"
            whole = f"{form}\n{instruction.shape} {parsed.operation.literal} {settings(parsed)}"
            yield Charge(number, whole, record.bytes_of(number), instruction.equations)


def _other_changes(pair: Pair) -> Iterator[Change]:
    """For a difference that no rule has a word for, such as a kernel's tile size."""
    left = list(_unmatched(pair, _all_instructions, lambda charge: charge.what))
    if pair.new.first and pair.relation.other_values:  # the lines that ask for them are named
        left = [
            (side, charge)
            for side, charge in left
            if side.record.parsed(charge.instruction).opcode != "constant"
        ]
    forms = [
        (side.place(charge.equations), charge.what.partition("\n")[0]) for side, charge in left
    ]
    sides = defaultdict(set)
    for form, (side, _) in zip(forms, left):
        sides[form].add(side)
    for form, (side, charge) in zip(forms, left):
        both = len(sides[form]) == 2
        other = (
            "other code or settings for {}" if KERNEL in charge.what else "other settings for {}"
        )
        messages = (other, other) if both else ("new {}", "{} removed")
        change = _gained_or_lost(pair, side, charge, messages, form[1])
        yield change._replace(severity="change", repeats=int(not both or side is pair.new))


_RULES: dict[str, Callable[[Pair], Iterable[Change]]] = {
    "collective": _collectives,
    "copy": _copies,
    "precision": _precision,
    "library": _library_calls,
    "fusion": _fusion,
    "materialised": _materialised,
    "recomputation": _recomputation,
    "layout": _layouts,
}
