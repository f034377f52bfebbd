"""Finds lists whose items each start a line with a marker, such as `[1]`, `Source 1:` or `B.`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sio.logs.lists.endings import RULE, SECTION, item_spans, next_section
from sio.logs.lists.text import (
    NEARBY,
    PromptText,
    TextList,
    commonest,
    counts_up,
    follows,
    is_first,
    name_for,
)

MARKER = re.compile(
    r"(?P<lead>[ \t]{0,20}+[#*=-]{0,12}+ ?[\[(]?)"
    r"(?:(?P<noun>[A-Za-z]{3,12}+(?: [A-Za-z]{3,12}+)?)(?P<joint>[ _]?[#\[(]?))?"
    r"(?P<label>\d{1,4}+|[A-Za-z](?![A-Za-z]))"
    r"(?P<trail>(?:'s (?i:answer|response))?(?:[\]).:*]{1,5}+(?: [=-]{2,12})?| [=-]{1,12}|(?=\r?\n| \()))"
)
_STEPS = re.compile(
    r"\b(?:steps?|instructions|rules|guidelines|criteria|requirements|procedure|constraints|agenda|history"
    r"|conversation|transcript|dialogue|in order|do the following)\b[^.?]{0,60}\.?$",
    re.I,
)
_EXAMPLE_HEADING = re.compile(r"\bexample\W{0,4}$", re.I)
_OPTION_HINT = re.compile(
    r"\?|\b(?:options?|choices?|choose|select|pick|answer|letter|categor|classif|label|which)", re.I
)
_ADJECTIVES = r"(?:(?:retrieved|relevant|search|web|reference|supporting|context|top|candidate|answer) ){0,2}"
_HEADING_NOUNS = (
    r"(?:(?P<documents>documents|passages|sources|contexts?|results|snippets|excerpts|chunks|evidence)"
    r"|(?P<options>options|choices))"
)
_HEADING = re.compile(
    rf"(?:^[\W_]{{0,8}}|\b(?:following|these|(?:here|below) (?:are|is)(?: the| some)?) ){_ADJECTIVES}"
    rf"{_HEADING_NOUNS}(?:[\W_]{{0,8}}$| to answer[^:.]{{0,40}}[:.]$)",
    re.I,
)
_BULLET = re.compile(r"[ \t]{0,20}[-*\u2022](?= )")

Marker = re.Match[str]


def numbered_lists(prompt: PromptText) -> Iterator[TextList]:
    """Yields each run of markers that are written alike and count up."""
    by_style = defaultdict(list)
    for marker in prompt.lines_matching(MARKER, 0, len(prompt.text)):
        if is_marker(marker):
            by_style[style_of(marker)].append(marker)
    for markers in commonest(by_style.values()):
        sections = _sections(prompt, markers)
        limits = [*(section[0].start() for section in sections[1:]), len(prompt.text)]
        for section, limit in zip(sections, limits, strict=True):
            if len(section) > 1:
                yield from _numbered_list(prompt, section, limit)


def is_marker(marker: Marker) -> bool:
    if marker["noun"]:
        return name_for(marker["noun"]) is not None
    # Without this, `1.5 litres` and `e.g.` would be markers.
    after = marker.string[marker.end() : marker.end() + 1]
    return bool(marker["trail"]) and (after.isspace() or marker["trail"][0] in "])")


def style_of(marker: Marker) -> tuple[object, ...]:
    label = marker["label"]
    return marker["lead"].lstrip(), marker["noun"], marker["joint"], marker["trail"], label.isdecimal()


def _sections(prompt: PromptText, markers: Sequence[Marker]) -> list[list[Marker]]:
    """Starts a new list where the count starts again after a question, a rule or a heading."""
    sections = [[markers[0]]]
    for marker in markers[1:]:
        gap = (sections[-1][-1].end(), marker.start())
        starts_again = is_first(marker["label"]) and not follows(marker["label"], sections[-1][-1]["label"])
        if starts_again and (_has_break(prompt, *gap) or not _is_named(sections[-1][0])):
            sections.append([marker])
        else:
            sections[-1].append(marker)
    return sections


def _is_named(marker: Marker) -> bool:
    return bool(marker["noun"]) or marker["lead"].endswith("[") or marker["trail"] == ":"


def _has_break(prompt: PromptText, start: int, end: int) -> bool:
    has_label = any(prompt.lines_matching(SECTION, start, end)) or any(
        prompt.lines_matching(RULE, start, end)
    )
    return has_label or bool(_HEADING.search(prompt.heading(end)))


def _numbered_list(prompt: PromptText, section: Sequence[Marker], limit: int) -> Iterator[TextList]:
    markers, unsure_markers = _counting_markers(prompt, section)
    has_ids = len(markers) < 2
    if has_ids:  # as in `Document 83:`, where the number belongs to the item
        markers = list(section)
        unsure_markers = not markers[0]["noun"]
    name, unsure_name = _name(prompt, markers)
    if name is None or (has_ids and (name != "documents" or not _is_named(markers[0]))):
        return
    heads = [(marker.start(), marker.start()) if has_ids else marker.span() for marker in markers]
    contents, unsure_end = item_spans(prompt, name, heads, limit)
    if all(start == end for start, end in contents):
        return
    # What may be the rest of the last item must not be taken for a list of its own.
    end = next_section(prompt, contents[-1][1], limit) if unsure_end else contents[-1][1]
    yield TextList(
        name,
        f"marked like `{markers[0][0].strip()}`",
        extent=(markers[0].start(), end),
        pieces=[[content] for content in contents],
        contents=contents,
        markers=[] if has_ids else [marker["label"] for marker in markers],
        doubtful=unsure_markers or unsure_name or unsure_end,
    )


def _counting_markers(prompt: PromptText, section: Sequence[Marker]) -> tuple[list[Marker], bool]:
    """Leaves out what only looks like a marker, inside an item. Also says whether that is a guess."""
    chain: list[Marker] = []
    for marker in section:
        if follows(marker["label"], chain[-1]["label"]) if chain else is_first(marker["label"]):
            chain.append(marker)
    if len(chain) == len(section):
        return chain, False
    set_off = [section[0], *(marker for marker in section[1:] if prompt.follows_blank_line(marker.start()))]
    if len(set_off) >= max(2, len(chain)) and counts_up([marker["label"] for marker in set_off]):
        return set_off, False
    return chain, True


def _name(prompt: PromptText, markers: Sequence[Marker]) -> tuple[str | None, bool]:
    """Returns the kind of list, if it is one to reorder, and whether that is a guess."""
    first = markers[0]
    heading = prompt.heading(first.start())
    if first["noun"]:
        name = name_for(first["noun"])
        is_illustration = name != "demonstrations" and _EXAMPLE_HEADING.search(heading)
        return (None if is_illustration else name), False
    if name := _name_in_heading(heading):
        return name, False
    if _STEPS.search(heading) or _EXAMPLE_HEADING.search(heading):
        return None, False
    if first["label"].isdecimal():
        return ("documents" if first["lead"].endswith("[") else None), False
    nearby = prompt.before(first.start()) + prompt.text[markers[-1].end() : markers[-1].end() + NEARBY]
    return "options", not _OPTION_HINT.search(nearby)


def _name_in_heading(heading: str) -> str | None:
    match = _HEADING.search(heading)
    return match.lastgroup if match else None


def bulleted_lists(prompt: PromptText) -> Iterator[TextList]:
    """Yields the bullets under a heading such as `Documents:`. Other bullets are usually instructions."""
    runs: list[list[Marker]] = []
    for bullet in prompt.lines_matching(_BULLET, 0, len(prompt.text)):
        previous = runs[-1][-1] if runs else None
        if previous and "\n" not in prompt.text[previous.end() : bullet.start()].rstrip():
            runs[-1].append(bullet)
        else:
            runs.append([bullet])
    limits = [*(run[0].start() for run in runs[1:]), len(prompt.text)]
    for run, limit in zip(runs, limits, strict=False):
        heading = prompt.heading(run[0].start())
        name = _name_in_heading(heading) if len(run) > 1 else None
        if name:
            contents, doubtful = item_spans(prompt, name, [bullet.span() for bullet in run], limit)
            is_nested = len({bullet[0] for bullet in run}) > 1
            extent = (run[0].start(), contents[-1][1])
            pieces = [[content] for content in contents]
            yield TextList(name, "as bullets", extent, pieces, contents, doubtful=doubtful or is_nested)
