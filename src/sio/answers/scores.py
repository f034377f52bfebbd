"""Finds the score that a judge gives after its reasoning, such as `[[8]]` or `Score: 8/10`."""

import re
from decimal import Decimal

_NUMBER = r"(?<![\w.])(?P<number>[-+]?(?:\d{1,9}+(?:\.\d{1,17}+)?|\.\d{1,17}+))(?![^\W_]|[.,]\d)"
_GAP = r"""[\s*_`"'$(\[{]{0,12}+"""
_OUT_OF = r"[*_]{0,3} ?(?:/|out of) ?\d{1,4}\b(?!/)"
_SCALE = r"(?: ?\([^()\n]{1,30}\))?"  # Score (1-10): 8
_SCORE = r"(?:score|rating|grade)"
_COLON = rf"""[*_"']{{0,3}}{_SCALE}[*_]{{0,3}}(?: ?[:=]|[ *_]{{0,4}}\n)"""
_OVERALL = r"(?<![a-z])(?:overall|final|total)"

_MARKED = (
    rf"(?:\[\[|\[RESULT\]:?|<{_SCORE}>){_GAP}{_NUMBER}",
    rf"""["'](?:(?:overall|final|total)[ _]?{_SCORE}|overall)["'] ?:{_GAP}{_NUMBER}""",
    rf"""["']{_SCORE}["'] ?:{_GAP}{_NUMBER}""",
    rf"{_OVERALL}(?:(?:[ _]{_SCORE})?{_COLON}|[ _]{_SCORE} (?:is|of):?){_GAP}{_NUMBER}",
    rf"(?<![a-z]){_SCORE}{_COLON}{_GAP}{_NUMBER}",
)
_IN_PROSE = (
    rf"(?<![a-z]){_SCORE} (?:is|of|would be):?{_GAP}{_NUMBER}"
    rf"|\bI(?: would| will|'d|'ll)? (?:rate|score|give) (?:[a-z']{{1,20}}+ ){{0,5}}{_GAP}"
    + _NUMBER.replace("<number>", "<rated>"),
    rf"(?<![/\d]){_NUMBER}{_OUT_OF}",
)
_UNSPECIFIC = rf"(?:\\boxed\{{|<answer>|(?<![a-z])(?:answer|verdict){_COLON}){_GAP}{_NUMBER}"

# Each list runs from the surest form to the least sure.
_MARKED_FORMS = [re.compile(form, re.IGNORECASE) for form in _MARKED]
_OTHER_FORMS = [re.compile(form, re.IGNORECASE) for form in (_UNSPECIFIC, *_IN_PROSE)]
_WHOLE_LINE = re.compile(rf"{_GAP}{_NUMBER}(?:{_OUT_OF}| ?%| stars?| points?)?[ *_`\"')\].]{{0,8}}+")
_HEDGE = re.compile(r"(?:[-\u2013]| to | or (?:maybe |perhaps )?)\d")


def find_score(text: str) -> str | None:
    """Returns the score as a canonical number, or None if there is none or it is a range such as `7-8`.

    >>> find_score("It names 2 of the 3 causes.\\nScore: 7.50/10")
    '7.5'
    """
    lines = text.strip().splitlines() or [""]
    match = (
        _last_of_surest_form(_MARKED_FORMS, text)
        or _WHOLE_LINE.fullmatch(lines[-1].strip())
        or _WHOLE_LINE.fullmatch(lines[0].strip())
        or _last_of_surest_form(_OTHER_FORMS, text)
    )
    if match is None or _HEDGE.match(match.string, match.end()):
        return None
    return format_score(Decimal(match["number"] or match["rated"]))


def has_marked_score(text: str) -> bool:
    """Says whether the text marks a number as a score, in a way that other kinds of answer do not."""
    return _last_of_surest_form(_MARKED_FORMS, text) is not None


def format_score(score: Decimal) -> str:
    return f"{score.normalize():f}" if score else "0"


def _last_of_surest_form(forms: list[re.Pattern[str]], text: str) -> re.Match[str] | None:
    for form in forms:
        if matches := list(form.finditer(text)):
            return matches[-1]
    return None
