"""Where a model comes from: a hub id or a model folder, with or without a trained checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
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
from sio.model.settings import AdapterConfig
from sio.support.errors import UserError
from sio.support.files import file_digest, user_path
from sio.support.seeds import digest


class Checkpoint(NamedTuple):
    run: Path
    file: Path
    adapter: AdapterConfig
    read: Callable[[], Mapping[str, torch.Tensor]]


class ModelSource:
    """Opening one reads the config and the tokenizer, and no weights."""

    def __init__(
        self,
        name: str | Path,
        trust_remote_code: bool = False,
        revision: str | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.checkpoint, name = checkpoint, user_path(name) if str(name).startswith("~") else name
        if not Path(name).is_dir() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(name)):
            raise UserError(
                f"Cannot load the model '{name}': there is no folder of that name, and it is no hub id."
            )
        if revision is not None and Path(name).is_dir():
            raise UserError(f"--revision names a commit on the hub, and {name} is a folder.")
        self.base = str(Path(name).resolve()) if Path(name).is_dir() else str(name)
        self.trust_remote_code = trust_remote_code
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._loading():
            self.config = AutoConfig.from_pretrained(self.base, **self._options)
            # BART and its kin are in the mapping too, as a decoder without its encoder.
            known = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING or trust_remote_code
            if not known or getattr(self.config, "is_encoder_decoder", False):
                raise ValueError(f"{self.config.model_type} is not a causal language model")
            self.tokenizer = AutoTokenizer.from_pretrained(self.base, **self._options)
            config = cached_file(self.base, "config.json", revision=revision)
        self._folder = Path(config).parent
        self.revision: str | None = None if Path(self.base).is_dir() else extract_commit_hash(config, None)
        self._options["revision"] = self.revision  # a branch may move before the weights are read
        self.context: int | None = getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def weights(self) -> str | None:
        """A digest of the base weights, wherever they lie. A hub model has none until it is downloaded."""
        files = sorted(self._folder.glob("model*.safetensors")) or sorted(self._folder.glob("*.safetensors"))
        return digest(list(map(file_digest, files))) if files else None

    @property
    def quantised(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    def fingerprint(self) -> str:
        """Changes when anything behind the name does: weights, config, tokenizer or checkpoint."""
        patterns = () if self.revision else ("*config.json", "tokenizer.*", "chat_template.*")
        files = [file for pattern in patterns for file in sorted(self._folder.glob(pattern))]
        files += [self.checkpoint.file] if self.checkpoint else []
        return digest(self.revision or self.weights, [file_digest(file) for file in files if file.exists()])

    def dated_fingerprint(self) -> str:
        """From file times, as earlier evaluations hold it."""
        files = [
            *sorted(Path(self.base).glob("*.safetensors")),
            *([self.checkpoint.file] if self.checkpoint else []),
        ]
        return digest(
            self.revision, [(file.name, file.stat().st_mtime_ns) for file in files if file.exists()]
        )

    def stop_ids(self) -> set[int]:
        """Every id that ends a response. Gemma, for one, declares its turn's end in one file only."""
        holders = [self.tokenizer, self.config, self.config.get_text_config(), self._generation_config()]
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
            model, report = AutoModelForCausalLM.from_pretrained(
                self.base,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                output_loading_info=True,
                **self._options,
            )
            if missing := sorted(report["missing_keys"]):
                raise ValueError(
                    f"its files lack {len(missing)} weights, such as {missing[0]}, which would be random"
                )
        return model

    def policy(self, device: torch.device, dtype: torch.dtype) -> Policy:
        """The model as it stands: with its checkpoint, if it has one."""
        if self.checkpoint is None:
            return Policy(self.base_model(device, dtype))
        weights = self.checkpoint.read()
        policy = Policy(self.base_model(device, dtype), self.checkpoint.adapter)
        policy.load(weights)
        return policy

    def borrowed(self) -> AbstractContextManager[None]:
        """Around all use of its policy. It matters where the model is the caller's own."""
        return nullcontext()

    def _generation_config(self) -> GenerationConfig | None:
        with suppress(OSError):
            return GenerationConfig.from_pretrained(self.base, revision=self.revision)
        return None

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            reason = str(error).strip().split("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it needs code from its own repository. Pass --trust-remote-code to run that code."
            raise UserError(f"Cannot load the model '{self.base}': {reason}") from None
