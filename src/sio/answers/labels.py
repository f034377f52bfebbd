"""Matches the values in a target column to the labels that a model answers with."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from sio.support.errors import UserError

MANY_MARKS = re.compile(r"(?:[^\w\s\0-\x7f]|[\uff9e\uff9f]){100}")
"""An absurdly long run of accents, which Unicode normalisation would sort in quadratic time."""

_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF])
_WITHHELD = -1
"""What public data sets write in place of a test set's labels."""
_LABELS_IN_A_MESSAGE = 3


def label_key(text: str) -> str:
    """Returns a key that ignores case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold(response: str) -> str:
    """Returns `label_key` of a text of any length, in linear time."""
    return label_key(MANY_MARKS.sub("\\g<0>\N{COMBINING GRAPHEME JOINER}", response))


def loose_key(text: str) -> str:
    """Returns a key that also ignores quotes, a full stop, invisible characters and the `.0` of `1.0`."""
    key = label_key(text)
    bare = key.translate(_INVISIBLE).strip("\"' ").removesuffix(".")
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", bare) or key


def as_integer(text: str) -> int | None:
    match = re.fullmatch(r"([+-]?\d{1,18})(\.0+)?", text)
    return int(match[1]) if match else None


def name_values(
    values: Collection[str], labels: Sequence[str], numbers: Sequence[int] | None = None
) -> dict[str, str | None]:
    """Maps each value that has a label to it: by spelling, or by number if the values are integers.

    `numbers` are the labels' numbers, if they are known. A withheld label is mapped to None.
    """
    by_key = {label_key(label): label for label in labels}
    by_loose_key = {loose_key(label): label for label in labels}
    names: dict[str, str | None] = {}
    integers = {}
    for value in values:
        if label := by_key.get(label_key(value)) or by_loose_key.get(loose_key(value)):
            names[value] = label
        if (integer := as_integer(value)) is not None:
            integers[value] = integer
    if not integers or (names and numbers is None):
        return names

    numbers = numbers or _infer_numbers(set(integers.values()), labels)
    by_number: dict[int, str | None] = {_WITHHELD: None, **dict(zip(numbers, labels, strict=True))}
    return names | {value: by_number[integer] for value, integer in integers.items() if integer in by_number}


def _infer_numbers(integers: set[int], labels: Sequence[str]) -> Sequence[int]:
    """Labels may be numbered from 0, from 1, or as -1 and 1."""
    count = len(labels)
    if len(integers) == count and not {_WITHHELD, count} <= integers:
        return sorted(integers)
    if 0 in integers or not integers & set(range(1, count + 1)):
        return range(count)
    if count in integers:
        return range(1, count + 1)

    example = [f"{number}={label}" for number, label in enumerate(labels[:_LABELS_IN_A_MESSAGE], start=1)]
    if count > _LABELS_IN_A_MESSAGE:
        example.append("...")
    raise UserError(
        f"No row has the target 0 or {count}, so the labels could count from 0 or from 1. "
        f"Number them: --labels {','.join(example)}."
    )
