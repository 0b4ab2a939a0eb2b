"""Compares the outputs of a compilation's stages with those of the first."""

from collections.abc import Hashable, Sequence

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
from covan_jax.verification.reference import Difference, Observation, Observed, Reference
from hlo.semantics import Value

SCAN_BUDGET = 250_000  # instructions evaluated, for looking at every stage: about 15 s


class Stages:
    """The modules of a dump, numbered as the record's stages are."""

    def __init__(self, dump: hlo.Dump, record: Record, progress: Progress | None) -> None:
        self.dump, self.record, self._progress = dump, record, progress
        self.changed = [n for n, stage in enumerate(record.tables.stages) if n and stage.changed]
        self.last = len(dump.stages) - 1
        self._parser = hlo.Parser()
        self.first = self.module(0)

    def module(self, number: int) -> hlo.Module:
        stage = self.dump.stages[number]
        self.report(stage.pass_name, number)
        return self._parser.parse(stage.read(), str(stage.path))

    def report(self, doing: str, done: int | None = None) -> None:
        log.info("evaluating %s", doing or "the first stage")
        if self._progress:
            self._progress(
                self.last if done is None else done, self.last + 1, f"evaluating {doing}"
            )

    @property
    def suspects(self) -> list[int]:
        """Those with a step that the relation could not check, and the last."""
        unchecked = {
            event.stage for event in self.record.tables.events if event.evidence == "inferred"
        }
        return [n for n in self.changed if n in unchecked or n == self.changed[-1]]


class Original:
    """The first stage on some inputs: its outputs by number, and samples by (id, execution).

    `outcomes` has an entry for each stage that has been compared with it, and for no other.
    """

    def __init__(self, stages: Stages, inputs: Inputs, with_samples: bool) -> None:
        self.stages, self.inputs, self._with_samples = stages, inputs, with_samples
        self.first: Evaluation
        self.reference = Reference(self._evaluate)
        self.outcomes: dict[int, Difference | str | None] = {}  # by stage; text says why not known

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

    @property
    def comparable(self) -> list[Hashable]:
        """The outputs that say something. On invented inputs, NaN on both sides does not."""
        outputs = self.first.outputs.items()
        return [
            k for k, (x, _) in outputs if not (self.inputs.invented and x.size and (x != x).all())
        ]

    def evaluate(self, number: int, see: See | None = None) -> Evaluation:
        evaluation = Evaluation(self.stages.module(number), self.inputs, None, see)
        outputs = evaluation.outputs
        known = [k for k in self.comparable if k in outputs and self.fits(k, outputs[k].values)]
        differences = (self.reference.difference(k, outputs[k].values) for k in known)
        self.outcomes[number] = next(filter(None, differences), None)
        if self.outcomes[number] is None and (not known or len(known) < len(self.comparable)):
            self.outcomes[number] = self.obstacle(evaluation)
        return evaluation

    def fits(self, output: Hashable, actual: np.ndarray) -> bool:
        return bool(actual.shape == self.first.outputs[output].values.shape)

    def obstacle(self, evaluation: Evaluation) -> str:
        if self.stages.record.tables.program.devices > 1:
            return "the program is split over devices"
        return next(iter(self.first.obstacles | evaluation.obstacles), "no output is comparable")

    def differs(self, number: int) -> bool:
        if number not in self.outcomes:
            self.evaluate(number)
        return isinstance(self.outcomes[number], Difference)

    @property
    def can_afford_all(self) -> bool:
        return self.first.work * len(self.stages.changed) <= SCAN_BUDGET

    def first_differing(self, candidates: Sequence[int]) -> int | None:
        """Look at the candidates in order, and bisect the stages before the first that differs."""
        good, bad = 0, None
        for number in candidates:
            if self.differs(number):
                bad = number
                break
            good = number if self.outcomes[number] is None else good
        if bad is None:
            return None
        between = [n for n in self.stages.changed if good < n < bad]
        while between:
            middle = between[len(between) // 2]
            if self.differs(middle):
                bad, between = middle, [n for n in between if n < middle]
            elif self.outcomes[middle] is None:
                between = [n for n in between if n > middle]
            else:
                between.remove(middle)
        return bad
