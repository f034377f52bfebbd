"""An audit's advice, and the commands that carry it out with the flags that the audit itself was given."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from sio.answers.kinds import ANSWER_KINDS
from sio.backends import Backend
from sio.backends.server import ServerBackend
from sio.commands.options import TASK_FLAGS
from sio.data.class_proportions import EVEN
from sio.data.in_memory import is_in_memory
from sio.data.prompt.writing import write_prompt
from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.data.task_files import build_task
from sio.evaluation.advice import CHECK, PLACEMENT_TITLES, TRAINING, advise, leaves_flips
from sio.evaluation.placements import PlacedRecords
from sio.evaluation.remedies import AS_IS, BEST_ORDER, measure_calibration, mostly_scored, study_remedies
from sio.evaluation.results import Evaluation
from sio.inference.calibration import assumed_proportions
from sio.inference.models import ModelConfig
from sio.inference.remedies import order_may_inform, wording_digest
from sio.storage.evaluation import BEST_PROMPT, REMEDY
from sio.storage.figures import Advice, RemedyFigures
from sio.storage.remedy import RankedPlacement, RemedyName, SavedRemedy
from sio.support.functions import was_passed

Flags = dict[str, Any]

_FILE_FIELDS = ("data", "test_data", "demos", "requests")
_MODEL_FLAGS = {"revision", "base", "checkpoint", "dtype", "trust_remote_code"}


class AuditCall(NamedTuple):
    """How `evaluate` was called."""

    model: ModelConfig
    task: str | Path | Task | None
    task_flags: Task
    predict_flags: Flags
    """The other keywords that `predict` shares with it."""


def with_advice(
    evaluation: Evaluation, backend: Backend, call: AuditCall, placed: PlacedRecords
) -> Evaluation:
    """Replays the remedies, and adds them to the evaluation with the advice that they support."""
    data = backend.data
    remedies = study_remedies(evaluation.records, data.task, assumed_proportions(data), placed)
    advice = advise(
        remedies,
        evaluation.records,
        evaluation.metrics,
        evaluation.controls,
        order_may_inform(data.task) and not data.task.reorders_logged_demonstrations,
        has_weights=call.model.base_url is None,
    )
    evaluation = replace(evaluation, remedies=remedies, advice=advice)
    remedy = _advised_figures(evaluation)
    has_base_weights = not (call.model.run or call.model.base_url)

    steps: dict[str, Flags | None] = {}
    if remedy:
        url = backend.endpoint.url(to_store=False) if isinstance(backend, ServerBackend) else None
        if url and data.log and evaluation.folder is not None:
            steps["serve"] = {"base_url": url, "remedy": _relative(evaluation.folder / REMEDY)}
        steps["predict"] = _predict_flags(evaluation, call, advice.remedy, remedy, url)
        if steps["predict"] is None:
            advice.reason += _python_advice(evaluation, data, advice.remedy, remedy)
        control = evaluation.controls.get("disagreement")
        if has_base_weights and advice.remedy != CHECK and leaves_flips(remedy, control):
            advice.reason += " For the flips that remain, try training."
            steps["train"] = _train_flags(evaluation, call)
    elif advice.remedy == TRAINING and has_base_weights:
        steps["train"] = _train_flags(evaluation, call)
    elif advice.remedy == TRAINING:
        advice.reason += " This model is a trained run: train its base again, for longer or on more rows."
    advice.commands = {name: _command(name, flags) for name, flags in steps.items() if flags}
    return evaluation


def without_secrets(advice: Advice, backend: Backend) -> Advice:
    """Returns the advice as it may be stored: the query of a server's address might hold a key."""
    if not isinstance(backend, ServerBackend):
        return advice
    printed, stored = (shlex.quote(backend.endpoint.url(to_store)) for to_store in (False, True))
    commands = {name: command.replace(printed, stored) for name, command in advice.commands.items()}
    return advice.model_copy(update={"commands": commands})


def write_advised_files(evaluation: Evaluation, data: TaskData) -> None:
    """Writes the prompt in its best order, and the remedy that was chosen."""
    assert evaluation.folder is not None and evaluation.advice is not None
    best_prompt = _best_prompt_file(evaluation)
    if best_prompt:
        write_prompt(best_prompt, data.task, evaluation.remedies[BEST_ORDER].order, data.demonstration)
    figures = _advised_figures(evaluation)
    if figures is None or evaluation.advice.remedy == BEST_ORDER:
        return
    remedy = SavedRemedy(
        name=_remedy_name(evaluation.advice.remedy, figures),
        variants=figures.passes,
        model=evaluation.identity.model,
        labels=data.task.labels,
        prompt=wording_digest(data, evaluation.identity.seed),
        list=_list_name(data.task),
        answer=data.task.answer if data.task.answer in ANSWER_KINDS else None,
        uses_probabilities=mostly_scored(evaluation.records),
    )
    if data.task.demos and data.task.noise == ("order",):
        remedy.demonstrations = tuple(shown.text for shown in data.demonstration)
        remedy.orders = tuple(tuple(variant.order) for variant in evaluation.records[0].variants)
    if evaluation.advice.remedy in PLACEMENT_TITLES:
        remedy.placement = cast(RankedPlacement, evaluation.advice.remedy)
        remedy.list = remedy.list or "documents"
        remedy.uses_probabilities = False  # there is no vote to weigh
    if figures.calibrated:
        remedy.calibration = measure_calibration(evaluation.records, data.task, assumed_proportions(data))
    remedy.write(evaluation.folder / REMEDY)


def _list_name(task: Task) -> str | None:
    """Returns what `--list` calls the list that was reordered, where the task tells that."""
    if task.requests and task.reorder:
        return task.list or task.reorder[0]
    if task.noise == ("order",):
        return "demonstrations"
    return "tools" if task.noise == ("items",) and task.answer == "tool" else None


def _advised_figures(evaluation: Evaluation) -> RemedyFigures | None:
    """Returns the figures of the advised remedy. `check` gives the prompt's own answers, in more calls."""
    assert evaluation.advice is not None
    if evaluation.advice.remedy != CHECK:
        return evaluation.remedies.get(evaluation.advice.remedy)
    as_is = evaluation.remedies.get(AS_IS)
    variants = max(len(record.variants) for record in evaluation.records)
    return as_is and as_is.model_copy(update={"passes": variants})


def _remedy_name(advised: str, figures: RemedyFigures) -> RemedyName:
    return "vote" if advised != CHECK and figures.passes > 1 else "check"


def _best_prompt_file(evaluation: Evaluation) -> Path | None:
    """Returns where the prompt in its best order goes, unless the audit is of that very file."""
    if evaluation.folder is None or BEST_ORDER not in evaluation.remedies:
        return None
    path = (evaluation.folder / BEST_PROMPT).resolve()
    audited = evaluation.identity.task.prompt
    return None if audited and audited.file == str(path) else path


def _predict_flags(
    evaluation: Evaluation, call: AuditCall, name: str, remedy: RemedyFigures, url: str | None
) -> Flags | None:
    """Returns the flags of the `predict` that runs a remedy as audited, or None if flags cannot say it."""
    task = evaluation.identity.task
    best_prompt = _best_prompt_file(evaluation) if name == BEST_ORDER else None
    needs_file = remedy.calibrated or name in PLACEMENT_TITLES
    if (name == BEST_ORDER and best_prompt is None) or (needs_file and evaluation.folder is None):
        return None
    if best_prompt and not task.prompt:
        call = call._replace(task=None, task_flags=_without_wording(task))
    flags = _task_flags(call)
    if flags is None:
        return None

    flags.pop("test_data", None)
    if task.test_data and (task.demos or not task.shots):  # otherwise demonstrations are drawn from --data
        flags["data"] = _relative(task.test_data)
    elif call.model.run and task.data:
        flags["data"] = _relative(task.data)
    if is_in_memory(flags.get("data")):  # a run's own rows, which came from Python
        return None

    if best_prompt:
        flags |= {"prompt": _relative(best_prompt), "demos": None, "shots": None, "variants": 1}
    elif evaluation.folder is not None:
        flags["remedy"] = _relative(evaluation.folder / REMEDY)
    else:
        flags |= {"remedy": _remedy_name(name, remedy), "variants": remedy.passes}
    flags["redraw"] = not (task.demos or task.requests) and (task.shots > 0 or remedy.passes > 1)
    flags["class_mix"] = None  # the saved bias needs none, and the new rows may be mixed otherwise
    flags["out"] = _relative((evaluation.folder or Path()) / "answers.csv")
    return _model_flags(evaluation, call) | {"base_url": url} | call.predict_flags | flags


def _python_advice(evaluation: Evaluation, data: TaskData, name: str, remedy: RemedyFigures) -> str:
    """Says how to run a remedy on a task that only Python can describe."""
    if remedy.order:
        how = f"variants=1, and the demonstrations in the order {remedy.order}, from 0"
    elif evaluation.folder is not None:
        how = f"remedy={_relative(evaluation.folder / REMEDY)!r}"
    elif remedy.calibrated or name in PLACEMENT_TITLES:
        saved = "bias" if remedy.calibrated else "placement"
        return f" To save the {saved} for sio.predict, give this audit a folder with `out`."
    else:
        how = f"remedy={_remedy_name(name, remedy)!r}, variants={remedy.passes}"
    if not (data.task.demos or data.log) and (data.task.shots or remedy.passes > 1):
        how += ", redraw=True"
    return f" Call sio.predict with this audit's model and task, with {how}."


def _without_wording(task: Task) -> Task:
    """Returns the task less what its prompt file will say, but with what the file could be misread for."""
    kept = {"data", "test_data", "encoding", "sheet", "target", "labels", "label_numbers", "choices"}
    kept |= {"reorder", "positions", "chat", "thinking"}
    if task.reorder or task.choices:
        kept.add("input")
    if task.answer != "label":
        kept.add("answer")
    elif task.kind == "generation":
        kept.add("kind")
    return Task.parse(task.model_dump(include=kept, exclude_defaults=True))


def _train_flags(evaluation: Evaluation, call: AuditCall) -> Flags | None:
    flags = _task_flags(call)
    if flags is None:
        return None
    task = evaluation.identity.task
    if task.data is None and task.test_data:
        flags |= {"data": _relative(task.test_data), "test_data": None}
    if task.answer in ("verdict", "ranking", "score", "meaning"):  # the first replies may have shown it
        flags["answer"] = task.answer
    flags["no_labels"] = (evaluation.metrics["accuracy"].n or 0) < len(evaluation.records) / 2
    flags["out"] = _relative((evaluation.folder or Path()) / "run")
    return _model_flags(evaluation, call) | flags


def _model_flags(evaluation: Evaluation, call: AuditCall) -> Flags:
    flags = call.model.model_dump(include=_MODEL_FLAGS, exclude_defaults=True)
    return {"model": call.model.name, **flags, "seed": evaluation.identity.seed or None}


def _task_flags(call: AuditCall) -> Flags | None:
    """Returns the flags that give the audit's task, or None if only Python can describe it."""
    is_object = isinstance(call.task, Task)
    task = build_task(call.task, call.task_flags) if is_object else call.task_flags
    if call.model.is_loaded or any(map(was_passed, task.functions)) or any(map(is_in_memory, task.sources)):
        return None

    flags: Flags = {"task": None if is_object else call.task}
    for name in Task.model_fields:
        value = getattr(task, name)
        if name not in task.model_fields_set or name in ("name", "label_numbers") or value is None:
            continue
        if name == "chat":
            flags["raw"] = not value
            continue
        flags[name] = _as_typed(task, name) if name in TASK_FLAGS else None
        if flags[name] is None:
            return None
    return flags


def _as_typed(task: Task, name: str) -> str | None:
    """Returns a task's field as it is typed after its flag, or None if it cannot be."""
    value = getattr(task, name)
    if name in _FILE_FIELDS:
        return _relative(value)
    if name == "prompt":
        return value.file and _relative(value.file)
    if name == "class_mix":
        return ",".join(f"{label}={share:.6g}" for label, share in value.items()) or EVEN
    if name == "labels" and task.label_numbers:
        value = tuple(f"{number}={label}" for number, label in zip(task.label_numbers, value, strict=True))
    if isinstance(value, tuple):
        return None if any("," in part for part in value) else ",".join(value) or None
    return str(value)


def _relative(name: str | Path) -> str:
    """Returns a path from the working folder, if it is inside that."""
    path = Path(name)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else name)


def _command(name: str, flags: Mapping[str, Any]) -> str:
    words = ["sio", name]
    for key, value in flags.items():
        if value is None or value is False:
            continue
        words.append(f"--{key.replace('_', '-')}")
        if value is not True:
            words.append(str(value))
    return shlex.join(words)
