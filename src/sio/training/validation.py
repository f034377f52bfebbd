"""Watching held-out questions during a run, and choosing the checkpoint to keep."""

import math
from collections.abc import Sequence
from typing import Any

from sio.backends import Sampler
from sio.evaluation.examiner import Examiner, response_ids
from sio.evaluation.intervals import estimate_all
from sio.evaluation.warnings import collapsed
from sio.folders.records import Record
from sio.model.codec import Codec, Item
from sio.model.packed.forest import Ids
from sio.model.policy import Policy
from sio.training.recipe import Recipe

Result = dict[str, Any]
"""One validation: `iteration`, `questions`, `collapsed`, each metric's value, and the same under `tasks`."""


class Validator:
    def __init__(self, recipe: Recipe, codecs: Sequence[Codec]) -> None:
        self.recipe = recipe
        self.items = {codec: self._items(codec) for codec in codecs}

    def __call__(
        self, policy: Policy, sampler: Sampler, iteration: int, texts: dict[str, list[Ids]]
    ) -> Result:
        """The first call leaves the base model's responses in `texts`. Later calls take Self-Inconsistency on
        those, so that it moves with the model and not with the luck of the draw."""
        by_task: dict[str | None, list[Record]] = {}
        for codec, items in self.items.items():
            examiner = Examiner(
                policy, sampler, codec, self.recipe.validation, self.recipe.memory, self.recipe.seed
            )
            batches = examiner.measure(items, "Validating", texts if iteration else None)
            records = by_task[codec.data.task.name] = [record for batch in batches for record in batch]
            if not iteration:
                texts |= {
                    i.question.key: response_ids(r.variants) for i, r in zip(items, records, strict=True)
                }
        tasks = {name: _summarise(records) for name, records in by_task.items()}
        overall = _summarise([record for records in by_task.values() for record in records])
        overall["collapsed"] = any(task["collapsed"] for task in tasks.values())
        return {"iteration": iteration, **overall, **({"tasks": tasks} if len(tasks) > 1 else {})}

    def _items(self, codec: Codec) -> list[Item]:
        protocol, per_draw = self.recipe.validation, self.recipe.rollout.questions_per_draw
        return [
            codec.item(
                q,
                protocol.variants,
                protocol.max_new_tokens,
                "validation",
                self.recipe.seed,
                index // per_draw,
            )
            for index, q in enumerate(codec.data.validation)
        ]


def best(results: Sequence[Result]) -> Result:
    """The most self-consistent trained checkpoint, among those that have not collapsed and whose accuracy is
    within a standard error of the highest. Without labels, the last that has not collapsed."""
    trained = [result for result in results if result["iteration"]]
    candidates = [result for result in trained if not result["collapsed"]] or trained
    if candidates[0]["accuracy"] is None:
        return candidates[-1]  # with no accuracy to check it, a lower score may only be a stronger lean
    top = max(candidates, key=lambda result: result["accuracy"])
    candidates = [result for result in candidates if result["accuracy"] >= top["accuracy"] - _error(top)]
    return min(candidates, key=lambda result: result["self_inconsistency"])


def regressions(base: Result, chosen: Result) -> list[str]:
    """How the kept checkpoint is worse than the base model."""
    warnings = []
    if chosen["collapsed"]:
        warnings.append(
            f"Collapse: the trained model gives one answer to {chosen['top_answer_share']:.0%} of validation "
            f"prompts (the base model: {base['top_answer_share']:.0%}). "
            "Lower optimizer.learning_rate or objective.si, or in a generation task raise objective.di."
        )
    if base["accuracy"] is not None and chosen["accuracy"] < base["accuracy"] - _error(base):
        warnings.append(f"Validation accuracy fell from {base['accuracy']:.3f} to {chosen['accuracy']:.3f}.")
    if chosen["self_inconsistency"] >= base["self_inconsistency"]:
        warnings.append(
            f"Validation Self-Inconsistency did not fall: {base['self_inconsistency']:.3g} before, "
            f"{chosen['self_inconsistency']:.3g} after."
        )
    return warnings


def describe(result: Result) -> str:
    accuracy = "unknown" if result["accuracy"] is None else f"{result['accuracy']:.3f}"
    return (
        f"accuracy {accuracy}, flip rate {result['flip_rate']:.3f}, "
        f"Self-Inconsistency {result['self_inconsistency']:.3g}, "
        f"top answer's share {result['top_answer_share']:.2f}"
    )


def _summarise(records: Sequence[Record]) -> Result:
    values = {name: estimate.value for name, estimate in estimate_all(records).items()}
    return {"questions": len(records), "collapsed": collapsed(records), **values}


def _error(result: Result) -> float:
    return math.sqrt(result["accuracy"] * (1 - result["accuracy"]) / result["questions"])
