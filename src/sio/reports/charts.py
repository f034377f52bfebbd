"""This module chooses the bar charts that suit an audit's kind of answer.

The page draws them in HTML, so that they fit any screen and their labels stay text.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sio.evaluation.kind_metrics import MAX_POSITIONS
from sio.evaluation.metrics import DISAGREEMENT
from sio.evaluation.results import Evaluation
from sio.reports.formatting import percent, question_counts
from sio.reports.labels import commonest_answers
from sio.reports.tables import ACCURACY_BY_POSITION
from sio.reports.verdicts import variant_noun
from sio.storage.figures import Estimate

_MAX_CHARTS = 2
_MAX_BARS = 8


@dataclass(frozen=True)
class Bar:
    label: str
    estimate: Estimate
    expected: float | None = None
    """What a model that is blind to order would give."""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    bars: Sequence[Bar]
    by_position: bool = False
    """Whether the bars stand side by side, one for each position in the list."""
    signed: bool = False
    """Whether the values are differences around zero. Otherwise they are shares."""

    @property
    def questions(self) -> str:
        return question_counts(bar.estimate for bar in self.bars)

    def offset(self, value: float) -> float:
        """Returns where a value lies along the axis, in percent."""
        if not self.signed:
            return round(100 * min(1, max(0, value)), 1)
        ends = [abs(end or 0) for bar in self.bars for end in (bar.estimate.low, bar.estimate.high)]
        return round(50 + 50 * value / (max(*ends, abs(value)) or 1), 1)

    def text(self, value: float | None) -> str:
        return f"{value:+.2f}" if self.signed and value is not None else percent(value)


def charts_for(evaluation: Evaluation) -> list[Chart]:
    """Returns the first charts for the evaluation's kind of answer that have something to show."""
    form = evaluation.records[0].form
    by_form = {
        "ranking": [_chosen_positions, _ranking_figures],
        "score": [_score_shifts],
        "tool": [_tool_swaps, _accuracy_by_position, _chosen_positions],
        "meaning": [_accuracy_by_position, _what_changes],
        "json": [_field_flips, _accuracy_by_position],
    }
    if form in by_form:
        makers = by_form[form]
    elif evaluation.identity.task.positions:
        makers = [_chosen_positions, _accuracy_by_position]
    else:
        makers = [_accuracy_by_position, _chosen_positions, _by_label, _answer_shares, _position_effects]

    charts = []
    for make in [*makers, _accuracy_range]:
        chart = make(evaluation)
        if any(bar.estimate.value is not None for bar in chart.bars):
            charts.append(chart)
        if len(charts) == _MAX_CHARTS:
            break
    return charts


def _chosen_positions(evaluation: Evaluation) -> Chart:
    title = "Where the chosen item stood"
    if evaluation.records[0].form == "ranking":
        title = "Where the top-ranked item stood"
    bars = [
        Bar(str(number), position.chosen, position.fair_share)
        for number, position in enumerate(evaluation.orders.positions, 1)
    ]
    caption = "The share of answers for each position. Dashes mark what a model that is blind to order gives."
    return Chart(title, caption, bars, by_position=True)


def _accuracy_by_position(evaluation: Evaluation) -> Chart:
    bars = _numbered([position.accuracy for position in evaluation.orders.positions])
    caption = "A model that is blind to order has level bars."
    return Chart(ACCURACY_BY_POSITION, caption, bars, by_position=True)


def _score_shifts(evaluation: Evaluation) -> Chart:
    caption = (
        "The score less its question's mean, in points, by the position of the right item, or else of the "
        "first as given."
    )
    bars = _numbered(evaluation.score_shifts)
    return Chart("How the score moves with position", caption, bars, by_position=True, signed=True)


def _position_effects(evaluation: Evaluation) -> Chart:
    effects = evaluation.orders.pull
    is_shown = len(effects) <= MAX_POSITIONS and any(effect.value for effect in effects)
    caption = "How much likelier a demonstration's label is to be the answer when it stands at each position."
    bars = _numbered(effects) if is_shown else []
    return Chart("Position effects", caption, bars, by_position=True, signed=True)


def _ranking_figures(evaluation: Evaluation) -> Chart:
    labels = {
        "input_copy_rate": "Copies the order shown",
        "kendall_distance": "Kendall distance",
        "top_k_overlap": "Top-3 overlap",
        "ndcg": "nDCG@10",
    }
    caption = (
        "Kendall distance is the share of pairs of items that two orders' rankings put the other way round."
    )
    return Chart("The whole rankings", caption, _metric_bars(evaluation, labels))


def _what_changes(evaluation: Evaluation) -> Chart:
    labels = {
        "wording_flip_rate": "The wording",
        "citation_flip_rate": "The items cited",
        "flip_rate": "The meaning",
    }
    unit = variant_noun(evaluation.identity.task)
    caption = f"The share of questions on which it differs between any two {unit}s. Only meaning is a flip."
    return Chart("What changes", caption, _metric_bars(evaluation, labels))


def _accuracy_range(evaluation: Evaluation) -> Chart:
    unit = variant_noun(evaluation.identity.task)
    labels = {
        "worst_variant_accuracy": f"In every {unit}",
        "pass_at_1": "On average",
        "best_variant_accuracy": f"In at least one {unit}",
    }
    return Chart("How often the answer is right", "", _metric_bars(evaluation, labels))


def _tool_swaps(evaluation: Evaluation) -> Chart:
    bars = [Bar(" \N{LEFT RIGHT ARROW} ".join(swap.tools), swap.share) for swap in evaluation.tool_swaps]
    caption = "The share of questions on which one tool is called in place of the other."
    return Chart("Tools that trade places", caption, bars[:_MAX_BARS])


def _field_flips(evaluation: Evaluation) -> Chart:
    bars = [Bar(name, field.flip_rate) for name, field in evaluation.fields.items()]
    bars.sort(key=lambda bar: bar.estimate.value or 0, reverse=True)
    caption = "The share of questions on which each field changes."
    return Chart("The fields that flip most", caption, bars[:_MAX_BARS])


def _by_label(evaluation: Evaluation) -> Chart:
    by_target = defaultdict(list)
    for record in evaluation.records:
        if record.form == "label" and record.target is not None:
            by_target[record.target].append(record)
    targets = sorted(by_target, key=lambda target: DISAGREEMENT.mean(by_target[target]) or 0, reverse=True)
    bars = [Bar(target, DISAGREEMENT.estimate(by_target[target])) for target in targets[:_MAX_BARS]]
    return Chart("Disagreement by target label", "The labels with the most come first.", bars)


def _answer_shares(evaluation: Evaluation) -> Chart:
    bars = []
    if evaluation.metrics["pass_at_1"].value is None:
        bars = [Bar(name, share) for name, share in commonest_answers(evaluation.answers)[:_MAX_BARS]]
    return Chart("The commonest answers", "Each one's share of all answers.", bars)


def _numbered(estimates: Sequence[Estimate]) -> list[Bar]:
    return [Bar(str(number), estimate) for number, estimate in enumerate(estimates, 1)]


def _metric_bars(evaluation: Evaluation, labels: Mapping[str, str]) -> list[Bar]:
    bars = [Bar(label, evaluation.metrics[name]) for name, label in labels.items()]
    return [bar for bar in bars if bar.estimate.value is not None]
