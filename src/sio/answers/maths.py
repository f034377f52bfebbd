"""Finds the final answer in a worked solution.

To keep the time linear, patterns that see the whole text never rescan it, and the others see a short piece.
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
_TRAILING_CLAUSE = re.compile(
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
    r"(?:about|approximately|exactly|[a-zA-Z][a-zA-Z' ,\u2019]* [a-z]{2,})"  # but not `March 5`
    r" (?:\\\(|\\?\$)*+(?P<number>-?\d[\d,./]*+)(?:\\?[%$)])*(?P<unit>(?: [a-zA-Z' ]+)?)\.?"
)
_ANSWER_OPENING = "The answer is "
_LEAD_IN_WORDS = frozenset(["", "and", "so", "then", "thus", "hence", "therefore", "the", "our", "final"])
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # as in GSM8K


def last_box(text: str) -> str | None:
    """Returns what the last \\boxed holds, or None if it is empty or never closes."""
    opening = _last_match(_BOX, text)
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
    """Returns the last box, or else what follows the last marker, such as `####` or `answer is`.

    Without either, the response must be one number. Numbers in running text earn nothing.
    """
    if _BOX.search(response):
        answer = last_box(response)
    elif marker := _last_match(_MARKER, response):
        answer = _opening_answer(response[marker.end() :]).rstrip("!")  # a factorial would be in a formula
    else:
        answer = response.strip(" *_`\n")
        if len(answer) > _LONGEST_ANSWER or not is_number(answer):
            return None
    return answer if answer and len(answer) <= _LONGEST_ANSWER else None


def looks_like_math(cell: str) -> bool:
    return "####" in cell or final_answer(cell) is not None


def boxed_solution(cell: str) -> str:
    """Rewrites a gold solution or a bare answer in the rewarded format. Stored runs hold a digest of it."""
    cell = re.sub(r"\n\s*\n", "\n", _CALCULATOR_NOTE.sub("", cell)).strip()
    if _BOX.search(cell):
        return cell
    steps, _, last_line = cell.rpartition("\n")
    if marker := _last_match(_MARKER, last_line):
        answer = _opening_answer(last_line[marker.end() :])
        before = last_line[: marker.start()]
        steps += f"\n{before if marker[0] == '####' else _working(before)}"
    elif steps:
        return cell
    else:
        answer = last_line
    return f"{steps.strip()}\n{_ANSWER_OPENING}\\boxed{{{answer.strip().rstrip('.')}}}.".lstrip()


def has_steps(solution: str) -> bool:
    """Whether a result of `boxed_solution` says anything before its answer."""
    opening = _BOX.split(solution, maxsplit=1)[0]
    return any(map(str.isalnum, opening.removeprefix(_ANSWER_OPENING)))


def _working(before_marker: str) -> str:
    """Returns the steps on the answer's own line, without the words that only lead in to the answer."""
    sentences, _, clause = before_marker.rpartition(". ")
    words = clause.split()
    while words and words[-1].strip(",*_").lower() in _LEAD_IN_WORDS:
        words.pop()
    last_step = " ".join(words).rstrip(",;:") if any(map(str.isdigit, clause)) else ""
    if any(map(str.isalpha, sentences)):
        return f"{sentences}. {last_step}"
    # Between bare sums a full stop would read as a decimal point, so each gets a line.
    return "\n".join([*sentences.split(". "), last_step]).strip()


def _opening_answer(text: str) -> str:
    """Returns the answer that a text opens with, without emphasis or comment. A hedge gives nothing."""
    line = _STATEMENT.findall(text.lstrip(" \t\r\n*_")[: 2 * _LONGEST_ANSWER])[0]
    line = _PRODUCT_OR_EMPHASIS.sub(lambda match: match[1] or "", line).strip()
    if clause := _TRAILING_CLAUSE.search(line):
        if _SECOND_GUESS.search(line[clause.start() :]):
            return ""
        line = line[: clause.start()]
    sentence = _SENTENCE_WITH_A_NUMBER.fullmatch(line)
    if sentence and not CHANGES_A_NUMBER.search(line):
        return sentence["number"] + sentence["unit"]
    return line.strip()


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return max(pattern.finditer(text), key=re.Match.start, default=None)
