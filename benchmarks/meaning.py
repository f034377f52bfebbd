"""Fits the local comparer of free text and measures its errors: python -m benchmarks.meaning --data-dir DIR

DIR holds `evouna/nq.jsonl` and `nq301/test.jsonl`. A hash of each question puts it in the tuning half or the
held-out half, so a question that is in both data sets is in the same half of each.
"""

import argparse
import hashlib
import json
import pickle
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import LogisticRegression

from sio.evaluation.intervals import estimate_mean
from sio.meaning import GradedText, LocalComparer, TextPair, group_by_meaning
from sio.meaning.comparer import normalise
from sio.meaning.local import LIKELY, Claims, verdict_by_rule
from sio.meaning.overlap import LinearRule, grade_features, shared_words
from sio.meaning.sentences import find_question
from sio.meaning.terms import ParsedPair

SEED = "meaning-0"
SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
TUNING_PAIRS = 300
HELD_OUT_PAIRS = 400
ENTAILMENT_PAIRS = 60
"""Each of these counts agreeing pairs, and there are as many differing ones."""
ANSWER_SETS = 50
FALSE_DIFFERENCE_AIM = 0.1
THRESHOLDS = np.arange(-2, 2, 0.1).tolist()


class LabelledPair(NamedTuple):
    texts: TextPair
    agrees: bool


def digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def read_half(path: Path, tuning: bool) -> list[dict]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [row for row in rows if (digest(f"{SEED}:{row['question']}")[0] % 2 == 0) == tuning]


def labelled_pairs(rows: Sequence[dict]) -> list[LabelledPair]:
    """Two right answers agree, and a right and a wrong one differ. The order is seeded and random."""
    pairs = []
    for row in rows:
        for systems in combinations(SYSTEMS, 2):
            are_right = [row[f"judge_{system}"] for system in systems]
            if any(are_right):
                answers = [str(row[f"answer_{system}"]) for system in systems]
                pairs.append(LabelledPair(TextPair(row["question"], *answers), all(are_right)))
    return sorted(pairs, key=lambda pair: digest(json.dumps(pair.texts)))


def balanced(pairs: Sequence[LabelledPair], count: int) -> list[LabelledPair]:
    agreeing = [pair for pair in pairs if pair.agrees]
    differing = [pair for pair in pairs if not pair.agrees]
    return agreeing[:count] + differing[:count]


def graded_texts(rows: Sequence[dict]) -> list[GradedText]:
    return [GradedText(row["question"], str(row["response"]), row["answers"]) for row in rows]


def accepted_by_people(rows: Sequence[dict]) -> np.ndarray:
    return np.array([row["human"] == "Yes" for row in rows])


def with_rules(comparer: LocalComparer, **rules: LinearRule) -> LocalComparer:
    """A comparer that has other coefficients, and shares what the models have already computed."""
    other = LocalComparer()
    vars(other).update(rules, extractor=comparer.extractor, entailment=comparer.entailment)
    return other


def fit_rules(
    features: Sequence[Sequence[float]], labels: Sequence[bool], thresholds: Sequence[float] = THRESHOLDS
) -> list[LinearRule]:
    """One logistic regression at each threshold, from the most lenient to the strictest."""
    model = LogisticRegression().fit(features, labels)
    weights = tuple(model.coef_[0].round(2).tolist())
    return [LinearRule(weights, round(float(model.intercept_[0] - cut), 2)) for cut in thresholds]


def strictest(rules: Sequence[LinearRule], false_differences: Callable[[LinearRule], float]) -> LinearRule:
    chosen = rules[0]
    for rule in rules[1:]:
        if false_differences(rule) > FALSE_DIFFERENCE_AIM:
            break
        chosen = rule
    return chosen


def fit_same_rule(comparer: LocalComparer, pairs: Sequence[LabelledPair]) -> LinearRule:
    """The threshold is the strictest at which the whole comparer meets the aim for false differences."""
    sample = [(ParsedPair(*pair.texts), pair) for pair in balanced(pairs, TUNING_PAIRS)]
    parsed, undecided = zip(*(item for item in sample if verdict_by_rule(item[0]) is None), strict=True)
    rules = fit_rules(comparer.pair_features(parsed), [pair.agrees for pair in undecided])
    # The rules need no model, so their part of the error is taken from every pair.
    by_rule = np.mean([verdict_by_rule(ParsedPair(*pair.texts)) is False for pair in pairs if pair.agrees])
    agreeing = [pair.texts for pair in undecided if pair.agrees]

    def false_differences(rule: LinearRule) -> float:
        same = with_rules(comparer, same_rule=rule).same_meaning(agreeing)
        return 1 - (1 - by_rule) * np.mean(same)

    return strictest(rules, false_differences)


def fit_lexical_baseline(pairs: Sequence[LabelledPair]) -> Callable[[TextPair], bool]:
    """Shared words alone, with no rule and no model, tuned to the same aim."""
    features = [shared_words(ParsedPair(*pair.texts)) for pair in pairs]
    rules = fit_rules(features, [pair.agrees for pair in pairs])
    agreeing = [row for row, pair in zip(features, pairs, strict=True) if pair.agrees]
    rule = strictest(rules, lambda rule: 1 - np.mean([rule.accepts(row) for row in agreeing]))
    return lambda texts: rule.accepts(shared_words(ParsedPair(*texts)))


def fit_correct_rule(rows: Sequence[dict]) -> LinearRule:
    """Fits each response to its closest accepted answer, and keeps the regression's own threshold."""
    features, labels = [], []
    for (question, response, accepted), label in zip(
        graded_texts(rows), accepted_by_people(rows), strict=True
    ):
        pairs = [ParsedPair(question, response, answer) for answer in accepted]
        candidates = [grade_features(pair) for pair in pairs if verdict_by_rule(pair) is None]
        if candidates:
            features.append(max(candidates))
            labels.append(label)
    return fit_rules(features, labels, thresholds=[0])[0]


def show_share(values: Sequence[bool], questions: Sequence[str]) -> str:
    """With a 95% interval that allows for several values coming from one question."""
    estimate = estimate_mean(values, questions)
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%}, n={len(values)})"


def show_errors(name: str, pairs: Sequence[LabelledPair], same: Sequence[bool]) -> None:
    agrees = np.array([pair.agrees for pair in pairs])
    questions = np.array([pair.texts.question for pair in pairs])
    is_wrong = np.array(same) != agrees
    false, missed = (show_share(is_wrong[part], questions[part].tolist()) for part in (agrees, ~agrees))
    print(f"{name}: false differences {false}; missed differences {missed}", flush=True)


def show_entailment_alone(comparer: LocalComparer, pairs: Sequence[LabelledPair]) -> None:
    claims = []
    for question, first, second in (pair.texts for pair in pairs):
        claims.append(Claims(f"{find_question(question)} {first}", f"{find_question(question)} {second}"))
    inferences = comparer.infer(claims)
    entailment, contradiction = np.array([inferences[pair] for pair in claims]).transpose(2, 0, 1)
    show_errors("Entailment both ways", pairs, entailment.min(axis=1) > LIKELY)
    show_errors("No contradiction either way", pairs, contradiction.max(axis=1) < LIKELY)
    show_errors("The comparer on these pairs", pairs, comparer.same_meaning([pair.texts for pair in pairs]))


def show_grading(comparer: LocalComparer, rows: Sequence[dict]) -> None:
    answers = graded_texts(rows)
    exact, contained = [], []
    for answer in answers:
        response = normalise(answer.response)
        exact.append(any(normalise(accepted) == response for accepted in answer.accepted))
        contained.append(any(normalise(accepted) in response for accepted in answer.accepted))
    graders = {"Exact match": exact, "Containment": contained, "The comparer": comparer.is_correct(answers)}
    questions = [answer.question for answer in answers]
    for name, verdicts in graders.items():
        agreement = show_share(np.array(verdicts) == accepted_by_people(rows), questions)
        print(f"{name}: agrees with people on {agreement}; accepts {np.mean(verdicts):.1%}", flush=True)
    print(f"People accept {accepted_by_people(rows).mean():.1%}")


def show_splits(comparer: LocalComparer, rows: Sequence[dict]) -> None:
    """How often answers that are all right fall into several groups, over every choice of systems."""
    all_right = [row for row in rows if all(row[f"judge_{system}"] for system in SYSTEMS)]
    all_right = sorted(all_right, key=lambda row: digest(row["question"]))[:ANSWER_SETS]
    comparer.same_meaning([pair.texts for pair in labelled_pairs(all_right)])
    for count in range(2, len(SYSTEMS) + 1):
        splits: dict[str, list[bool]] = {"vote": [], "any differing pair": [], "connected components": []}
        questions = []
        for row in all_right:
            for answers in combinations([str(row[f"answer_{system}"]) for system in SYSTEMS], count):
                pairs = [TextPair(row["question"], *texts) for texts in combinations(answers, 2)]
                verdicts = comparer.same_meaning(pairs)
                same = dict(zip(combinations(range(count), 2), verdicts, strict=True))
                links = np.zeros((count, count))
                links[np.triu_indices(count, k=1)] = verdicts
                splits["vote"].append(any(group_by_meaning(count, same)))
                splits["any differing pair"].append(not all(verdicts))
                splits["connected components"].append(connected_components(links, directed=False)[0] > 1)
                questions.append(row["question"])
        shares = [f"{name} {show_share(values, questions)}" for name, values in splits.items()]
        print(f"{count} right answers are split by: {'; '.join(shares)}", flush=True)


def measure(comparer: LocalComparer, data_dir: Path, on_tuning_half: bool) -> None:
    evouna, nq301 = data_dir / "evouna" / "nq.jsonl", data_dir / "nq301" / "test.jsonl"
    tuning_pairs = labelled_pairs(read_half(evouna, tuning=True))
    same_rule = fit_same_rule(comparer, tuning_pairs)
    correct_rule = fit_correct_rule(read_half(nq301, tuning=True))
    print(f"SAME_MEANING = {same_rule}\nCORRECT = {correct_rule}", flush=True)
    if (same_rule, correct_rule) != (comparer.same_rule, comparer.correct_rule):
        print("These differ from the coefficients in sio.meaning.overlap. The figures below are for these.")
    comparer = with_rules(comparer, same_rule=same_rule, correct_rule=correct_rule)

    rows = read_half(evouna, on_tuning_half)
    pairs = balanced(labelled_pairs(rows), TUNING_PAIRS if on_tuning_half else HELD_OUT_PAIRS)
    texts = [pair.texts for pair in pairs]
    show_errors("The comparer", pairs, comparer.same_meaning(texts))
    show_errors("Shared words alone", pairs, list(map(fit_lexical_baseline(tuning_pairs), texts)))
    show_errors("Rules alone", pairs, [verdict_by_rule(ParsedPair(*pair)) is not False for pair in texts])
    show_grading(comparer, read_half(nq301, on_tuning_half))
    if not on_tuning_half:
        show_splits(comparer, rows)
        show_entailment_alone(comparer, balanced(pairs, ENTAILMENT_PAIRS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--tuning", action="store_true", help="leave the held-out half unseen")
    parser.add_argument("--cache", type=Path, help="a file that keeps the models' outputs between runs")
    options = parser.parse_args()

    comparer = LocalComparer()
    if options.cache and options.cache.exists():
        comparer.entailment.results, comparer.extractor.results = pickle.loads(options.cache.read_bytes())
    try:
        measure(comparer, options.data_dir, options.tuning)
    finally:
        if options.cache:
            options.cache.write_bytes(pickle.dumps((comparer.entailment.results, comparer.extractor.results)))


if __name__ == "__main__":
    main()
