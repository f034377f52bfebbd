"""Reads the words after a number, which may be a unit, a thing that is counted, or part of the value."""

import re
from collections.abc import Collection

# Commas separate units, and spaces separate the spellings of one. The first spelling is the canonical one.
_LENGTHS = (
    "mm millimeter, cm centimeter, m meter, km kilometer, in inch inches, ft foot feet, yd yard, mi mile"
)
_OTHER_UNITS = (
    "mg milligram, g gram, kg kilogram, oz ounce, lb pound, ton tonne, ml milliliter, l liter, gal gallon, "
    "qt quart, pint, cup, acre, hectare, ms millisecond, s sec second, min minute, h hr hour, day, week, "
    "month, yr year, am, pm, dollar usd, cent, euro, degree deg, rad radian, celsius, fahrenheit, "
    "mi/h mph, km/h kph kmph"
)
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3", "cu": "^3"}
_WORDS_AFTER_A_NUMBER = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi)(?=\s)|(?<=\d[a-z])(?=\s))"
    r"(?=(\s*+(?:[a-zA-Z][a-zA-Z.']*+\s*+(?:\^\{?[23]\}?|[²³])?[\s/]*+)++)$)"
)
_ORDINAL = re.compile(r"1st|2nd|3rd|\dth")
_PRODUCT_OF_VARIABLES = re.compile(r"(?!of$|on$|to$)..?|[^aeiou]+|[a-dxyz]+|uvw|ijk")
CHANGES_A_NUMBER = re.compile(
    r"\b(hundred(th)?|thousand(th)?|[bm]illion|trillion|dozen|half|halves|third|quarter|(four|fif|six|ten)th"
    r"|pi|squared|cubed|factorial|root|sqrt|sin|cos|tan|log|plus|minus|negative|twice|over|under|above|below"
    r"|than|least|most|or|not|never|maybe|perhaps|possibly)s?\b|n['\u2019]t\b",
    re.IGNORECASE,
)
"""Words that cannot be dropped from beside a number without changing what is said."""


def _by_spelling(table: str) -> dict[str, str]:
    units: dict[str, str] = {}
    for entry in table.split(","):
        spellings = entry.split()
        units |= dict.fromkeys(spellings, spellings[0])
    return units


_UNITS = _by_spelling(f"{_LENGTHS}, {_OTHER_UNITS}")
_LENGTH_UNITS = set(_by_spelling(_LENGTHS).values())


def split_unit(text: str, text_words: Collection[str]) -> tuple[str, str]:
    """Returns a value without the words after it, and their unit if they name one.

    `text_words` were set in `\\text{}`, so they are words and not variables.
    """
    for match in _WORDS_AFTER_A_NUMBER.finditer(text):
        value = text[: match.start()]
        tail = match[1].lower()
        if _ORDINAL.fullmatch(value[-1] + tail):
            return value, ""
        words = re.findall(r"[a-z]+", re.sub(r"\b([ap])\.m\b", r"\1m", tail))
        has_variables = any(len(word) == 1 and word != "a" and word not in _UNITS for word in words)
        # In `5 cm squared`, unlike `5 squared`, the power belongs to the unit.
        changes_the_value = CHANGES_A_NUMBER.search(re.sub(r"(?<=\w) (squar|cub)ed", "", tail))
        if _is_a_word(words[0], tail, text_words) and not has_variables and not changes_the_value:
            return value, _canonical_unit(words, tail)
    return text, ""


def compatible(unit: str, other: str) -> bool:
    """A unit may be left out, and so may the `per day` of `dollars per day`. But a speed is no length."""
    shorter, longer = sorted((unit, other), key=len)
    if shorter in ("", longer):
        return True
    return longer.startswith(f"{shorter}/") and shorter not in _LENGTH_UNITS


def _is_a_word(letters: str, tail: str, text_words: Collection[str]) -> bool:
    """Says whether the first letters after a number are a word, as in `3 cm`, or variables, as in `3 xy`."""
    follows_a_space = tail[0].isspace()
    if len(letters) == 1:
        is_written_as_a_unit = follows_a_space and (letters in "mgl" or "/" in tail)
        return letters in _UNITS and (letters in text_words or is_written_as_a_unit)
    if letters in text_words or letters in _POWERS or _unit_named(letters):
        return True
    return follows_a_space and not _PRODUCT_OF_VARIABLES.fullmatch(letters)


def _canonical_unit(words: list[str], tail: str) -> str:
    """Returns a unit such as `mi/h` or `cm^2`, or nothing if the words name none."""
    power = _POWERS.get(words[0], "")
    if power:
        words = words[1:]
    unit = _unit_named(words[0]) if words else None
    rest = words[1:]
    if not unit or (words[0] == "in" and rest and "/" not in tail):  # 5 in total
        return ""

    if rest and rest[0] in ("per", "a", "an"):
        rest = rest[1:]
    elif "/" not in tail and unit != "degree":  # degrees Celsius has two words
        rest = []
    if rest and (denominator := _unit_named(rest[0])):
        unit += f"/{denominator}"

    if re.search(r"[2²]|squared", tail):
        power = "^2"
    elif re.search(r"[3³]|cubed", tail):
        power = "^3"
    return unit + power


def _unit_named(word: str) -> str | None:
    word = re.sub(r"tre(s?)$", r"ter\1", word)  # metre, litre
    may_be_plural = len(word) > 2 and word not in _UNITS
    return _UNITS.get(word.removesuffix("s") if may_be_plural else word)
