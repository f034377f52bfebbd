"""`sio export` writes a run as an ordinary model or a PEFT adapter, in a folder that is safe to publish."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from sio.data.task import Task
from sio.data.task_data import TaskData
from sio.evaluation.provenance import RunProvenance, without_questions
from sio.inference.models import without_long_demonstrations
from sio.model.tied_heads import is_served_tied
from sio.prediction.task import with_one_draw
from sio.prompts.question import Question
from sio.prompts.variant import Variant
from sio.reports.card import ModelCard
from sio.reports.serving import prompt_format, write_grammar, write_scripts
from sio.storage.export import (
    EXPORT_MANIFEST,
    PROMPT_FILE,
    ExportedPrompts,
    ExportedTask,
    ExportFolder,
    ExportManifest,
    without_code,
)
from sio.storage.run import LOG, Run
from sio.storage.staging import staged
from sio.storage.validations import ValidationResult, find_harm
from sio.support.errors import UserError
from sio.support.files import read_jsonl, user_path
from sio.support.progress import log

if TYPE_CHECKING:
    from sio.model.chat_template import ChatTemplate
    from sio.model.source import ModelSource

ExportDtype = Literal["float32", "bfloat16", "float16"]

_MAX_PROBE_LABELS = 8
_NEGLIGIBLE_GAP = 1e-3
_TOLERATED_SHARE_OF_UPDATE = 0.1


@dataclass(frozen=True)
class Export:
    """What `export` wrote.

    Attributes:
        folder: The model or the adapter.
        gap: The largest difference between the export's logits and the trained policy's, in float32.
        update: The same between the trained policy's and the base model's, for scale.
        warnings: What to know before using it.
        prompt_file: The prompt with its demonstrations, which is beside the folder by default.
    """

    folder: Path
    gap: float
    update: float
    warnings: Sequence[str]
    prompt_file: Path


class _Description(NamedTuple):
    """All that an export says of its tasks."""

    manifest: ExportManifest
    prompts: ExportedPrompts
    warnings: list[str]


def export(
    run: str | Path,
    *,
    out: str | Path,
    dtype: ExportDtype = "float32",
    adapter: bool = False,
    checkpoint: int | None = None,
    include_prompt: bool = False,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Write a run as an ordinary Hugging Face model, and check it against the trained policy.

    The folder holds none of your text and no local path. The prompt goes in a file beside it.

    Args:
        run: The run folder.
        out: The folder to write. It must be new or empty.
        dtype: The precision of merged weights. 16 bits halve the size, and may round a small update away.
        adapter: Write a PEFT adapter in place of merged weights.
        checkpoint: Export the checkpoint after this iteration, in place of the one that the run kept.
            0 is the base model.
        include_prompt: Put the prompt, with its demonstrations and labels, inside the folder.
        base: Where the run's base model is, if it has moved.
        trust_remote_code: Run code that the base model names.

    Returns:
        The `Export`.

    Example:
        >>> sio.export("run", out="model").prompt_file.name
        'model.prompt_format.json'
    """
    from sio.model.chat_template import ChatTemplate  # these import torch, which --help does without
    from sio.model.merging import check_mergeable
    from sio.model.saving import save_and_check

    if dtype not in get_args(ExportDtype):
        raise UserError(f"--dtype is float32, bfloat16 or float16, not '{dtype}'.")
    stored = Run(user_path(run))
    folder = user_path(out)
    source = stored.source(trust_remote_code, base, checkpoint=checkpoint)
    if not adapter:
        check_mergeable(source.config, "Export with --adapter, or name the unquantised model with --base.")
    validation = _validation_of(stored, checkpoint)
    templates = [ChatTemplate(source, task) for task in stored.recipe.tasks]
    stop_ids = {token for template in templates for token in template.stop_ids}
    description = _describe(stored, source, templates, adapter, include_prompt)
    prompt_file = folder / PROMPT_FILE if include_prompt else ExportFolder(folder).prompt_file_beside

    with staged(folder) as staging:
        _check_prompt_file_is_free(prompt_file, description.prompts)
        gaps = save_and_check(source, staging, adapter, dtype, stop_ids, _probe(stored.recipe.tasks[0]))
        card = ModelCard(
            base=source.base,
            adapter=adapter,
            dtype=dtype,
            value_head=stored.recipe.adapter.value_head,
            served_tied=is_served_tied(source.config.get_text_config().model_type),
            before=stored.summary().before,
            after=validation,
            gap=gaps.saved,
            prompts=description.prompts.tasks,
            include_prompt=include_prompt,
        )
        card.write(staging)
        _write_description(description, staging, None if include_prompt else prompt_file)

    warnings = [
        *_checkpoint_warnings(stored, validation),
        *description.warnings,
        *_serving_warnings(card, gaps.base, templates),
    ]
    return Export(folder, gaps.saved, gaps.base, warnings, prompt_file)


def _validation_of(run: Run, checkpoint: int | None) -> ValidationResult:
    summary = run.summary()
    if checkpoint in (None, summary.best):
        return summary.after
    if checkpoint == 0:
        return summary.before
    for _, line in reversed(read_jsonl(run.folder / LOG)):
        if line["event"] == "validation" and line["iteration"] == checkpoint:
            result: ValidationResult = line
            return result
    raise UserError(f"{run.folder / LOG} lacks the validation of checkpoint {checkpoint}. Restore it.")


def _describe(
    run: Run, source: "ModelSource", templates: Sequence["ChatTemplate"], adapter: bool, include_prompt: bool
) -> _Description:
    provenance = RunProvenance(run, trusted=False)
    tasks = []
    formats = []
    warnings = []
    for task, template in zip(run.recipe.tasks, templates, strict=True):
        try:
            data = _with_demonstrations(provenance, task, source)
            tasks.append(ExportedTask.of(task, data.demonstration))
        except UserError:
            data = without_questions(without_code(task))
            warnings.append(
                f"The export's prompt lacks its {task.shots} demonstrations, since {task.demos or task.data} "
                "is gone or has changed. Restore that and export again, or add them to the prompt file."
            )
        formats.append(prompt_format(data, template))

    manifest = provenance.export_manifest(tasks if include_prompt else None)
    prompts = ExportedPrompts(salt=manifest.salt, tasks=formats)
    if not include_prompt:
        prompts.sio_tasks = tasks
        if adapter and Path(source.base).is_absolute():
            prompts.base_model = source.base
    return _Description(manifest, prompts, warnings)


def _with_demonstrations(provenance: RunProvenance, task: Task, source: "ModelSource") -> TaskData:
    """Returns the task with the demonstrations that `predict` gives it."""
    data = provenance.load_prompt(without_code(task), Task())
    return with_one_draw(without_long_demonstrations(data, source), seed=0)


def _check_prompt_file_is_free(file: Path, prompts: ExportedPrompts) -> None:
    """The file may belong to a model that was moved away, and be the only copy of its prompt."""
    if not file.exists():
        return
    existing = ExportedPrompts.read(file)
    if existing.salt != prompts.salt or existing.tasks != prompts.model_dump(mode="json")["tasks"]:
        raise UserError(
            f"{file} is the prompt of another export. Move or delete it, or choose another --out."
        )


def _probe(task: Task) -> str:
    """Returns a text in the task's format, where training has changed the model most."""
    answers = (task.labels or ("4", "25"))[:_MAX_PROBE_LABELS]
    shown = [Question(f"This is example {n}.", solution=answer) for n, answer in enumerate(answers, 1)]
    return Variant.of(task.frame, shown, Question("What does the last example say?")).text()


def _write_description(description: _Description, folder: Path, file_beside: Path | None) -> None:
    write_scripts(folder)
    description.manifest.write(folder / EXPORT_MANIFEST)
    if file_beside is None:
        description.prompts.write(folder / PROMPT_FILE)
        write_grammar(folder, description.prompts.tasks[0])
    else:
        description.prompts.write(file_beside)
        log.info(
            "The prompt is in %s. Keep it beside the folder, which holds none of your text.", file_beside
        )


def _checkpoint_warnings(run: Run, validation: ValidationResult) -> list[str]:
    summary = run.summary()
    iteration = validation["iteration"]
    if iteration != summary.best:
        harm = find_harm(summary.before, validation)
        return [f"Checkpoint {iteration} is worse than the base model: {harm}."] if harm else []
    warnings = list(summary.warnings)
    if summary.completed < summary.iterations:
        warnings.append(
            f"The run is unfinished: this is its best checkpoint up to iteration {summary.completed}."
        )
    return warnings


def _serving_warnings(card: ModelCard, update: float, templates: Sequence["ChatTemplate"]) -> list[str]:
    warnings = []
    if card.is_trained and card.gap > max(_TOLERATED_SHARE_OF_UPDATE * update, _NEGLIGIBLE_GAP):
        advice = "" if card.adapter or card.dtype == "float32" else " Export with --dtype float32."
        warnings.append(
            f"The export is off by {card.gap:.2g} where training moved the logits by {update:.2g}, "
            f"so much of the update is lost to rounding.{advice}"
        )
    if card.engines_lose_value_head:
        warnings.append(
            "vLLM and llama.cpp cannot serve this architecture with a value head. Use transformers, "
            "or train with --set adapter.value_head=false."
        )
    for lead in sorted({template.prompt_lead for template in templates} - {""}):
        warnings.append(
            f"Labels were trained after {lead!r}. For a server, add that to the chat template's prompt."
        )
    return warnings
