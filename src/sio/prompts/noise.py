"""The kinds of variant that change the wording: case and space noise (Section 4.5), and users' own."""

import random
import re
from collections.abc import Collection
from dataclasses import replace

from sio.prompts.variant import Randomness, Variant, VariantKind
from sio.support import functions
from sio.support.errors import UserError

RATE = 0.15
"""The chance that each kind of noise touches a word."""

_NUMBER_WORDS = (
    "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|twenty|thirty|forty|"
    "fifty|sixty|seventy|eighty|ninety|hundred|thousand|million|billion|half|twice|dozen"
)
_PROTECTED = [
    r"```.*?(?:```|\Z)|`[^`]*`",
    r"\[asy\].*?\[/asy\]",
    r"\\begin\{(?P<environment>[^}]*)\}.*?\\end\{(?P=environment)\}",
    r"\$\$.*?\$\$|\\\[.*?\\\]|\\\(.*?\\\)",
    r"\$(?!\d[^$\\]*\$\d)(?:\\.|[^$\\])*\$",  # in "$5 and $6" the signs are money, not math
    r"\\[a-zA-Z]+(?:\{(?:[^{}]|\{[^{}]*\})*\})*|\\.",
    rf"\b(?i:{_NUMBER_WORDS})\b",
]
# A plain word stands alone. Acronyms, identifiers, addresses, short units and variables do not match.
_WORD = r"(?<![^\s(\"])(?P<word>[A-Za-z][a-z]{2,})(?=[.,;:!?)\"]*(?:\s|\Z))"


class Spelling(VariantKind):
    """It changes tokens, and leaves alone whatever carries meaning."""

    names = ("case", "space")

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        labels = variant.frame.labels
        return variant.each(lambda s: replace(s, stem=add_noise(s.stem, self.asked, labels, rng(s.source))))


class CustomNoise(VariantKind):
    def answers_to(self, name: str) -> bool:
        return functions.is_function(name)

    def vary(self, variant: Variant, rng: Randomness) -> Variant:
        return variant.each(lambda shown: replace(shown, stem=self._perturb(shown.stem, rng(shown.source))))

    def _perturb(self, text: str, rng: random.Random) -> str:
        for name in self.asked:
            if not isinstance(text := functions.call(name, text, rng), str):
                raise UserError(f"The perturbation {name} must return text, not {text!r}.")
        return text


def add_noise(text: str, kinds: Collection[str], labels: Collection[str], rng: random.Random) -> str:
    def perturb(match: re.Match[str]) -> str:
        word = match["word"]
        if word is None:
            return match[0]
        if "case" in kinds and rng.random() < RATE:
            word = "".join(letter.swapcase() if rng.random() < 0.5 else letter for letter in word)
        if "space" in kinds and rng.random() < RATE:
            cut = rng.randrange(1, len(word) + 1)
            word = f"{word[:cut]} {word[cut:]}"
        return word

    spelled = [rf"(?<!\w)(?i:{re.escape(label)})(?!\w)" for label in sorted(labels, key=len, reverse=True)]
    return re.sub("|".join([*_PROTECTED, *spelled, _WORD]), perturb, text, flags=re.DOTALL)
