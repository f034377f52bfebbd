"""Finds options that refer to other options, such as "None of the above".

Reordering must keep their meaning, so they stay in place, and so does whatever they refer to.
"""

import re
from collections.abc import Sequence
from string import ascii_lowercase

_MAX_REFERENCE_LENGTH = 100
_ABOVE_OR_BELOW = re.compile(
    r"\b(?:all|none|both|either|neither|any|each|one|two|some)\b[\w ]{0,30}"
    r"\b(?:the|options?|answers?|choices?|statements?|these)(?: listed| given)?"
    r" (?:above|below|preceding|previous|foregoing|following)\b"
    r"|^(?:all|none|both|neither) (?:of )?(?:above|below)\W*$"
)
_LIST_WORDS = {"both", "either", "neither", "only", "option", "options", "answers", "choices"}
_CONJUNCTIONS = {"and", "or", "nor", "&", "but", "not", "except"}
_FILLERS = {"all", "of", "the", "are", "is", "above"}
_FILLERS |= {"correct", "incorrect", "true", "false", "right", "wrong"}


def movable_options(texts: Sequence[str], labels: Sequence[str] = ()) -> list[list[int]]:
    """Returns the groups of positions within which options may trade places. Labels default to letters."""
    if len(texts) < 3:
        return [list(range(len(texts)))]
    labels = [label.casefold() for label in labels] or list(ascii_lowercase[: len(texts)])
    barriers = []  # no item may cross "None of the above"
    pinned: set[int] = set()
    for position, text in enumerate(texts):
        if len(text) > _MAX_REFERENCE_LENGTH:
            continue
        if referenced := _referenced_positions(text.casefold(), labels):
            pinned |= {position, *referenced}
        elif _ABOVE_OR_BELOW.search(text.casefold()):
            barriers.append(position)
    groups = []
    for start, stop in zip([-1, *barriers], [*barriers, len(texts)], strict=True):
        if group := [position for position in range(start + 1, stop) if position not in pinned]:
            groups.append(group)
    return groups


def _referenced_positions(text: str, labels: Sequence[str]) -> set[int]:
    """Returns the positions that an option such as "Both A and B" or "(a), (c)" names."""
    words = set(re.findall(r"\w+|&", text))
    has_list_word = bool(words & _LIST_WORDS)
    positions = {label: position for position, label in enumerate(labels)}
    if has_list_word:  # without such a word, "1 and 2" may be an ordinary answer
        positions = {str(position + 1): position for position in range(len(labels))} | positions
    referenced = {positions[word] for word in words if word in positions}
    says_nothing_else = words <= positions.keys() | _LIST_WORDS | _CONJUNCTIONS | _FILLERS
    return referenced if says_nothing_else and (len(referenced) > 1 or has_list_word) else set()
