"""Embeds texts with a sentence encoder, which helps to assign pseudo-labels and is never trained."""

import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors import SafetensorError

from sio.model.settings import NO_ENCODER
from sio.model.source import optional_file
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import bar

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_E5_PROMPT = "query: "
"""E5 models are trained with this prefix, and most of their configs do not say so."""
_MAX_TOKENS = 256
_BATCH_SIZE = 16


def embed(name: str, texts: Sequence[str], device: torch.device | str = "cpu") -> np.ndarray | None:
    """Embeds each text with the encoder's own pooling and prompt, without scaling it to unit length.

    `name` is a hub id or a folder. The result is [texts, dimensions], or None if the name is "none". An
    encoder that cannot be loaded is an error, since results without one are far worse.
    """
    if name.casefold() in (NO_ENCODER, ""):
        return None
    try:
        encoder = _load(name)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"Cannot load the encoder '{name}': {reason}. To go without one, which is less accurate, pass "
            "--encoder none (in training, --set teacher.encoder=none). If you know the class proportions, "
            "give them with --class-mix."
        ) from None

    prompt = _choose_prompt(name, encoder)
    by_length = np.argsort([len(text) for text in texts], kind="stable")  # so that batches need less padding
    vectors = []
    with bar("Encoding rows", len(texts)) as advance:
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = [texts[index] for index in by_length[start : start + _BATCH_SIZE]]
            vectors.append(encoder.encode(batch, prompt=prompt, device=str(device), show_progress_bar=False))
            advance(len(batch))
    return np.concatenate(vectors).astype(np.float64)[by_length.argsort()]


def _choose_prompt(name: str, encoder: "SentenceTransformer") -> str:
    """Takes the encoder's default prompt, or else its prompt for queries."""
    declared = encoder.prompts.get(encoder.default_prompt_name or "query")
    if declared:
        return declared
    return _E5_PROMPT if "e5-" in name.casefold() else ""


def _load(name: str) -> "SentenceTransformer":
    # The library takes seconds to import, and most jobs need no encoder.
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    location = str(user_path(name)) if name.startswith("~") else name
    _refuse_pickled_modules(location)
    encoder = SentenceTransformer(
        location,
        device="cpu",
        trust_remote_code=False,
        local_files_only=Path(location).is_dir(),  # or the library would look the path up on the hub
        model_kwargs={"dtype": torch.float32, "use_safetensors": True},
    )
    encoder.max_seq_length = min(_MAX_TOKENS, encoder.max_seq_length or _MAX_TOKENS)
    # Pseudo-labelling centres the vectors first, and only then scales them to unit length.
    if isinstance(encoder[-1], Normalize):
        del encoder[-1]
    encoder.encode(["a", "a b"], show_progress_bar=False)  # this fails if the tokenizer cannot pad
    return encoder


def _refuse_pickled_modules(location: str) -> None:
    """`use_safetensors` covers only the transformer. Other modules, such as Dense, would unpickle a file."""
    modules_file = optional_file(location, "modules.json")
    if modules_file is None:
        return
    for module in json.loads(modules_file.read_text(encoding="utf-8")):
        if module["type"].endswith((".Transformer", ".Pooling", ".Normalize")):
            continue
        folder = PurePosixPath(module["path"])
        if optional_file(location, str(folder / "model.safetensors")):
            continue
        if optional_file(location, str(folder / "pytorch_model.bin")):
            raise ValueError(f"the weights of its module '{folder}' are not in safetensors format")
