"""Finds items that stand between an opening and a closing mark: XML-like tags, or a judge's brackets."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sio.logs.lists.request_list import Span
from sio.logs.lists.text import (
    NEARBY,
    PromptText,
    TextList,
    around,
    commonest,
    counts_up,
    name_for,
    split_at_counters,
)

TAG = re.compile(
    r"<(?P<closes>/?)(?P<noun>[A-Za-z][A-Za-z_-]{0,30}?)"
    r"(?:[_ -]?(?P<label>\d{1,4}|(?<=[_ -])[A-Za-z]|(?<=[a-z])[A-Z]))?"
    r"""(?:\s(?:[^<>"]|"[^"\n]{0,500}+"){0,300}+)?>"""
)
COUNTER = re.compile(
    r"[\s<](?P<key>index|idx|id|n|num|number|rank|position|label|letter|doc_id|document_id|source_id|name)"
    r"""(?:=["']?|>)(?:[A-Za-z]{1,12}[_ -]?(?=\d))?(?P<label>\d{1,4}|[A-Za-z])(?=["'\s<>])"""
)
_BETWEEN_ELEMENTS = re.compile(r"[\s,=*-]*")
_MAX_INDENT = 40
_JUDGE_BRACKET = re.compile(
    r"The (?P<edge>Start|End) of (?:Assistant|Response|Answer|Model) (?P<label>[A-Z]|\d)"
    r"(?:['\u2019]s [A-Za-z ]{1,40})?(?:\]|\|>)"
)
_ALPACA_OUTPUT = re.compile(
    r'"model(?:_identifier)?": "(?P<label>\w{1,20})",\s{1,20}"(?:output|answer)": (?P<quote>"""|")'
)
_ALPACA_END = re.compile(r'"\s{1,20}\}')


class TagPair(NamedTuple):
    opening: re.Match[str]
    closing: re.Match[str]


def tagged_lists(prompt: PromptText) -> Iterator[TextList]:
    """Yields each run of neighbouring elements with one name, such as `<document>` or `<response_a>`."""
    tags_by_noun = defaultdict(list)
    for tag in TAG.finditer(prompt.text):
        tags_by_noun[tag["noun"]].append(tag)
    for tags in commonest(tags for noun, tags in tags_by_noun.items() if name_for(noun)):
        name = name_for(tags[0]["noun"]) or "documents"
        elements, balanced = _outermost_elements(_structural_tags(prompt.text, tags))
        for run in _neighbours(prompt.text, elements):
            if len(run) > 1:
                yield _tagged_list(prompt, name, run, doubtful=not balanced)


def _structural_tags(text: str, tags: list[re.Match[str]]) -> list[re.Match[str]]:
    """Where elements have lines of their own, a tag in the middle of a line is only an item's text."""
    at_edges = [tag for tag in tags if _is_at_line_edge(text, tag)]
    closing_count = sum(1 for tag in at_edges if tag["closes"])
    if closing_count < 2 or len(at_edges) != 2 * closing_count:
        return tags
    return at_edges


def _is_at_line_edge(text: str, tag: re.Match[str]) -> bool:
    """A wrapper's tag, as in `<documents><document>`, counts as the line's edge."""
    if tag["closes"]:
        after = text[tag.end() : tag.end() + _MAX_INDENT].lstrip(" \t,")
        return not after or after.startswith(("\n", "\r", "</"))
    before = text[max(0, tag.start() - _MAX_INDENT) : tag.start()].rstrip(" \t")
    return not before or before.endswith(("\n", "s>", "context>"))


def _outermost_elements(tags: Sequence[re.Match[str]]) -> tuple[list[TagPair], bool]:
    """Pairs the tags, and says whether each found a partner."""
    elements: list[TagPair] = []
    unclosed = []
    balanced = True
    for tag in tags:
        if not tag["closes"]:
            unclosed.append(tag)
        elif not unclosed:
            balanced = False
        else:
            opening = unclosed.pop()
            while elements and elements[-1].opening.start() > opening.start():
                elements.pop()
            elements.append(TagPair(opening, tag))
    return elements, balanced and not unclosed


def _neighbours(text: str, elements: Sequence[TagPair]) -> list[list[TagPair]]:
    runs: list[list[TagPair]] = []
    for element in elements:
        if runs and _BETWEEN_ELEMENTS.fullmatch(text, runs[-1][-1].closing.end(), element.opening.start()):
            runs[-1].append(element)
        else:
            runs.append([element])
    return runs


def _tagged_list(prompt: PromptText, name: str, run: Sequence[TagPair], doubtful: bool) -> TextList:
    spans = [(opening.start(), closing.end()) for opening, closing in run]
    contents = [prompt.stripped(opening.end(), closing.start()) for opening, closing in run]
    markers = [opening["label"] or "" for opening, _ in run]
    if all(markers) and counts_up(markers):
        pieces = [
            around(span, [tag.span("label") for tag in element if tag["label"]])
            for span, element in zip(spans, run, strict=True)
        ]
        if len(set(map(len, pieces))) > 1:  # only some closing tags are numbered
            pieces = [[content] for content in contents]
    else:
        fields = [counter_fields(prompt.text, opening, closing.start()) for opening, closing in run]
        pieces, markers = split_at_counters(spans, fields)
        doubtful = doubtful or _repeats_an_index(fields)
    if name == "responses" and not markers:
        doubtful = True  # a verdict could not be traced back to a response
    form = f"in <{run[0].opening['noun']}> tags"
    return TextList(name, form, (spans[0][0], spans[-1][1]), pieces, contents, markers, doubtful)


def counter_fields(text: str, opening: re.Match[str], end: int) -> list[re.Match[str]]:
    """Returns what may number an element: its attributes, and a child such as `<index>` near its start."""
    attributes = COUNTER.finditer(text, opening.start() + 1, opening.end())
    children = COUNTER.finditer(text, opening.end(), min(end, opening.end() + NEARBY // 5))
    return [*attributes, *(child for child in children if ">" in child[0])]


def _repeats_an_index(fields: Sequence[Sequence[re.Match[str]]]) -> bool:
    """If so, an item probably quotes the end of one element and the start of another."""
    indices = [match["label"] for matches in fields for match in matches if match["key"] == "index"]
    return len(set(indices)) < len(indices)


def bracketed_responses(prompt: PromptText) -> Iterator[TextList]:
    """Yields the responses of MT-Bench and Arena-Hard: `[The Start of Assistant A's Answer]` and so on."""
    marks = list(_JUDGE_BRACKET.finditer(prompt.text))
    starts = {mark["label"]: mark for mark in reversed(marks) if mark["edge"] == "Start"}
    ends = {mark["label"]: mark for mark in marks if mark["edge"] == "End"}
    labels = sorted(starts.keys() & ends.keys())
    if len(labels) < 2 or not counts_up(labels):
        return
    contents: list[Span] = []
    for label in labels:
        end = ends[label].start() - (2 if ends[label][0].endswith("|>") else 1)
        if end < starts[label].end() or (contents and starts[label].start() < contents[-1][1]):
            return
        contents.append(prompt.stripped(starts[label].end(), end))
    # In a conversation, each of the assistant's turns is labelled too.
    turn_labels = [
        [turn.span(1) for turn in re.compile(f"### Assistant ({label}):").finditer(prompt.text, *content)]
        for label, content in zip(labels, contents, strict=True)
    ]
    if len(set(map(len, turn_labels))) > 1:
        turn_labels = [[] for _ in labels]
    pieces = list(map(around, contents, turn_labels))
    extent = (starts[labels[0]].start(), ends[labels[-1]].end())
    yield TextList("responses", "between start and end marks", extent, pieces, contents, labels)


def alpaca_responses(prompt: PromptText) -> Iterator[TextList]:
    """Yields the outputs of an AlpacaEval prompt, which looks like JSON but escapes nothing."""
    openings = list(_ALPACA_OUTPUT.finditer(prompt.text))
    labels = [opening["label"] for opening in openings]
    if len(labels) < 2:
        return
    limits = [*(opening.start() for opening in openings[1:]), len(prompt.text)]
    contents = []
    for opening, limit in zip(openings, limits, strict=True):
        endings = list(_ALPACA_END.finditer(prompt.text, opening.end(), limit))
        if not endings:
            return
        end = endings[-1].start() + 1 - len(opening["quote"])
        contents.append((opening.end(), max(opening.end(), end)))
    extent = (openings[0].start(), contents[-1][1])
    pieces = [[content] for content in contents]
    doubtful = len(set(labels)) < len(labels)
    yield TextList("responses", "as models' outputs", extent, pieces, contents, labels, doubtful)
