"""The posterior as plain weights, worked out a tensor at a time. The policy itself is never changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sio.model.packed.operators import has_onednn, product
from sio.model.policy import Policy

_MOST_PACKED_BYTES = 2**32


@torch.no_grad()
def changed_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Each weight that training moves, by its name in the base model, in float32."""
    for name, lora in policy.loras.items():
        yield f"{name}.weight", lora.weight + lora.get_delta_weight("default")
    for name, norm in policy.offsets.items():
        original = policy.model.get_parameter(f"{name}.parametrizations.weight.original")
        yield f"{name}.weight", original + norm.offset
    if (value := policy.head.value) is not None:
        head = policy.head.unembedding
        name = next(name for name, module in policy.model.named_modules() if module is head)
        yield f"{name}.weight", torch.addmm(head.weight.to(value.up), value.up, value.down, alpha=value.scale)


def all_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Every weight of the posterior, with the head as a tensor of its own."""
    changed = set()
    for name, weight in changed_weights(policy):
        changed.add(name)
        yield name, weight
    for name, weight in policy.model.named_parameters(remove_duplicate=False):
        name = name.replace(".base_layer.", ".")
        if name not in changed and ".lora_" not in name and ".parametrizations." not in name:
            yield name, weight.detach()


@contextmanager
def packed_for_decoding(policy: Policy) -> Iterator[None]:
    """On a CPU, a product of a few rows spends half its time rearranging the weight. Do that once.

    It takes a second copy of the weights, so it is for small models; in float32, where merging is exact.
    """
    model = policy.model
    with ExitStack() as stack, parametrize.cached(), torch.no_grad():
        if has_onednn(policy.head.unembedding.weight) and 4 * model.num_parameters() < _MOST_PACKED_BYTES:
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
