"""`diff`: relate two records, ask each rule, and give a verdict."""

import os
from collections.abc import Iterator
from pathlib import Path

from covan_jax import log
from covan_jax.engine import follow
from covan_jax.findings import Finding
from covan_jax.garbage import no_garbage_collection
from covan_jax.record import storage
from covan_jax.record.record import Record
from covan_jax.regression import costs, programs
from covan_jax.regression.identity import Terms
from covan_jax.regression.passes import Passes
from covan_jax.regression.peaks import PEAK, compare_peaks
from covan_jax.regression.result import Comparison, Measure, worst_first
from covan_jax.regression.sides import Pair, Side
from covan_jax.regression.structure import compare_structure

# Without running the program, a cost is a regression if it grows by both of these.
LEAST_GROWTH = 0.1
LEAST_BYTES = 64 << 10

_WRITTEN, _SENT = "written to memory", "sent between devices"
_KINDS_BEHIND = {
    _WRITTEN: ("copy", "fusion", "materialised"),
    _SENT: ("collective",),
    PEAK: ("memory",),
}

Subject = Record | str | os.PathLike[str]


def diff(old: Subject, new: Subject) -> Comparison:
    """Compare two compilations of a program. Nothing is run.

    Args:
        old: A record, a `.covan` file or a dump folder.
        new: The same. Findings are placed on its lines.

    Returns:
        The verdict, where the two first differ, and the findings, worst first.

    Raises:
        CovanError: One of them cannot be read.

    Example:
        >>> covan.diff("step.covan", covan.trace(step, x)).verdict
        'same'
    """
    with no_garbage_collection():
        return compare(Pair(_opened(old), _opened(new)))


def _opened(subject: Subject) -> Record:
    if isinstance(subject, Record):
        return subject
    saved = Path(subject).is_file() and storage.is_record(Path(subject))
    return Record(storage.load(subject)) if saved else follow(subject)


def compare(pair: Pair) -> Comparison:
    old, new = pair.old, pair.new
    result = Comparison("same", (_label(old), _label(new)), records=(old.record, new.record))
    result.equations, result.notes = pair.equations, list(_caveats(pair))
    log.info("comparing the peaks of memory")
    peak, result.findings = compare_peaks(pair)
    result.measures = [*_measures(pair), *peak]
    log.info("comparing the kernels and the passes")
    terms = Terms(optimised=True)
    before, after = terms.identify(old.final), terms.identify(new.final)
    level, passes = programs.first_difference(pair), Passes(pair)
    result.passes = passes.changes
    if before == after:
        if level or passes.divergence:
            result.notes.append("The two compilations differ on the way, and end in one program.")
        if not result.findings:
            return result
        result.first_difference = "runtime"
    elif before.program == after.program:
        result.first_difference = "hlo"
        result.findings.append(Finding("schedule", "change", "the same kernels in another order"))
    else:
        result.first_difference = level or "hlo"
        result.findings += _explain(pair, passes, result, given_otherwise=level is not None)
    result.verdict = "regressed" if _escalate(pair, result) else "changed"
    result.findings = worst_first(result.findings)
    return result


def _explain(
    pair: Pair, passes: Passes, result: Comparison, *, given_otherwise: bool
) -> list[Finding]:
    findings = compare_structure(pair, passes)
    asked = list(programs.compare_programs(pair)) if given_otherwise else []
    if not asked:
        # What XLA was given differs at most in its form, so the passes are answerable.
        findings += passes.findings()
        diverging = passes.divergence.name if passes.divergence else None
        result.first_pass = diverging or next(
            filter(None, (finding.pass_name for finding in findings)), None
        )
    if not (findings or asked):
        message = "the same instructions are connected, grouped or given their buffers otherwise"
        findings.append(Finding("kernel", "change", message))
    return findings + asked


def _label(side: Side) -> str:
    program = side.tables.program
    version = program.versions.get("jax")
    details = ", ".join(
        filter(None, [version and f"jax {version}", program.target or program.platform])
    )
    return f"{program.name} ({details})" if details else program.name


def _measures(pair: Pair) -> Iterator[Measure]:
    sides = pair.old, pair.new
    yield Measure("kernels", "count", *(len(side.record.kernels) for side in sides))
    copied, made, sent = (
        [costs.total(side.record, listing(side.record)) for side in sides]
        for listing in (costs.copies, costs.tensors, costs.collectives)
    )
    yield Measure(_WRITTEN, "bytes", copied[0] + made[0], copied[1] + made[1])
    if any(copied):
        yield Measure("of that, copies", "bytes", *copied)
    if any(sent):
        yield Measure(_SENT, "bytes", *sent)


def _escalate(pair: Pair, result: Comparison) -> bool:
    """Mark the findings behind each cost that has grown. Two machines' costs do not compare."""
    machines = {
        (side.tables.program.platform, side.tables.program.target) for side in (pair.old, pair.new)
    }
    if len({machine for machine in machines if any(machine)}) > 1:
        return False
    grown = {
        kind
        for measure in result.measures
        if measure.new - measure.old >= max(LEAST_BYTES, LEAST_GROWTH * measure.old)
        for kind in _KINDS_BEHIND.get(measure.name, ())
    }
    behind = [
        finding
        for finding in result.findings
        if finding.kind in grown and finding.severity == "worse"
    ]
    heaviest = max((finding.weight for finding in behind), default=0)
    for finding in behind:
        if finding.weight >= LEAST_GROWTH * heaviest:
            finding.severity = "regression"
    return bool(behind)


def _caveats(pair: Pair) -> Iterator[str]:
    sides = pair.old, pair.new
    if pair.old.first is None:
        yield "One side has only its last stage, so the lines come from metadata and are inferred."
    elif any(side.tables.basis != "passes" for side in sides):
        yield "No pass can be named. Dump both sides with --xla_dump_hlo_pass_re=.* to see them."
    if pair.relation.inferred:
        yield "The programs differ widely, so which line is which is inferred from their graphs."
    if any("constant({...})" in side.tables.final_text for side in sides):
        yield "The values of large constants were not dumped, and are not compared."
