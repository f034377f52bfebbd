"""Deciding whether two mathematical answers are one."""

import re
from fractions import Fraction

from sio.answers.checker import verify
from sio.answers.units import compatible, split_unit

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_DEGREES = r"(?:\^\{?\\circ\}?|°)"
_DECORATION = re.compile(
    rf"\\(?:left|right|displaystyle)(?![a-zA-Z])|(?<!\\)\\[!,;: ]|\\?[$%]|{_DEGREES}|[€£~]"
)
_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal|sf|tt|up)?|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_TEMPERATURE = re.compile(rf"{_DEGREES}\s*+(?:\\(?:text|mathrm)\{{ ?([CF])\}}|([CF])\b)")
_CLOCK = re.compile(r"(\d{1,2})((?::[0-5]\d){1,2})")


def canonical(answer: str) -> str | None:
    """A number becomes an integer or a lowest fraction, and anything else tidied LaTeX.

    A unit of measure follows in one spelling, as in `5\\text{ cm}`.
    """
    text, unit = _tidy(answer)
    number = _number(text)
    value = text if number is None else str(number)
    return rf"{value}\text{{ {unit}}}" if unit else value or None


def is_number(answer: str) -> bool:
    return _number(_tidy(answer)[0]) is not None


def without_unit(answer: str) -> str:
    """A canonical answer's value. The half of the day is part of it."""
    value, unit = _parts(answer)
    return answer if unit in ("am", "pm") else value


def equivalent(answer: str, target: str) -> bool | None:
    """For canonical answers. None when the checker fails or runs out of time."""
    (answer, unit), (target, target_unit) = _parts(answer), _parts(target)
    if not compatible(unit, target_unit):
        return False
    if answer == target or (
        answer.isdigit() and re.fullmatch(r"\d+ or \d+", target) and answer in target.split()
    ):
        return True
    if _CLOCK.fullmatch(answer) or _CLOCK.fullmatch(target):  # 1:15 may be 1/15, but it is not 2:30
        return _as_written(answer) == _as_written(target)
    if _number(answer) is not None and _number(target) is not None:
        return False
    answer, target = _listed(answer), _listed(target)
    # math-verify would drop the word from `5 million`.
    return not (_has_words(answer) or _has_words(target)) and verify(answer, target)


def _tidy(answer: str) -> tuple[str, str]:
    """The value, and its unit."""
    text = _TEMPERATURE.sub(
        lambda m: " degrees " + ("celsius" if "C" in m.groups() else "fahrenheit"), answer
    )
    text = _DECORATION.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    prose = re.findall(r"[a-z]+", " ".join(_TEXT.findall(text)).lower())
    text = _TEXT.sub(r" \1 ", text).strip().removesuffix(".").strip()
    text = re.sub(r"(?s)^\\[(\[](.*)\\[)\]]$", r"\1", text).strip()
    text = re.sub(r"^\\\(([^()]*)\\\)(?= [a-zA-Z ]+$)", r"\1", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac\s*(\d|\{\d+\})\s*(\d|\{\d+\})", _brace_fraction, text)
    text = re.sub(r"\\sqrt\s*(\w)", r"\\sqrt{\1}", text)
    text, unit = split_unit(" ".join(text.split()), prose)
    if re.fullmatch(r"[a-zA-Z ]{3,}", text):
        return text.lower(), unit
    # A space counts only between two letters or digits: `1 2` is not 12, and `\pi r` is not `\pir`.
    return re.sub(r"(?<!\w) | (?!\w)", "", text), unit


def _parts(answer: str) -> tuple[str, str]:
    value, _, unit = answer.partition("\\text{ ")
    return value, unit.removesuffix("}")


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


def _as_written(time: str) -> str:
    return time.removesuffix(":00").lstrip("0").replace(":", "/")


def _listed(text: str) -> str:
    """`6 and 9` as a list. Between inequalities, `and` and `or` say more than a comma."""
    return text if re.search(r"[<>]|\\[lg]e", text) else re.sub(r",?\b(?:and|or)\b", ";", text)


def _has_words(text: str) -> bool:
    text = re.sub(r"\\(begin|end)\{\w+\}", "", text)
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}|\bor\b", text))
