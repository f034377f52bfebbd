"""Opens a model from a hub id or a folder, with or without a trained checkpoint, and identifies it."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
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
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file, extract_commit_hash

from sio.model.policy import Policy
from sio.model.settings import AdapterConfig
from sio.support.errors import UserError
from sio.support.files import file_digest, user_path
from sio.support.seeds import digest

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_IDENTIFYING_FILES = ("*config.json", "tokenizer.*", "chat_template.*")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_DEQUANTISED_METHODS = ("fp8", "mxfp4")
"""Transformers unpacks these on a CPU. On a recent GPU it would keep them packed, with no backward pass."""


def quantisation_method(config: PreTrainedConfig) -> str | None:
    quantisation = getattr(config, "quantization_config", None)
    if not quantisation:
        return None
    return dict(quantisation).get("quant_method", "bitsandbytes")  # its early configs name no method


def optional_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """Returns the path of a file in a model's folder or hub repository, or None if it has no such file."""
    path = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    return None if path is None else Path(path)


class AdapterCheckpoint(NamedTuple):
    """Trained adapters, to be put on a base model."""

    run: Path  # the run's folder
    file: Path
    adapter: AdapterConfig
    read: Callable[[], Mapping[str, torch.Tensor]]


class ModelSource:
    """A model that can be loaded. Making one reads the config and the tokenizer, but no weights.

    Attributes:
        base: The base model's hub id, or the absolute path of its folder.
        revision: The commit that a hub id resolved to. A folder has none.
    """

    def __init__(
        self,
        name: str | Path,
        trust_remote_code: bool = False,
        revision: str | None = None,
        checkpoint: AdapterCheckpoint | None = None,
    ) -> None:
        if str(name).startswith("~"):
            name = user_path(name)
        is_folder = Path(name).is_dir()
        if not is_folder and not _HUB_ID.fullmatch(str(name)):
            raise UserError(
                f"Cannot load the model '{name}': there is no folder of that name, and it is no hub id."
            )
        if is_folder and revision is not None:
            raise UserError(f"--revision names a commit on the hub, and {name} is a folder.")
        self.base = str(Path(name).resolve()) if is_folder else str(name)
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code

        options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        with self._explaining_errors():
            self.config = AutoConfig.from_pretrained(self.base, **options)
            # BART and its relatives are in the mapping too, as a decoder without its encoder.
            is_known = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING or trust_remote_code
            if not is_known or getattr(self.config, "is_encoder_decoder", False):
                raise ValueError(f"{self.config.model_type} is not a causal language model")
            self.tokenizer = AutoTokenizer.from_pretrained(self.base, **options)
            config_file = cached_file(self.base, "config.json", revision=revision)
        self._folder = Path(config_file).parent
        # The commit is pinned now, since a branch may move before the weights are read.
        self.revision: str | None = None if is_folder else extract_commit_hash(config_file, None)

    @property
    def context(self) -> int | None:
        """The most tokens that the model can read, if its config says."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @cached_property
    def weights(self) -> str | None:
        """A digest of the base weights' files. A hub model has none until they are downloaded."""
        files = sorted(self._folder.glob("model*.safetensors")) or sorted(self._folder.glob("*.safetensors"))
        return digest(list(map(file_digest, files))) if files else None

    @property
    def quantised(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    def fingerprint(self) -> str:
        """Returns a digest that changes when the weights, config, tokenizer or checkpoint do."""
        files = []
        if not self.revision:  # a commit already stands for these
            for pattern in _IDENTIFYING_FILES:
                files += sorted(self._folder.glob(pattern))
        if self.checkpoint:
            files.append(self.checkpoint.file)
        return digest(self.revision or self.weights, [file_digest(file) for file in files if file.exists()])

    def stop_ids(self) -> set[int]:
        """Returns every id that ends a response. Gemma, for one, names its end of turn in only one file."""
        stop_ids: set[int] = set()
        for settings in (
            self.tokenizer,
            self.config,
            self.config.get_text_config(),
            self._generation_config(),
        ):
            declared = getattr(settings, "eos_token_id", None)
            if declared is not None:
                stop_ids.update(declared if isinstance(declared, list) else [declared])
        return stop_ids

    def processor_files(self) -> list[Path]:
        """Returns the files that a multimodal model needs, beside its tokenizer, for a server to load it."""
        if not hasattr(self.config, "vision_config"):
            return []
        with self._explaining_errors():
            files = [optional_file(self.base, name, self.revision) for name in _PROCESSOR_FILES]
        return [file for file in files if file is not None]

    def base_model(self, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
        """Loads the base model's weights, from safetensors files only."""
        options: dict[str, Any] = {}
        if quantisation_method(self.config) in _DEQUANTISED_METHODS:
            options["config"] = deepcopy(self.config)
            options["config"].quantization_config["dequantize"] = True
        with self._explaining_errors():
            model, report = AutoModelForCausalLM.from_pretrained(
                self.base,
                revision=self.revision,
                trust_remote_code=self.trust_remote_code,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
            missing = sorted(report["missing_keys"])
            if missing:
                raise ValueError(
                    f"its files lack {len(missing)} weights, such as {missing[0]}, which would be random"
                )
        return model

    def policy(self, device: torch.device, dtype: torch.dtype) -> Policy:
        """Loads the model, with its checkpoint if it has one."""
        if self.checkpoint is None:
            return Policy(self.base_model(device, dtype))
        weights = self.checkpoint.read()
        policy = Policy(self.base_model(device, dtype), self.checkpoint.adapter)
        policy.load(weights)
        return policy

    def borrowed(self) -> AbstractContextManager[None]:
        """Wrap all use of the policy in this. It restores a model that belongs to the caller."""
        return nullcontext()

    def _generation_config(self) -> GenerationConfig | None:
        """A model need not have one. A damaged one is an error, since it may name the only stop token."""
        with self._explaining_errors():
            if optional_file(self.base, "generation_config.json", self.revision) is None:
                return None
            return GenerationConfig.from_pretrained(self.base, revision=self.revision)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            reason = str(error).strip().split("\n")[0]
            if "trust_remote_code" in str(error):
                reason = "it needs code from its own repository. Pass --trust-remote-code to run that code."
            raise UserError(f"Cannot load the model '{self.base}': {reason}") from None
