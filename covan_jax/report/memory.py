"""The peak, and what holds memory at every step of the schedule."""

from typing import Any

from covan_jax.profiling import memory
from covan_jax.profiling.exports.samples import samples_of
from covan_jax.profiling.peak.reasons import Explainer
from covan_jax.record.record import Record


def memory_data(record: Record) -> dict[str, Any] | None:
    if not record.allocated:
        return None
    peak = memory(record)
    return {
        "peak_bytes": peak.peak_bytes,
        "allocated": peak.allocated,
        "step": peak.step,
        "warnings": peak.warnings,
        "lines": [((row.file, row.line), row.bytes, row.reasons) for row in peak.lines],
        "stacks": list(samples_of(peak).weights.items()),
        "schedule": record.tables.schedule,
        "spans": _spans(record) if record.tables.schedule else [],
    }


def _spans(record: Record) -> list[tuple[object, ...]]:
    explainer = Explainer(record)
    rows: list[tuple[object, ...]] = []
    for span in record.liveness.spans:
        buffer = explainer.explain(span)
        line = buffer.site.line if buffer.site else None
        about = buffer.reason, buffer.shape, buffer.name, buffer.instruction, line, buffer.alive
        rows.append((span.first, span.last, span.bytes, *about))
    return rows
