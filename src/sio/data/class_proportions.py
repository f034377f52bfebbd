"""The class mix that a user gives: how the rows are shared among the labels."""

import math
import re
from collections.abc import Mapping, Sequence

from sio.data.invalid_rows import first_few
from sio.support.errors import UserError

EVEN = "even"
_LEAST = 1e-4
_FORM = "write each label with its share, as in spam=12%,ham=88%, or 'even'"


def parse_proportions(given: object) -> dict[str, float] | None:
    """As it is typed, or as a table. An even mix names no label."""
    if given is None or (isinstance(given, str) and given.strip().casefold() == EVEN):
        return None if given is None else {}
    if isinstance(given, str):
        # A comma ends a pair only after its share, so a label may hold one.
        parts = re.split(r"(?<=[\d%]) *[,;]", given.strip().rstrip(",;"))
        pairs = [part.rpartition("=")[::2] for part in parts]
    elif isinstance(given, Mapping):
        pairs = [(str(label), str(share)) for label, share in given.items()]
    else:
        raise ValueError(_FORM)
    try:
        mix = {
            label.strip(): float(share.strip().removesuffix("%")) / (100 if "%" in share else 1)
            for label, share in pairs
        }
    except ValueError:
        raise ValueError(_FORM) from None
    if "" in mix or not all(0 <= share < math.inf for share in mix.values()):
        raise ValueError(_FORM)
    if len(set(map(str.casefold, mix))) < len(pairs):
        raise ValueError("name each label once")
    if len({"%" in share for _, share in pairs}) > 1 and max(mix.values()) > 1:
        raise ValueError("give every share in per cent, or none")
    return mix


def proportions_by_label(mix: Mapping[str, float], labels: Sequence[str]) -> list[float]:
    """Counts will do if every label has one. Otherwise, those that are not named share what is left."""
    if not labels:
        raise UserError("--class-mix is for a task whose rows all have the same labels to choose from.")
    known, given = [label.casefold() for label in labels], {k.casefold(): v for k, v in mix.items()}
    if strays := [label for label in mix if label.casefold() not in known]:
        raise UserError(f"--class-mix names {strays[0]!r}, and the labels are {first_few(labels, ', ', 20)}.")
    left, others = 1 - sum(given.values()), len(labels) - len(given)
    if others and left < -1e-6:
        raise UserError("--class-mix comes to more than the whole. Write 70% or 0.7, or name every label.")
    shares = [given[label] if label in given else max(left, 0) / others for label in known]
    if not sum(shares):
        raise UserError("--class-mix gives no label a share.")
    shares = [max(share / sum(shares), _LEAST) for share in shares]
    return [share / sum(shares) for share in shares]


def describe_proportions(labels: Sequence[str], shares: Sequence[float]) -> str:
    ranked = sorted(zip(labels, shares, strict=True), key=lambda pair: -pair[1])
    return first_few([f"{label} {share:.0%}" for label, share in ranked], ", ", 20)
