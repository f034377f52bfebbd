"""A sentence encoder, which helps to sort rows and is no part of the trained model."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from sio.model.settings import DEFAULT_ENCODER, NO_ENCODER
from sio.support.errors import UserError
from sio.support.files import user_path
from sio.support.progress import bar, log

_LEAD = "query: "
"""E5 is trained with it."""
_TOKENS, _BATCH = 256, 16


@torch.no_grad()
def embed(name: str, texts: Sequence[str], device: torch.device | str = "cpu") -> np.ndarray | None:
    """Each text's mean hidden state. None if no encoder is wanted, or the usual one cannot be had."""
    if name.casefold() in (NO_ENCODER, ""):
        return None
    try:
        model, tokenizer = _load(name)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        if name != DEFAULT_ENCODER:
            raise UserError(f"Cannot load the encoder '{name}': {reason}") from None
        log.warning(f"Cannot load the encoder {name}, so the rows are sorted less well. {reason}")
        return None
    model.to(device)
    lead, longest = _LEAD * ("e5-" in name.casefold()), min(_TOKENS, tokenizer.model_max_length)
    order, means = np.argsort([len(text) for text in texts], kind="stable"), []
    with bar("Encoding rows", len(texts)) as advance:
        for start in range(0, len(texts), _BATCH):
            own = [lead + texts[index] for index in order[start : start + _BATCH]]
            inputs = tokenizer(own, padding=True, truncation=True, max_length=longest, return_tensors="pt")
            weights = inputs.to(device)["attention_mask"][..., None]
            means.append(((model(**inputs)[0] * weights).sum(1) / weights.sum(1)).cpu())
            advance(len(own))
    return torch.cat(means).double().numpy()[order.argsort()]


def _load(name: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    place = str(user_path(name)) if name.startswith("~") else name
    tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    if tokenizer.pad_token is None:
        raise ValueError("it is no sentence encoder, as it has no padding token")
    options = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    return AutoModel.from_pretrained(place, **options).eval(), tokenizer
