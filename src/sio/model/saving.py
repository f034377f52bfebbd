"""Saves a trained policy as an ordinary model or a PEFT adapter, and checks the files against it."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from warnings import catch_warnings

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from sio.model.merging import as_peft, merged_model
from sio.model.source import ModelSource, optional_file

_CPU = torch.device("cpu")
_MAX_PROBE_TOKENS = 256
_SENTENCEPIECE_FILES = ("tokenizer.model", "added_tokens.json")
"""Transformers no longer writes these, and llama.cpp's converter reads them for Gemma and others."""
_PATH_KEY_ENDINGS = ("_path", "_file", "_dir")


class LogitGaps(NamedTuple):
    """The largest difference from the trained policy's logits on a probe, in float32."""

    saved: float
    base: float


def save_and_check(
    source: ModelSource, folder: Path, adapter: bool, dtype: str, stop_ids: Collection[int], probe: str
) -> LogitGaps:
    """Writes the source's checkpoint and tokenizer, and then loads them as a user without sio would."""
    probe_length = min(_MAX_PROBE_TOKENS, source.context or _MAX_PROBE_TOKENS)
    probe_ids = tuple(source.tokenizer(probe)["input_ids"][:probe_length])
    base, trained = _save_weights(source, folder, adapter, dtype, stop_ids, probe_ids)
    _save_tokenizer(source, folder)
    _remove_local_paths(source, folder)
    saved = _reloaded_logits(source, folder, adapter, probe_ids)
    return LogitGaps(saved=float((saved - trained).abs().max()), base=float((base - trained).abs().max()))


@torch.no_grad()
def _save_weights(
    source: ModelSource,
    folder: Path,
    adapter: bool,
    dtype: str,
    stop_ids: Collection[int],
    probe_ids: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    """Returns the base model's and the policy's logits on the probe, since merging uses the policy up."""
    assert source.checkpoint is not None
    policy = source.policy(_CPU, torch.float32)
    policy.backbone.disable_tree_attention()
    with policy.reference():
        base = policy.head.prior(policy.backbone.plain(probe_ids))
    trained = policy.head.posterior(policy.backbone.plain(probe_ids))

    generation = policy.model.generation_config
    _add_stop_ids(generation, stop_ids)
    if adapter:
        peft_model = as_peft(policy, source.checkpoint.adapter, source.base_model(_CPU, torch.float32))
        peft_model.save_pretrained(folder, save_embedding_layers=False)
        generation.to_json_file(folder / "generation_config.json")
    else:
        merged_model(policy).to(getattr(torch, dtype)).save_pretrained(folder)
    return base, trained


def _add_stop_ids(generation: GenerationConfig, stop_ids: Collection[int]) -> None:
    """A chat template may end a turn with a token that the base model does not declare."""
    declared = generation.eos_token_id
    if not isinstance(declared, list):
        declared = [] if declared is None else [declared]
    generation.eos_token_id = [*declared, *sorted(set(stop_ids).difference(declared))]


def _save_tokenizer(source: ModelSource, folder: Path) -> None:
    source.tokenizer.save_pretrained(folder)
    for file in source.processor_files():
        shutil.copyfile(file, folder / file.name)
    for name in _SENTENCEPIECE_FILES:
        original = optional_file(source.base, name, source.revision)
        if original is not None and not (folder / name).exists():
            shutil.copyfile(original, folder / name)


def _remove_local_paths(source: ModelSource, folder: Path) -> None:
    """Transformers and PEFT record where they read each file, and so may the base model's configs."""
    base_is_local = Path(source.base).is_absolute()

    def without_paths(fields: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in fields.items():
            if key == "base_model_name_or_path":
                kept[key] = None if base_is_local else source.base
            elif not (key.endswith(_PATH_KEY_ENDINGS) and isinstance(value, str)):
                kept[key] = value
        return kept

    for file in folder.glob("*config.json"):
        config = json.loads(file.read_text("utf-8"), object_hook=without_paths)
        file.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")


@torch.no_grad()
def _reloaded_logits(source: ModelSource, folder: Path, adapter: bool, probe_ids: Sequence[int]) -> Tensor:
    if adapter:
        base = source.base_model(_CPU, torch.float32)
        with catch_warnings(action="ignore"):  # PEFT advises tying the head's adapter, which would be wrong
            model = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    else:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=source.trust_remote_code
        )
    return model(input_ids=torch.tensor([probe_ids])).logits[0]
