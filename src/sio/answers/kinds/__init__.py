"""The kinds of answer. A task has one, which its rewards, grading, flips and votes all go through."""

from collections.abc import Sequence

from sio.answers.calls import called_tool
from sio.answers.kinds.base import AnswerKind, Grade
from sio.answers.kinds.free_text import MeaningKind, SpanKind
from sio.answers.kinds.function import FunctionKind
from sio.answers.kinds.json import JsonKind
from sio.answers.kinds.label import LabelKind, VerdictKind
from sio.answers.kinds.math import MathKind
from sio.answers.kinds.ranking import RankingKind
from sio.answers.kinds.score import ScoreKind
from sio.answers.kinds.tool import ToolKind
from sio.answers.thoughts import THOUGHTS

__all__ = [
    "ANSWER_KINDS",
    "THOUGHTS",
    "AnswerKind",
    "FunctionKind",
    "Grade",
    "JsonKind",
    "LabelKind",
    "MathKind",
    "MeaningKind",
    "RankingKind",
    "ScoreKind",
    "SpanKind",
    "ToolKind",
    "VerdictKind",
    "called_tool",
    "make_answer_kind",
]

ANSWER_KINDS: dict[str, type[AnswerKind]] = {
    "text": AnswerKind,
    "label": LabelKind,
    "json": JsonKind,
    "math": MathKind,
    "span": SpanKind,
    "tool": ToolKind,
    "verdict": VerdictKind,
    "ranking": RankingKind,
    "score": ScoreKind,
    "meaning": MeaningKind,
}


def make_answer_kind(name: str, labels: Sequence[str] = ()) -> AnswerKind:
    """Returns the kind with this name, or a user's own kind if the name is `file.py:function`."""
    return ANSWER_KINDS[name](labels) if name in ANSWER_KINDS else FunctionKind(name, labels)
