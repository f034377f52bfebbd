"""The words after a number: a unit of measure, a thing that is counted, or part of the value."""

import re
from collections.abc import Collection

_LENGTHS = (
    "mm millimeter, cm centimeter, m meter, km kilometer, in inch inches, ft foot feet, yd yard, mi mile"
)
_OTHERS = (
    "mg milligram, g gram, kg kilogram, oz ounce, lb pound, ton tonne, ml milliliter, l liter, gal gallon, "
    "qt quart, pint, cup, acre, hectare, ms millisecond, s sec second, min minute, h hr hour, day, week, "
    "month, yr year, am, pm, dollar usd, cent, euro, degree deg, rad radian, celsius, fahrenheit, "
    "mi/h mph, km/h kph kmph"
)
_NAMES = {name: names.split()[0] for names in f"{_LENGTHS}, {_OTHERS}".split(",") for name in names.split()}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_WORDS_AFTER = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi)(?=\s)|(?<=\d[a-z])(?=\s))"
    r"(?=(\s*+(?:[a-zA-Z][a-zA-Z.']*+\s*+(?:\^\{?[23]\}?|[²³])?[\s/]*+)++)$)"
)
_SYMBOLS = re.compile(r"(?!of$|on$|to$)..?|[^aeiou]+|[a-dxyz]+|uvw|ijk")
CHANGES_A_NUMBER = re.compile(
    r"\b(hundred(th)?|thousand(th)?|[bm]illion|trillion|dozen|half|halves|third|quarter|(four|fif|six|ten)th"
    r"|pi|squared|cubed|factorial|root|sqrt|sin|cos|tan|log|plus|minus|negative|twice|over|under|above|below"
    r"|than|least|most|or|not|never|maybe|perhaps|possibly)s?\b|n['\u2019]t\b",
    re.IGNORECASE,
)


def split_unit(text: str, prose: Collection[str]) -> tuple[str, str]:
    """A value without the words after it, and their unit if they name one. `prose` was set as text."""
    for after in _WORDS_AFTER.finditer(text):
        value, tail = text[: after.start()], after[1].lower()
        words = re.findall(r"[a-z]+", re.sub(r"\b([ap])\.m\b", r"\1m", tail))
        first, spaced = words[0], tail[0].isspace()
        if re.fullmatch(r"1st|2nd|3rd|\dth", value[-1] + tail):
            return value, ""
        if len(first) == 1:
            worded = first in _NAMES and (first in prose or (spaced and (first in "mgl" or "/" in tail)))
        else:
            worded = first in prose or _name(first) or first in _POWERS
            worded = worded or (spaced and not _SYMBOLS.fullmatch(first))
        variables = [word for word in words if len(word) == 1 and word != "a" and word not in _NAMES]
        if (
            worded
            and not variables
            and not CHANGES_A_NUMBER.search(re.sub(r"(?<=\w) (squar|cub)ed", "", tail))
        ):
            return value, _unit(words, tail)
    return text, ""


def compatible(unit: str, other: str) -> bool:
    """A unit may be left out, and so may the `per day` of `dollars per day`. But a speed is no length."""
    short, long = sorted((unit, other), key=len)
    return short in ("", long) or (long.startswith(f"{short}/") and f" {short} " not in f" {_LENGTHS}")


def _unit(words: list[str], tail: str) -> str:
    power = _POWERS.get(words[0], "")
    first, *rest = words[bool(power) :] or [""]
    if not (unit := _name(first)) or (first == "in" and rest and "/" not in tail):  # 5 in total
        return ""
    if rest[:1] in (["per"], ["a"], ["an"]):
        rest = rest[1:]
    elif "/" not in tail and unit != "degree":
        rest = []
    if rest and (second := _name(rest[0])):
        unit += f"/{second}"
    if re.search(r"[2²]|squared", tail):
        power = "^2"
    elif re.search(r"[3³]|cubed", tail):
        power = "^3"
    return unit + power


def _name(word: str) -> str | None:
    word = re.sub(r"tre(s?)$", r"ter\1", word)
    return _NAMES.get(word) or (_NAMES.get(word.removesuffix("s")) if len(word) > 2 else None)
