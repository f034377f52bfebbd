"""What trains in the body: rsLoRA on the attention projections, and offsets on the norms (Section 4.1)."""

import re

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sio.model.settings import Adapter
from sio.support.errors import UserError


class NormOffset(nn.Module):
    """A float32 offset from zero. Trained in place, a weight near 1 would round small updates away."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros_like(weight, dtype=torch.float32))
        self.enabled = True

    def forward(self, weight: Tensor) -> Tensor:
        return (weight + self.offset).to(weight.dtype) if self.enabled else weight


def lora_config(model: PreTrainedModel, adapter: Adapter) -> LoraConfig:
    """Targets every projection inside the language model's attention blocks."""
    projections = {
        f"{block_name}.{name}": module
        for block_name, block in _language_modules(model).items()
        if re.search("Attention|Attn|Mixer", type(block).__name__)
        # A Mamba mixer multiplies by some of its layers' weights directly, past any adapter.
        for name, module in block.named_children()
        if isinstance(module, nn.Linear | Conv1D) and not (hasattr(block, "A_log") and "in_proj" not in name)
    }
    if not projections:
        raise UserError(f"Found no attention projections to train in {type(model).__name__}.")
    return LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        use_rslora=True,
        target_modules=list(projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
    )


def norms(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Chosen by type: names miss most of them (Qwen3 has four a layer, Gemma 3 six)."""
    return {
        name: module
        for name, module in _language_modules(model).items()
        if re.search("(RMS|Layer)Norm", type(module).__name__)
        and isinstance(getattr(module, "weight", None), Tensor)
    }


def _language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Leaves out a multimodal model's vision tower."""
    inside = set(model.get_decoder().modules())
    return {name: module for name, module in model.named_modules() if module in inside}
