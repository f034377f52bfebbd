"""Asks an audit's labelled questions again under each placement of their passages.

These records are kept apart from the audit's, so they change none of its other figures.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, get_args

from sio.backends.server import CallLimitReached
from sio.inference.budget import affordable
from sio.inference.placements import has_ranked_passages, placed_case
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.storage.records import Record
from sio.storage.remedy import RankedPlacement

PlacedCases = Mapping[RankedPlacement, Sequence[Case]]
"""Each placement's cases, which are of the same questions in the same order."""
PlacedRecords = Mapping[RankedPlacement, Sequence[Record]]


class PlacementOutcome(NamedTuple):
    records: PlacedRecords
    was_capped: bool
    """Whether the cap on calls left some of the questions unasked."""


def placed_cases(runner: Runner, cases: Sequence[Case]) -> PlacedCases:
    """Places the labelled cases. A placement that only repeats other prompts is left out."""
    task = runner.data.task
    labelled = [
        case
        for case in cases
        if case.question.target is not None and has_ranked_passages(task, case.question)
    ]
    by_placement = {}
    known_prompts = [_first_prompts(labelled)]
    for placement in get_args(RankedPlacement):
        placed = [placed_case(runner, case, placement) for case in labelled]
        if _first_prompts(placed) not in known_prompts:
            known_prompts.append(_first_prompts(placed))
            by_placement[placement] = placed
    return by_placement


def by_question(placed: PlacedCases, keys: Collection[str]) -> list[Case]:
    """Lists the cases of the questions with these keys: all placements of one, and then of the next."""
    cases = []
    for placements_of_one in zip(*placed.values(), strict=True):
        cases += [case for case in placements_of_one if case.question.key in keys]
    return cases


def ask_placements(runner: Runner, placed: PlacedCases, keys: Collection[str]) -> PlacementOutcome:
    """Asks the questions with these keys, or as many as the cap on calls allows under every placement."""
    wanted = by_question(placed, keys)
    if not wanted:
        return PlacementOutcome({}, was_capped=False)
    question_count = len(affordable(runner, wanted)) // len(placed)
    records: dict[RankedPlacement, list[Record]] = {placement: [] for placement in placed}
    with suppress(CallLimitReached):  # retries and a judge take calls that cannot be foreseen
        for placement, cases in placed.items():
            asked = [case for case in cases if case.question.key in keys][:question_count]
            for batch in runner.measure(asked, "Comparing placements"):
                records[placement] += batch
    return PlacementOutcome(records, was_capped=sum(map(len, records.values())) < len(wanted))


def _first_prompts(cases: Sequence[Case]) -> list[str]:
    return [case.prompts[0].text for case in cases]
