"""Lets sio measure a model that the caller has already loaded, and gives the model back unchanged.

`Policy` freezes weights, swaps the attention and replaces forwards. `LoadedSource.borrowed` undoes all that.
"""

from collections.abc import Iterator, Sequence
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
from sio.model.policy import PROBE_TOKENS, Policy, probe_tolerance
from sio.model.source import ModelSource
from sio.support.errors import UserError
from sio.support.seeds import digest

_IDENTITY_ROWS_PER_CALL = 256


def source_of(model: object, tokenizer: object, trust_remote_code: bool, revision: str | None) -> ModelSource:
    """Returns the source for a hub id, a folder, or a loaded model with its tokenizer."""
    if isinstance(model, str | Path):
        return ModelSource(str(model), trust_remote_code, revision)
    return LoadedSource(model, tokenizer)


class LoadedSource(ModelSource):
    """A `ModelSource` whose model is an object in this process, and not files."""

    def __init__(self, model: object, tokenizer: object) -> None:
        # PEFT, torch.compile and DDP each wrap the transformers model in another module.
        self._modules = list(model.modules()) if isinstance(model, nn.Module) else []
        inner = next((module for module in self._modules if isinstance(module, PreTrainedModel)), None)
        if inner is None or not inner.can_generate() or getattr(inner.config, "is_encoder_decoder", False):
            raise UserError(
                f"The model is a name, a folder or a causal language model, not a {type(model).__name__}."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise UserError("A loaded model needs its tokenizer too: tokenizer=...")
        devices = sorted({str(parameter.device) for parameter in inner.parameters()})
        if len(devices) > 1 or "meta" in devices:
            raise UserError(f"A loaded model must be on one device, and this is on {', '.join(devices)}.")
        self.model = inner
        self.tokenizer = deepcopy(tokenizer)  # each call of a tokenizer resets its padding and truncation
        self.config = inner.config
        self.base = f"{inner.name_or_path or type(inner).__name__} (loaded)"
        self.checkpoint = None
        self.revision = None
        self.trust_remote_code = False

    def fingerprint(self) -> str:
        """Digests the weights in memory, which may have been trained since they were read."""
        checksum = 0
        for parameter in self.model.parameters():
            as_bytes = parameter.detach().reshape(-1).contiguous().view(torch.uint8)
            checksum = crc32(as_bytes.cpu().numpy(), checksum)
        adapters = [
            (module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
            for module in self._modules
            if isinstance(module, BaseTunerLayer)
        ]
        return digest(checksum, self.config.to_json_string(), repr(adapters), self.tokenizer.chat_template)

    def _generation_config(self) -> Any:
        return self.model.generation_config

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Restores every attribute on leaving, including the mode, forwards, hooks and attention."""
        snapshots = [(state, dict(state)) for state in _mutable_state(self._modules)]
        trainable = [parameter for parameter in self._modules[0].parameters() if parameter.requires_grad]
        try:
            yield
        finally:
            for state, snapshot in snapshots:
                if list(map(id, state.values())) != list(map(id, snapshot.values())):
                    state.clear()
                    state.update(snapshot)
            for module in self._modules:
                if type(module) is _CustomForwardLinear:
                    module.__class__ = nn.Linear  # type: ignore[assignment]
            for parameter in trainable:
                parameter.requires_grad_(True)

    def policy(self, device: torch.device, dtype: torch.dtype) -> Policy:
        """Returns the model as a policy, which may be used only inside `borrowed`."""
        with_adapters = next(
            (module for module in self._modules if isinstance(module, PeftModel)), self.model
        )
        with_adapters.eval()
        if with_adapters is not self.model or not _is_plain_linear(self.model.get_output_embeddings()):
            self._unwrap(with_adapters, device, dtype)
        for module in self._modules:
            if type(module) is nn.Linear and "forward" in vars(module):
                module.__class__ = _CustomForwardLinear
        return Policy(self.model)

    @torch.no_grad()
    def _unwrap(self, with_adapters: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        """Makes the head a plain linear layer, and checks that the bare model then gives the same logits."""
        probe = torch.tensor([PROBE_TOKENS], device=device)
        expected = with_adapters(input_ids=probe, use_cache=False).logits
        head = self.model.get_output_embeddings()
        if not _is_plain_linear(head):
            self.model.set_output_embeddings(_as_plain_linear(head, self.model))
        logits = self.model(input_ids=probe, use_cache=False).logits
        if logits.shape != expected.shape or not relative_error(logits, expected) < probe_tolerance(dtype):
            raise UserError(
                "This model's adapter adds to the prompt, or its head is not linear. sio can measure LoRA "
                "and the like."
            )


class _CustomForwardLinear(nn.Linear):
    """Marks a layer whose forward the caller has replaced. Fast paths take only exactly `nn.Linear`."""


def _mutable_state(modules: Sequence[nn.Module]) -> list[dict[Any, Any]]:
    """Returns the attribute dicts of the modules and their configs, and the dicts that modules hold."""
    states = []
    for module in modules:
        states.append(vars(module))
        for value in vars(module).values():
            if isinstance(value, PreTrainedConfig):
                states.append(vars(value))
            elif isinstance(value, dict):  # such as its hooks, buffers and children
                states.append(value)
    return states


def _is_plain_linear(head: nn.Module) -> bool:
    return type(head) is nn.Linear and "forward" not in vars(head) and not head._forward_hooks


def _as_plain_linear(head: nn.Module, model: PreTrainedModel) -> nn.Linear:
    """Recovers the head's weight and bias by applying it to the identity matrix and to zero.

    Scoring reads the head's weight directly, and would otherwise miss an adapter on it.
    """
    hidden_size = model.get_output_embeddings().weight.shape[1]
    identity = torch.eye(hidden_size, dtype=model.dtype, device=model.device)
    bias = head(torch.zeros_like(identity[:1]))[0]
    transposed_weight = torch.cat([head(rows) - bias for rows in identity.split(_IDENTITY_ROWS_PER_CALL)])
    linear = nn.Linear(hidden_size, len(bias), device="meta")
    linear.weight = nn.Parameter(transposed_weight.T.contiguous())
    linear.bias = nn.Parameter(bias)
    return linear
