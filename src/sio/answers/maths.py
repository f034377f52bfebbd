"""Finding a response's final answer, and deciding whether two answers are one."""

import re
from fractions import Fraction

from sio.answers.checker import verify

_BOX = re.compile(r"\\(?:boxed|fbox)\s*")
_MARKED = re.compile(r"(?:^####|^A:|\banswer(?: is:?|:))[ \t]*(.+)$", re.IGNORECASE | re.MULTILINE)
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_DECORATION = re.compile(
    r"\\(?:left|right|displaystyle)(?![a-zA-Z])|(?<!\\)\\[!,;: ]|\\?[$%]|\^\{?\\circ\}?|[°€£~]"
)
_TEXT = re.compile(r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WORDS_AFTER = re.compile(r"(.*?[\d}])\s+((?:[a-zA-Z]{2,}\.?\s*)+)(?:\^\{?[23]\}?)?")
# After a number these change its value or hedge it, so they are not a unit to drop.
_NOT_A_UNIT = re.compile(
    r"\b(hundred|thousand|[bm]illion|trillion|dozen|half|third|quarter|pi|squared|cubed|or|not|[ap]m)s?\b",
    re.IGNORECASE,
)
_LONGEST_ANSWER = 500


def last_box(text: str) -> str | None:
    """What the last \\boxed holds; None if it is empty or never closes."""
    openings = list(_BOX.finditer(text))
    rest = text[openings[-1].end() :] if openings else ""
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
    """The last box; without one, the rest of the last line marked `####`, `A:`, `Answer:` or `answer is`;
    without that, the response itself if it is one number. Numbers in running text earn nothing."""
    if _BOX.search(response):
        answer = last_box(response)
    elif marked := _MARKED.findall(response):
        answer = marked[-1].strip(" *")
    else:
        answer = (
            response if len(response) < _LONGEST_ANSWER and _number(_tidy(response)) is not None else None
        )
    return answer if answer and len(answer) <= _LONGEST_ANSWER else None


def canonical(answer: str) -> str | None:
    """A number becomes an integer or a lowest fraction. Anything else becomes tidied LaTeX."""
    text = _tidy(answer)
    number = _number(text)
    return (text or None) if number is None else str(number)


def equivalent(answer: str, target: str) -> bool | None:
    """For canonical answers. None when the checker fails or runs out of time."""
    if answer == target or (
        answer.isdigit() and re.fullmatch(r"\d+ or \d+", target) and answer in target.split()
    ):
        return True
    # math-verify would round two numbers, and drop the word from `5 million`.
    if (
        all(_number(text) is not None for text in (answer, target))
        or _has_words(answer)
        or _has_words(target)
    ):
        return False
    return verify(answer, target)


def looks_like_math(cell: str) -> bool:
    return "####" in cell or final_answer(cell) is not None


def boxed_solution(cell: str) -> str:
    """A gold solution, or a bare answer, in the rewarded format."""
    cell = re.sub(r"\n\s*\n", "\n", _CALCULATOR_NOTE.sub("", cell)).strip()
    if _BOX.search(cell):
        return cell
    steps, _, last = cell.rpartition("\n")
    marked = _MARKED.search(last)
    if steps and not marked:
        return cell
    answer = marked[1] if marked else last
    steps += "\n" + last[: marked.start()] if marked and marked[0].startswith("#") else ""
    return f"{steps.strip()}\nThe answer is \\boxed{{{answer.strip().rstrip('.')}}}.".lstrip()


def _tidy(answer: str) -> str:
    text = _DECORATION.sub("", answer).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = _TEXT.sub(r" \1 ", text).strip().removesuffix(".").strip()
    text = re.sub(r"^\\[(\[](.*)\\[)\]]$", r"\1", text).strip()
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac\s*(\d|\{\d+\})\s*(\d|\{\d+\})", _brace_fraction, text)
    text = re.sub(r"\\sqrt\s*(\w)", r"\\sqrt{\1}", text)
    if (unit := _WORDS_AFTER.fullmatch(text)) and not _NOT_A_UNIT.search(unit[2]):
        text = unit[1]
    if re.fullmatch(r"[a-zA-Z ]{3,}", text):
        return " ".join(text.lower().split())
    # A space counts only between two letters or digits: `1 2` is not 12, and `\pi r` is not `\pir`.
    return re.sub(r"(?<!\w) | (?!\w)", "", " ".join(text.split()))


def _brace_fraction(match: re.Match[str]) -> str:
    return rf"\frac{{{match[1].strip('{}')}}}{{{match[2].strip('{}')}}}"


def _number(text: str) -> Fraction | None:
    text = re.sub(r"\\frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text).replace("- ", "-").strip()
    try:
        if match := re.fullmatch(rf"([+-]?)({_DECIMAL})(?:/(\d+))?", text):
            value = Fraction(match[2].replace(",", "")) / int(match[3] or 1)
        elif match := re.fullmatch(r"([+-]?)(\d+) (\d+/\d+)", text):
            value = int(match[2]) + Fraction(match[3])
        else:
            return None
    except ZeroDivisionError:
        return None
    return -value if match[1] == "-" else value


def _has_words(text: str) -> bool:
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}|\bor\b", re.sub(r"\\(begin|end)\{\w+\}", "", text)))
