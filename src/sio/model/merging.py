"""The posterior as plain weights: a tensor at a time, as a whole model, or as a PEFT adapter."""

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
from sio.model.packed.operators import has_onednn, product
from sio.model.policy import Policy
from sio.model.settings import AdapterConfig
from sio.support.errors import UserError

_MOST_PACKED_BYTES = 2**32
_SHORT_RESPONSE = 64
"""Packing takes some twenty steps to repay, and answers with no more room than this mostly end sooner."""


def check_mergeable(config: PreTrainedConfig, advice: str) -> None:
    """Other quantised formats are unpacked on loading."""
    quantisation = getattr(config, "quantization_config", None)
    method = quantisation and dict(quantisation).get("quant_method", "bitsandbytes")
    if method in ("bitsandbytes", "gptq", "awq", "hqq", "quark"):
        raise UserError(f"Adapters cannot be merged into a model quantised with {method}. {advice}")


def all_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Every weight of the posterior, under its name in the base model's files, which transformers changes.

    A layer at a time, since a file may hold in one tensor what transformers holds in several.
    """
    for _, layer in groupby(_weights(policy), lambda item: re.sub(r"(\.\d+)\..*", r"\1", item[0])):
        yield from revert_weight_conversion(policy.model, dict(layer)).items()


@torch.no_grad()
def _weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """What training moves is in float32. A tied head is left out, unless the value head sets it apart."""
    model, head, value = policy.model, policy.head.unembedding, policy.head.value
    head_name = next(name for name, module in model.named_modules() if module is head)
    tied = head.weight is model.get_input_embeddings().weight
    for key, weight in model.named_parameters(remove_duplicate=False):
        name = key.replace(".base_layer.", ".").replace(".parametrizations.weight.original", ".weight")
        owner = name.removesuffix(".weight")
        if owner in policy.loras:
            yield name, weight + policy.loras[owner].get_delta_weight("default")
        elif owner in policy.offsets:
            yield name, weight + policy.offsets[owner].offset
        elif owner == head_name and value is not None:
            yield name, torch.addmm(weight.to(value.up), value.up, value.down, alpha=value.scale)
        elif not (".lora_" in name or ".parametrizations." in name or (owner == head_name and tied)):
            yield name, weight.detach()


@contextmanager
def packed_for_decoding(policy: Policy, most_steps: int) -> Iterator[None]:
    """On a CPU, a product of a few rows spends half its time rearranging the weight. Do that once.

    It takes a second copy of the weights, so it is for small models; in float32, where merging is exact.
    """
    model = policy.model
    repays = most_steps > _SHORT_RESPONSE and 4 * model.num_parameters() < _MOST_PACKED_BYTES
    with ExitStack() as stack, parametrize.cached(), torch.no_grad():
        if repays and has_onednn(policy.head.unembedding.weight):
            for name, module in model.named_modules():
                lora = policy.loras.get(name)
                linear = module if lora is None else lora.get_base_layer()
                if type(linear) is nn.Linear and ".lora_" not in name and not name.endswith(".base_layer"):
                    weight = (
                        linear.weight if lora is None else linear.weight + lora.get_delta_weight("default")
                    )
                    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
                    if "forward" in vars(module):
                        stack.callback(setattr, module, "forward", module.forward)
                    else:
                        stack.callback(delattr, module, "forward")
                    module.forward = partial(product, packed, linear.bias)
        yield


@torch.no_grad()
def fold_adapters(policy: Policy) -> None:
    """Leaves a policy that runs as fast as its base model, and that can no longer train."""
    for name in policy.offsets:
        parametrize.remove_parametrizations(policy.model.get_submodule(name), "weight")
    policy.peft.merge_and_unload()
    policy.loras, policy.offsets = {}, {}


@torch.no_grad()
def merged_model(policy: Policy) -> PreTrainedModel:
    """Folds everything trained into the policy's own model, which uses the policy up."""
    fold_adapters(policy)
    model = policy.model
    if (value := policy.head.value) is not None:
        # A tensor of its own: tied, the update would change the input embeddings too.
        head = policy.head.unembedding
        head.weight = nn.Parameter(head.weight + value.scale * value.up @ value.down)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


@torch.no_grad()
def as_peft(policy: Policy, adapter: AdapterConfig, base: PreTrainedModel) -> PeftModel:
    """The value head is a LoRA on the unembedding, and the norms are modules saved whole."""
    config = lora_config(base, adapter)
    head = next(name for name, module in base.named_modules() if module is base.get_output_embeddings())
    config.task_type, config.modules_to_save = "CAUSAL_LM", list(policy.offsets) or None
    if policy.head.value is not None:
        config.target_modules.add(head)
    with catch_warnings(action="ignore"):  # PEFT advises tying the head's adapter, which would be wrong here
        peft = get_peft_model(base, config)
    for key, tensor in policy.trainable().items():
        name, _, part = key.rpartition(".")
        module = base.get_submodule(head if name == "value_head" else name)
        if part == "offset":
            module.modules_to_save["default"].weight.add_(tensor)
        else:
            (module.lora_A if part == "down" else module.lora_B)["default"].weight.copy_(tensor)
    return peft
