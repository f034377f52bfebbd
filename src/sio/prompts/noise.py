"""These kinds of variant change the wording: case and space noise (Section 4.5), and users' functions."""

import random
import re
from collections.abc import Collection
from dataclasses import replace

from sio.prompts.message_template import MESSAGE_BREAK
from sio.prompts.variant import RandomStreams, ShownQuestion, Variant, VariantKind
from sio.support import functions
from sio.support.errors import UserError

NOISE_RATE = 0.15
"""The chance that each kind of noise touches a word."""

_NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|twenty|thirty|forty|"
    "fifty|sixty|seventy|eighty|ninety|hundred|thousand|million|billion|half|twice|dozen"
)
_PROTECTED = [
    r"```.*?(?:```|\Z)|`[^`]*`",  # code
    r"\[asy\].*?\[/asy\]",  # diagrams in MATH
    r"\\begin\{(?P<environment>[^}]*)\}.*?\\end\{(?P=environment)\}",
    r"\$\$.*?\$\$|\\\[.*?\\\]|\\\(.*?\\\)",  # LaTeX math
    r"\$(?!\d[^$\\]*\$\d)(?:\\.|[^$\\])*\$",  # in "$5 and $6" the signs are money, not math
    r"\\[a-zA-Z]+(?:\{(?:[^{}]|\{[^{}]*\})*\})*|\\.",  # LaTeX commands
    rf"\b(?i:{_NUMBER_WORDS})\b",
]
# A plain word stands alone. Acronyms, identifiers, addresses, short units and variables do not match.
_WORD = r"(?<![^\s(\"])(?P<word>[A-Za-z][a-z]{2,})(?=[.,;:!?)\"]*(?:\s|\Z))"


class SpellingNoise(VariantKind):
    """Changes the case and spacing of plain words, and leaves alone whatever carries meaning."""

    names = ("case", "space")

    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        def perturb(shown: ShownQuestion) -> ShownQuestion:
            stem = add_noise(shown.stem, self.requested, variant.frame.labels, streams(shown.source))
            return replace(shown, stem=stem)

        return variant.each(perturb)


class CustomNoise(VariantKind):
    """Calls the user's functions, each from a text and a `random.Random` to a text."""

    def handles(self, name: str) -> bool:
        return functions.is_function(name)

    def vary(self, variant: Variant, streams: RandomStreams) -> Variant:
        def perturb(shown: ShownQuestion) -> ShownQuestion:
            rng = streams(shown.source)
            texts = [self._call_functions(text, rng) for text in shown.stem.split(MESSAGE_BREAK)]
            return replace(shown, stem=MESSAGE_BREAK.join(texts))

        return variant.each(perturb)

    def _call_functions(self, text: str, rng: random.Random) -> str:
        for name in self.requested:
            text = functions.call(name, text, rng)
            if not isinstance(text, str):
                raise UserError(f"The perturbation {name} must return text, not {text!r}.")
        return text


def add_noise(text: str, kinds: Collection[str], labels: Collection[str], rng: random.Random) -> str:
    """Adds `case` or `space` noise to some plain words of the text, and never to one of the labels."""

    def perturb(match: re.Match[str]) -> str:
        word = match["word"]
        if word is None:
            return match[0]
        if "case" in kinds and rng.random() < NOISE_RATE:
            word = "".join(letter.swapcase() if rng.random() < 0.5 else letter for letter in word)
        if "space" in kinds and rng.random() < NOISE_RATE:
            cut = rng.randrange(1, len(word) + 1)
            word = f"{word[:cut]} {word[cut:]}"
        return word

    longest_first = sorted(labels, key=len, reverse=True)
    label_patterns = [rf"(?<!\w)(?i:{re.escape(label)})(?!\w)" for label in longest_first]
    return re.sub("|".join([*_PROTECTED, *label_patterns, _WORD]), perturb, text, flags=re.DOTALL)
