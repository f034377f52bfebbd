"""Finds the label that a judge, or a model that reasons about options, settles on.

A response may name several labels on the way. A marked verdict (`[[B]]`, `Verdict: B`) outranks a stated
answer (`The answer is B`), which outranks prose (`B is better`). Among statements of one rank, the last wins.
"""

import re
from collections.abc import Sequence
from enum import IntEnum

_TIE_WORDS = ("tie", "tied", "draw", "equal", "same")
_TIE_LABELS = (*_TIE_WORDS, "a=b", "tie (bothbad)", "both", "neither")

_GAP = r"""[\s*_`"'$(\[{]{0,12}+"""
_CLOSE = r"""[ *_`"'$)\]}]{0,8}+"""
_NOUNS = r"(?:response|answer|option|choice|assistant|output|model|candidate|letter|solution|summary)"
_NOUN = rf"(?:(?:the )?(?:{_NOUNS}|a(?= tie| draw))[ _])?"
_KEY_END = r"""[*_"']{0,3}(?: ?[:=]| (?:is|would be)\b[*_]{0,3}:?|[*_ ]{0,4}\r?\n)"""
_MARKER = (
    r"(?P<formal>\[\[|\[RESULT\]:?|\\boxed\{(?:\\text(?:bf)?\{)?|<(?:answer|verdict|winner|choice)>"
    rf"|(?<![a-z])(?:verdict|final (?:answer|choice|decision)){_KEY_END}"
    r"""|(?<![a-z])(?:winner|decision|judge?ment|preference|preferred)[*_"']{0,3} ?[:=]"""
    rf"""|["'](?:answer|choice|label|result|(?:better|best|preferred)(?:[ _]{_NOUNS})?)["'] ?:)"""
    rf"|(?P<stated>(?<![a-z])(?:answer|choice|winner|decision|judge?ment|conclusion){_KEY_END})"
    rf"|(?<![a-z])(?:better|best|correct|preferred) (?:response|option|output|one){_KEY_END}"
    r"|\bI(?: would|'d)? (?:choose|pick|prefer|select)\b"
)
_PRAISE = (
    r"(?:is (?:(?:the|a|clearly|slightly|much|therefore) ){0,2}"
    r"(?:better|best|correct|right|superior|preferred|winner)|wins)\b"
)
_UNQUALIFIED = re.compile(
    r"(?: (?:one|answer|response|option|choice|output))?[*_]*+"
    r"(?:\s*+$| ?[.,;:!\n]| (?:than|because|since|overall|as(?! an?\b| far| to| for))\b)"
)
_TIE_IN_PROSE = re.compile(
    r"\b(?:(?:it|this)(?:'s| is)|call it) a (?:tie|draw)\b"
    r"|\bare (?:tied|equally (?:good|bad))(?= ?[.!\n]|\s*+$| overall| for the given)",
    re.IGNORECASE,
)
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|(?:not|\w+n't) (?:think|sure|say))\b[^.,;:!\n]*\Z"
    r"|\bn?or \Z",
    re.IGNORECASE,
)
_DOUBT_REACH = 60
"""How many characters before a statement may cast doubt on it."""
_UNDECIDED = re.compile(rf"{_GAP}(?:not|n?either|both|unclear|unknown|uncertain)\b", re.IGNORECASE)
# A label that is also a word (A, I, no) starts a phrase, unless the next word is one of these.
_PHRASE = re.compile(r" (?!(?:because|since|as|is|was|wins|has|and|or|but|for|with|which|over|due)\b)\w")
_DESCRIPTION = re.compile(rf"{_CLOSE}(?:is|was|has|does)\b(?! (?:the )?(?:better|best|correct))")
_ALTERNATIVE = (
    r"(?:[,/&|]|\(?(?:or|and|maybe|perhaps|possibly)\b|(?:but )?(?:it )?(?:could|might) (?:also )?be)"
)
_LABEL_WITH_A_NOUN = re.compile(rf"{_NOUNS}[ _]\(?(\w)\)?", re.IGNORECASE)


class _Rank(IntEnum):
    PROSE = 0
    STATED = 1
    MARKED = 2


def tie_label(labels: Sequence[str]) -> str | None:
    """Returns the label that means a tie, if there is one."""
    by_spelling = {label.lower(): label for label in labels}
    return next((by_spelling[spelling] for spelling in _TIE_LABELS if spelling in by_spelling), None)


class VerdictParser:
    """Reads verdicts for one set of labels.

    >>> VerdictParser(["A", "B", "tie"]).find("A is shorter, but it is wrong. [[B>A]]")
    'B'
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._tie = tie_label(labels)
        self._labels = _spellings(labels, self._tie)
        names = "|".join(map(re.escape, sorted(self._labels, key=len, reverse=True))) or "(?!)"
        word_end = r"(?![^\W_]|['\u2019.-][^\W_])"
        comparison = rf"(?:\)? ?(?P<sign>>>?|<<?|==?|[≈~]) ?{_NOUN}\(?(?P<other>{names}){word_end})?"
        label = rf"(?<![^\W_])(?P<label>{names}){word_end}{comparison}"
        named = rf"{_GAP}{_NOUN}{_GAP}{label}"

        self._marked = _compile(rf"(?P<marker>{_MARKER})(?:(?: clearly| therefore)?{named})?")
        self._praised = _compile(rf"{_NOUN}[(*]{{0,3}}{label}{_CLOSE}{_PRAISE}")
        self._alternative = _compile(
            rf"\.?{_CLOSE}(?:{_ALTERNATIVE} ?){{1,3}}{named}(?!{_CLOSE}(?:is|was|has|does)\b)"
        )
        self._whole_line = _compile(rf"[#> ]{{0,8}}+{named}{_CLOSE}[.!]?{_CLOSE}")
        self._option = _compile(rf"{_GAP}{label}[*_]{{0,3}}(?:[.):,]| -)")
        self._bracketed = _compile(rf"\({label}\)")

    def find(self, text: str) -> str | None:
        """Returns the verdict, or None if the text gives none or hedges between two."""
        if "c" not in self._labels:
            text = text.replace("[[C]]", "[[tie]]")  # MT-Bench's way to write a tie
        lines = [line.strip() for line in text.strip().splitlines()] or [""]
        if last := self._whole_line.fullmatch(lines[-1]):
            previous = self._whole_line.fullmatch(lines[-2]) if len(lines) > 1 else None
            return self._unanimous([last, previous] if previous else [last])
        if statements := self._statements(text):
            return statements[max(statements)]
        return self._from_weak_signs(text, lines)

    def _statements(self, text: str) -> dict[tuple[_Rank, int], str | None]:
        """Returns each statement's label by its rank and offset. None is a statement that does not decide."""
        statements = {}
        for match in self._marked.finditer(text):
            if self._is_statement(match):
                statements[_rank(match), match.start()] = self._asserted_label(match)
        for match in self._praised.finditer(text):
            if _UNQUALIFIED.match(text, match.end()):
                statements[_Rank.PROSE, match.start()] = self._asserted_label(match)
        for match in _TIE_IN_PROSE.finditer(text):
            if not _is_doubted(match):
                statements[_Rank.PROSE, match.start()] = self._tie
        return statements

    def _from_weak_signs(self, text: str, lines: Sequence[str]) -> str | None:
        """A weak sign decides only if all the signs of its sort agree."""
        if first := self._whole_line.fullmatch(lines[0]):
            return self._label(first)
        options = [self._option.match(line) for line in lines]
        if options[0] or options[-1]:
            return self._unanimous([option for option in options if option])
        if praised := list(self._praised.finditer(text)):
            return self._unanimous(praised)
        # `Output (a)` is how a judge names what it discusses, whether to praise it or not.
        return self._unanimous(list(self._bracketed.finditer(re.sub(r"(?i)output \(", "", lines[-1]))))

    def _is_statement(self, match: re.Match[str]) -> bool:
        """Says whether a marker gives a verdict or declines to, rather than starting some other sentence."""
        text, label = match.string, match["label"]
        if label:
            is_also_a_word = not match["sign"] and (len(label) > 1 or label in "AaIi")
            if not (is_also_a_word and _PHRASE.match(text, match.end())):
                return True
        if _UNDECIDED.match(text, match.end()):
            return True
        return not label and match["marker"].lower().startswith("verdict")

    def _asserted_label(self, match: re.Match[str]) -> str | None:
        """Returns the match's label, unless it is supposed, asked about, or one of two."""
        label = self._label(match)
        alternative = self._alternative.match(match.string, match.end())
        if _is_doubted(match) or (alternative and self._label(alternative) != label):
            return None
        return label

    def _unanimous(self, matches: Sequence[re.Match[str]]) -> str | None:
        labels = set(map(self._asserted_label, matches))
        return labels.pop() if len(labels) == 1 else None

    def _label(self, match: re.Match[str]) -> str | None:
        sign = match["sign"] or ">"
        if sign[0] not in "<>":
            return self._tie
        written = match["label" if sign[0] == ">" else "other"] or ""
        return self._labels.get(written) or self._labels.get(written.lower())


def _spellings(labels: Sequence[str], tie: str | None) -> dict[str, str | None]:
    """Maps each way to write a label to the label. Labels may differ in case alone, so exact ones win."""
    spellings: dict[str, str | None] = dict.fromkeys(_TIE_WORDS if tie else ["tie"], tie)
    for label in labels:
        if short := _LABEL_WITH_A_NOUN.fullmatch(label):  # `[[A]]` for the label `Response A`
            spellings[short[1].lower()] = label
    return spellings | {label.lower(): label for label in labels} | {label: label for label in labels}


def _rank(match: re.Match[str]) -> _Rank:
    if match["label"] and _DESCRIPTION.match(match.string, match.end()):  # Conclusion: A is longer, but ...
        return _Rank.PROSE
    if match["formal"]:
        return _Rank.MARKED
    return _Rank.STATED if match["stated"] and match["label"] else _Rank.PROSE


def _is_doubted(match: re.Match[str]) -> bool:
    before = match.string[max(match.start() - _DOUBT_REACH, 0) : match.start()]
    return bool(_DOUBT.search(before)) or match.string.startswith("?", match.end())


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)
