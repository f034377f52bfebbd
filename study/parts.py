"""Which jobs each part of the study needs. Every choice is made on validation questions alone."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from study.plan import Arm, Exam, Job, Plan, Setting, Training
from study.results import Result, Results

PARTS = ("tuning", "tests", "seeds")

T = TypeVar("T")


@dataclass(frozen=True)
class Study:
    """Of one setting. A choice is None until all that it is made from has run."""

    plan: Plan
    setting: Setting
    results: Results

    def tuning(self) -> Iterator[Job]:
        yield self.plan.untrained(self.setting.lead, "validation")
        yield from (self.try_of(arm, tried) for arm in self.setting.arms for tried in arm.tries)

    def tests(self) -> Iterator[Job]:
        for training in self.setting.trainings:
            for exam in training.exams:
                yield self.plan.untrained(exam, "test")
                yield from (job for arm in self.setting.arms for job in self.seeded(arm, training, exam)[:1])

    def seeds(self) -> Iterator[Job]:
        for arm in self.setting.arms:
            if arm.repeated or arm in (self.best(baseline=True), self.best(baseline=False)):
                yield from self.seeded(arm, self.setting.trainings[0], self.setting.lead)

    def try_of(self, arm: Arm, tried: Mapping[str, Any]) -> Job:
        job = self.plan.untrained(self.setting.lead, "validation")
        return self.plan.trained(job, self.setting, arm, tried, self.setting.trainings[0])

    def seeded(self, arm: Arm, training: Training, exam: Exam) -> list[Job]:
        """The tuned arm's test, under each seed."""
        job, tried = self.plan.untrained(exam, "test"), self.tuned(arm)
        is_lead = (training, exam) == (self.setting.trainings[0], self.setting.lead)
        if tried is None or arm.tested == "nowhere" or (arm.tested == "on the lead" and not is_lead):
            return []
        return [self.plan.trained(job, self.setting, arm, tried, training, s) for s in range(self.plan.seeds)]

    def tuned(self, arm: Arm) -> dict[str, Any] | None:
        return self._choose(arm.tries, lambda tried: self.results.get(self.try_of(arm, tried)))

    def best(self, baseline: bool) -> Arm | None:
        """Among the baselines, or among the rest."""

        def result(arm: Arm) -> Result | None:
            tried = self.tuned(arm)
            return None if tried is None else self.results.get(self.try_of(arm, tried))

        return self._choose([arm for arm in self.setting.arms if arm.baseline == baseline], result)

    def _choose(self, options: Sequence[T], result_of: Callable[[T], Result | None]) -> T | None:
        """The lowest on the setting's aim, among those that have not collapsed and whose accuracy is within a
        standard error of the highest. It is how a run chooses its checkpoint."""
        found = [(option, result.own) for option in options if (result := result_of(option))]
        if not found or len(found) < len(options):
            return None
        found = [pair for pair in found if not pair[1].collapsed] or found
        top, protocol = max(scores.mean("accuracy") for _, scores in found), self.plan.protocol
        error = math.sqrt(top * (1 - top) / (protocol.validation_draws * protocol.questions_per_draw))
        accurate = [pair for pair in found if pair[1].mean("accuracy") >= top - error]
        return min(accurate, key=lambda pair: pair[1].mean(self.setting.aim))[0]
