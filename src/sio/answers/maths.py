"""Finding the final answer in a worked solution.

Patterns that see the whole text never rescan it. The others see a piece of bounded length.
"""

import re

from sio.answers.expressions import is_number
from sio.answers.units import CHANGES_A_NUMBER

_LONGEST_ANSWER = 500
_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_MARKER = re.compile(
    r"(?<!#)####(?!#)|^A:|<answer>|\bfinal answer[*_ ]{0,4}\r?$"
    r"|(?<![a-z])answer[*_]{0,3}(?: to th\w{1,2} \w{1,12})?"
    r"(?: ?[:=]| (?:is|(?:sh|w)ould be|must be)\b(?:[*_]{0,3}:)?"
    r"(?! (?:correct|right|reasonable|consistent|valid)\b))",
    re.IGNORECASE | re.MULTILINE,
)
_STATEMENT = re.compile(r"\$\$[^$]+\$\$|\\\[(?s:.+?)\\\]|.*")  # a displayed formula, or a line
_PRODUCT_OR_EMPHASIS = re.compile(r"((?<=[\w)}])( ?)\*\*?\2(?=[\w(\\-]))|[*`]+|(?<![\w}])_+|_++(?![\w{(\\])")
_CLAUSE = re.compile(
    r"</answer>|(?<=[\d$])\.\s|\.\s+(?![a-z])|(?<=[a-z]{2})!|(?<=!)\s+[A-Z]"
    r"|(?:[,;:]\s|\s[-(]|\s?[\u2013\u2014])\s*+(?!and\W+\d)(?:I|i\.e|[A-Za-z][a-z]+)[\s,.']"
    r"|\s\((?=[^()]*=)|\s(?:because|since|which|as|so|when|after|given|but|for)\s"
)
_SECOND_GUESS = re.compile(
    r"(?:^\W*(?:or|maybe|perhaps|possibly|unless|actually|no|wait)\b"
    r"|\b(?:(?:could|might|may) (?:also |well )?be|or (?:maybe|perhaps|possibly))\b)[^.\d]{0,24}\d",
    re.IGNORECASE,
)
_SENTENCE_WITH_A_NUMBER = re.compile(
    r"(about|approximately|exactly|[a-zA-Z][a-zA-Z' ,\u2019]* [a-z]{2,})"  # but not `March 5`
    r" (?:\\\(|\\?\$)*+(-?\d[\d,./]*+)(?:\\?[%$)])*((?: [a-zA-Z' ]+)?)\.?"
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")


def last_box(text: str) -> str | None:
    """What the last \\boxed holds; None if it is empty or never closes."""
    opening = _last(_BOX, text)
    rest = text[opening.end() :] if opening else ""
    if not rest.startswith("{"):
        bare = re.match(r"\w+(?=\$)", rest)  # $\boxed 2$
        return bare[0] if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip() or None
    return None


def final_answer(response: str) -> str | None:
    """The last box; without one, what follows the last marker, such as `####` or `answer is`;
    without that, the response itself if it is one number. Numbers in running text earn nothing."""
    if _BOX.search(response):
        answer = last_box(response)
    elif marker := _last(_MARKER, response):
        answer = _stated(response[marker.end() :]).rstrip("!")  # a factorial would be in a formula
    else:
        answer = response.strip(" *_`\n")
        answer = answer if len(answer) <= _LONGEST_ANSWER and is_number(answer) else None
    return answer if answer and len(answer) <= _LONGEST_ANSWER else None


def looks_like_math(cell: str) -> bool:
    return "####" in cell or final_answer(cell) is not None


def boxed_solution(cell: str) -> str:
    """A gold solution, or a bare answer, in the rewarded format. Stored runs hold a digest of it."""
    cell = re.sub(r"\n\s*\n", "\n", _CALCULATOR_NOTE.sub("", cell)).strip()
    if _BOX.search(cell):
        return cell
    steps, _, answer = cell.rpartition("\n")
    if marker := _last(_MARKER, answer):
        before, answer = answer[: marker.start()], _stated(answer[marker.end() :])
        sentences = before[: before.rfind(". ") + 1]
        if marker[0] == "####":
            steps += f"\n{before}"
        elif any(map(str.isalpha, sentences)):  # keeping bare sums too would change MAWPS's digest
            steps += f"\n{sentences}"
    elif steps:
        return cell
    return f"{steps.strip()}\nThe answer is \\boxed{{{answer.strip().rstrip('.')}}}.".lstrip()


def _stated(text: str) -> str:
    """The answer that a text opens with, without emphasis or what is said about it. Empty for a hedge."""
    line = _STATEMENT.findall(text.lstrip(" \t\r\n*_")[: 2 * _LONGEST_ANSWER])[0]
    line = _PRODUCT_OR_EMPHASIS.sub(lambda match: match[1] or "", line).strip()
    if clause := _CLAUSE.search(line):
        line, rest = line[: clause.start()], line[clause.start() :]
        if _SECOND_GUESS.search(rest):
            return ""
    sentence = _SENTENCE_WITH_A_NUMBER.fullmatch(line)
    if sentence and not CHANGES_A_NUMBER.search(line):
        return sentence[2] + sentence[3]
    return line.strip()


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)
