"""Finds responses that name items by position, such as verdicts, rankings and citations.

Their text rightly changes with the order, so their Self-Inconsistency is neither measured nor trained on.
"""

from collections.abc import Iterable, Sequence

from sio.answers.citations import read_citations
from sio.data.task_data import TaskData
from sio.inference.recording import grade, shown_items
from sio.prompts.question import Question
from sio.prompts.variant import Prompt


def names_positions(data: TaskData, prompts: Sequence[Prompt], responses: Iterable[str]) -> bool:
    """Whether any of the responses would mean something else under another of these prompts."""
    variants = [prompt.variant.question for prompt in prompts]
    if variants[0].source.positions or data.task.answer == "ranking":
        return True
    if not has_numbered_items(variants[0].source) or len({shown.item_order for shown in variants}) == 1:
        return False
    for response in responses:
        if read_citations(response, shown_items(variants[0])).items:
            return True
        # JSON may cite by a bare number, and a user's own kind of answer in any way at all.
        grades = [grade(data, shown, response, finished=True) for shown in variants]
        if len({(graded.answer, graded.citations) for graded in grades}) > 1:
            return True
    return False


def has_numbered_items(question: Question) -> bool:
    """A tool is called by its name, wherever it stands."""
    return bool(question.items) and not question.tools
