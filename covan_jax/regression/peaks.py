"""How peak memory differs, and which lines hold the difference."""

from covan_jax.findings import Finding, Severity
from covan_jax.profiling import memory
from covan_jax.regression.breakdown import Breakdown, largest_changes
from covan_jax.regression.result import Measure
from covan_jax.regression.sides import Pair
from covan_jax.terminal import size

PEAK = "peak memory"
_NOTICEABLE = 0.01  # of the peak


def compare_peaks(pair: Pair) -> tuple[list[Measure], list[Finding]]:
    """Nothing unless both records know their peak, and in the same way."""
    sides = pair.old, pair.new
    assigned = {bool(side.tables.allocations) for side in sides}
    stated = all(side.tables.program.memory for side in sides)
    if assigned != {True} and not (stated and assigned == {False}):
        return [], []
    old, new = peaks = [memory(side.record) for side in sides]
    measures = [Measure(PEAK, "bytes", old.peak_bytes, new.peak_bytes)]
    growth = new.peak_bytes - old.peak_bytes
    if abs(growth) <= _NOTICEABLE * old.peak_bytes:
        return measures, []
    severity: Severity = "worse" if growth > 0 else "better"
    verb, comparative = ("grows", "more") if growth > 0 else ("shrinks", "less")
    whole = f"the peak {verb} from {size(old.peak_bytes)} to {size(new.peak_bytes)}"
    before, after = (
        Breakdown(side, ((buffer.site, buffer.bytes) for buffer in peak.buffers))
        for side, peak in zip(sides, peaks)
    )
    findings = [
        Finding(
            "memory",
            severity,
            f"holds {size(abs(change))} {comparative} at the peak",
            place,
            weight=abs(change),
            old=before.rows(place),
            new=after.rows(place),
        )
        for place, change in largest_changes(before, after, growth)
    ]
    if not findings:
        return measures, [Finding("memory", severity, whole, weight=abs(growth))]
    findings[0].message = f"{whole}; this line {findings[0].message}"
    return measures, findings
