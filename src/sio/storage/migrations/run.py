"""Upgrades the files of a format 1 run."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from sio.storage.validations import base_model_kept, find_harm

Fields = dict[str, Any]


def _upgrade_summary(summary: Fields, path: Path) -> Fields:
    """Format 1 could keep a checkpoint that was worse than the base model, unless it had pseudo-labels."""
    if "teacher_agreement" in summary["before"]:
        return summary
    harm = find_harm(summary["before"], summary["after"])
    if harm is None:
        return summary
    return summary | {
        "best": 0,
        "after": summary["before"],
        "warnings": [base_model_kept(harm, summary["best"])],
    }


def _upgrade_trainer_state(state: Fields, path: Path) -> Fields:
    """The earliest states have no count of steps. Each term's input was a matrix of floats."""
    state.setdefault("steps", sum(line["event"] == "step" for line in state["log"]))
    by_process = state["underway"]["groups"] if state.get("underway") else []
    for group in chain.from_iterable(chain.from_iterable(by_process)):
        matrices = group.pop("targets", {})
        if group.get("calibrated_reference"):
            matrices["calibrated_di"] = group["calibrated_reference"]
        group["term_inputs"] = {term: _term_input(term, matrix) for term, matrix in matrices.items()}
    return state


def _term_input(term: str, matrix: list[list[float]]) -> Fields:
    if term == "hidden_si":
        return {"tokens": matrix[0][0]}
    if term == "focus":  # a row held each item's start and end in turn, or zeros
        spans = [list(zip(row[::2], row[1::2], strict=True)) if any(row) else None for row in matrix]
        return {"by_variant": spans}
    return {"by_variant": matrix}


FROM_FORMAT_1: dict[str, Callable[[Fields, Path], Fields]] = {
    "summary.json": _upgrade_summary,
    "state.safetensors": _upgrade_trainer_state,
}
"""Each file's upgrade, by the file's name."""
