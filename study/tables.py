"""The results as Markdown. A table shows what has run so far."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from sio.evaluation.intervals import estimate_difference
from sio.reports.tables import Table
from study.parts import Study
from study.plan import Arm, Exam, Job, Training
from study.scores import Scores

_METRICS = {
    "accuracy": "Accuracy",
    "flip_rate": "Flip rate",
    "self_inconsistency": "Self-Inconsistency",
    "demonstration_gain": "Gain from demonstrations",
}
_GUARDS = ("Confidence", "Top answer's share")
_UNTRAINED = {"model": "Base model", "contextual": "Contextual calibration", "batch": "Batch calibration"}
_VOTES = {"model": "Vote over orders", "contextual": "Contextual, then a vote", "batch": "Batch, then a vote"}


class Row(NamedTuple):
    name: str
    seeds: Sequence[Scores]

    def by_draw(self, metric: str) -> list[float]:
        """The mean over seeds. Empty where the row has no such metric."""
        return list(map(fmean, zip(*(seed.by_draw.get(metric, ()) for seed in self.seeds), strict=True)))


def markdown(studies: Sequence[Study]) -> str:
    parts = ["# The study's tables", "`python -m study` writes this page. [The method](../docs/results.md)."]
    for study in studies:
        parts.append(f"## {study.setting.title}")
        for caption, table in _tables(study):
            if len(table) > 1:
                lines = [table[0], ["---"] * len(table[0]), *table[1:]]
                parts += [caption, "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    return "\n\n".join(parts) + "\n"


def _tables(study: Study) -> Iterator[tuple[str, Table]]:
    for training in study.setting.trainings:
        for exam in training.exams:
            yield _test(study, training, exam)
    for stage, title in enumerate(("Tuning", "The final")[: 1 + study.setting.final]):
        task = study.validation(stage).exam.task
        yield (
            f"**{title}, on {task}'s validation questions.** Bold marks each arm's choice.",
            _tuning(study, stage),
        )


def _test(study: Study, training: Training, exam: Exam) -> tuple[str, Table]:
    job = study.plan.untrained(exam, "test")
    rows = _untrained(study, job)
    for arm in study.setting.arms:
        found = [
            result.own for job in study.seeded(arm, training, exam) if (result := study.results.get(job))
        ]
        rows += [Row(arm.name, found)] if found else []
    best = study.best(baseline=True)
    wanted = _VOTES["model"] if not any(arm.baseline for arm in study.setting.arms) else best and best.name
    against = next((row for row in rows if row.name == wanted), None)
    metrics = [metric for metric in _METRICS if any(row.by_draw(metric) for row in rows)]
    table = [["Arm", "Seeds", *(_METRICS[metric] for metric in metrics), *_GUARDS]]
    for row in rows:
        cells = [_cell(row, None if row is against else against, metric) for metric in metrics]
        trained = row.name not in {*_UNTRAINED.values(), *_VOTES.values()}
        table.append([row.name, str(len(row.seeds)) if trained else "", *cells, *_guards(row)])
    trained_on = " and ".join(training.on)
    caption = f"**{exam.task}'s test questions at {exam.shots} shots, after training on {trained_on}.**"
    if against is not None:
        caption += f' Brackets hold the paired 95% interval of the difference from "{against.name}".'
    return caption, table


def _untrained(study: Study, job: Job) -> list[Row]:
    """A vote is one answer for all its orders, so it has an accuracy and nothing else."""
    rows = []
    for name, scores in result.scores.items() if (result := study.results.get(job)) else ():
        vote = scores.model_copy(update={"by_draw": {"accuracy": scores.by_draw["vote_accuracy"]}})
        rows += [Row(_UNTRAINED[name], [scores]), Row(_VOTES[name], [vote])]
    return rows


def _cell(row: Row, against: Row | None, metric: str) -> str:
    if not (own := row.by_draw(metric)):
        return ""
    text = _number(fmean(own), metric)
    if len(row.seeds) > 1:
        means = [seed.mean(metric) for seed in row.seeds]
        text += f" (seeds {_number(min(means), metric)} to {_number(max(means), metric)})"
    if against is not None and (other := against.by_draw(metric)):
        found = estimate_difference([a - b for a, b in zip(own, other, strict=True)], reach=None)
        text += f" [{_number(found.low or 0, metric, '+')}, {_number(found.high or 0, metric, '+')}]"
    return text


def _guards(row: Row) -> list[str]:
    """The two cheap ways to be consistent: to be unsure of everything, and to give one answer."""
    if not (confidence := row.by_draw("confidence")):
        return ["", ""]
    share = fmean(seed.top_answer_share for seed in row.seeds)
    return [f"{fmean(confidence):.2f}", f"{share:.2f}" + ", collapsed" * any(s.collapsed for s in row.seeds)]


def _tuning(study: Study, stage: int) -> Table:
    misled = study.validation(stage).exam.wrong_demonstrations
    metrics = [metric for metric in _METRICS if metric != "demonstration_gain" or misled]
    table = [["Arm", "Settings", "Steps", "Trained in", *(_METRICS[m] for m in metrics), *_GUARDS]]

    def add(job: Job, name: str, settings: str) -> None:
        if result := study.results.get(job):
            cost = [str(result.cost.steps), result.cost.dtype] if result.cost else ["", ""]
            values = [_number(result.own.mean(metric), metric) for metric in metrics]
            table.append([name, settings, *cost, *values, *_guards(Row(name, [result.own]))])

    add(study.validation(stage), _UNTRAINED["model"], "")
    for arm in study.entered(stage):
        for tried in arm.tries:
            add(study.try_of(arm, tried, stage), arm.name, _settings(study, arm, tried))
    return table


def _settings(study: Study, arm: Arm, tried: Mapping[str, Any]) -> str:
    text = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in tried.items())
    return f"**{text}**" if tried == study.tuned(arm) else text


def _number(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}.{4 if metric == 'self_inconsistency' else 3}f}"
