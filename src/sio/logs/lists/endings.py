"""Decides where the items of a list end, when only their starts are marked.

Each item but the last runs to the next. The last is followed by the rest of the prompt, which must not move.
"""

import re
from collections.abc import Sequence

from sio.logs.lists.request_list import Span
from sio.logs.lists.text import NEARBY, PromptText

RULE = re.compile(r"[ \t]{0,20}(?:[-=*_#~]{3,200}+|```\w{0,12}|\"\"\")[ \t\r]{0,20}(?:\n|\Z)")
BLANK_LINE = re.compile(r"\n[ \t\r]{0,40}\n")
_OPENING_TAG = re.compile(r"<([\w-]{1,40})>$")
_QUESTION_WORDS = r"(?:(?:user(?:'s)?|search|original|the)[ _])?(?:question|query)"
_SECTION_WORDS = (
    rf"{_QUESTION_WORDS}|(?:helpful |final |your )?answer|instructions?|task|user|human|options|choices"
    r"|rules|guidelines|(?:chat|conversation) history|output format"
)
SECTION = re.compile(
    rf"[ \t]{{0,20}}(?:[#*]{{0,6}} ?(?:{_SECTION_WORDS})\*{{0,2}} ?:|#{{1,6}} (?:{_SECTION_WORDS})\r?$"
    rf"|[<\[](?:{_SECTION_WORDS})[>\]]|</\w{{1,30}}>\r?$)",
    re.I | re.M,
)
_QUESTION = re.compile(rf"[ \t#*]{{0,20}}{_QUESTION_WORDS}\*{{0,2}} ?:", re.I)
_INSTRUCTION = re.compile(
    r"[ \t#*]{0,20}(?:(?:Please|Now|Answer|Respond|Reply|Rank|Cite|Summari[sz]e|Remember|Classify)\b"
    r"|(?:Based|Given|Using|Use|According|From|If|With|Only|Write|Do not|Keep|Return|Provide|Be)\b"
    r"[^\n]{0,100}?\b(?:above|context|documents?|passages?|sources?|results|question|query|answer|examples?)\b"
    r"|[^\n]{1,300}+(?<=\?)\s{0,20}\Z)"
)
_VERDICT_REQUEST = re.compile(
    r"[ \t#*\[]{0,20}(?:(?:final |your )?(?:verdict|judge?ment|decision|evaluation|winner)[^\n:]{0,30}[:\]]"
    r"|(?:which|pick|choose|select|decide|compare|evaluate|judge|reply|respond|answer|output|now|please|is|give)"
    r"\b[^\n]{0,100}?\b(?:responses?|outputs|answers|assistants?|better|best one|verdict|winner)\b"
    r"|[^\n]{0,200}?(?-i:\bA\W{0,3} or \W{0,3}(?:\w{1,12} )?B\b|\[\[A|Output \(a\)))",
    re.I,
)


def item_spans(prompt: PromptText, name: str, heads: Sequence[Span], limit: int) -> tuple[list[Span], bool]:
    """Returns the span of each item's content, and whether the end of the last is in doubt.

    `heads` are the markers that open the items, which may be empty. Nothing from `limit` on is read.
    """
    spans = [prompt.stripped(heads[index][1], heads[index + 1][0]) for index in range(len(heads) - 1)]
    rule = _separating_rule(prompt, spans)
    if rule:
        spans = [
            prompt.stripped(head[1], span[1] - len(rule)) for head, span in zip(heads, spans, strict=False)
        ]
    start, limit = prompt.stripped(heads[-1][1], limit)
    if _last_is_empty(prompt, heads, spans, start):
        return [*spans, prompt.stripped(heads[-1][1], start)], False
    end = fence_end(prompt, heads[0][0], start, limit, rule)
    doubtful = False
    if end is None and name == "responses":
        end, doubtful = _end_of_response(prompt, start, limit)
    elif end is None:
        end, doubtful = _end_like_the_others(prompt, name, spans, (start, limit))
    return [*spans, prompt.stripped(start, max(start, end))], doubtful


def _last_is_empty(prompt: PromptText, heads: Sequence[Span], others: Sequence[Span], start: int) -> bool:
    """If the text after the last marker starts more lines down than any item does, it is not an item."""
    line_breaks = [
        prompt.text.count("\n", head[1], span[0]) for head, span in zip(heads, others, strict=False)
    ]
    is_further_down = prompt.text.count("\n", heads[-1][1], start) > max(line_breaks)
    cues = (SECTION, RULE, _INSTRUCTION, _VERDICT_REQUEST)
    return is_further_down and (max(line_breaks) == 0 or any(cue.match(prompt.text, start) for cue in cues))


def _separating_rule(prompt: PromptText, spans: Sequence[Span]) -> str:
    """Returns the line, such as `---`, that stands between all the items."""
    last_lines = {prompt.text[start:end].rpartition("\n")[2].strip() for start, end in spans}
    rule = last_lines.pop()
    return rule if not last_lines and RULE.fullmatch(rule) and "`" not in rule and '"' not in rule else ""


def fence_end(prompt: PromptText, list_start: int, start: int, limit: int, rule: str = "") -> int | None:
    """If a rule or a tag opens the list, returns where its counterpart stands after `start`."""
    heading = prompt.heading(list_start)
    if tag := _OPENING_TAG.search(heading):
        end = prompt.text.find(f"</{tag[1]}>", start, limit)
        return end if end >= 0 else None
    if RULE.fullmatch(heading):
        rule = "```" if heading.startswith("```") else heading
    if not rule:
        return None
    closings = (line for line in prompt.lines_matching(RULE, start, limit) if line[0].strip() == rule)
    return next((line.start() for line in closings), None)


def next_section(prompt: PromptText, start: int, limit: int) -> int:
    """Returns where the question or the closing instructions begin, or `limit`."""
    end = next((line.start() for line in prompt.lines_matching(SECTION, start + 1, limit)), limit)
    for line in prompt.lines_matching(_INSTRUCTION, start + 1, end):
        if prompt.follows_blank_line(line.start()):
            return _before_rule(prompt, start, line.start())
    return _before_rule(prompt, start, end)


def _before_rule(prompt: PromptText, start: int, end: int) -> int:
    """A rule that sets off the next section is no part of the last item."""
    line = prompt.heading(end)
    if RULE.fullmatch(line) and line[0] not in '`"':
        return max(start, prompt.text.rfind(line, max(0, end - NEARBY), end))
    return end


def _end_of_response(prompt: PromptText, start: int, limit: int) -> tuple[int, bool]:
    """A response may hold anything, so only a request for a verdict ends it."""
    for line in prompt.lines_matching(_VERDICT_REQUEST, start + 1, limit):
        is_last_line = prompt.text.find("\n", line.start(), limit) < 0
        if is_last_line or prompt.follows_blank_line(line.start()):
            return _before_rule(prompt, start, line.start()), False
    end = next_section(prompt, start, limit)
    return end, end < limit


def _end_like_the_others(
    prompt: PromptText, name: str, others: Sequence[Span], last: Span
) -> tuple[int, bool]:
    text = prompt.text
    start, limit = last
    if name == "demonstrations":  # these have labels such as `Answer:` of their own
        return _end_of_demonstration(prompt, others, last)
    _, end = prompt.stripped(start, next_section(prompt, start, limit))
    quotes_a_section = any(any(prompt.lines_matching(SECTION, first + 1, stop)) for first, stop in others)
    has_two_questions = len(list(prompt.lines_matching(_QUESTION, start + 1, limit))) > 1
    doubtful = name != "options" and (quotes_a_section or has_two_questions)
    if any(BLANK_LINE.search(text, *span) for span in others):
        return end, doubtful
    if blank_line := BLANK_LINE.search(text, start, end):
        end = blank_line.start()
        doubtful = name != "options"  # what follows may be this item's second paragraph
    are_lines = not any(text.find("\n", *span) >= 0 for span in others)
    line_end = text.find("\n", start, end)
    if are_lines and line_end >= 0 and not BLANK_LINE.search(text, others[-1][1], start):
        return line_end, name != "options" and not _INSTRUCTION.match(text, line_end + 1)
    return end, doubtful


def _end_of_demonstration(prompt: PromptText, others: Sequence[Span], last: Span) -> tuple[int, bool]:
    """The last demonstration is taken to have as many paragraphs as the others."""
    paragraph_counts = {len(BLANK_LINE.findall(prompt.text, *span)) + 1 for span in others}
    ends = [*(blank.start() for blank in BLANK_LINE.finditer(prompt.text, *last)), last[1]]
    end = ends[min(max(paragraph_counts), len(ends)) - 1]
    most_lines = max(prompt.text.count("\n", *span) for span in others)
    is_longer = prompt.text.count("\n", last[0], end) > most_lines
    is_set_off = bool(BLANK_LINE.search(prompt.text, others[-1][1], last[0]))
    return end, len(paragraph_counts) > 1 or (is_longer and not is_set_off)
