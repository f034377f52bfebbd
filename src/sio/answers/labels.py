"""From the values in a target column to the labels that a model answers with."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from sio.support.errors import UserError

_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF])


def label_key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def loose_key(text: str) -> str:
    """Also the same for `0` and `0.0`, and with a full stop, quotes or invisible characters."""
    key = label_key(text)
    bare = key.translate(_INVISIBLE).strip("\"' ").removesuffix(".")
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", bare) or key


def as_integer(text: str) -> int | None:
    match = re.fullmatch(r"([+-]?\d{1,18})(\.0+)?", text)
    return int(match[1]) if match else None


def name_values(
    values: Collection[str], labels: Sequence[str], numbers: Sequence[int] | None = None
) -> dict[str, str | None]:
    """The label of each value that has one: by spelling, or by number if the values are integers.

    None marks a withheld label, which public data sets write as -1.
    """
    exact, loose = ({key(label): label for label in labels} for key in (label_key, loose_key))
    spelled = {value: exact.get(label_key(value)) or loose.get(loose_key(value)) for value in values}
    named = {value: label for value, label in spelled.items() if label}
    integers = {value: n for value in values if (n := as_integer(value)) is not None}
    if not integers or (named and numbers is None):
        return dict(named)
    numbers = numbers or _numbering(set(integers.values()), labels)
    by_number: dict[int, str | None] = {-1: None, **dict(zip(numbers, labels, strict=True))}
    return named | {value: by_number[n] for value, n in integers.items() if n in by_number}


def _numbering(found: set[int], labels: Sequence[str]) -> Sequence[int]:
    count = len(labels)
    if len(found) == count and not (-1 in found and count in found):  # from 0, from 1, or -1 and 1
        return sorted(found)
    if 0 in found or not found & set(range(1, count + 1)):
        return range(count)
    if count in found:
        return range(1, count + 1)
    numbered = ",".join(f"{number}={label}" for number, label in enumerate(labels[:3], 1))
    raise UserError(
        f"No row has the target 0 or {count}, so the labels could count from 0 or from 1. "
        f"Number them: --labels {numbered}{',...' * (count > 3)}."
    )
