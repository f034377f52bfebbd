"""A model that the caller has loaded. sio borrows it, and gives it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sio.losses.precision import relative_error
from sio.model.policy import Policy
from sio.model.source import ModelSource
from sio.support.errors import UserError
from sio.support.seeds import digest


def source_of(model: object, tokenizer: object, trust_remote_code: bool, revision: str | None) -> ModelSource:
    named = isinstance(model, str | Path)
    return ModelSource(str(model), trust_remote_code, revision) if named else LoadedSource(model, tokenizer)


class LoadedSource(ModelSource):
    def __init__(self, model: object, tokenizer: object) -> None:
        # PEFT, torch.compile and DDP each wrap the model in a module of their own.
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        inner = next((own for own in modules if isinstance(own, PreTrainedModel)), None)
        if inner is None or not inner.can_generate() or getattr(inner.config, "is_encoder_decoder", False):
            raise UserError(
                f"The model is a name, a folder or a causal language model, not a {type(model).__name__}."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError("A loaded model needs its tokenizer too: tokenizer=...")
        if len(devices := {str(own.device) for own in inner.parameters()}) > 1 or "meta" in devices:
            raise UserError(
                f"A loaded model must be on one device, and this is on {', '.join(sorted(devices))}."
            )
        self._modules, self.model = modules, inner
        self.tokenizer = deepcopy(tokenizer)  # each call resets its padding and truncation
        self.config, self.checkpoint, self.revision, self.trust_remote_code = inner.config, None, None, False
        self.base = f"{inner.name_or_path or type(inner).__name__} (loaded)"
        self.context = getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def fingerprint(self) -> str:
        """From the weights themselves, which may have been trained since they were read."""
        checksum = 0
        for tensor in self.model.parameters():
            checksum = crc32(
                tensor.detach().reshape(-1).contiguous().view(torch.uint8).cpu().numpy(), checksum
            )
        layers = (own for own in self._modules if isinstance(own, BaseTunerLayer))
        adapters = [
            (own.active_adapters, own.disable_adapters, getattr(own, "scaling", None)) for own in layers
        ]
        return digest(checksum, self.config.to_json_string(), repr(adapters), self.tokenizer.chat_template)

    def dated_fingerprint(self) -> str:
        return ""

    def _generation_config(self) -> Any:
        return self.model.generation_config

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Every attribute is put back: the mode, forwards, hooks, buffers and attention among them."""
        holders = [vars(own) for own in self._modules]
        inner = [value for own in holders for value in own.values()]
        holders += [vars(own) for own in inner if isinstance(own, PreTrainedConfig)]
        holders += [own for own in inner if isinstance(own, dict)]
        saved = [(own, dict(own)) for own in holders]
        trained = [own for own in self._modules[0].parameters() if own.requires_grad]
        try:
            yield
        finally:
            for holder, content in saved:
                if [*map(id, holder.values())] != [*map(id, content.values())]:
                    holder.clear()
                    holder.update(content)
            for module in self._modules:
                if type(module) is _Patched:
                    module.__class__ = nn.Linear  # type: ignore[assignment]
            for parameter in trained:
                parameter.requires_grad_(True)

    def policy(self, device: torch.device, dtype: torch.dtype) -> Policy:
        """Only while it is `borrowed`."""
        probe = torch.tensor([[5, 6, 7, 8]], device=device)
        whole = next((own for own in self._modules if isinstance(own, PeftModel)), self.model).eval()
        with torch.no_grad():
            expected = whole(input_ids=probe, use_cache=False).logits
            if not _is_plain(head := self.model.get_output_embeddings()):
                self.model.set_output_embeddings(_as_linear(head, self.model))
            found = self.model(input_ids=probe, use_cache=False).logits
        tolerance = 1e-3 if dtype.itemsize >= 4 else 0.1
        if found.shape != expected.shape or not relative_error(found, expected) < tolerance:
            raise UserError(
                "This model's adapter adds to the prompt, or its head is not linear. sio can measure LoRA "
                "and the like."
            )
        for module in self._modules:
            if type(module) is nn.Linear and "forward" in vars(module):
                module.__class__ = _Patched
        return Policy(self.model)


class _Patched(nn.Linear):
    """Of a class of its own, so that no fast path replaces the caller's forward."""


def _is_plain(head: nn.Module) -> bool:
    return type(head) is nn.Linear and not ("forward" in vars(head) or head._forward_hooks)


def _as_linear(head: nn.Module, model: PreTrainedModel) -> nn.Linear:
    """Scoring reads the head's weight, and would miss an adapter on it."""
    width = model.get_output_embeddings().weight.shape[1]
    identity = torch.eye(width, dtype=model.dtype, device=model.device)
    bias = head(0 * identity[:1])[0]
    linear = nn.Linear(width, len(bias), device="meta")
    linear.weight = nn.Parameter(
        torch.cat([head(rows) - bias for rows in identity.split(256)]).T.contiguous()
    )
    linear.bias = nn.Parameter(bias)
    return linear
