"""`sio export`: a run as an ordinary model or PEFT adapter, checked against the policy it came from."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal
from warnings import catch_warnings

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from sio.data.dataset import TaskData
from sio.data.task import Task
from sio.evaluation.selection import TrainingProvenance, without_long_demonstrations
from sio.model.chat_template import ChatTemplate
from sio.model.merging import as_peft, check_mergeable, merged_model
from sio.model.source import ModelSource
from sio.prediction.task import demonstrated, with_one_draw, without_rows
from sio.reports.card import probe_text, write_card
from sio.reports.serving import prompt_format, write_serving_files
from sio.storage import claim_folder
from sio.storage.export import TASKS, ExportedTask, ExportedTasks, without_code
from sio.storage.run import Run
from sio.support.errors import UserError
from sio.support.files import user_path, writing

_CPU = torch.device("cpu")
_TIED_IN_VLLM = ("cohere", "cohere2", "gemma2")


@dataclass(frozen=True)
class Export:
    folder: Path
    gap: float
    """The largest difference between the export's logits and the trained policy's, both run in float32."""
    update: float
    """The same between the trained policy's and the base model's, for scale."""
    warnings: Sequence[str]


def export(
    run: str | Path,
    *,
    out: str | Path,
    dtype: Literal["float32", "bfloat16", "float16"] = "float32",
    adapter: bool = False,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Writes a run's best checkpoint to `out` as a merged model, or with `adapter` as a PEFT adapter."""
    if dtype not in ("float32", "bfloat16", "float16"):
        raise UserError(f"--dtype is float32, bfloat16 or float16, not '{dtype}'.")
    stored, folder = Run(user_path(run)), user_path(out)
    summary = stored.summary()
    source = stored.source(trust_remote_code, base)
    if not adapter:
        check_mergeable(source.config, "Export with --adapter, or name the unquantised model with --base.")
    templates = [ChatTemplate(source, task) for task in stored.recipe.tasks]
    prompts, lost = _prompts(stored, source)
    claim_folder(folder)
    probe = tuple(source.tokenizer(probe_text(stored))["input_ids"][: min(256, source.context or 256)])
    policy = source.policy(_CPU, torch.float32)
    policy.backbone.use_own_attention()
    generation = policy.model.generation_config
    _add_stop_ids(generation, {token for template in templates for token in template.stop_ids})
    with policy.reference():
        untrained = policy.head.prior(policy.backbone.plain(probe))
    with torch.no_grad():
        trained = policy.head.posterior(policy.backbone.plain(probe))

    # Staged, so that a failed export is never mistaken for a model.
    with writing(folder), TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        staging = Path(name)
        if adapter:
            peft = as_peft(policy, stored.recipe.adapter, source.base_model(_CPU, torch.float32))
            peft.save_pretrained(staging, save_embedding_layers=False)
            generation.to_json_file(staging / "generation_config.json")
            del peft
        else:
            merged_model(policy).to(getattr(torch, dtype)).save_pretrained(staging)
        del policy
        source.tokenizer.save_pretrained(staging)
        for file in source.processor_files():
            shutil.copyfile(file, staging / file.name)
        exported = _reloaded_logits(staging, source, adapter, probe, trust_remote_code)
        gap, update = (float((logits - trained).abs().max()) for logits in (exported, untrained))
        formats = list(map(prompt_format, prompts, templates))
        write_card(staging, stored, adapter, gap, formats)
        write_serving_files(staging, formats)
        pairs = zip(stored.recipe.tasks, prompts, strict=True)
        whole = [
            ExportedTask.of(
                task, own.demonstration, stored.recipe.use_labels or bool(stored.manifest.labelled)
            )
            for task, own in pairs
            if task.name not in lost
        ]
        ExportedTasks(tasks=whole).write(staging / TASKS)
        for file in filter(Path.is_file, staging.rglob("*")):  # weights are written for their owner alone
            shutil.copymode(staging / "README.md", file)
        for file in list(staging.iterdir()):
            file.rename(folder / file.name)

    warnings = [*summary.warnings, *lost.values()]
    if summary.completed < summary.iterations:
        warnings.append(
            f"The run is unfinished: this is its best checkpoint up to iteration {summary.completed}."
        )
    if gap > max(0.1 * update, 1e-3):
        advice = " Export with --dtype float32." if dtype != "float32" and not adapter else ""
        warnings.append(
            f"The export is off by {gap:.2g} where training moved the logits by {update:.2g}, "
            f"so much of the update is lost to rounding.{advice}"
        )
    if stored.recipe.adapter.value_head and source.config.model_type in _TIED_IN_VLLM:
        warnings.append(
            "vLLM may refuse this export: it expects a tied head in this architecture, and the value head "
            "unties it. To serve with vLLM, train with --set adapter.value_head=false."
        )
    for lead in sorted({template.prompt_lead for template in templates} - {""}):
        warnings.append(
            f"Labels were trained after {lead!r}. For a server, add that to the chat template's prompt."
        )
    return Export(folder, gap, update, warnings)


def _prompts(run: Run, source: ModelSource) -> tuple[list[TaskData], dict[str | None, str]]:
    """Each task with the demonstrations that `predict` gives it; and by name, why those cannot be had."""
    past, prompts, lost = TrainingProvenance(run, trusted=False), [], {}
    for task in map(without_code, run.recipe.tasks):
        try:
            data = with_one_draw(without_long_demonstrations(demonstrated(past, task, Task()), source), 0)
        except UserError:
            data = without_rows(task)
            lost[task.name] = (
                f"The export's prompt lacks its {task.shots} demonstrations, since {task.demos or task.data} "
                "is gone or has changed. Restore that and export again, or add them to prompt_format.json."
            )
        prompts.append(data)
    return prompts, lost


def _add_stop_ids(generation: GenerationConfig, trained: set[int]) -> None:
    """A template may end a turn with a token that the base model does not declare."""
    declared = generation.eos_token_id
    ids = [] if declared is None else declared if isinstance(declared, list) else [declared]
    generation.eos_token_id = [*ids, *sorted(trained.difference(ids))]


@torch.no_grad()
def _reloaded_logits(
    folder: Path, source: ModelSource, adapter: bool, probe: Sequence[int], trust: bool
) -> Tensor:
    """From the files, by the route that a user without sio would take."""
    if adapter:
        with catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(
                source.base_model(_CPU, torch.float32), folder, torch_device="cpu"
            )
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=trust)
    return model(input_ids=torch.tensor([probe])).logits[0]
