"""These figures belong to one kind of answer: rankings, scores, tool calls, or sentences with citations."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import combinations
from statistics import fmean

from sio.answers import rank_measures
from sio.answers.calls import NO_TOOL, called_tools
from sio.evaluation import clusters_of
from sio.evaluation.intervals import estimate_difference, estimate_mean
from sio.evaluation.pairs import mean_distance, mean_or_none
from sio.storage.figures import Estimate, ToolSwap
from sio.storage.records import Record, VariantRecord

TOP_K = 3
MAX_POSITIONS = 50
_MAX_TOOL_SWAPS = 10
_MAX_TOOLS_PER_QUESTION = 8

Ranking = tuple[int, ...]


def kendall_distance(record: Record) -> float | None:
    return mean_distance(_one_ranking_per_variant(record), rank_measures.kendall_distance)


def top_k_overlap(record: Record) -> float | None:
    """Returns the share of their top three items that two orders' rankings have in common.

    In a list of three or fewer the last item is left out, or the overlap would always be whole.
    """
    depth = max(1, min(TOP_K, len(record.variants[0].item_order) - 1))
    tops = [frozenset(ranking[:depth]) for ranking in _one_ranking_per_variant(record)]
    distance = mean_distance(tops, lambda a, b: 1 - len(a & b) / max(len(a), len(b)))
    return None if distance is None else 1 - distance


def ndcg(record: Record) -> float | None:
    """A reply without a ranking earns nothing. One that was refused does not count."""
    if record.form != "ranking":
        return None
    has_rankings = any(variant.rankings for variant in record.variants)
    if has_rankings and not any(variant.ndcgs for variant in record.variants):
        return None  # no item is relevant
    gains = []
    for variant in record.variants:
        for sample in range(len(variant.answers)):
            if not (variant.refused and variant.refused[sample]):
                gains.append((variant.ndcgs[sample] or 0) if variant.ndcgs else 0)
    return mean_or_none(gains)


def input_copy_rate(record: Record) -> float | None:
    """Returns the share of rankings that list the items, as far as they go, in the order shown."""
    return mean_or_none(ranking == list(range(len(ranking))) for ranking in _rankings_of_positions(record))


def input_order_agreement(record: Record) -> float | None:
    """Returns the share of pairs of items that a ranking keeps in the order shown."""
    rankings = _rankings_of_positions(record)
    return mean_or_none(1 - rank_measures.kendall_distance(ranking, sorted(ranking)) for ranking in rankings)


def score_range(record: Record) -> float | None:
    """Returns the gap between the variants with the highest and the lowest mean score."""
    scores = [score for _, score in _variant_scores(record)]
    return max(scores) - min(scores) if len(scores) > 1 else None


def study_score_shifts(records: Sequence[Record]) -> list[Estimate]:
    """Estimates for each position how far a score lies from its question's mean when one item stands there.

    That item is the right one where it is known, and otherwise the first in the order given.
    """
    shifts = [_score_shifts(record) for record in records]
    positions = min(
        MAX_POSITIONS, max((max(by_position) + 1 for by_position in shifts if by_position), default=0)
    )
    clusters = clusters_of(records)
    return [
        estimate_difference([by_position.get(position) for by_position in shifts], clusters, reach=None)
        for position in range(positions)
    ]


def tool_flip_rate(record: Record) -> bool | None:
    """Says whether the names of the tools that are called change, whatever their arguments."""
    if record.form != "tool":
        return None
    return _flipped(record, [_tools_called(variant) for variant in record.variants if variant.completed])


def study_tool_swaps(records: Sequence[Record]) -> list[ToolSwap]:
    """Finds the pairs of tools that most often take each other's place between the variants of a question."""
    records = [record for record in records if tool_flip_rate(record) is not None]
    swaps = [_swapped_tools(record) for record in records]
    counts = Counter(pair for pairs in swaps for pair in sorted(pairs))
    clusters = clusters_of(records)
    return [
        ToolSwap(
            tools=pair, questions=count, share=estimate_mean([pair in pairs for pairs in swaps], clusters)
        )
        for pair, count in counts.most_common(_MAX_TOOL_SWAPS)
    ]


def wording_flip_rate(record: Record) -> bool | None:
    """Says whether the words change, whether or not their meaning does."""
    if record.form != "meaning":
        return None
    completed = [variant for variant in record.variants if variant.completed]
    return _flipped(record, [(v.full_answers or v.answers)[v.top_sample] for v in completed])


def citation_flip_rate(record: Record) -> bool | None:
    """Says whether the items that are cited change. A question on which nothing is cited has no value."""
    if not any(any(variant.citations or ()) for variant in record.variants):
        return None
    cited: list[tuple[int, ...] | None] = []
    for variant in record.variants:
        if variant.top_answer is not None:
            items = variant.citations[variant.top_sample] if variant.citations else None
            cited.append(tuple(items or ()))
    return _flipped(record, cited)


def _flipped(record: Record, outcomes: Collection[Hashable]) -> bool | None:
    """Applies the rule of `Record.flipped` to one part of each completed variant's answer."""
    if len(set(outcomes)) > 1:
        return True
    is_known = None not in outcomes and len(outcomes) == len(record.not_refused) >= 2
    return False if is_known else None


def _one_ranking_per_variant(record: Record) -> list[Ranking]:
    first_rankings = (next(filter(None, variant.rankings or ()), None) for variant in record.variants)
    return [tuple(ranking) for ranking in first_rankings if ranking]


def _rankings_of_positions(record: Record) -> list[list[int]]:
    """Returns each ranking of two or more items as the model wrote it: by the positions in its prompt."""
    rankings = []
    for variant in record.variants:
        if not (variant.rankings and variant.item_order):
            continue
        position_of = {item: position for position, item in enumerate(variant.item_order)}
        for ranking in variant.rankings:
            if ranking and len(ranking) > 1:
                rankings.append([position_of[item] for item in ranking])
    return rankings


def _variant_scores(record: Record) -> list[tuple[VariantRecord, float]]:
    """Returns each variant that has a score, with the mean of its samples."""
    if record.form != "score":
        return []
    scored = []
    for variant in record.variants:
        scores = [float(answer) for answer in variant.answers if answer is not None]
        if scores:
            scored.append((variant, fmean(scores)))
    return scored


def _score_shifts(record: Record) -> dict[int, float]:
    scores_by_position = defaultdict(list)
    items_move = any(variant.item_order != record.variants[0].item_order for variant in record.variants)
    for variant, score in _variant_scores(record):
        if items_move:
            scores_by_position[variant.item_order.index(record.right_item or 0)].append(score)
        elif variant.order:
            scores_by_position[variant.order.index(0)].append(score)
    if len(scores_by_position) < 2:
        return {}
    means = {position: fmean(scores) for position, scores in scores_by_position.items()}
    overall = fmean(means.values())
    return {position: mean - overall for position, mean in means.items()}


def _tools_called(variant: VariantRecord) -> tuple[str, ...] | None:
    answer = variant.top_answer
    return None if answer is None else tuple(sorted(called_tools(answer)))


def _swapped_tools(record: Record) -> set[tuple[str, str]]:
    """A tool that one variant adds to the same other calls has taken the place of `no tool`."""
    calls = Counter(names for names in map(_tools_called, record.variants) if names is not None)
    commonest = [set(names) for names, _ in calls.most_common(_MAX_TOOLS_PER_QUESTION)]
    swaps = set()
    for first, second in combinations(commonest, 2):
        for dropped in first - second or {NO_TOOL}:
            for added in second - first or {NO_TOOL}:
                if dropped != added:
                    swaps.add((min(dropped, added), max(dropped, added)))
    return swaps
