"""Watching held-out questions during a run, and choosing the checkpoint to keep."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, cast

from sio.backends.local import LocalBackend, LocalModel
from sio.data.invalid_rows import leave_out
from sio.evaluation.intervals import standard_error
from sio.evaluation.metrics import METRICS
from sio.evaluation.warnings import collapsed, dominates
from sio.inference.recording import Case
from sio.inference.runner import Runner
from sio.model.packed.prefix_tree import TokenIds
from sio.model.prompt_encoder import PromptEncoder
from sio.storage.records import Record
from sio.storage.run import ValidationResult
from sio.support.progress import log
from sio.training.recipe import Recipe


class Validator:
    def __init__(self, recipe: Recipe, model: LocalModel, prompt_encoders: Sequence[PromptEncoder]) -> None:
        self.exams: list[tuple[Runner, list[Case]]] = []
        self.taught: Mapping[str, str] = {}
        """By key, the teacher's labels."""
        for prompt_encoder in prompt_encoders:
            runner = Runner(
                LocalBackend(model, prompt_encoder), prompt_encoder.data, recipe.validation, recipe.seed
            )
            cases, odd = runner.cases(prompt_encoder.data.validation, recipe.rollout.questions_per_draw)
            for warning in leave_out(list(odd.values()), len(prompt_encoder.data.validation)):
                log.warning(warning)
            self.exams.append((runner, cases))

    def __call__(self, iteration: int, texts: dict[str, list[TokenIds]]) -> ValidationResult:
        """The first call leaves the base model's responses in `texts`. Later calls take Self-Inconsistency on
        those, so that it moves with the model and not with the luck of the draw."""
        by_task: dict[str | None, list[Record]] = {}
        for runner, cases in self.exams:
            batches = runner.measure(cases, "Validating", texts if iteration else None)
            records = by_task[runner.data.task.name] = [record for batch in batches for record in batch]
            if not iteration:
                texts |= {c.question.key: r.response_ids for c, r in zip(cases, records, strict=True)}
        tasks = {name: _summarise(records) for name, records in by_task.items()}
        overall = _summarise(records := [record for own in by_task.values() for record in own])
        if taught := [record for record in records if record.key in self.taught]:
            labels = [self.taught[record.key] for record in taught]
            agreed = (v.top_answer == x for own, x in zip(taught, labels, strict=True) for v in own.variants)
            overall["teacher_agreement"] = fmean(agreed)
            overall["teacher_top_share"] = max(Counter(labels).values()) / len(labels)
            overall["labelled"] = sum(record.target is not None for record in records)
        overall["collapsed"] = any(task["collapsed"] for task in tasks.values())
        overall |= {"tasks": tasks} if len(tasks) > 1 else {}
        return cast(ValidationResult, {"event": "validation", "iteration": iteration, **overall})


def best(results: Sequence[ValidationResult]) -> ValidationResult:
    """The most self-consistent trained checkpoint, among those that have not collapsed and whose accuracy is
    within a standard error of the highest. Without labels, the last that has not collapsed."""
    trained = [result for result in results if result["iteration"]]
    if "teacher_agreement" in results[0]:
        chosen = max(reversed(trained), key=lambda result: result["teacher_agreement"])
        return results[0] if harm(results[0], chosen) else chosen
    candidates = [result for result in trained if not result["collapsed"]] or trained
    if candidates[0]["accuracy"] is None:
        return candidates[-1]  # with no accuracy to check it, a lower score may only be a stronger label bias
    top = max(candidates, key=lambda result: result["accuracy"] or 0)
    candidates = [result for result in candidates if (result["accuracy"] or 0) >= _lower_end(top)]
    return min(candidates, key=_inconsistency)


def harm(base: ValidationResult, trained: ValidationResult) -> str | None:
    """The sign, if any, that the teacher has made the model worse. Labels have the last word."""
    was, now, rows = base["accuracy"] or 0, trained["accuracy"] or 0, trained["labelled"]
    if rows * abs(now - was) > max(1.5, math.sqrt(0.4 * rows)):  # about a standard error, and not one row
        return f"on {rows} labelled rows its accuracy fell from {was:.0%} to {now:.0%}" if now < was else None
    if _has_collapsed(trained) and not base["collapsed"]:
        return f"it gives one answer to {trained['top_answer_share']:.0%} of the prompts"
    was, now = base["teacher_agreement"], trained["teacher_agreement"]
    if now < was - math.sqrt(was * (1 - was) / base["questions"]):
        return f"its agreement with the teacher fell from {was:.0%} to {now:.0%}"
    return None


def regressions(
    base: ValidationResult, chosen: ValidationResult, last: ValidationResult | None = None
) -> list[str]:
    """How the kept checkpoint is worse than the base model, or why that is the one kept."""
    if not chosen["iteration"]:
        sign = (last and harm(base, last)) or "no checkpoint beats it"
        return [
            f"Training made the model worse: {sign}. The base model is kept. "
            "Give --class-mix, label more rows, or lower optimizer.learning_rate."
        ]
    warnings = []
    if _has_collapsed(chosen):
        warnings.append(
            f"Collapse: the trained model gives one answer to {chosen['top_answer_share']:.0%} of validation "
            f"prompts (the base model: {base['top_answer_share']:.0%}). "
            "Lower optimizer.learning_rate or objective.si, or in a generation task raise objective.di."
        )
    if chosen["accuracy"] is not None and chosen["accuracy"] < _lower_end(base):
        warnings.append(f"Validation accuracy fell from {base['accuracy']:.3f} to {chosen['accuracy']:.3f}.")
    if base["self_inconsistency"] is not None and _inconsistency(chosen) >= _inconsistency(base):
        warnings.append(
            f"Validation Self-Inconsistency did not fall: {base['self_inconsistency']:.3g} before, "
            f"{chosen['self_inconsistency']:.3g} after."
        )
    elif (chosen["flip_rate"] or 0) >= (base["flip_rate"] or 0) >= 0.5:
        warnings.append(
            f"Answers flip as often as before, on {chosen['flip_rate']:.0%} of validation questions. "
            "Self-Inconsistency may have fallen only because the model is less sure."
        )
    return warnings


def _summarise(records: Sequence[Record]) -> dict[str, Any]:
    values = {name: metric.mean(records) for name, metric in METRICS.items()}
    if values["accuracy"] is not None:
        values["accuracy_error"] = standard_error(
            METRICS["accuracy"].values(records), [r.cluster for r in records]
        )
    return {"questions": len(records), "collapsed": collapsed(records), **values}


def _has_collapsed(result: ValidationResult) -> bool:
    """Where the teacher gives nearly all rows one label too, one answer is no collapse."""
    due = result.get("teacher_top_share")
    return result["collapsed"] and (due is None or dominates(result["top_answer_share"], due))


def _inconsistency(result: ValidationResult) -> float:
    """A judge that reasons has no Self-Inconsistency, so its flips stand in."""
    return next(
        value for value in (result["self_inconsistency"], result["flip_rate"], 1.0) if value is not None
    )


def _lower_end(result: ValidationResult) -> float:
    """Its accuracy less a standard error: of questions, or of their draws if that is larger."""
    accuracy = result["accuracy"] or 0
    return accuracy - max(
        math.sqrt(accuracy * (1 - accuracy) / result["questions"]), result.get("accuracy_error", 0)
    )
