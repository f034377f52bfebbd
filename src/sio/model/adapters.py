"""Chooses what trains in the backbone: LoRA on attention projections, and offsets on norms (Section 4.1)."""

import re

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from sio.model.packed.backbone import decoder_of
from sio.model.settings import AdapterConfig
from sio.support.errors import UserError


class NormOffset(nn.Module):
    """A trained float32 offset that is added to a norm's frozen weight.

    It starts at zero. If the weight itself were trained, small updates to a value near 1 would round away.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros_like(weight, dtype=torch.float32))
        self.enabled = True

    def forward(self, weight: Tensor) -> Tensor:
        return (weight + self.offset).to(weight.dtype) if self.enabled else weight


def lora_config(model: PreTrainedModel, adapter: AdapterConfig) -> LoraConfig:
    """Targets every projection inside the language model's attention blocks, linear attention included."""
    projections = {}
    for block_name, block in _language_modules(model).items():
        if not _is_attention(block):
            continue
        for name, module in block.named_children():
            if isinstance(module, nn.Linear | Conv1D) and not _bypasses_adapter(block, name):
                projections[f"{block_name}.{name}"] = module
    if not projections:
        raise UserError(f"Found no attention projections to train in {type(model).__name__}.")
    return LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        use_rslora=True,
        target_modules=list(projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
    )


def is_delta_net(block: nn.Module) -> bool:
    """Returns whether this is a block of linear attention, as in Qwen3-Next."""
    return "DeltaNet" in type(block).__name__


def layers_without_adapter(model: PreTrainedModel) -> list[str]:
    return [
        name
        for name, layer in _language_modules(model).items()
        if isinstance(layer, GradientCheckpointingLayer)
        and not any(isinstance(module, LoraLayer) for module in layer.modules())
    ]


def norms(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Finds the norms by their type. Names would miss many: Qwen3 has four in a layer, and Gemma 3 six."""
    return {
        name: module
        for name, module in _language_modules(model).items()
        if re.search("(RMS|Layer)Norm", type(module).__name__)
        and isinstance(getattr(module, "weight", None), Tensor)
    }


def _is_attention(block: nn.Module) -> bool:
    return bool(re.search("Attention|Attn|Mixer", type(block).__name__)) or is_delta_net(block)


def _bypasses_adapter(block: nn.Module, name: str) -> bool:
    """A Mamba mixer multiplies by most of its layers' weights directly, so an adapter there never runs."""
    is_mamba = hasattr(block, "A_log") and not is_delta_net(block)
    return is_mamba and "in_proj" not in name


def _language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the decoder's modules by their full names, which leaves out any vision tower."""
    in_decoder = set(decoder_of(model).modules())
    return {name: module for name, module in model.named_modules() if module in in_decoder}
