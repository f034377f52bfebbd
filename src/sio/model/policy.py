"""The model that is measured and trained. One copy of the base weights serves three views:

- The *reference* is the base model, with every adapter switched off.
- The *prior*, z_p, adds LoRA on the attention and offsets on the norms, under the frozen unembedding.
- The *posterior*, z_c = z_p + z_v, adds the value head's logits. Responses are sampled from it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from sio.losses.precision import is_half_precision, relative_error
from sio.model.adapters import NormOffset, is_delta_net, layers_without_adapter, lora_config, norms
from sio.model.fusing import fuse_adapters, fuse_norms
from sio.model.head import Head, ValueHead
from sio.model.packed.backbone import Backbone
from sio.model.packed.device_check import check_device
from sio.model.packed.onednn import speed_up_linear_layers
from sio.model.settings import AdapterConfig
from sio.model.sharding import ShardedLayers
from sio.support.errors import UserError
from sio.support.progress import log

TESTED_DEVICES = ("cpu",)
"""On any other device, tree attention is checked as the model loads."""
PROBE_TOKENS = (5, 6, 7, 8)


def probe_tolerance(dtype: torch.dtype) -> float:
    """Returns the relative error that rounding may leave between two ways of running the same model."""
    return 0.1 if is_half_precision(dtype) else 1e-3


class Policy:
    """Freezes a causal language model, turns on the fast paths that suit it, and adds any adapters.

    The model is changed in place. Without an `adapter` there is nothing to train, and the three views are
    the same. `seed` fixes the adapters' initial values.

    Attributes:
        backbone: Turns tokens into hidden states.
        head: Turns hidden states into the prior's or the posterior's logits.
        loras: The LoRA layers, by the name of the module that each adapts.
        offsets: The norms' offsets, by the name of the norm.
        shards: The model's layers, if they have been split over the processes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        adapter: AdapterConfig | None = None,
        seed: int = 0,
        shards: ShardedLayers | None = None,
    ) -> None:
        # The model stays in eval mode. With dropout, a prompt would disagree with itself.
        self.model = model.eval().requires_grad_(False)
        self.device: torch.device = model.device
        speed_up_linear_layers(model)
        self.backbone = Backbone(model)
        self.backbone.can_replay = shards is None
        self.shards = shards
        self.head = Head(model)
        self._check_logits()
        fuse_norms(norms(model).values())
        self.backbone.try_sharing_prefixes(probe_tolerance(model.dtype))
        if self.backbone.shares_prefixes and self.device.type not in TESTED_DEVICES:
            check_device(self.backbone)
        self.loras: dict[str, LoraLayer] = {}
        self.offsets: dict[str, NormOffset] = {}
        if adapter is not None:
            self._check_trainable()
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self._add_adapters(adapter)

    def trainable(self) -> dict[str, nn.Parameter]:
        """Returns every trained tensor, in float32, under its name in checkpoints."""
        tensors = {f"{name}.offset": norm.offset for name, norm in self.offsets.items()}
        for name, lora in self.loras.items():
            tensors[f"{name}.down"] = lora.lora_A["default"].weight
            tensors[f"{name}.up"] = lora.lora_B["default"].weight
        if self.head.value is not None:
            tensors |= dict(self.head.value.named_parameters("value_head"))
        return tensors

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Copies a checkpoint's tensors into the adapters.

        A checkpoint may leave linear attention unadapted. Those adapters stay at zero, and change nothing.
        """
        parameters = self.trainable()
        optional = self._linear_attention_adapters()
        if optional.isdisjoint(tensors):
            parameters = {name: tensor for name, tensor in parameters.items() if name not in optional}
        if _shapes(parameters) != _shapes(tensors):
            raise UserError("The checkpoint does not fit the base model. Has the base model been replaced?")
        for name, parameter in parameters.items():
            parameter.copy_(tensors[name])

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Inside the block, the model is the base model, bit for bit, and takes no gradient."""
        value_head = self.head.value
        self.head.value = None
        self._enable_adapters(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self.head.value = value_head
            self._enable_adapters(True)

    def _enable_adapters(self, enabled: bool) -> None:
        for lora in self.loras.values():
            lora.enable_adapters(enabled)
        for norm in self.offsets.values():
            norm.enabled = enabled

    def _add_adapters(self, adapter: AdapterConfig) -> None:
        trained_norms = norms(self.model) if adapter.norms else {}
        self.peft = get_peft_model(self.model, lora_config(self.model, adapter)).eval()
        self.loras = {
            name: module for name, module in self.model.named_modules() if isinstance(module, LoraLayer)
        }
        fuse_adapters(self.loras.values())
        unadapted = layers_without_adapter(self.model)
        if unadapted:
            log.warning(
                f"No adapter fits {len(unadapted)} of the layers, such as {unadapted[0]}: they have no "
                "attention."
            )
        for name, norm in trained_norms.items():
            self.offsets[name] = NormOffset(norm.get_parameter("weight"))
            parametrize.register_parametrization(norm, "weight", self.offsets[name])
        if adapter.value_head:
            value_head = ValueHead(self.head.hidden_size, self.head.vocabulary, adapter.rank, adapter.alpha)
            self.head.value = value_head.to(self.device)

    def _linear_attention_adapters(self) -> set[str]:
        blocks = tuple(f"{name}." for name, block in self.model.named_modules() if is_delta_net(block))
        return {
            name for name in self.trainable() if name.startswith(blocks) and name.endswith((".down", ".up"))
        }

    @torch.no_grad()
    def _check_logits(self) -> None:
        """Refuses a model whose logits the backbone and the head do not reproduce between them."""
        ids = torch.tensor([PROBE_TOKENS], device=self.device)
        expected = self.model(input_ids=ids, use_cache=False).logits[0]
        hidden = self.backbone.plain(PROBE_TOKENS)
        tolerance = probe_tolerance(self.model.dtype)
        fits_head = hidden.shape[-1] == self.head.hidden_size
        if not (fits_head and relative_error(self.head.prior(hidden), expected) < tolerance):
            raise UserError(
                f"{type(self.model).__name__} is not supported: its logits are not a scaled or capped "
                "projection of its last hidden states."
            )

    def _check_trainable(self) -> None:
        """Some quantised layers have no backward pass, and would silently cut the gradient."""
        quantizer = getattr(self.model, "hf_quantizer", None)
        if quantizer is not None and not quantizer.is_trainable:
            raise UserError(
                "This model's quantised layers pass no gradient, so it cannot be trained. Use the model's "
                "unquantised weights."
            )


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
