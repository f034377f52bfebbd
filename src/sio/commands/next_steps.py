"""An audit's advice, and the commands that carry it out in the words that the audit was asked in."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sio.data.class_proportions import EVEN
from sio.data.dataset import TaskData
from sio.data.in_memory import is_in_memory
from sio.data.prompt.writing import write_prompt
from sio.data.task import Task, build_task
from sio.evaluation.advice import TRAINING, advise, leaves_flips
from sio.evaluation.remedies import BEST_ORDER, study_remedies
from sio.evaluation.results import Evaluation
from sio.prediction.pooling import assumed_mix
from sio.storage.evaluation import BEST_PROMPT
from sio.support.functions import was_passed

_FILES = ("data", "test_data", "demos")
_LISTS = ("input", "labels", "choices", "reorder", "positions", "noise")
_PLAIN = ("target", "right_item", "cluster", "encoding", "sheet", "kind", "answer", "shots")
Flags = dict[str, Any]


class Call(NamedTuple):
    """How `evaluate` was called."""

    model: Flags
    """The keywords that `predict` and `train` share with it, the task's apart."""
    task: str | Path | Task | None
    flags: Task
    is_run: bool


def with_advice(evaluation: Evaluation, data: TaskData, call: Call) -> Evaluation:
    remedies = study_remedies(evaluation.records, data.task, mix := assumed_mix(data))
    advice = advise(remedies, evaluation.records, evaluation.metrics, evaluation.controls)
    evaluation, steps = replace(evaluation, remedies=remedies, advice=advice), {}
    chosen, trainable = remedies.get(advice.remedy), not (call.is_run or evaluation.identity.server)
    if chosen:
        steps["predict"] = _predict(evaluation, call, advice.remedy, mix)
    if chosen and trainable and leaves_flips(chosen):
        advice.reason += " For the flips that remain, try training."
    if trainable and (leaves_flips(chosen) if chosen else advice.remedy == TRAINING):
        steps["train"] = _train(evaluation, call)
    elif advice.remedy == TRAINING:
        advice.reason += (
            " This model is a trained run: train its base again, for longer or on more rows."
            if call.is_run
            else " Training needs the model's weights, which a server keeps."
        )
    advice.commands = {name: _command(name, flags) for name, flags in steps.items() if flags}
    if chosen and "predict" not in advice.commands:
        keywords = (
            f"variants={chosen.passes}" + f", calibrate=True, class_mix={_tried(mix)!r}" * chosen.calibrated
        )
        order = f", and the demonstrations in the order {chosen.order}, from 0" if chosen.order else ""
        advice.reason += f" Call sio.predict with this audit's model and task, with {keywords}{order}."
    return evaluation


def write_best_order(evaluation: Evaluation, data: TaskData) -> None:
    if path := _best_prompt(evaluation):
        write_prompt(path, data.task, evaluation.remedies[BEST_ORDER].order, data.demonstration)


def _best_prompt(evaluation: Evaluation) -> Path | None:
    """None also where the audit is of that very file."""
    if evaluation.folder is None or BEST_ORDER not in evaluation.remedies:
        return None
    path, own = (evaluation.folder / BEST_PROMPT).resolve(), evaluation.identity.task.prompt
    return None if own and own.file == str(path) else path


def _predict(evaluation: Evaluation, call: Call, name: str, mix: Mapping[str, float]) -> Flags | None:
    identity, remedy = evaluation.identity, evaluation.remedies[name]
    task, best = identity.task, _best_prompt(evaluation) if name == BEST_ORDER else None
    flags = _task_flags(call._replace(task=None, flags=_unworded(task)) if best and not task.prompt else call)
    if flags is None or (name == BEST_ORDER and best is None):
        return None
    flags.pop("test_data", None)
    if task.test_data and (task.demos or not task.shots):  # otherwise demonstrations are drawn from --data
        flags["data"] = _near(task.test_data)
    elif call.is_run and task.data:
        flags["data"] = _near(task.data)
    if is_in_memory(flags.get("data")):  # a run's own rows, which came from Python
        return None
    return {
        **call.model,
        "base_url": (identity.server or {}).get("base_url"),
        **flags,
        **({"prompt": _near(best), "demos": None, "shots": None} if best else {}),
        "variants": remedy.passes,
        "calibrate": remedy.calibrated,
        "class_mix": _tried(mix) if remedy.calibrated else None,  # the one that the remedy was tried with
        "out": _near((evaluation.folder or Path()) / "answers.csv"),
    }


def _unworded(task: Task) -> Task:
    """Less what its prompt file now says, and with what that could be misread for."""
    kept = {"data", "test_data", "encoding", "sheet", "target", "labels", "label_numbers", "choices"}
    kept |= {"reorder", "positions", "chat", "thinking", *(["input"] if task.reorder or task.choices else [])}
    kept |= {"answer"} if task.answer != "label" else {"kind"} if task.kind == "generation" else set()
    return Task.parse(task.model_dump(include=kept, exclude_defaults=True))


def _train(evaluation: Evaluation, call: Call) -> Flags | None:
    if (flags := _task_flags(call)) is None:
        return None
    task = evaluation.identity.task
    if task.data is None and task.test_data:
        flags |= {"data": _near(task.test_data), "test_data": None}
    return {
        **call.model,
        "max_new_tokens": None,
        **flags,
        "no_labels": (evaluation.metrics["accuracy"].n or 0) < len(evaluation.records) / 2,
        "out": _near((evaluation.folder or Path()) / "run"),
    }


def _task_flags(call: Call) -> Flags | None:
    """None if the call held something that only Python can say."""
    given = build_task(call.task, call.flags) if isinstance(call.task, Task) else call.flags
    flags: Flags = {"task": None if isinstance(call.task, Task) else call.task}
    for key in (
        key for key in Task.model_fields if key in given.model_fields_set - {"name", "label_numbers"}
    ):
        if (value := getattr(given, key)) is None:
            continue
        if key in _FILES or (key == "prompt" and value.file):
            flags[key] = _near(value if key in _FILES else value.file)
        elif key in _LISTS and (listed := _listed(given, key)):
            flags[key] = listed
        elif key == "class_mix":
            flags[key] = _typed(value)
        elif key in _PLAIN or key == "chat":
            flags |= {"raw": not value} if key == "chat" else {key: value}
        else:
            return None
    typed = isinstance(call.model["model"], str | Path) and not any(map(was_passed, given.functions))
    return flags if typed and not any(map(is_in_memory, given.sources)) else None


def _listed(task: Task, key: str) -> str | None:
    names = getattr(task, key) or ()
    if key == "labels" and task.label_numbers:
        names = [f"{number}={label}" for number, label in zip(task.label_numbers, names, strict=True)]
    return None if any("," in name for name in names) else ",".join(names) or None


def _typed(mix: Mapping[str, float]) -> str:
    return ",".join(f"{label}={share:.6g}" for label, share in mix.items()) or EVEN


def _tried(mix: Mapping[str, float]) -> str:
    return _typed(mix if len(set(mix.values())) > 1 else {})


def _near(name: str | Path) -> str:
    """From the working folder, if it is in there."""
    path = Path(name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else name)


def _command(name: str, flags: Mapping[str, Any]) -> str:
    words = ["sio", name]
    for key, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
