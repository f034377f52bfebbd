"""Puts mathematical answers in canonical form, and decides whether two are equal."""

import re
from fractions import Fraction

from sio.answers.checker import verify
from sio.answers.units import compatible, split_unit

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_DEGREES = r"(?:\^\{?\\circ\}?|°)"
_LAYOUT_AND_SIGNS = re.compile(
    rf"\\(?:left|right|displaystyle)(?![a-zA-Z])|(?<!\\)\\[!,;: ]|\\?[$%]|{_DEGREES}|[€£~]"
)
_TEXT = re.compile(r"\\(?:text(?:bf|rm|it|normal|sf|tt|up)?|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_TEMPERATURE = re.compile(rf"{_DEGREES}\s*+(?:\\(?:text|mathrm)\{{ ?([CF])\}}|([CF])\b)")
_EITHER_INTEGER = re.compile(r"\d+ or \d+")
_CLOCK = re.compile(r"(\d{1,2})((?::[0-5]\d){1,2})")


def canonical(answer: str) -> str | None:
    """Returns a number as an integer or a fraction in lowest terms, and anything else as tidied LaTeX.

    A unit of measure follows in one spelling, as in `5\\text{ cm}`.
    """
    text, unit = _value_and_unit(answer)
    number = _number(text)
    value = text if number is None else str(number)
    return rf"{value}\text{{ {unit}}}" if unit else value or None


def is_number(answer: str) -> bool:
    value, _ = _value_and_unit(answer)
    return _number(value) is not None


def without_unit(answer: str) -> str:
    """Returns a canonical answer's value, of which `am` or `pm` is a part."""
    value, unit = _split_canonical(answer)
    return answer if unit in ("am", "pm") else value


def equivalent(answer: str, target: str) -> bool | None:
    """Compares two canonical answers. Returns None if the checker fails or runs out of time."""
    answer, unit = _split_canonical(answer)
    target, target_unit = _split_canonical(target)
    if not compatible(unit, target_unit):
        return False
    if answer == target:
        return True
    if _EITHER_INTEGER.fullmatch(target) and answer in target.split(" or "):
        return True
    if _CLOCK.fullmatch(answer) or _CLOCK.fullmatch(target):  # 1:15 may be 1/15, but it is not 2:30
        return _clock_key(answer) == _clock_key(target)
    if _number(answer) is not None and _number(target) is not None:
        return False

    answer = _as_list(answer)
    target = _as_list(target)
    if _has_words(answer) or _has_words(target):  # math-verify would drop the word from `5 million`
        return False
    return verify(answer, target)


def _value_and_unit(answer: str) -> tuple[str, str]:
    text = _TEMPERATURE.sub(_spell_temperature, answer)
    text = _LAYOUT_AND_SIGNS.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text_words = re.findall(r"[a-z]+", " ".join(_TEXT.findall(text)).lower())
    value, unit = split_unit(_tidy_latex(text), text_words)
    if re.fullmatch(r"[a-zA-Z ]{3,}", value):  # an answer in words, such as a name
        return value.lower(), unit
    # A space counts only between two letters or digits: `1 2` is not 12, and `\pi r` is not `\pir`.
    return re.sub(r"(?<!\w) | (?!\w)", "", value), unit


def _spell_temperature(match: re.Match[str]) -> str:
    return " degrees celsius" if "C" in match.groups() else " degrees fahrenheit"


def _tidy_latex(text: str) -> str:
    """Removes text commands and math delimiters, and gives fractions and roots one spelling."""
    text = _TEXT.sub(r" \1 ", text).strip().removesuffix(".").strip()
    text = re.sub(r"(?s)^\\[(\[](.*)\\[)\]]$", r"\1", text).strip()
    text = re.sub(r"^\\\(([^()]*)\\\)(?= [a-zA-Z ]+$)", r"\1", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text)
    text = re.sub(r"\\frac\s*(\d|\{\d+\})\s*(\d|\{\d+\})", _brace_fraction, text)
    text = re.sub(r"\\sqrt\s*(\w)", r"\\sqrt{\1}", text)
    return " ".join(text.split())


def _split_canonical(answer: str) -> tuple[str, str]:
    value, _, unit = answer.partition("\\text{ ")
    return value, unit.removesuffix("}")


def _brace_fraction(match: re.Match[str]) -> str:
    return rf"\frac{{{match[1].strip('{}')}}}{{{match[2].strip('{}')}}}"


def _number(text: str) -> Fraction | None:
    """Reads a decimal, a fraction or a mixed number such as `1 1/2`."""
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


def _clock_key(time: str) -> str:
    return time.removesuffix(":00").lstrip("0").replace(":", "/")


def _as_list(text: str) -> str:
    """Writes `6 and 9` as a list. Between inequalities, `and` and `or` say more than a comma."""
    return text if re.search(r"[<>]|\\[lg]e", text) else re.sub(r",?\b(?:and|or)\b", ";", text)


def _has_words(text: str) -> bool:
    text = re.sub(r"\\(begin|end)\{\w+\}", "", text)
    return bool(re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}|\bor\b", text))
