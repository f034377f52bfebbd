"""From the values in a target column to the labels that a model answers with."""

import re
import unicodedata
from collections.abc import Collection, Sequence


def label_key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_integer(text: str) -> int | None:
    match = re.fullmatch(r"([+-]?\d{1,18})(\.0+)?", text)
    return int(match[1]) if match else None


def name_values(values: Collection[str], labels: Sequence[str]) -> dict[str, str | None]:
    """The label of each value that has one: by spelling, or by position if the values are integers.

    None marks a withheld label, which public data sets write as -1.
    """
    spelled = {label_key(label): label for label in labels}
    named: dict[str, str | None] = {v: spelled[label_key(v)] for v in values if label_key(v) in spelled}
    integers = {value: n for value in values if (n := as_integer(value)) is not None}
    if named or not integers:
        return named
    distinct = sorted(set(integers.values()))
    if len(distinct) == len(labels):  # from 0, from 1, or -1 and 1
        return {value: labels[distinct.index(n)] for value, n in integers.items()}
    return {value: None if n == -1 else labels[n] for value, n in integers.items() if -1 <= n < len(labels)}
