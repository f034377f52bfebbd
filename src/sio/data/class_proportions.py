"""This module reads the class proportions given with `--class-mix`: each label's share of the rows."""

import math
import re
from collections.abc import Mapping, Sequence

from sio.data.invalid_rows import first_few
from sio.support.errors import UserError

EVEN = "even"

_MIN_SHARE = 1e-4  # so that every share has a logarithm
_ROUNDING_TOLERANCE = 1e-6
_MAX_LABELS_SHOWN = 20
_PAIR_SEPARATOR = re.compile(r"(?<=[\d%]) *[,;]")  # only after a share, so that a label may hold a comma
_EXPECTED_FORM = "write each label with its share, as in spam=12%,ham=88%, or 'even'"


def parse_proportions(value: object) -> dict[str, float] | None:
    """Reads text such as "spam=12%,ham=88%", or a mapping. "even" gives an empty dict."""
    if value is None:
        return None
    if isinstance(value, str) and value.strip().casefold() == EVEN:
        return {}
    pairs = _split_pairs(value)
    proportions = {label.strip(): _parse_share(share) for label, share in pairs}
    if "" in proportions:
        raise ValueError(_EXPECTED_FORM)
    if len(set(map(str.casefold, proportions))) < len(pairs):
        raise ValueError("name each label once")
    only_some_in_percent = len({"%" in share for _, share in pairs}) > 1
    if only_some_in_percent and max(proportions.values()) > 1:
        raise ValueError("give every share in per cent, or none")
    return proportions


def _split_pairs(value: object) -> list[tuple[str, str]]:
    """Returns each label with the text of its share."""
    if isinstance(value, Mapping):
        return [(str(label), str(share)) for label, share in value.items()]
    if not isinstance(value, str):
        raise ValueError(_EXPECTED_FORM)
    pairs = []
    for pair in _PAIR_SEPARATOR.split(value.strip().rstrip(",;")):
        label, _, share = pair.rpartition("=")
        pairs.append((label, share))
    return pairs


def _parse_share(text: str) -> float:
    try:
        share = float(text.strip().removesuffix("%"))
    except ValueError:
        raise ValueError(_EXPECTED_FORM) from None
    if not 0 <= share < math.inf:
        raise ValueError(_EXPECTED_FORM)
    return share / 100 if "%" in text else share


def proportions_by_label(proportions: Mapping[str, float], labels: Sequence[str]) -> list[float]:
    """Returns a share for each of `labels`, in their order. The shares sum to 1.

    Labels that are not named divide what is left equally. If every label is named, counts will do too.
    """
    if not labels:
        raise UserError("--class-mix is for a task whose rows all have the same labels to choose from.")
    keys = [label.casefold() for label in labels]
    for label in proportions:
        if label.casefold() not in keys:
            shown = first_few(labels, ", ", _MAX_LABELS_SHOWN)
            raise UserError(f"--class-mix names {label!r}, and the labels are {shown}.")

    named_shares = {label.casefold(): share for label, share in proportions.items()}
    remainder = 1 - sum(named_shares.values())
    unnamed_count = len(labels) - len(named_shares)
    if unnamed_count and remainder < -_ROUNDING_TOLERANCE:
        raise UserError("--class-mix comes to more than the whole. Write 70% or 0.7, or name every label.")
    default_share = max(remainder, 0) / unnamed_count if unnamed_count else 0
    shares = [named_shares.get(key, default_share) for key in keys]
    if not any(shares):
        raise UserError("--class-mix gives no label a share.")
    return _normalize([max(share, _MIN_SHARE) for share in _normalize(shares)])


def _normalize(shares: Sequence[float]) -> list[float]:
    total = sum(shares)
    return [share / total for share in shares]


def describe_proportions(labels: Sequence[str], shares: Sequence[float]) -> str:
    """Returns text such as "ham 88%, spam 12%", with the largest share first."""
    ranked = sorted(zip(labels, shares, strict=True), key=lambda pair: -pair[1])
    return first_few([f"{label} {share:.0%}" for label, share in ranked], ", ", _MAX_LABELS_SHOWN)
