"""This module compares meanings for a run, in which one garbled sample must not stop hours of work."""

from collections.abc import Sequence
from itertools import compress

from sio.meaning import GradedText, LocalComparer, TextPair
from sio.meaning.language import require_english
from sio.meaning.sentences import find_question
from sio.support.errors import UserError


class TrainingComparer(LocalComparer):
    """To an English question, a response in another language is wrong, and agrees with no other."""

    def _compare(self, pairs: Sequence[TextPair]) -> list[bool]:
        for pair in pairs:
            _require_english_task(pair.question, target="")
        readable = [_is_english(*pair) for pair in pairs]
        verdicts = iter(super()._compare(list(compress(pairs, readable))))
        return [is_readable and next(verdicts) for is_readable in readable]

    def _grade(self, answers: Sequence[GradedText]) -> list[bool]:
        readable = []
        for question, response, accepted in answers:
            _require_english_task(question, target=accepted[0])
            readable.append(all(_is_english(question, response, answer) for answer in accepted))
        verdicts = iter(super()._grade(list(compress(answers, readable))))
        return [is_readable and next(verdicts) for is_readable in readable]


def _is_english(prompt: str, first: str, second: str) -> bool:
    try:
        require_english(find_question(prompt), first, second)
    except UserError:
        return False
    return True


def _require_english_task(prompt: str, target: str) -> None:
    if not _is_english(prompt, target, ""):
        raise UserError(
            "Training compares meanings only in English, and this task seems to be in another language. "
            "Compare the wording with --answer text, or give a function of your own as --answer."
        )
