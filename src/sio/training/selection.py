"""This module chooses the checkpoint that a run keeps. It is never one that is worse than the base model."""

from collections.abc import Sequence

from sio.storage.run import Summary
from sio.storage.validations import ValidationResult, accuracy_margin, base_model_kept, find_harm

_HIGH_FLIP_RATE = 0.5


def summarise_run(validations: Sequence[ValidationResult], iterations: int) -> Summary:
    """`validations` starts with the base model's, and has at least one more."""
    base, latest = validations[0], validations[-1]
    kept = best_checkpoint(validations)
    if kept is base:
        warnings = [base_model_kept(str(find_harm(base, latest)), latest["iteration"])]
    else:
        warnings = missed_aims(base, kept)
    return Summary(
        iterations=iterations,
        completed=latest["iteration"],
        best=kept["iteration"],
        before=base,
        after=kept,
        warnings=warnings,
    )


def best_checkpoint(validations: Sequence[ValidationResult]) -> ValidationResult:
    """The best of the checkpoints that are no worse than the base model, or else the base model itself."""
    base, *trained = validations
    harmless = [result for result in trained if find_harm(base, result) is None]
    if not harmless:
        return base
    # Any collapsed checkpoints that remain started from a base model that had collapsed too.
    candidates = [result for result in harmless if not result["collapsed"]] or harmless
    if "teacher_agreement" in base:
        return max(reversed(candidates), key=lambda result: result["teacher_agreement"])
    if "reward" in base:
        most_rewarded = max(candidates, key=lambda result: result["reward"])
        least_reward = most_rewarded["reward"] - most_rewarded["reward_error"]
        return min((result for result in candidates if result["reward"] >= least_reward), key=_inconsistency)
    if base["accuracy"] is None:
        # With no accuracy to check it against, a lower Self-Inconsistency may only be a stronger label bias.
        return candidates[-1]
    most_accurate = max(candidates, key=_accuracy)
    least_accuracy = _accuracy(most_accurate) - accuracy_margin(most_accurate)
    return min((result for result in candidates if _accuracy(result) >= least_accuracy), key=_inconsistency)


def missed_aims(base: ValidationResult, kept: ValidationResult) -> list[str]:
    """Warnings of the faults of the base model that the kept checkpoint still has."""
    warnings = []
    if kept["collapsed"]:
        warnings.append(
            f"Collapse: the trained model gives one answer to {kept['top_answer_share']:.0%} of validation "
            f"prompts, and the base model to {base['top_answer_share']:.0%}. "
            "Lower optimizer.learning_rate or objective.si, or in a generation task raise objective.di."
        )
    if base["self_inconsistency"] is not None and _inconsistency(kept) >= _inconsistency(base):
        warnings.append(
            f"Validation Self-Inconsistency did not fall: {base['self_inconsistency']:.3g} before, "
            f"{_inconsistency(kept):.3g} after."
        )
    elif (kept["flip_rate"] or 0) >= (base["flip_rate"] or 0) >= _HIGH_FLIP_RATE:
        warnings.append(
            f"Answers flip as often as before, on {kept['flip_rate']:.0%} of validation questions. "
            "Self-Inconsistency may have fallen only because the model is less confident."
        )
    return warnings


def _accuracy(result: ValidationResult) -> float:
    return result["accuracy"] or 0


def _inconsistency(result: ValidationResult) -> float:
    """A judge that reasons has no Self-Inconsistency, so its flip rate stands in."""
    if result["self_inconsistency"] is not None:
        return result["self_inconsistency"]
    return 1.0 if result["flip_rate"] is None else result["flip_rate"]
