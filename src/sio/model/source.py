"""Where a model comes from: a hub id or a model folder, with or without a trained checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file, extract_commit_hash

from sio.model.policy import Policy
from sio.model.settings import Adapter
from sio.support.errors import UserError
from sio.support.seeds import digest


class Checkpoint(NamedTuple):
    run: Path
    file: Path
    adapter: Adapter
    read: Callable[[], Mapping[str, torch.Tensor]]


class Source:
    """Opening one reads the config and the tokenizer, and no weights."""

    def __init__(
        self,
        name: str | Path,
        trust_remote_code: bool = False,
        revision: str | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
            raise UserError(
                f"Cannot load the model '{name}': there is no folder of that name, and it is no hub id."
            )
        self.base = str(Path(name).resolve()) if Path(name).is_dir() else str(name)
        self.trust_remote_code = trust_remote_code
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._loading():
            self.config = AutoConfig.from_pretrained(self.base, **self._options)
            if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not trust_remote_code:
                raise ValueError(f"{self.config.model_type} is not a causal language model")
            self.tokenizer = AutoTokenizer.from_pretrained(self.base, **self._options)
            commit = extract_commit_hash(cached_file(self.base, "config.json", revision=revision), None)
        self.revision: str | None = None if Path(self.base).is_dir() else commit
        self.context: int | None = getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def fingerprint(self) -> str:
        """Changes when the weights behind the name do."""
        files = sorted(Path(self.base).glob("*.safetensors"))
        if self.checkpoint is not None:
            files.append(self.checkpoint.file)
        return digest(
            self.revision, [(file.name, file.stat().st_mtime_ns) for file in files if file.exists()]
        )

    def stop_ids(self) -> set[int]:
        """Every id that ends a response. Gemma, for one, declares its turn's end in one file only."""
        holders = [self.tokenizer, self.config, self.config.get_text_config()]
        with suppress(OSError):
            holders.append(GenerationConfig.from_pretrained(self.base, revision=self.revision))
        declared = [getattr(holder, "eos_token_id", None) for holder in holders]
        return {i for ids in declared if ids is not None for i in (ids if isinstance(ids, list) else [ids])}

    def processor_files(self) -> list[Path]:
        """What a multimodal model needs beside its tokenizer before a server will load it."""
        found = []
        for name in (
            ("preprocessor_config.json", "processor_config.json")
            if hasattr(self.config, "vision_config")
            else ()
        ):
            with suppress(OSError):
                found.append(cached_file(self.base, name, revision=self.revision))
        return [Path(file) for file in found if file]

    def base_model(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        with self._loading():
            return AutoModelForCausalLM.from_pretrained(
                self.base, dtype=dtype, device_map=device, use_safetensors=True, **self._options
            )

    def policy(self, device: torch.device, dtype: torch.dtype) -> Policy:
        """The model as it stands: with its checkpoint, if it has one."""
        if self.checkpoint is None:
            return Policy(self.base_model(device, dtype))
        weights = self.checkpoint.read()
        policy = Policy(self.base_model(device, dtype), self.checkpoint.adapter)
        policy.load(weights)
        return policy

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = str(error).strip().split("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it needs code from its own repository. Pass --trust-remote-code to run that code."
            raise UserError(f"Cannot load the model '{self.base}': {reason}") from None
