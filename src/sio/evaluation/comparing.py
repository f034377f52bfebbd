"""This module compares evaluations question by question, and checks gates on their changes."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from sio.answers.expressions import without_unit
from sio.evaluation import paired_clusters
from sio.evaluation.comparer_errors import compared_share, comparer_error, with_uncertain_rate
from sio.evaluation.gates import Requirement, why_unmet, worst_case
from sio.evaluation.intervals import TAIL, estimate_difference
from sio.evaluation.labels import study_answers
from sio.evaluation.metrics import DISAGREEMENT, METRICS
from sio.evaluation.results import Compared, Evaluation
from sio.storage.figures import Change
from sio.storage.records import Record
from sio.support.errors import UserError

SIDES = ("before", "after", "difference")
_QUOTED_CHARACTERS = 60


class SharedQuestions:
    """Holds named evaluations, cut down to the questions that all of them have. The first is the baseline.

    A question that any of the models has seen in training is left out of all.
    """

    def __init__(self, evaluations: Mapping[str, Evaluation]) -> None:
        self.evaluations = evaluations
        self.baseline, *self.others = evaluations
        left_out = {key for evaluation in evaluations.values() for key in evaluation.identity.left_out}
        by_key = {}
        for name, evaluation in evaluations.items():
            by_key[name] = {record.key: record for record in evaluation.records if record.key not in left_out}
        self.sizes = {name: len(records) for name, records in by_key.items()}

        keys = [key for key in by_key[self.baseline] if all(key in records for records in by_key.values())]
        if not keys:
            raise UserError(
                f"{self._different_questions()}, with none in common. Run each with the same data and --seed."
            )
        self.count = len(keys)
        self.records = _with_own_self_inconsistency(
            {name: [records[key] for key in keys] for name, records in by_key.items()}
        )
        for name in self.others:
            for old, new in zip(self.records[self.baseline], self.records[name], strict=True):
                _check_alike(f"The evaluations {self.baseline} and {name}", old, new)

    def compared(self, name: str) -> Compared:
        records = self.records[name]
        labels = self.evaluations[self.baseline].identity.task.labels or ()
        return Compared(
            model=self.evaluations[name].identity.model,
            changes={} if name == self.baseline else self._changes(name),
            answers=study_answers(records, labels) if records[0].form == "label" else {},
            records=records,
        )

    def warnings(self) -> list[str]:
        """Returns each evaluation's warnings, and then those about the comparison."""
        titles = list(self.evaluations) if len(self.others) > 1 else ["Before", "After"]
        warnings = []
        for title, evaluation in zip(titles, self.evaluations.values(), strict=True):
            warnings += [f"{title}: {warning}" for warning in evaluation.warnings]
        if self.count < max(self.sizes.values()):
            warnings.append(
                f"{self._different_questions()}, so they are compared on the {self.count} that they share."
            )
        for name in self.others:
            warnings += [self._about(name, caveat) for caveat in self._caveats(name)]
        return warnings

    def unmet(self, requirements: Sequence[Requirement], compared: Mapping[str, Compared]) -> list[str]:
        """Returns a line for each gate that an evaluation after the first fails."""
        failures = []
        for name in self.others:
            for requirement in requirements:
                reason = self._why_unmet(requirement, name, compared[name].changes[requirement.metric.name])
                if reason:
                    failures.append(self._about(name, f"{requirement.text}: {reason}"))
        return failures

    def _changes(self, name: str) -> dict[str, Change]:
        before = self.records[self.baseline]
        changes = {metric.name: metric.change(before, self.records[name]) for metric in METRICS.values()}
        supported = self._verdict_beyond_comparer(name)
        for metric in METRICS.values():
            change = changes[metric.name]
            if supported and metric.uses_comparer and change.verdict not in (None, supported):
                change.verdict = "cannot tell"
        return changes

    def _verdict_beyond_comparer(self, name: str) -> Literal["better", "worse", "cannot tell", None]:
        """Judges the change in disagreement less the comparer's errors, or returns None if it made none.

        A model that only learns to repeat its wording meets fewer of those errors, and is no steadier.
        """
        names = (self.baseline, name)
        errors = [comparer_error(self.records[n], self.evaluations[n].identity.comparer) for n in names]
        if not any(errors):
            return None
        error = max(filter(None, errors), key=lambda error: error.false_difference_rate)
        before, after = (self.records[n] for n in names)
        extra_compared = np.array([compared_share(record) for record in after])
        extra_compared -= [compared_share(record) for record in before]
        # The side that met more of the errors goes first, as `with_uncertain_rate` expects.
        sign = 1 if extra_compared.mean() >= 0 else -1
        allowances = error.false_difference_rate * extra_compared
        changes = DISAGREEMENT.values(after) - DISAGREEMENT.values(before)
        excess = estimate_difference(sign * (changes - allowances), paired_clusters(before, after))
        error = error.model_copy(update={"allowance": abs(allowances.mean())})
        excess = with_uncertain_rate(excess, error, TAIL)
        if excess.low is None or excess.high is None or excess.low <= 0 <= excess.high:
            return "cannot tell"
        return "worse" if sign * excess.low > 0 else "better"

    def _why_unmet(self, requirement: Requirement, name: str, change: Change) -> str | None:
        smallest = min(self.sizes.values())
        if self.count < smallest / 2:
            return f"too little evidence, as the evaluations share only {self.count} of {smallest} questions"

        side = requirement.subject.partition(".")[2] or "after"
        gated = self.baseline if side == "before" else name
        records = self.records[gated]
        if side == "difference":
            # Both sides take the worst case, so a question that neither answers is no change.
            metric, both = worst_case(requirement.metric, [*self.records[self.baseline], *records])
            worst = metric.change(both[: self.count], both[self.count :]).difference
            return why_unmet(requirement, change.difference, worst, records)
        metric, worst_records = worst_case(requirement.metric, records)
        error = comparer_error(records, self.evaluations[gated].identity.comparer)
        return why_unmet(requirement, getattr(change, side), metric.estimate(worst_records), records, error)

    def _caveats(self, name: str) -> list[str]:
        old = self.evaluations[self.baseline].identity
        new = self.evaluations[name].identity
        pairs = list(zip(self.records[self.baseline], self.records[name], strict=True))
        caveats = []
        if any(before.variants[0].prompt != after.variants[0].prompt for before, after in pairs):
            caveats.append("The prompts differ, so a change may come from them and not from the model.")

        settings = {"dtype": (old.dtype, new.dtype), "noise": (old.task.noise, new.task.noise)}
        settings |= {key: (value, getattr(new.protocol, key)) for key, value in old.protocol}
        if old.comparer and new.comparer:
            settings["the comparer of meanings"] = (old.comparer.name, new.comparer.name)
        for setting, (was, now) in settings.items():
            if was != now:
                caveats.append(f"The evaluations differ in {setting}: {was} and {now}.")

        were_sampled = all(
            record.variants[0].response_ids and record.self_inconsistency is not None for record in pairs[0]
        )
        if were_sampled and not (old.responses_from or new.responses_from):
            caveats.append(
                "Self-Inconsistency was taken on each model's own responses. To compare on the same text, "
                "run sio eval with --responses-from."
            )
        return caveats

    def _about(self, name: str, text: str) -> str:
        return f"{name}: {text}" if len(self.others) > 1 else text

    def _different_questions(self) -> str:
        sizes = ", ".join(f"{name} has {size}" for name, size in self.sizes.items())
        return f"The evaluations are of different questions ({sizes})"


def _check_alike(subject: str, old: Record, new: Record) -> None:
    # A math target is the same with its unit as without.
    if (old.target and without_unit(old.target)) != (new.target and without_unit(new.target)):
        raise UserError(
            f"{subject} have different targets, such as {old.target!r} and {new.target!r} "
            f"for {old.question[:_QUOTED_CHARACTERS]!r}. Run both with the same data and --labels."
        )
    # More variants mean more flips, and more samples a higher pass@m, whatever the model.
    old_shape, new_shape = ((len(record.variants), len(record.variants[0].answers)) for record in (old, new))
    if old_shape != new_shape:
        raise UserError(
            f"{subject} have {old_shape[0]} variants x {old_shape[1]} answers and {new_shape[0]} x "
            f"{new_shape[1]}, so their metrics differ in meaning. Run both with the same --variants, "
            "--samples and --kind."
        )


def _with_own_self_inconsistency(by_name: dict[str, list[Record]]) -> dict[str, list[Record]]:
    """If one evaluation used `--responses-from`, the Self-Inconsistency of the rest is on their responses."""
    all_records = (record for records in by_name.values() for record in records)
    if all(record.own_self_inconsistency is None for record in all_records):
        return by_name

    def filled(record: Record) -> Record:
        if record.own_self_inconsistency is not None:
            return record
        return record.model_copy(update={"own_self_inconsistency": record.self_inconsistency})

    return {name: list(map(filled, records)) for name, records in by_name.items()}
