"""Finds lists that have no markers: repeated Input and Output blocks, and a context's paragraphs."""

import re
from collections.abc import Iterator, Sequence

from sio.logs.lists.endings import BLANK_LINE, RULE, fence_end, item_spans, next_section
from sio.logs.lists.request_list import Span
from sio.logs.lists.text import NEARBY, PromptText, TextList, around, split_at_counters

_INPUT = re.compile(
    r"[ \t#*]{0,12}(Input|Q|Question|Problem|Text|Review|Sentence|Tweet|Message|Ticket|Email|Query|Premise"
    r"|English|Instruction|Headline|Comment)\*{0,2}:"
)
_OUTPUT = re.compile(
    r"\b(?:Output|A|Answer|Solution|Label|Sentiment|Category|Class|Intent|Topic|Response|Summary|SQL"
    r"|Translation|French|German|Spanish)\*{0,2}:\*{0,2}\s{0,20}+\S"
)
_HISTORY = re.compile(r"history|conversation|transcript|so far|previous|earlier", re.I)
_CONTEXT_NOUNS = r"(?:context|documents|passages|sources|search results|information|summaries)"
_CONTEXT_HEADING = re.compile(
    rf"[ \t]{{0,20}}(?:<{_CONTEXT_NOUNS}>|#{{1,6}} {_CONTEXT_NOUNS}:?\r?$"
    rf"|\*{{0,2}}(?:\w{{1,12}} )?{_CONTEXT_NOUNS}\*{{0,2}}:\*{{0,2}})",
    re.I | re.M,
)
_CONTEXT_MENTION = re.compile(
    rf"(?:following|below|provided|retrieved|relevant|these) (?:\w{{1,12}} ){{0,3}}{_CONTEXT_NOUNS}"
    r"|context (?:\w{1,12} ){0,5}below",
    re.I,
)
_QUESTION_THEN_RULE = re.compile(r"QUESTION: [^\n]*+\n={3,40}\n")  # LangChain's prompt that asks for sources
_INTRODUCTION_LENGTH = 5 * NEARBY
_FIELD = re.compile(r"[ \t]{0,20}([A-Za-z][\w ]{0,24}):[ \t]")
# LlamaIndex's citation engine writes each source's number below its metadata.
_SOURCE_NUMBER = re.compile(r"(?P<key>Source|Document|Passage|Rank|Index|ID|id):? (?P<label>\d{1,4}):?\r?\n")
_METADATA_KEYS = re.compile(
    r"title|source|file_?(?:path|name)|page_label|url|content|document|passage|id", re.I
)


def demonstration_blocks(prompt: PromptText) -> Iterator[TextList]:
    """Yields the blocks that have an input and an output. The question, whose output is empty, stays last."""
    text = prompt.text
    inputs = list(prompt.lines_matching(_INPUT, 0, len(text)))
    starts = [line.start() for line in inputs if line[1] == inputs[0][1]]
    if len(starts) < 2 or _HISTORY.search(prompt.heading(starts[0])):
        return
    answered = []
    limit = len(text)
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        if not _OUTPUT.search(text, start, end):
            limit = start
            break
        answered.append((start, start))
    if len(answered) > 1:
        contents, doubtful = item_spans(prompt, "demonstrations", answered, limit)
        doubtful = doubtful or not _OUTPUT.search(text, *contents[-1])
        yield _plain_list(
            "demonstrations", f"as blocks that start with `{inputs[0][1]}:`", contents, doubtful
        )


def context_paragraphs(prompt: PromptText, is_tool_result: bool) -> Iterator[TextList]:
    """Yields the documents that LangChain, LlamaIndex and Haystack join with nothing but white space."""
    start = 0 if is_tool_result else _context_start(prompt)
    if start is None or (is_tool_result and prompt.text.lstrip().startswith(("{", "["))):
        return
    start, limit = prompt.stripped(start, len(prompt.text))
    end = limit if is_tool_result else fence_end(prompt, start, start, limit)
    region = prompt.stripped(start, next_section(prompt, start, limit) if end is None else end)
    heads = _repeated_metadata(prompt, region)
    if len(heads) < 2:
        yield from _split_at_white_space(prompt, region)
        return
    if end is None:
        contents, doubtful = item_spans(prompt, "documents", heads, limit)
    else:
        contents = [prompt.stripped(*span) for span in around(region, heads[1:])]
        doubtful = False
    fields = [list(prompt.lines_matching(_SOURCE_NUMBER, *content)) for content in contents]
    pieces, markers = split_at_counters(contents, fields)
    extent = (contents[0][0], contents[-1][1])
    yield TextList("documents", "each under its metadata", extent, pieces, contents, markers, doubtful)


def _context_start(prompt: PromptText) -> int | None:
    text = prompt.text
    if fenced := list(prompt.lines_matching(_QUESTION_THEN_RULE, 0, len(text))):
        return fenced[-1].end()  # any before it are worked examples
    heading = next(prompt.lines_matching(_CONTEXT_HEADING, 0, len(text)), None)
    if heading:
        start, _ = prompt.stripped(heading.end(), len(text))
        rule = RULE.match(text, start)
        return rule.end() if rule else start
    mention = _CONTEXT_MENTION.search(text, 0, _INTRODUCTION_LENGTH)
    if not mention:
        return None
    blank_line = BLANK_LINE.search(text, mention.end())
    introduction_end = blank_line.end() if blank_line else len(text)
    rule = next(prompt.lines_matching(RULE, mention.end(), introduction_end + 1), None)
    return rule.end() if rule else introduction_end


def _repeated_metadata(prompt: PromptText, region: Span) -> list[Span]:
    """Returns where each document starts, if all open with one field such as `file_path:` or `Title:`."""
    first = _FIELD.match(prompt.text, region[0])
    if not first or not _METADATA_KEYS.fullmatch(first[1]):
        return []
    fields = prompt.lines_matching(_FIELD, region[0] + 1, region[1])
    starts = [line.start() for line in fields if line[1] == first[1]]
    set_off = [start for start in starts if prompt.follows_blank_line(start)]
    return [(start, start) for start in (region[0], *(set_off or starts))]


def _split_at_white_space(prompt: PromptText, region: Span) -> Iterator[TextList]:
    start, end = region
    separators = {
        "separated by rules": [rule.span() for rule in prompt.lines_matching(RULE, start + 1, end)],
        "separated by blank lines": [blank.span() for blank in BLANK_LINE.finditer(prompt.text, start, end)],
        "one to a line": [(line, line) for line in prompt.line_starts if start < line < end],
    }
    for form, gaps in separators.items():
        spans = [prompt.stripped(first, max(first, stop)) for first, stop in around(region, gaps)]
        contents = [span for span in spans if span[0] < span[1]]
        if len(contents) > 1:
            yield _plain_list("documents", form, contents, doubtful=True)
            return


def _plain_list(name: str, form: str, contents: Sequence[Span], doubtful: bool) -> TextList:
    extent = (contents[0][0], contents[-1][1])
    return TextList(name, form, extent, [[content] for content in contents], contents, doubtful=doubtful)
