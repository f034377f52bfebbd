"""Which jobs each part of the study needs. Every choice is made on validation questions alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from study.plan import Arm, Exam, Job, Plan, Setting, Training
from study.results import Results
from study.scores import Scores

PARTS = ("tuning", "tests", "seeds")

T = TypeVar("T")


@dataclass(frozen=True)
class Study:
    """Of one setting. An arm's choice is None until all its tries have run."""

    plan: Plan
    setting: Setting
    results: Results

    def tuning(self) -> Iterator[Job]:
        for stage in range(1 + self.setting.final):
            yield self.validation(stage)
            yield from (self.try_of(arm, tried, stage) for arm in self.entered(stage) for tried in arm.tries)

    def tests(self) -> Iterator[Job]:
        for training in self.setting.trainings:
            for exam in training.exams:
                yield self.plan.untrained(exam, "test")
                yield from (job for arm in self.setting.arms for job in self.seeded(arm, training, exam)[:1])

    def seeds(self) -> Iterator[Job]:
        for arm in self.setting.arms:
            if arm.repeated or arm in self._finalists():
                yield from self.seeded(arm, self.setting.trainings[0], self.setting.lead)

    def entered(self, stage: int) -> Sequence[Arm]:
        """Every arm is tuned on the lead, which is stage 0. Stage 1 is the final."""
        return self._finalists() if stage else self.setting.arms

    def validation(self, stage: int) -> Job:
        return self.plan.untrained(self.setting.trainings[stage].exams[0], "validation")

    def try_of(self, arm: Arm, tried: Mapping[str, Any], stage: int = 0) -> Job:
        training = self.setting.trainings[stage]
        return self.plan.trained(self.validation(stage), self.setting, arm, tried, training)

    def seeded(self, arm: Arm, training: Training, exam: Exam) -> list[Job]:
        """The tuned arm's test, under each seed."""
        job, tried = self.plan.untrained(exam, "test"), self.tuned(arm)
        is_lead = (training, exam) == (self.setting.trainings[0], self.setting.lead)
        if tried is None or arm.tested == "nowhere" or (arm.tested == "on the lead" and not is_lead):
            return []
        return [self.plan.trained(job, self.setting, arm, tried, training, s) for s in range(self.plan.seeds)]

    def tuned(self, arm: Arm) -> dict[str, Any] | None:
        return self._best_try(arm, stages=2 if self.setting.final and arm in self._finalists() else 1)

    def best(self, baseline: bool) -> Arm | None:
        """On the lead, among the baselines or among the rest. Arms yet to be tuned are left out."""
        arms = [arm for arm in self.setting.arms if arm.baseline == baseline]
        tuned = [(arm, tried) for arm in arms if (tried := self._best_try(arm, stages=1)) is not None]
        return self._choose([(arm, [self.try_of(arm, tried)]) for arm, tried in tuned])

    def _finalists(self) -> list[Arm]:
        return [arm for baseline in (True, False) if (arm := self.best(baseline))]

    def _best_try(self, arm: Arm, stages: int) -> dict[str, Any] | None:
        return self._choose([(t, [self.try_of(arm, t, stage) for stage in range(stages)]) for t in arm.tries])

    def _choose(self, options: Sequence[tuple[T, Sequence[Job]]]) -> T | None:
        """The lowest on the setting's aim, among those that have not collapsed and whose accuracy is within a
        standard error of the highest. It is how a run chooses its checkpoint."""
        found = []
        for option, jobs in options:
            scores = [result.own for job in jobs if (result := self.results.get(job))]
            if len(scores) < len(jobs):
                return None
            found.append((option, Scores.pooled(scores)))
        if not found:
            return None
        found = [pair for pair in found if not pair[1].collapsed] or found
        top = max(scores.mean("accuracy") for _, scores in found)
        protocol, exams = self.plan.protocol, len(options[0][1])
        error = math.sqrt(top * (1 - top) / (exams * protocol.validation_draws * protocol.questions_per_draw))
        accurate = [pair for pair in found if pair[1].mean("accuracy") >= top - error]
        return min(accurate, key=lambda pair: pair[1].mean(self.setting.aim))[0]
