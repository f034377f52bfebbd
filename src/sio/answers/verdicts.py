"""The label that a judge, or a model that reasons about options, settles on."""

import re
from collections.abc import Sequence

_GAP = r"""[\s*_`"'$(\[{]{0,12}+"""
_CLOSE = r"""[ *_`"'$)\]}]{0,8}+"""
_NOUN = r"(?:(?:the )?(?:response|answer|option|choice|assistant|output|model|candidate|letter|a(?= tie)) )?"
_MARKER = (
    r"(?<![a-z])(?:verdict|answer|choice|winner|decision|judge?ment|conclusion"
    r"|(?:better|best|correct|preferred) (?:response|option|output|one))[*_\"]{0,3}"
    r"(?: ?[:=]| (?:is|would be)\b[*_]{0,3}:?|[*_ ]{0,4}\r?\n)"
    r"|\bI(?: would|'d)? (?:choose|pick|prefer|select)\b"
    r"|\[\[|\\boxed\{(?:\\text(?:bf)?\{)?|<(?:answer|verdict)>"
)
_PRAISE = (
    r"(?:is (?:(?:the|clearly|slightly|much) ){0,2}(?:better|best|correct|right|superior|preferred|winner)"
    r"|wins)\b"
)
_UNQUALIFIED = re.compile(
    r"(?: (?:one|answer|response|option|choice))?[*_]*+"
    r"(?:\s*+$| ?[.,;:!\n]| (?:than|because|since|overall)\b)"
)
_DOUBT = re.compile(
    r"\b(?:if|whether|unless|maybe|perhaps|(?:not|\w+n't) (?:think|sure|say))\b[^.,;:!\n]*\Z"
    r"|\bn?or \Z",
    re.IGNORECASE,
)
_UNDECIDED = re.compile(rf"{_GAP}(?:not|n?either|both|unclear|unknown|uncertain)\b", re.IGNORECASE)
# A label that is also a word (A, I, no) starts a phrase, unless the next word is one of these.
_PHRASE = re.compile(r" (?!(?:because|since|as|is|was|wins|has|and|or|but|for|with|which|over|due)\b)\w")


class Verdicts:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = {label.lower(): label for label in labels} | {label: label for label in labels}
        names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True))) or "(?!)"
        label = rf"(?<![^\W_])({names})(?![^\W_]|['\u2019.-][^\W_])"
        named = rf"{_GAP}{_NOUN}{_GAP}{label}"
        joint = (
            r"(?:[,/&|]|\(?(?:or|and|maybe|perhaps|possibly)\b|(?:but )?(?:it )?(?:could|might) (?:also )?be)"
        )

        def pattern(source: str) -> re.Pattern[str]:
            return re.compile(source, re.IGNORECASE)

        self._marked = pattern(rf"({_MARKER})(?:(?: clearly| therefore)?{named})?")
        self._praised = pattern(rf"{_NOUN}[(*]{{0,3}}{label}{_CLOSE}{_PRAISE}")
        self._second = pattern(rf"\.?{_CLOSE}(?:{joint} ?){{1,3}}{named}(?!{_CLOSE}(?:is|was|has|does)\b)")
        self._alone = pattern(rf"[#> ]{{0,8}}+{named}{_CLOSE}[.!]?{_CLOSE}")
        self._option = pattern(rf"{_GAP}{label}[*_]{{0,3}}(?:[.):,]| -)")
        self._bracketed = pattern(rf"\({label}\)")

    def find(self, text: str) -> str | None:
        """The last marked verdict. Without one, a weaker sign, if all of its kind agree."""
        lines = text.strip().splitlines() or [""]
        if last := self._alone.fullmatch(lines[-1].strip()):
            listed = len(lines) > 1 and self._alone.fullmatch(lines[-2].strip())
            return self._agreed([last, listed] if listed else [last])
        marked = {m.start(): self._stated(m) for m in self._marked.finditer(text) if self._counts(m)}
        praised = list(self._praised.finditer(text))
        marked |= {m.start(): self._stated(m) for m in praised if _UNQUALIFIED.match(text, m.end())}
        if marked:
            return marked[max(marked)]
        if first := self._alone.fullmatch(lines[0].strip()):
            return self._label(first)
        options = [self._option.match(line) for line in lines]
        if options[0] or options[-1]:
            return self._agreed([option for option in options if option])
        return self._agreed(praised or list(self._bracketed.finditer(lines[-1])))

    def _counts(self, marker: re.Match[str]) -> bool:
        """Whether a marker gives a verdict, or declines to."""
        text, end, said = marker.string, marker.end(), marker[2]
        if said and not (_PHRASE.match(text, end) and (len(said) > 1 or said in "AaIi")):
            return True
        return bool(_UNDECIDED.match(text, end)) or (not said and marker[1].lower().startswith("verdict"))

    def _stated(self, match: re.Match[str]) -> str | None:
        """The match's label, unless it is supposed, asked about, or one of two."""
        text, (start, end) = match.string, match.span()
        doubted = _DOUBT.search(text[max(start - 60, 0) : start]) or text.startswith("?", end)
        second = self._second.match(text, end)
        label = self._label(match)
        return None if doubted or (second and self._label(second) != label) else label

    def _agreed(self, matches: Sequence[re.Match[str]]) -> str | None:
        labels = set(map(self._stated, matches))
        return labels.pop() if len(labels) == 1 else None

    def _label(self, match: re.Match[str]) -> str | None:
        said = match[match.lastindex or 0]
        return self.labels.get(said) or self.labels.get(said.lower())
