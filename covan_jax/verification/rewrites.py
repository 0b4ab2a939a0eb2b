"""Finds which of a pass's rewrites changed a value, by evaluating the stages on both its sides."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.record.tables import Event
from covan_jax.verification.evaluation import SAMPLED_EXECUTIONS, Inputs, Seen
from covan_jax.verification.partitioning import tilings
from covan_jax.verification.stages import Stages
from covan_jax.verification.verdict import Verification
from hlo import opcodes
from hlo.semantics.comparison import (
    Difference,
    Observation,
    Observed,
    Question,
    Reference,
    identical,
)
from hlo.semantics.values import Array

_NAME = re.compile(r"%(\S+) = ")
_CHANGES = ("folded", "merged", "removed", "rewritten")
_MOST_TEXTS = 12


class Culprit(NamedTuple):
    equations: tuple[int, ...]
    before: tuple[str, ...]  # instructions, as text
    after: tuple[str, ...]
    difference: Difference | None
    origins: frozenset[int] = frozenset()


class _Run(NamedTuple):
    """One execution of an instruction, on all devices."""

    name: str
    calls: str  # around it
    number: int


class _Counterparts(NamedTuple):
    """An instruction before the pass and one after it, which should hold the same tensor."""

    old: str
    new: str
    in_order: bool  # else the elements are compared sorted


def blame(stages: Stages, inputs: Inputs, number: int, question: Question | None = None) -> Culprit:
    """Without a `question`, the first tensor that differs by more than rounding explains."""
    if number == stages.partitioner:
        return _blame_partitioner(stages, inputs, question)
    old = stages.module(number - 1)
    olds, news = hlo.instructions_by_name(old), hlo.instructions_by_name(stages.module(number))
    tables = stages.record.tables
    events = [event for event in tables.events if event.stage == number and event.kind in _CHANGES]
    pairs = _pairs(olds, news, events)

    def observe(stage: int, trial: int | None, side: Callable[[_Counterparts], str]) -> Observed:
        by_name, seen = defaultdict(list), dict[Hashable, Observation]()
        for pair in pairs:
            by_name[side(pair)].append(pair)
        for run, values in _observe(stages, stage, inputs, trial, by_name).items():
            stacked = np.stack(values)
            for pair in by_name[run.name]:
                x = stacked if pair.in_order else np.sort(stacked.reshape(len(values), -1))
                seen[pair, run.calls, run.number] = Observation(x, olds[pair.old].shape.dtype)
        return seen

    reference = Reference(lambda trial: observe(number - 1, trial, lambda pair: pair.old))
    actual = observe(number, None, lambda pair: pair.new)
    agreeing: set[str] = set()
    for key, expected in reference.tensors.items():
        assert isinstance(key, tuple)
        if key in actual and actual[key].values.size == expected.values.size:
            if difference := reference.difference(key, actual[key].values, question=question):
                return _of(stages, _events_behind([key[0].old], olds, agreeing, events), difference)
            # What fails a question can begin as a change of the last bit.
            if not question or identical(expected.values.ravel(), actual[key].values.ravel()).all():
                agreeing.add(key[0].old)
    return _of(stages, _events_behind([old.entry.root.name], olds, agreeing, events), None)


def _observe(
    stages: Stages, stage: int, inputs: Inputs, trial: int | None, names: Collection[str]
) -> dict[_Run, list[Array]]:
    """Each device's value, in the order of execution, and whole: a fault may touch one element."""
    values: dict[_Run, dict[int, Array]] = defaultdict(dict)

    def see(seen: Seen) -> None:
        name, x = seen.instruction.name, seen.value
        if name in names and seen.run < SAMPLED_EXECUTIONS and isinstance(x, np.ndarray):
            values[_Run(name, seen.id.rpartition("/")[0], seen.run)][seen.device] = x

    stages.evaluate(stage, inputs, trial, see)
    return {run: [xs[device] for device in sorted(xs)] for run, xs in values.items()}


def _blame_partitioner(stages: Stages, inputs: Inputs, question: Question | None) -> Culprit:
    """The first tensor whose shards no instruction that was made for it holds.

    Metadata only proposes those instructions. The numbers decide.
    """
    assert stages.partitioner
    number, record = stages.partitioner, stages.record
    old, new = stages.module(number - 1), stages.module(number)
    olds, made_for = hlo.instructions_by_name(old), defaultdict(list)
    for instruction in hlo.instructions_by_name(new).values():
        made_for[instruction.metadata].append(instruction)
    candidates = {
        name: fitting
        for name, instruction in olds.items()
        if (fitting := _shards_among(made_for[instruction.metadata], instruction, stages.devices))
    }

    def wholes(trial: int | None) -> Observed:
        seen = _observe(stages, number - 1, inputs, trial, candidates).items()
        return {run: Observation(xs[0], olds[run.name].shape.dtype) for run, xs in seen}

    reference = Reference(wholes)
    names = {instruction.name for fitting in candidates.values() for instruction in fitting}
    shards = _observe(stages, number, inputs, None, names)
    for run in reference.tensors:
        assert isinstance(run, _Run)
        lost, differences = olds[run.name], []
        for candidate in candidates[run.name]:
            xs = shards.get(run._replace(name=candidate.name), [])
            if len(xs) == stages.devices:
                copies = tilings(lost, stages.devices)[0].copies(xs)
                each = (reference.difference(run, x, question=question) for x in copies)
                differences.append(next(filter(None, each), None))
        if differences and all(differences):
            made = made_for[lost.metadata] if lost.metadata else candidates[run.name]
            equations = _equations_of(stages, old.source(lost)) if lost.metadata else ()
            return Culprit(equations, _texts([lost]), _texts(made), differences[-1])
    events = [e for e in record.tables.events if e.stage == number and e.evidence == "inferred"]
    return _of(stages, events, None)


def _shards_among(
    instructions: Iterable[hlo.Instruction], whole: hlo.Instruction, devices: int
) -> list[hlo.Instruction]:
    """Those that have the type of one of its shards."""
    shape = whole.shape
    if shape.is_tuple or not shape.size or whole.opcode in opcodes.FILLS | opcodes.PLUMBING:
        return []
    sharding = tilings(whole, devices)[0].sharding
    if sharding.kind == "unknown" or sharding.manual(devices).any():
        return []
    wanted = shape.dtype, sharding.shard_dims(shape.dims)
    return [other for other in instructions if (other.shape.dtype, other.shape.dims) == wanted]


def _equations_of(stages: Stages, source: hlo.Source) -> tuple[int, ...]:
    """Passes before the partitioner rename instructions, and keep where they came from."""
    firsts = hlo.instructions_by_name(stages.first).items()
    names = {name for name, first in firsts if stages.first.source(first) == source}
    origins = (o for o in stages.record.tables.origins if o.id.rpartition("/")[2] in names)
    return tuple(dict.fromkeys(o.equation for o in origins if o.equation is not None))


def _texts(instructions: Sequence[hlo.Instruction]) -> tuple[str, ...]:
    return tuple(hlo.instruction_text(i, metadata=False) for i in instructions[-_MOST_TEXTS:])


def _names(texts: Sequence[str]) -> list[str]:
    return [match[1] for match in map(_NAME.match, texts) if match]


def _pairs(
    olds: dict[str, hlo.Instruction], news: dict[str, hlo.Instruction], events: list[Event]
) -> list[_Counterparts]:
    """Names and events only propose these. The numbers decide."""
    partners = {name: (name, True) for name in olds if name in news}
    for event in events:
        if (before := _names(event.before)) and (after := _names(event.after)):
            # A checked rewrite may rearrange its tensor, and what uses it knows.
            partners[before[-1]] = after[-1], event.evidence == "inferred"
    pairs = []
    for name, (partner, in_order) in partners.items():
        was, now = olds[name].shape, news[partner].shape
        if not was.is_tuple and not now.is_tuple and was.size == now.size > 0:
            pairs.append(_Counterparts(name, partner, in_order and was.dims == now.dims))
    return pairs


def _events_behind(
    starts: list[str], olds: dict[str, hlo.Instruction], agreeing: set[str], events: list[Event]
) -> list[Event]:
    """Those that touch what lies between a wrong tensor and the right ones that it is made from."""
    region = set(starts)
    for name in starts:
        for operand in olds[name].operands:
            if operand in olds and operand not in agreeing and operand not in region:
                region.add(operand)
                starts.append(operand)
    touching = [event for event in events if not region.isdisjoint(_names(event.before))]
    unchecked = [event for event in events if event.evidence == "inferred"]
    if any(event.evidence == "inferred" for event in touching):
        return [e for e in touching if e.evidence == "inferred" or e.kind == "removed"]
    return touching or unchecked


def _of(stages: Stages, events: Sequence[Event], difference: Difference | None) -> Culprit:
    origins = frozenset(origin for event in events for origin in event.origins)
    equations = dict.fromkeys(stages.record.tables.origins[o].equation for o in sorted(origins))
    return Culprit(
        tuple(equation for equation in equations if equation is not None),
        _once(event.before for event in events),
        _once(event.after for event in events),
        difference,
        origins,
    )


def _once(texts: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line for lines in texts for line in lines))[-_MOST_TEXTS:]


def report(
    number: int,
    culprit: Culprit,
    difference: Difference,
    result: Verification,
    is_mismatch: bool = True,
) -> None:
    """Note that the pass which made a stage changed a value."""
    name = result.record.tables.stages[number].pass_name
    result.add(
        "pass",
        f"The pass {name} changed a value: {culprit.difference or difference}.",
        culprit.equations,
        is_mismatch=is_mismatch,
        pass_name=name,
        stage=number,
        before=culprit.before,
        after=culprit.after,
    )
