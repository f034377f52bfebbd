"""Options that speak of other options, such as "None of the above". Reordering must keep their meaning."""

import re
from string import ascii_lowercase

from sio.prompts.question import Question

_LONGEST = 100
_BY_PLACE = re.compile(
    r"\b(?:all|none|both|either|neither|any|each|one|two|some)\b[\w ]{0,30}"
    r"\b(?:the|options?|answers?|choices?|statements?|these)(?: listed| given)?"
    r" (?:above|below|preceding|previous|foregoing|following)\b"
    r"|^(?:all|none|both|neither) (?:of )?(?:above|below)\W*$"
)
_MARKS_A_LIST = {"both", "either", "neither", "only", "option", "options", "answers", "choices"}
_JOINS = {"and", "or", "nor", "&", "but", "not", "except"}
_FILLS = {"all", "of", "the", "are", "is", "correct", "incorrect", "true", "false", "right", "wrong", "above"}


def movable(question: Question) -> list[list[int]]:
    """Groups of positions whose items may trade places."""
    texts = question.items or question.options
    if len(texts) < 3 or (question.items and not question.positions):
        return [list(range(len(texts)))]
    names = [name.casefold() for name in question.positions] or ascii_lowercase[: len(texts)]
    walls, named = [], set[int]()
    for place, text in enumerate(text.casefold() if len(text) <= _LONGEST else "" for text in texts):
        if referred := _referred_to(text, list(names)):
            named |= {place, *referred}
        elif _BY_PLACE.search(text):
            walls.append(place)
    spans = zip([-1, *walls], [*walls, len(texts)], strict=True)
    blocks = [[place for place in range(start + 1, stop) if place not in named] for start, stop in spans]
    return [block for block in blocks if block]


def _referred_to(text: str, names: list[str]) -> set[int]:
    """The positions that an option such as "Both A and B" or "(a), (c)" names."""
    words = re.findall(r"\w+|&", text)
    places = {name: place for place, name in enumerate(names)}
    if _MARKS_A_LIST & set(words):  # without such a word, "1 and 2" may be an answer in its own right
        places = {str(place + 1): place for place in range(len(names))} | places
    found = {places[word] for word in words if word in places}
    plain = set(words) <= places.keys() | _MARKS_A_LIST | _JOINS | _FILLS
    return found if plain and (len(found) > 1 or _MARKS_A_LIST & set(words)) else set()
