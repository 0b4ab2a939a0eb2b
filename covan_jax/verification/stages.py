"""Compares the outputs of a compilation's stages with those of the first."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np

import hlo
from covan_jax import log
from covan_jax.engine import Progress
from covan_jax.record.record import Record
from covan_jax.verification.evaluation import (
    SAMPLED_EXECUTIONS,
    Evaluation,
    Inputs,
    See,
    sample,
)
from hlo.semantics import Value, epsilon
from hlo.semantics.comparison import Difference, Observation, Observed, Reference, far_apart
from hlo.semantics.values import Array

SCAN_BUDGET = 250_000  # instructions evaluated, for looking at every stage: about 15 s


class Stages:
    """The modules of a dump, numbered as the record's stages are."""

    def __init__(self, dump: hlo.Dump, record: Record, progress: Progress | None) -> None:
        self.dump, self.record, self._progress = dump, record, progress
        self.changed = [n for n, stage in enumerate(record.tables.stages) if n and stage.changed]
        self.last = self.changed[-1] if self.changed else 0  # later ones have its text
        self._parser = hlo.Parser()
        self.first = self.module(0)

    def module(self, number: int) -> hlo.Module:
        stage = self.dump.stages[number]
        self.report(stage.pass_name, number)
        return self._parser.parse(stage.read(), str(stage.path))

    def report(self, doing: str, done: int | None = None) -> None:
        log.info("evaluating %s", doing or "the first stage")
        if self._progress:
            total = len(self.dump.stages)
            self._progress(total - 1 if done is None else done, total, f"evaluating {doing}")

    @property
    def suspects(self) -> list[int]:
        """Those with a step that the relation could not check, and the last."""
        unchecked = {
            event.stage for event in self.record.tables.events if event.evidence == "inferred"
        }
        return [n for n in self.changed if n in unchecked or n == self.last]

    def bisect(self, good: int, bad: int, is_bad: Callable[[int], bool | None]) -> int:
        """The first bad stage after `good`. `is_bad` gives None where it cannot tell."""
        between = [n for n in self.changed if good < n < bad]
        while between:
            middle = between[len(between) // 2]
            answer = is_bad(middle)
            if answer is None:
                between.remove(middle)
            elif answer:
                bad, between = middle, [n for n in between if n < middle]
            else:
                between = [n for n in between if n > middle]
        return bad


class Original:
    """The first stage on some inputs: its outputs by number, and samples by (id, execution).

    `outcomes` and `compared` have an entry for each stage that has been compared with it, and for
    no other.
    """

    def __init__(self, stages: Stages, inputs: Inputs, with_samples: bool) -> None:
        self.stages, self.inputs, self._with_samples = stages, inputs, with_samples
        self.first: Evaluation
        self.reference = Reference(self._evaluate)
        self.outcomes: dict[int, Difference | str | None] = {}  # by stage; text says why not known
        self.compared: dict[int, list[Hashable]] = {}  # by stage, the outputs that could be

    def _evaluate(self, trial: int | None) -> Observed:
        samples: dict[Hashable, Observation] = {}

        def see(
            name: str, instruction: hlo.Instruction, _: Sequence[Value], x: Value, run: int
        ) -> None:
            if run < SAMPLED_EXECUTIONS and isinstance(x, np.ndarray) and x.size:
                samples[name, run] = Observation(sample(x), instruction.shape.dtype)

        watching = see if self._with_samples else None
        evaluation = Evaluation(self.stages.first, self.inputs, trial, watching)
        if trial is None:
            self.first = evaluation
        return samples | evaluation.outputs

    @cached_property
    def coarsest(self) -> float:
        """The epsilon of the coarsest type that the program computes in."""
        instructions = hlo.instructions_by_name(self.stages.first).values()
        dtypes = {i.shape.dtype for i in instructions if not i.shape.is_tuple}
        return max(self.inputs.product_epsilon, *map(epsilon, dtypes), 0)

    def far_apart(self, expected: Observation, found: Array) -> Difference | None:
        return far_apart(expected, found, self.coarsest)

    def resolution(self) -> float | None:
        return self.reference.resolution(self.first.outputs)

    @cached_property
    def comparable(self) -> list[Hashable]:
        """The outputs that say something. On invented inputs, NaN on both sides does not."""
        outputs = self.first.outputs.items()
        return [
            k for k, (x, _) in outputs if not (self.inputs.invented and x.size and (x != x).all())
        ]

    def outputs_of(self, evaluation: Evaluation) -> dict[Hashable, Array]:
        """Those of another stage that can be compared."""
        own, other = self.first.outputs, evaluation.outputs
        known = (k for k in self.comparable if k in other)
        return {k: other[k].values for k in known if other[k].values.shape == own[k].values.shape}

    def evaluate(self, number: int, see: See | None = None) -> Evaluation:
        evaluation = Evaluation(self.stages.module(number), self.inputs, None, see)
        outputs = self.outputs_of(evaluation)
        self.compared[number] = list(outputs)
        differences = (self.reference.difference(k, x) for k, x in outputs.items())
        self.outcomes[number] = next(filter(None, differences), None)
        is_whole = outputs and all(k in outputs for k in self.comparable if isinstance(k, int))
        if self.outcomes[number] is None and not is_whole:
            self.outcomes[number] = self.obstacle(evaluation)
        return evaluation

    def obstacle(self, evaluation: Evaluation) -> str:
        return next(iter(self.first.obstacles | evaluation.obstacles), "no output is comparable")

    def differs(self, number: int) -> bool | None:
        """None if it could not be evaluated."""
        if number not in self.outcomes:
            self.evaluate(number)
        outcome = self.outcomes[number]
        return None if isinstance(outcome, str) else outcome is not None

    @property
    def can_afford_all(self) -> bool:
        return self.first.work * len(self.stages.changed) <= SCAN_BUDGET

    def first_differing(self, candidates: Sequence[int]) -> int | None:
        """Look at the candidates in order, and bisect the stages before the first that differs."""
        good = 0
        for number in candidates:
            if self.differs(number):
                return self.stages.bisect(good, number, self.differs)
            good = number if self.outcomes[number] is None else good
        return None
