"""The model and the amount of work, at three sizes. Only the default downloads anything."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast, Qwen3Config

from sio.model.packed.prefix_tree import TokenIds
from sio.model.policy import Policy
from sio.model.settings import AdapterConfig, MemoryConfig

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_TINY = {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.15}


@dataclass(frozen=True)
class Size:
    model: str | None = None
    """If none, `save_random_model` makes one of `shape`."""
    shape: dict[str, Any] = field(default_factory=lambda: QWEN3_4B)
    """Also that of the head in the objective's benchmark."""
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    prompt_tokens: int = 1024
    responses: int = 14
    """To each prompt."""
    response_tokens: int = 96
    peer_rows: int = 1
    """Sequences in one of a peer's training passes."""
    peer_audit_rows: int = 2
    peer_slots: int = 1
    """The requests that llama.cpp takes at once. Each reads the shared prefix for itself."""
    peer_flash_attention: int = 0
    peer_compiles: int = 0
    orders: int = 24
    lists: int = 50
    questions: int = 200
    objective_tokens: tuple[int, ...] = (512, 2048, 20_480)
    sst2: Path | None = None
    passages: Path | None = None
    gguf: str | None = None

    def load(self) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype, device_map=self.device)

    def policy(self) -> Policy:
        policy = Policy(self.load(), self.adapter)
        if self.memory.checkpointing:
            policy.backbone.checkpoint_layers()
        return policy


SIZES = {
    "cpu": Size("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpu": Size(
        device="cuda",
        dtype=torch.bfloat16,
        adapter=AdapterConfig(rank=32),
        memory=MemoryConfig(batch_tokens=16_384, checkpointing=True),
        prompt_tokens=2048,
        responses=16,
        response_tokens=4096,
        peer_rows=2,
        peer_audit_rows=128,
    ),
    "tiny": Size(
        shape=_TINY,
        prompt_tokens=24,
        responses=4,
        response_tokens=6,
        orders=2,
        questions=10,
        objective_tokens=(16, 64),
    ),
}


def random_model(size: Size) -> PreTrainedModel:
    torch.manual_seed(0)
    with torch.device(size.device):
        return AutoModelForCausalLM.from_config(Qwen3Config(**size.shape, eos_token_id=0), dtype=size.dtype)


def save_random_model(size: Size, folder: Path) -> str:
    """With a tokenizer fitted to SST-2, if that is at hand, so that its prompts have their usual length."""
    random_model(size).save_pretrained(folder)
    corpus = ["Input Output: negative positive"] * 1000
    if size.sst2 is not None:
        corpus += (size.sst2 / "train.jsonl").read_text().splitlines()
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(corpus, size.shape["vocab_size"], special_tokens=["</s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def token_ids(count: int, length: int, seed: int = 0) -> list[TokenIds]:
    """Sequences that share no prefix, which is the worst case for sio."""
    rng = random.Random(seed)
    return [(first, *rng.choices(range(100, 1000), k=length - 1)) for first in range(100, 100 + count)]
