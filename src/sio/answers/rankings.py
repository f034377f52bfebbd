"""Reads a ranking of a list's items from a response: `[2] > [1] > [3]`, a numbered list, or JSON.

Rankers leave items out, repeat them and name some that do not exist. What is left is still a ranking.
"""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

from sio.answers.citations import ITEM_NOUN
from sio.answers.json_values import canonical_json
from sio.answers.references import ShownItems

MAX_ITEMS = 1000
"""The highest number that can name an item, where the list itself is not known."""

_NOUN = rf"(?i:{ITEM_NOUN}|response|answer|option|item|candidate|model|assistant|output)[ _]?#?"
_NAME = r"(?:\d{1,4}+(?!\.\d)|[A-Z])(?![^\W_])"
_BRACKETED = rf"\[(?:{_NOUN})?{_NAME}\]|\({_NAME}\)"
_MARKED_ITEM = rf"(?<![^\W_]){_NOUN}(?:{_BRACKETED}|{_NAME})|{_BRACKETED}"
_ITEM = rf"(?:{_MARKED_ITEM}|(?<![\w.]){_NAME})"
_ITEM_PATTERN = re.compile(_ITEM)
_NAME_AT_END = re.compile(r"(\d+|[A-Z])[\])]?$")

_RUN = re.compile(rf"{_ITEM}(?:(?:\s{{0,4}}(?:>>?|>=|->|[→≻=,;])\s{{0,4}}(?:and )?| {{0,4}}){_ITEM})*+")
_BETTER_THAN = re.compile(r"[>→≻]")
_PLACE_NUMBER = re.compile(rf"(?<!\S)\d{{1,4}}[.)] (?={_MARKED_ITEM})")
_LIST_ENTRY = re.compile(
    rf" {{0,3}}(?:(?:(?i:rank) |#)?(?P<place>\d{{1,4}})(?:st|nd|rd|th)?[.):]|[-•]) ++"
    rf"(?P<item>{_MARKED_ITEM}|{_NAME}(?= *+(?:$|[-\u2013:(.])))"
)
_MARKER = re.compile(
    r"<(?:answer|ranking)>|\[rankstart\]|(?<![a-z])(?:ranking|order|answer)(?: is:?|\"? ?:)", re.IGNORECASE
)
_END_TAG = re.compile(r"</(?:answer|ranking)>|\[rankend\]")
_RANKING_KEY = re.compile(r"rank|order|sorted|result|top|ids|indices|passages|documents|docs", re.IGNORECASE)
_ID_KEY = re.compile(r"(?:\w+_)?(?:id|index|number)|docid|passage|document|doc|item|label", re.IGNORECASE)
_SCORE_KEYS = ("score", "relevance", "relevance_score")


def find_ranking(text: str, shown: ShownItems) -> tuple[int, ...] | None:
    """Returns the ranked items, best first, counted from 0 in the order given. None if there is no ranking.

    >>> find_ranking("[2] > [1] > [2]", ShownItems((2, 0, 1), ("a", "b", "c")))
    (0, 2)
    """
    value = canonical_json(text)
    names = _names_in_json(json.loads(value)) if value else []
    positions = _positions(names or _names_in_text(text), shown)
    if not shown.order:
        return tuple(positions) or None
    # A model cannot tell items with equal text apart, so they take their places in the order given.
    unplaced = {
        shown.item_at(position): iter(shown.copies_of(shown.order[position])) for position in positions
    }
    return tuple(next(unplaced[shown.item_at(position)]) for position in positions) or None


def write_ranking(ranking: Sequence[int], labels: Sequence[str] = ()) -> str:
    """Writes indices from 0 as `[2] > [1]`, or as `B > A` if positions have labels."""
    return " > ".join(labels[index] if labels else f"[{index + 1}]" for index in ranking)


def _names_in_text(text: str) -> list[str]:
    """Reasoning may rank some items on the way, so what follows the last marker is read first."""
    text = _END_TAG.sub("\n", text).replace("*", "").replace("`", "")
    markers = list(_MARKER.finditer(text))
    parts = [text[markers[-1].end() :], text] if markers else [text]
    for part in parts:
        lines = [line for line in part.splitlines() if line.strip()]
        if items := _longest_chain(part) or _last_list(lines) or _bare_items(lines):
            return [_name(item) for item in items]
    return []


def _longest_chain(text: str) -> list[str]:
    """Returns the items of the longest run joined by `>`, and of the last such run if several are as long."""
    runs = _RUN.findall(_PLACE_NUMBER.sub("", text))
    chains = [_ITEM_PATTERN.findall(run) for run in runs if _BETTER_THAN.search(run)]
    return max(reversed(chains), key=lambda chain: len(set(chain)), default=[])


def _last_list(lines: Sequence[str]) -> list[str]:
    """Returns the item that opens each entry of the last numbered or bulleted list."""
    entries = [entry for line in lines if (entry := _LIST_ENTRY.match(line))]
    numbered = [entry for entry in entries if entry["place"]]
    items: list[str] = []
    for entry in numbered or entries:
        if entry["place"] == "1":
            items = []
        items.append(entry["item"])
    return items if len(items) > 1 else []


def _bare_items(lines: Sequence[str]) -> list[str]:
    """Returns the items of a text, or else of its last or first line, that holds nothing but items."""
    for candidate in (" ".join(lines), *lines[-1:], *lines[:1]):
        text = _PLACE_NUMBER.sub("", candidate).strip().rstrip(".}")
        text = text.rpartition(": ")[2] if "," in text else text  # From best to worst: 2, 1, 3
        for run in (text, text.removeprefix("[").removesuffix("]")):
            if _RUN.fullmatch(run):
                return _ITEM_PATTERN.findall(run)
    return []


def _name(item: str) -> str:
    name = _NAME_AT_END.search(item)
    return name[1] if name else item


def _names_in_json(value: Any) -> list[str]:
    if isinstance(value, dict):
        named = [inner for key, inner in value.items() if _RANKING_KEY.search(key)]
        lists = [inner for inner in named or value.values() if isinstance(inner, list)]
        if not lists:
            return _names_in_text("\n".join(inner for inner in named if isinstance(inner, str)))
        value = max(lists, key=len)
    if not isinstance(value, list):
        return []
    if all(isinstance(entry, dict) for entry in value):
        value = [_entry_id(entry) for entry in sorted(value, key=_entry_place)]
    return [str(entry) for entry in value if type(entry) in (int, str)]


def _entry_id(entry: dict[str, Any]) -> Any:
    return next((value for key, value in entry.items() if _ID_KEY.fullmatch(key)), None)


def _entry_place(entry: dict[str, Any]) -> float:
    """Entries that carry a rank or a score are sorted by it. Others stay as they were written."""
    if isinstance(entry.get("rank"), int):
        return entry["rank"]
    return next((-entry[key] for key in _SCORE_KEYS if isinstance(entry.get(key), int | float)), 0)


def _positions(names: Sequence[str], shown: ShownItems) -> list[int]:
    """Returns the positions that the names refer to, each once."""
    count = len(shown.order) or MAX_ITEMS
    short_names = [_name(name) if _ITEM_PATTERN.fullmatch(name) else name for name in names]
    first_number = 0 if "0" in short_names and str(count) not in short_names else 1
    by_name = {shown.items[item]: position for position, item in enumerate(shown.order) if shown.items}
    by_name |= {letter: position for position, letter in enumerate(string.ascii_uppercase[:count])}
    by_name |= {str(first_number + position): position for position in range(count)}
    by_name |= {_name(label): position for position, label in enumerate(shown.positions)}
    return list(dict.fromkeys(by_name[name] for name in short_names if name in by_name))
