"""The one vote: how the replies to several variants of a question become a single answer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sio.answers.kinds import make_answer_kind
from sio.storage.records import Record, VariantRecord

MERGED_FORMS = ("ranking", "score")
"""A vote merges these answers, so every ballot can change its result."""

_ROUNDING = 1e-6


class Ballot(NamedTuple):
    """What one reply says."""

    answer: str | None
    probabilities: Mapping[str, float] | None = None
    """Each label's probability, where those are known."""
    confidence: float | None = None
    """The probability of `answer`, where only that is known."""
    full_answer: str | None = None
    """The whole ranking or score, of which `answer` may be a part."""
    response: str = ""
    """The reply as it was written, unless it cites items by their numbers in another order."""
    complete: bool = True
    """False if the reply was cut off or refused, so that what it would have answered is unknown."""


def ballot_of(variant: VariantRecord, sample: int = 0) -> Ballot:
    answer = variant.answers[sample]
    response = variant.responses[sample] if variant.responses else ""
    if variant.citations and variant.citations[sample] and variant.item_order != sorted(variant.item_order):
        response = ""
    if answer is None:
        return Ballot(None, response=response, complete=variant.is_complete(sample))
    return Ballot(
        answer,
        variant.probabilities,
        variant.confidences[sample] if variant.confidences else None,
        variant.full_answers[sample] if variant.full_answers else answer,
        response,
    )


def vote(record: Record, ballots: Sequence[Ballot]) -> Ballot:
    """Combines ballots on the question of `record`.

    Rankings and scores are merged. Otherwise the answer with the highest mean probability wins, and a reply
    without probabilities gives its whole vote to its answer. A tie goes to the earliest ballot, unless it is
    between a judge's items: the earliest would then win by its position alone.
    """
    answered = [ballot for ballot in ballots if ballot.answer is not None]
    if not answered:
        return Ballot(None, complete=all(ballot.complete for ballot in ballots))
    if len(answered) == 1:
        return answered[0]
    if record.form in MERGED_FORMS:
        kind = make_answer_kind(record.form)
        merged = kind.combine([ballot.full_answer or "" for ballot in answered])
        return Ballot(merged and kind.outcome(merged), full_answer=merged)

    totals = _totals(answered)
    highest = max(totals.values())
    winners = [answer for answer, total in totals.items() if math.isclose(total, highest)]
    if len(winners) > 1 and record.names_positions:
        return Ballot(record.tie_label)
    return next((ballot for ballot in answered if ballot.answer == winners[0]), Ballot(winners[0]))


def voted_answer(record: Record, sample: int = 0) -> str | None:
    """Returns the answer of a vote over all the variants, with one sample from each."""
    return vote(record, [ballot_of(variant, sample) for variant in record.variants]).answer


def ballots_to_settle(record: Record, ballots: Sequence[Ballot], remaining: int) -> int:
    """Returns the fewest more ballots that could settle a vote, or 0 if the `remaining` cannot change it."""
    answered = [ballot for ballot in ballots if ballot.answer is not None]
    if record.form in MERGED_FORMS or not answered:
        return remaining
    totals = _totals(answered)
    leader = max(totals, key=totals.__getitem__)
    earliest_wins = not record.names_positions and not any(ballot.probabilities for ballot in answered)

    # An answer that no ballot has given yet is a rival too.
    needed = [ballots_to_outrun(totals[leader], remaining, earliest_wins)]
    leader_is_earlier = False
    for answer, total in totals.items():
        if answer == leader:
            leader_is_earlier = True
        else:
            wins_ties = earliest_wins and leader_is_earlier
            needed.append(ballots_to_outrun(totals[leader] - total, remaining, wins_ties))
    return max(needed)


def ballots_to_outrun(lead: float, remaining: int, wins_ties: bool) -> int:
    """Returns how many of the remaining ballots an answer needs to be out of a rival's reach."""
    half_gap = (remaining - lead) / 2
    needed = math.ceil(half_gap) if wins_ties else math.floor(half_gap + _ROUNDING) + 1
    return min(max(needed, 0), remaining)


def _totals(answered: Sequence[Ballot]) -> dict[str | None, float]:
    """Returns each answer's votes, starting with the answer that was given first."""
    totals: dict[str | None, float] = defaultdict(float, {ballot.answer: 0.0 for ballot in answered})
    for ballot in answered:
        for answer, share in (ballot.probabilities or {ballot.answer or "": 1.0}).items():
            totals[answer] += share
    return totals
