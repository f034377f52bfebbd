"""Remedies: ways to get a steadier answer from a model as it is.

An audit replays the very objects that `predict` and `serve` run, so what was measured is what is deployed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.inference.calibration import calibrated
from sio.inference.voting import MERGED_FORMS, Ballot, ballot_of, ballots_to_outrun, ballots_to_settle, vote
from sio.storage.records import Record
from sio.storage.remedy import Calibration, LiveRemedyName, RemedyName
from sio.support.seeds import digest

_CALLS_TO_COMPARE = 2


class Outcome(NamedTuple):
    """A remedy's answer to one question, and how far to trust it."""

    ballot: Ballot = Ballot(None)
    confidence: float = 0.0
    agreement: float = 0.0
    """The share of the variants that give the answer."""
    needs_review: bool = True
    """Whether a person should see it, however it ranks among other rows."""


@dataclass(frozen=True)
class Remedy:
    """Says how many of a question's variants to ask, and how their replies become one answer.

    `check` keeps the answer of the order given, and the other orders only say how far to trust it. `vote`
    combines them all. Either may first take out a measured bias. `canonical` has a single variant, in
    `canonical_order`.
    """

    name: LiveRemedyName
    calibration: Calibration | None = None
    confidence: float | None = None
    """A vote stops once its answer has this confidence, even if more calls could still change it."""

    def first_calls(self, planned: int, names_positions: bool, answer_kind: str | None = None) -> int:
        """Returns how many of the planned variants are needed whatever they answer, and so go out at once."""
        if self.name != "vote" or answer_kind in MERGED_FORMS:
            return planned
        if self.confidence is not None:
            return min(planned, _fewest_to_trust(names_positions))
        to_settle = ballots_to_outrun(0, planned, wins_ties=not names_positions)
        return min(planned, max(to_settle, _CALLS_TO_COMPARE))

    def more_calls(self, record: Record, planned: int) -> int:
        """Returns how many more of the planned variants to ask, after those in the record. 0 means stop."""
        asked = len(record.variants)
        if self.name != "vote":
            return planned - asked
        can_trust = record.form not in MERGED_FORMS and asked >= _fewest_to_trust(record.names_positions)
        if self.confidence is not None and can_trust and self.apply(record).confidence >= self.confidence:
            return 0
        ballots = [self._ballot(record, index, sample=0) for index in range(asked)]
        return ballots_to_settle(record, ballots, planned - asked)

    def apply(self, record: Record, variants: Sequence[int] | None = None, sample: int = 0) -> Outcome:
        """Answers from the variants with these indices, or from all, with one sample from each."""
        indices = range(len(record.variants)) if variants is None else variants
        ballots = [self._ballot(record, index, sample) for index in indices]
        chosen = vote(record, ballots) if self.name == "vote" else ballots[0]
        if chosen.answer is None:
            return Outcome(chosen)

        agreement = fmean(ballot.answer == chosen.answer for ballot in ballots)
        confidence = fmean(_support(ballot, chosen.answer, len(ballots)) for ballot in ballots)
        # These two give an answer even where the orders have not backed it.
        lacks_backing = agreement <= 0.5 and (self.name == "check" or record.names_positions)
        return Outcome(chosen, confidence, agreement, lacks_backing)

    def _ballot(self, record: Record, index: int, sample: int) -> Ballot:
        variant = record.variants[index]
        ballot = ballot_of(variant, sample)
        if self.calibration is None or not ballot.probabilities:
            return ballot
        probabilities = calibrated(variant, index, self.calibration)
        return Ballot(max(probabilities, key=probabilities.__getitem__), probabilities)


def canonical_order(items: Sequence[str]) -> list[int]:
    """Sorts items by a digest of their text. The alphabet would put all that start alike in one place."""
    return sorted(range(len(items)), key=lambda index: digest(items[index]))


def default_remedy_name(task: Task) -> RemedyName:
    """Returns the remedy that is safe without labels to check it by."""
    return "check" if order_may_inform(task) else "vote"


def order_may_inform(task: Task) -> bool:
    """Whether the given order may carry information, as a retriever's does. A vote would throw that away."""
    return "items" in task.noise and not task.positions


def wording_digest(data: TaskData, seed: int) -> str:
    """Identifies all of a task's prompt that its label bias depends on. The seed draws the orders."""
    task = data.task
    demonstrations = [(shown.text, shown.solution) for shown in data.demonstration] if task.demos else None
    wording = (task.system, task.instruction, task.template, task.layout, task.chat)
    return digest(task.labels, task.shots, demonstrations, task.prompt and task.prompt.content, wording, seed)


def _fewest_to_trust(names_positions: bool) -> int:
    """A model that favours a position is confident of it, so one order says nothing there."""
    return _CALLS_TO_COMPARE if names_positions else 1


def _support(ballot: Ballot, answer: str, ballots: int) -> float:
    """Returns the probability that a ballot gives to an answer."""
    if ballot.probabilities:
        return ballot.probabilities.get(answer, 0.0)
    if ballot.answer != answer:
        return 0.0
    if ballot.confidence is not None:
        return ballot.confidence
    # Nothing is known but the votes, so allow for one more that disagrees.
    return ballots / (ballots + 1)
