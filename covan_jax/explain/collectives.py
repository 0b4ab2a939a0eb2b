"""What `why` and the summary say of communication."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType

from covan_jax.explain.phrases import MOST_ROWS, cut_table, repeated
from covan_jax.record.collectives import Transfer, total_wire_bytes
from covan_jax.record.record import Record
from covan_jax.record.tables import Collective
from covan_jax.terminal import heading, listed, size
from hlo import opcodes


def collectives_in(record: Record, number: int) -> list[Collective]:
    """The instruction itself, those that it wraps, or the one that it ends."""
    instructions = record.tables.instructions
    while opcodes.is_continuation(instructions[number].opcode) and instructions[number].operands:
        number = instructions[number].operands[0]
    inside = record.beneath(number) if instructions[number].opcode in opcodes.WRAPPERS else [number]
    return [it for it in record.tables.collectives if it.instruction in inside]


def collectives_of(record: Record, equations: set[int]) -> list[Collective]:
    """Those of which the equations pay for a part."""
    return [
        collective
        for collective in record.tables.collectives
        if any(_is_paid_by(it, equations) for it in record.transfers[collective.instruction])
    ]


def _is_paid_by(transfer: Transfer, equations: set[int]) -> bool:
    return not equations.isdisjoint(transfer.payers.equations)


def traffic(record: Record, collectives: Sequence[Collective]) -> dict[str, str]:
    """The facts of one run, by their labels."""
    if not collectives:
        return {}
    transfers = [
        it for collective in collectives for it in record.transfers[collective.instruction]
    ]
    facts = {}
    if len(transfers) == 1 and collectives[0].parts:
        facts["it"] = record.describe(transfers[0])
    facts["moves"] = f"{_exactly(sum(it.bytes for it in transfers))} on each device"
    if (sent := total_wire_bytes(transfers)) is not None:
        facts["on the wire"] = f"{_exactly(sent)} from each device"
    facts["shardings"] = "\n".join(text for it in collectives for text in it.shardings)
    arguments = dict.fromkeys(name for transfer in transfers for name in transfer.arguments)
    facts["follows from"] = listed([f"the sharding of `{name}`" for name in arguments], 3)
    return facts


def _exactly(count: int) -> str:
    return f"{size(count)} ({count:,} bytes)"


def transfers_table(
    record: Record,
    collectives: Iterable[Collective],
    payers: set[int] | None = None,
    most: int = MOST_ROWS,
) -> Iterator[RenderableType]:
    """A sentence for each tensor, the costliest first. What the layers repeat is counted."""
    groups = defaultdict(list)
    for collective in collectives:
        for transfer in record.transfers[collective.instruction] if collective.parts else ():
            if payers is None or _is_paid_by(transfer, payers):
                groups[record.describe(transfer)].append(transfer)
    rows = []
    for sentence, alike in groups.items():
        runs = [record.runs(transfer.instruction) for transfer in alike]
        result = sum(it.bytes * count for it, count in zip(alike, runs))
        sent = sum((it.wire_bytes or 0) * count for it, count in zip(alike, runs))
        numbers = list(dict.fromkeys(transfer.instruction for transfer in alike))
        name = repeated(record.tables.instructions[numbers[0]].id, len(numbers))
        rows.append((sent, (name, size(result), size(sent), sentence)))
    if rows:
        yield heading("Communication, per call and device")
        ranked = [row for _, row in sorted(rows, key=lambda row: -row[0])]
        yield cut_table(["collective", ">bytes", ">on the wire", "what it does"], ranked, most)
