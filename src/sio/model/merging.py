"""Merges what was trained into plain weights: for vLLM, for fast decoding, and for export."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from warnings import catch_warnings

import torch
from peft import PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sio.model.adapters import lora_config
from sio.model.packed.onednn import has_onednn, onednn_linear
from sio.model.policy import Policy
from sio.model.settings import AdapterConfig
from sio.model.source import quantisation_method
from sio.support.errors import UserError

_UNMERGEABLE_METHODS = ("bitsandbytes", "gptq", "awq", "hqq", "quark")
"""These quantised formats stay packed when they are loaded."""
_MAX_PACKED_BYTES = 2**32
_SHORT_RESPONSE = 64
"""Packing takes some twenty steps to repay, and responses limited to this many tokens mostly end sooner."""
_PACKING_BATCH_SIZE = 32
"""The number of rows that oneDNN lays a packed weight out for."""


def check_mergeable(config: PreTrainedConfig, advice: str) -> None:
    method = quantisation_method(config)
    if method in _UNMERGEABLE_METHODS:
        raise UserError(f"Adapters cannot be merged into a model quantised with {method}. {advice}")


def all_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Yields every weight of the posterior, under its name in the base model's files.

    Transformers renames weights as it loads them, and may split one tensor into several. That is undone a
    layer at a time, so that a merged copy of the whole model never exists.
    """
    for _, layer_weights in groupby(_merged_weights(policy), lambda item: _layer_name(item[0])):
        yield from revert_weight_conversion(policy.model, dict(layer_weights)).items()


def _layer_name(weight_name: str) -> str:
    """Turns "model.layers.3.mlp.up_proj.weight" into "model.layers.3"."""
    return re.sub(r"(\.\d+)\..*", r"\1", weight_name)


def _head_name(model: PreTrainedModel) -> str:
    head = model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is head)


@torch.no_grad()
def _merged_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights that training changed in float32, and the others as they are.

    A head that is tied to the embeddings is left out, unless the value head makes it differ.
    """
    model = policy.model
    value = policy.head.value
    head_name = _head_name(model)
    head_is_tied = policy.head.unembedding.weight is model.get_input_embeddings().weight
    for key, weight in model.named_parameters(remove_duplicate=False):
        name = key.replace(".base_layer.", ".").replace(".parametrizations.weight.original", ".weight")
        module_name = name.removesuffix(".weight")
        is_adapter = ".lora_" in name or ".parametrizations." in name
        if module_name in policy.loras:
            yield name, weight + policy.loras[module_name].get_delta_weight("default")
        elif module_name in policy.offsets:
            yield name, weight + policy.offsets[module_name].offset
        elif module_name == head_name and value is not None:
            yield name, torch.addmm(weight.to(value.up), value.up, value.down, alpha=value.scale)
        elif not is_adapter and not (module_name == head_name and head_is_tied):
            yield name, weight.detach()


@contextmanager
def packed_for_decoding(policy: Policy, max_steps: int) -> Iterator[None]:
    """Inside the block, a CPU's linear layers use merged weights that are packed in oneDNN's layout.

    With only a few rows, a matrix multiplication spends half its time rearranging the weight, and this does
    that once. It takes a second copy of the weights, so it is only for small models. It is also only for
    float32, where merging an adapter loses nothing.
    """
    is_worthwhile = (
        max_steps > _SHORT_RESPONSE
        and policy.shards is None
        and torch.float32.itemsize * policy.model.num_parameters() < _MAX_PACKED_BYTES
        and has_onednn(policy.head.unembedding.weight)
    )
    with ExitStack() as restore, parametrize.cached(), torch.no_grad():
        if is_worthwhile:
            for module, weight, bias in _merged_linears(policy):
                if "forward" in vars(module):
                    restore.callback(setattr, module, "forward", module.forward)
                else:
                    restore.callback(vars(module).pop, "forward", None)
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKING_BATCH_SIZE)
                module.forward = partial(onednn_linear, packed, bias)
        yield


def _merged_linears(policy: Policy) -> Iterator[tuple[nn.Module, Tensor, Tensor | None]]:
    """Yields each linear layer with its weight and bias. A layer and its LoRA count as one."""
    for name, module in policy.model.named_modules():
        if ".lora_" in name or name.endswith(".base_layer"):
            continue
        lora = policy.loras.get(name)
        linear = module if lora is None else lora.get_base_layer()
        if type(linear) is nn.Linear:
            weight = linear.weight if lora is None else linear.weight + lora.get_delta_weight("default")
            yield module, weight, linear.bias


@torch.no_grad()
def fold_adapters(policy: Policy) -> None:
    """Merges the LoRAs and norm offsets in place. The policy runs as fast as its base, but cannot train."""
    for name in policy.offsets:
        parametrize.remove_parametrizations(policy.model.get_submodule(name), "weight")
    policy.peft.merge_and_unload()
    policy.loras = {}
    policy.offsets = {}


@torch.no_grad()
def merged_model(policy: Policy) -> PreTrainedModel:
    """Merges everything trained into the policy's model, and returns it. The policy cannot be used again."""
    fold_adapters(policy)
    model = policy.model
    value = policy.head.value
    if value is not None:
        # The head gets a new tensor. In place, the update would change tied input embeddings too.
        head = policy.head.unembedding
        head.weight = nn.Parameter(head.weight + value.scale * value.up @ value.down)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return model


@torch.no_grad()
def as_peft(policy: Policy, adapter: AdapterConfig, base: PreTrainedModel) -> PeftModel:
    """Puts what was trained on `base`, a fresh copy of the base model, as an ordinary PEFT adapter.

    The value head becomes a LoRA on the unembedding, and the norms become modules that are saved whole.
    """
    head_name = _head_name(base)
    config = lora_config(base, adapter)
    config.task_type = "CAUSAL_LM"
    config.modules_to_save = list(policy.offsets) or None
    if policy.head.value is not None:
        config.target_modules.add(head_name)
    with catch_warnings(action="ignore"):  # PEFT advises tying the head's adapter, which would be wrong here
        peft_model = get_peft_model(base, config)
    for key, tensor in policy.trainable().items():
        module_name, _, part = key.rpartition(".")
        module = base.get_submodule(head_name if module_name == "value_head" else module_name)
        if part == "offset":
            module.modules_to_save["default"].weight.add_(tensor)
        elif part == "down":
            module.lora_A["default"].weight.copy_(tensor)
        else:
            module.lora_B["default"].weight.copy_(tensor)
    return peft_model
