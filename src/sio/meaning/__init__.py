"""Decides whether free-text answers mean the same, and whether one is correct."""

from sio.meaning.comparer import Comparer, GradedText, TextPair
from sio.meaning.groups import group_by_meaning
from sio.meaning.judge import JudgeComparer
from sio.meaning.local import LocalComparer

__all__ = ["Comparer", "GradedText", "JudgeComparer", "LocalComparer", "TextPair", "group_by_meaning"]
