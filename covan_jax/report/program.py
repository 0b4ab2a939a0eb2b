"""One record as the page's data. A table goes as columns, which compress better than rows."""

from collections.abc import Sequence
from typing import Any

from covan_jax import log
from covan_jax.explain.phrases import caveats
from covan_jax.profiling import Profile
from covan_jax.record.record import Record, shareable
from covan_jax.record.tables import Collective, Tables
from covan_jax.report import listings
from covan_jax.report.memory import memory_data
from covan_jax.report.timing import timing_data

_FRAME = "file line function user caller"
_EQUATION = (
    "primitive frame scope direction parent inputs results stablehlo_lines "
    "fate decided_by same_as kernels"
)
_INSTRUCTION = (
    "id opcode role kernel parent operands line equations caused_by "
    "created_by evidence reason history added executions"
)


def program_data(record: Record, profile: Profile | None, source: bool) -> dict[str, Any]:
    timing, record = timing_data(record, profile), shareable(record)
    tables, program = record.tables, record.tables.program
    log.info("laying out the page of %s", program.name)
    equations = _columns(tables.equations, _EQUATION)
    equations["line"] = [record.line_of(number) for number in range(len(tables.equations))]
    instructions = _columns(tables.instructions, _INSTRUCTION) | listings.final_columns(record)
    instructions["has_origin"] = [bool(instruction.origins) for instruction in tables.instructions]
    jaxpr = listings.split_lines(program.jaxpr)
    equations["jaxpr_lines"] = listings.jaxpr_lines(jaxpr, tables.equations)
    sources = program.sources if source else {}
    return {
        "name": program.name,
        "platform": program.target or program.platform,
        "devices": program.devices,
        "versions": program.versions,
        "basis": tables.basis,
        "caveats": [str(caveat) for caveat in caveats(record)],
        "sources": [(file, listings.split_lines(text)) for file, text in sources.items()],
        "jaxpr": jaxpr,
        "stablehlo": listings.split_lines(program.stablehlo),
        "frames": _columns(tables.frames, _FRAME),
        "equations": equations,
        "instructions": instructions,
        "reasons": list(map(str, tables.reasons)),
        "kernels": record.kernels,
        "collectives": [_collective(record, collective) for collective in tables.collectives],
        "stages": _columns(tables.stages, "pass_name pipeline changed"),
        **_events(tables),
        "timing": timing,
        "memory": memory_data(record),
    }


def _collective(record: Record, collective: Collective) -> dict[str, Any]:
    """A sentence for each tensor. A record of format 1 has XLA's shardings in their place."""
    transfers = record.transfers[collective.instruction] if collective.parts else []
    return {
        "instruction": collective.instruction,
        "bytes": collective.bytes,
        "told": collective.shardings or list(dict.fromkeys(map(record.describe, transfers))),
    }


def _columns(rows: Sequence[object], names: str) -> dict[str, list[Any]]:
    return {name: [getattr(row, name) for row in rows] for name in names.split()}


def _events(tables: Tables) -> dict[str, Any]:
    """What one pass leaves is what the next finds, so each text is held once."""
    texts: dict[str, int] = {}
    events = _columns(tables.events, "kind stage evidence")
    events |= {"before": [], "after": [], "equations": []}
    for event in tables.events:
        for side, lines in ("before", event.before), ("after", event.after):
            events[side].append([texts.setdefault(line, len(texts)) for line in lines])
        equations = (tables.origins[origin].equation for origin in event.origins)
        events["equations"].append(
            sorted({equation for equation in equations if equation is not None})
        )
    return {"events": events, "event_texts": list(texts)}
