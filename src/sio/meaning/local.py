"""The default comparer of free text, which runs on the user's machine.

A pair goes through three steps:

1. Rules settle refusals and conflicting numbers, names and negations. They need no model.
2. A logistic regression weighs the words that the texts share, above all those that answer the question.
3. An entailment model checks what counting words gets wrong: other words for one meaning, and one meaning
   changed by a word or two.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from sio.meaning import overlap
from sio.meaning.comparer import Comparer, GradedText, TextPair
from sio.meaning.conflicts import has_conflict
from sio.meaning.language import require_english
from sio.meaning.models import AnswerExtractor, EntailmentModel, Inference
from sio.meaning.sentences import declines, find_question, sentence_at, split_sentences, strip_citations
from sio.meaning.terms import ParsedPair, ParsedText

BARE_ANSWER_WORDS = 4
"""A text this short is its own answer span."""
FEW_WORDS = 3
"""Sentences that each have at most this many words of their own are close enough to trust the NLI model."""
MAX_CLAIM_CHARACTERS = 600
LIKELY = 0.5
NEAR_CERTAIN = 0.9


class Claims(NamedTuple):
    """What each text claims, usually in one sentence, as the entailment model reads them."""

    first: str
    second: str


class LocalComparer(Comparer):
    """Compares English text with rules and two small models, which are downloaded when first needed.

    Raises `UserError` on text in another language, and if a model cannot be loaded.

    Example:
        >>> pair = TextPair("What is the capital?", "The capital is Paris.", "It's Paris, as it says.")
        >>> LocalComparer().same_meaning([pair])
        [True]
    """

    name = "local"
    # From `python -m benchmarks.meaning`. Measure again when a rule, model or coefficient changes.
    false_difference_rate = 36 / 400
    missed_difference_rate = 95 / 400
    measured_pairs = 400
    same_rule = overlap.SAME_MEANING
    correct_rule = overlap.CORRECT

    def __init__(self) -> None:
        super().__init__()
        self.extractor = AnswerExtractor()
        self.entailment = EntailmentModel()

    def _compare(self, pairs: Sequence[TextPair]) -> list[bool]:
        parsed = [_parse(*pair) for pair in pairs]
        verdicts = {pair: verdict_by_rule(pair) for pair in parsed}
        undecided = [pair for pair in parsed if verdicts[pair] is None]
        overlapping = map(self.same_rule.accepts, self.pair_features(undecided))
        verdicts.update(zip(undecided, self._check(undecided, list(overlapping)), strict=True))
        return [bool(verdicts[pair]) for pair in parsed]

    def _grade(self, answers: Sequence[GradedText]) -> list[bool]:
        correct = [False] * len(answers)
        undecided: dict[ParsedPair, int] = {}
        for index, (question, response, accepted) in enumerate(answers):
            pairs = [_parse(question, response, answer) for answer in accepted]
            verdicts = {pair: verdict_by_rule(pair) for pair in pairs}
            correct[index] = any(verdicts.values())
            undecided.update((pair, index) for pair in pairs if verdicts[pair] is None and not correct[index])
        overlapping = {pair: self.correct_rule.accepts(overlap.grade_features(pair)) for pair in undecided}
        # A response with every word of an accepted answer needs no model, unless it may name both choices.
        for pair, index in undecided.items():
            if overlapping[pair] and pair.second.words <= pair.first.words and not pair.offers_choice:
                correct[index] = True
        pairs = [pair for pair, index in undecided.items() if not correct[index]]
        self._extract_answers(pairs)
        matches = self._check(pairs, [overlapping[pair] for pair in pairs])
        for pair, is_match in zip(pairs, matches, strict=True):
            correct[undecided[pair]] |= is_match
        return correct

    def pair_features(self, pairs: Sequence[ParsedPair]) -> list[overlap.PairFeatures]:
        self._extract_answers(pairs)
        return [
            overlap.pair_features(pair, self._span(pair, pair.first), self._span(pair, pair.second))
            for pair in pairs
        ]

    def _check(self, pairs: Sequence[ParsedPair], overlapping: Sequence[bool]) -> list[bool]:
        """Lets the entailment model overrule the verdicts that rest on shared words."""
        claims = {pair: self._claims(pair) for pair in pairs}
        doubted = [
            pair
            for pair, overlaps in zip(pairs, overlapping, strict=True)
            if not overlaps or _may_share_only_topic(pair, claims[pair])
        ]
        inferences = self.infer([claims[pair] for pair in doubted])
        same = dict.fromkeys(pairs, True)
        for pair in doubted:
            same[pair] = _either_entails(inferences[claims[pair]])

        suspects = {pair: self._suspects(pair, claims[pair]) for pair in pairs if same[pair]}
        inferences = self.infer(list(chain.from_iterable(suspects.values())))
        for pair, sentences in suspects.items():
            same[pair] = not any(_both_contradict(inferences[suspect]) for suspect in sentences)
        return [same[pair] for pair in pairs]

    def _suspects(self, pair: ParsedPair, claims: Claims) -> list[Claims]:
        """The sentences in which texts that seem to agree could still contradict each other."""
        suspects = list(_edited_sentences(pair))
        first_span, second_span = (ParsedText(self._span(pair, text)) for text in (pair.first, pair.second))
        if _differ_in_few_words(*claims) or first_span.words.isdisjoint(second_span.words):
            suspects.append(claims)
        return [suspect for suspect in suspects if suspect.first != suspect.second]

    def infer(self, claims: Sequence[Claims]) -> dict[Claims, tuple[Inference, Inference]]:
        """Runs the entailment model in both directions."""
        self.entailment.run([*claims, *((second, first) for first, second in claims)])
        results = self.entailment.results
        return {pair: (results[pair], results[pair.second, pair.first]) for pair in claims}

    def _claims(self, pair: ParsedPair) -> Claims:
        """The sentence of each text that holds its answer, after the question."""
        if not pair.question:
            return _claims_without_question(pair)
        sentences = []
        for text in (pair.first, pair.second):
            end = self.extractor.results[pair.question, text.text].end if _has_span(pair, text) else 0
            sentence = strip_citations(sentence_at(text.text, end))
            sentences.append(f"{pair.question} {sentence}")
        return Claims(*sentences)

    def _extract_answers(self, pairs: Sequence[ParsedPair]) -> None:
        inputs = []
        for pair in pairs:
            for text in (pair.first, pair.second):
                if _has_span(pair, text):
                    inputs.append((pair.question, text.text))
        self.extractor.run(inputs)

    def _span(self, pair: ParsedPair, text: ParsedText) -> str:
        if not _has_span(pair, text):
            return text.text
        start, end = self.extractor.results[pair.question, text.text]
        return text.text[start:end]


def verdict_by_rule(pair: ParsedPair) -> bool | None:
    """Whether the texts agree, or None if that takes a model."""
    refusals = declines(pair.first.text), declines(pair.second.text)
    if any(refusals):
        return all(refusals)
    return False if has_conflict(pair) else None


def _parse(prompt: str, first: str, second: str) -> ParsedPair:
    require_english(find_question(prompt), first, second)
    return ParsedPair(prompt, first, second)


def _has_span(pair: ParsedPair, text: ParsedText) -> bool:
    return bool(pair.question) and len(text.text.split()) > BARE_ANSWER_WORDS


def _claims_without_question(pair: ParsedPair) -> Claims:
    """Short texts whole. Of long ones, the sentence with the most words that the other text lacks."""
    first, second = strip_citations(pair.first.text), strip_citations(pair.second.text)
    if max(len(first), len(second)) <= MAX_CLAIM_CHARACTERS:
        return Claims(first, second)
    return Claims(_least_shared_sentence(first, pair.second), _least_shared_sentence(second, pair.first))


def _least_shared_sentence(text: str, other: ParsedText) -> str:
    return max(split_sentences(text), key=lambda sentence: len(ParsedText(sentence).words - other.words))


def _may_share_only_topic(pair: ParsedPair, claims: Claims) -> bool:
    """With no question to discount, "Oslo weather" and "Oslo hotels" overlap like a paraphrase."""
    if pair.given or claims.first == claims.second:
        return False
    if not pair.question and max(len(pair.first.sentences), len(pair.second.sentences)) > 1:
        return False
    return pair.offers_choice or _differ_in_few_words(*claims) or max(overlap.shared_words(pair)) <= 1 / 2


def _either_entails(inferences: Sequence[Inference]) -> bool:
    is_contradicted = any(inference.contradiction > LIKELY for inference in inferences)
    return any(inference.entailment > LIKELY for inference in inferences) and not is_contradicted


def _both_contradict(inferences: Sequence[Inference]) -> bool:
    return all(inference.contradiction > NEAR_CERTAIN for inference in inferences)


def _differ_in_few_words(first: str, second: str) -> bool:
    return _is_edit(ParsedText(first).words, ParsedText(second).words)


def _is_edit(first: frozenset[str], second: frozenset[str]) -> bool:
    """Whether a few words are replaced or reordered. Words that are only added are no edit."""
    if first < second or second < first:
        return False
    return max(len(first - second), len(second - first)) <= FEW_WORDS


def _edited_sentences(pair: ParsedPair) -> Iterator[Claims]:
    """Pairs of sentences, from anywhere in the texts, that are nearly but not quite the same."""
    first, second = (split_sentences(strip_citations(text.text)) for text in (pair.first, pair.second))
    if len(first) == len(second) == 1:
        return
    only_first = {sentence: ParsedText(sentence).words for sentence in first if sentence not in second}
    only_second = {sentence: ParsedText(sentence).words for sentence in second if sentence not in first}
    # If all else is word for word the same, the one sentence that differs is checked however it is put.
    if len(only_first) == len(only_second) == 1:
        yield Claims(*only_first, *only_second)
    elif only_second:
        for sentence, words in only_first.items():
            closest = max(only_second, key=lambda other: _jaccard(words, only_second[other]))
            closest_words = only_second[closest]
            if words != closest_words and words & closest_words and _is_edit(words, closest_words):
                yield Claims(sentence, closest)


def _jaccard(first: frozenset[str], second: frozenset[str]) -> float:
    return len(first & second) / max(len(first | second), 1)
