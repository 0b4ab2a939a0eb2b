"""Finds which of a pass's rewrites changed a value, by evaluating the stages on both its sides."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

import hlo
from covan_jax.record.tables import Event
from covan_jax.verification.evaluation import SAMPLED_EXECUTIONS, Evaluation, Inputs
from covan_jax.verification.stages import Stages
from covan_jax.verification.verdict import Verification
from hlo.semantics import Value
from hlo.semantics.comparison import Difference, Observation, Observed, Question, Reference

_NAME = re.compile(r"%(\S+) = ")
_CHANGES = ("folded", "merged", "removed", "rewritten")
_MOST_TEXTS = 12


class Culprit(NamedTuple):
    events: list[Event]
    difference: Difference | None


class _Counterparts(NamedTuple):
    """An instruction before the pass and one after it, which should hold the same tensor."""

    old: str
    new: str
    in_order: bool  # else the elements are compared sorted


def blame(stages: Stages, inputs: Inputs, number: int, question: Question | None = None) -> Culprit:
    """Without a `question`, the first tensor that differs by more than rounding explains."""
    old, new = stages.module(number - 1), stages.module(number)
    olds, news = hlo.instructions_by_name(old), hlo.instructions_by_name(new)
    tables = stages.record.tables
    events = [event for event in tables.events if event.stage == number and event.kind in _CHANGES]
    pairs = _pairs(olds, news, events)
    reference = Reference(lambda trial: _observe(old, inputs, trial, pairs, "old"))
    actual = _observe(new, inputs, None, pairs, "new")
    agreeing: set[str] = set()
    for key in (key for key in reference.tensors if key in actual):
        assert isinstance(key, tuple)
        if question:
            difference = question(reference.tensors[key], actual[key].values)
        else:
            difference = reference.difference(key, actual[key].values)
        if difference:
            return Culprit(_events_behind([key[0].old], olds, agreeing, events), difference)
        agreeing.add(key[0].old)
    return Culprit(_events_behind([old.entry.root.name], olds, agreeing, events), None)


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


def _observe(
    module: hlo.Module, inputs: Inputs, trial: int | None, pairs: list[_Counterparts], side: str
) -> Observed:
    """In the order of execution, and whole: a fault may touch one element."""
    by_name, seen = defaultdict(list), dict[Hashable, Observation]()
    for pair in pairs:
        by_name[getattr(pair, side)].append(pair)

    def see(
        name: str, instruction: hlo.Instruction, _: Sequence[Value], x: Value, run: int
    ) -> None:
        if run < SAMPLED_EXECUTIONS and isinstance(x, np.ndarray):
            for pair in by_name.get(instruction.name, ()):
                ordered = x if pair.in_order else np.sort(x, None)
                seen[pair, name.rpartition("/")[0], run] = Observation(
                    ordered, instruction.shape.dtype
                )

    Evaluation(module, inputs, trial, see)
    return seen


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


def report(
    number: int,
    culprit: Culprit,
    difference: Difference,
    result: Verification,
    is_mismatch: bool = True,
) -> None:
    """Note that the pass which made a stage changed a value."""
    tables = result.record.tables
    name = tables.stages[number].pass_name
    origins = sorted({origin for event in culprit.events for origin in event.origins})
    equations = dict.fromkeys(tables.origins[origin].equation for origin in origins)
    result.add(
        "pass",
        f"The pass {name} changed a value: {culprit.difference or difference}.",
        tuple(equation for equation in equations if equation is not None),
        is_mismatch=is_mismatch,
        pass_name=name,
        stage=number,
        before=_once(event.before for event in culprit.events),
        after=_once(event.after for event in culprit.events),
    )


def _once(texts: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line for lines in texts for line in lines))[-_MOST_TEXTS:]
