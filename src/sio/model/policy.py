"""One copy of the base weights, seen three ways.

reference  the base model
prior      z_p: attention LoRA and trained norms, under the frozen unembedding
posterior  z_c = z_p + z_v, with z_v from the value head
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from sio.losses.precision import relative_error
from sio.model.adapters import NormOffset, bare_layers, is_delta_net, lora_config, norms
from sio.model.fusing import fuse_adapters, fuse_norms
from sio.model.head import Head, ValueHead
from sio.model.packed.backbone import Backbone
from sio.model.packed.device_check import check_device
from sio.model.packed.operators import speed_up_products
from sio.model.settings import AdapterConfig
from sio.support.errors import UserError
from sio.support.progress import log

TESTED_DEVICES = ("cpu",)
"""Any other is checked as the model loads."""


class Policy:
    def __init__(self, model: PreTrainedModel, adapter: AdapterConfig | None = None, seed: int = 0) -> None:
        # Always in eval mode: with dropout, a prompt would disagree with itself.
        self.model = model.eval().requires_grad_(False)
        self.device: torch.device = model.device
        speed_up_products(model)
        self.backbone, self.head = Backbone(model), Head(model)
        tolerance = 1e-3 if model.dtype.itemsize >= 4 else 0.1
        self._check_logits(tolerance)
        fuse_norms(norms(model).values())
        self.backbone.try_sharing_prefixes(tolerance)
        if self.backbone.shares_prefixes and self.device.type not in TESTED_DEVICES:
            check_device(self.backbone)
        self.loras: dict[str, LoraLayer] = {}
        self.offsets: dict[str, NormOffset] = {}
        if adapter is not None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self._adapt(adapter)

    def trainable(self) -> dict[str, nn.Parameter]:
        """Every trained tensor, in float32, under its name in checkpoints."""
        tensors = {f"{name}.offset": norm.offset for name, norm in self.offsets.items()}
        for name, lora in self.loras.items():
            tensors[f"{name}.down"] = lora.lora_A["default"].weight
            tensors[f"{name}.up"] = lora.lora_B["default"].weight
        if self.head.value is not None:
            tensors |= dict(self.head.value.named_parameters("value_head"))
        return tensors

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        own = self.trainable()
        # Earlier runs did not adapt these blocks. Their adapters stay as they start, and change nothing.
        blocks = tuple(f"{name}." for name, block in self.model.named_modules() if is_delta_net(block))
        added = {name for name in own if name.startswith(blocks) and name.endswith((".down", ".up"))}
        if added.isdisjoint(tensors):
            own = {name: tensor for name, tensor in own.items() if name not in added}
        if {name: t.shape for name, t in own.items()} != {name: t.shape for name, t in tensors.items()}:
            raise UserError("The checkpoint does not fit the base model. Has the base model been replaced?")
        for name, tensor in own.items():
            tensor.copy_(tensors[name])

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Inside, the model is the base model, bit for bit, and takes no gradient."""
        value, self.head.value = self.head.value, None
        self._enable(False)
        try:
            with torch.no_grad():
                yield
        finally:
            self.head.value = value
            self._enable(True)

    def _enable(self, enabled: bool) -> None:
        for lora in self.loras.values():
            lora.enable_adapters(enabled)
        for norm in self.offsets.values():
            norm.enabled = enabled

    def _adapt(self, adapter: AdapterConfig) -> None:
        trained_norms = norms(self.model) if adapter.norms else {}
        self.peft = get_peft_model(self.model, lora_config(self.model, adapter)).eval()
        self.loras = {name: m for name, m in self.model.named_modules() if isinstance(m, LoraLayer)}
        fuse_adapters(self.loras.values())
        if bare := bare_layers(self.model):
            log.warning(
                "No adapter fits %d of the layers, such as %s: they have no attention.", len(bare), bare[0]
            )
        for name, norm in trained_norms.items():
            self.offsets[name] = NormOffset(norm.get_parameter("weight"))
            parametrize.register_parametrization(norm, "weight", self.offsets[name])
        if adapter.value_head:
            value = ValueHead(self.head.hidden_size, self.head.vocabulary, adapter.rank, adapter.alpha)
            self.head.value = value.to(self.device)

    @torch.no_grad()
    def _check_logits(self, tolerance: float) -> None:
        probe = (5, 6, 7, 8)
        expected = self.model(input_ids=torch.tensor([probe], device=self.device), use_cache=False).logits[0]
        hidden = self.backbone.plain(probe)
        fits = hidden.shape[-1] == self.head.hidden_size
        if not fits or not relative_error(self.head.prior(hidden), expected) < tolerance:
            raise UserError(
                f"{type(self.model).__name__} is not supported: its logits are not a scaled or capped "
                "projection of its last hidden states."
            )
