"""A size says which model the benchmarks use, and how much work they do. Only `cpu` downloads anything."""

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
_TINY_SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.15,
}
_ORDINARY_TOKENS = range(100, 1000)
"""These ids are in every model's vocabulary, and none is a special token."""


@dataclass(frozen=True)
class BenchmarkSize:
    model: str | None = None
    """A hub id or a folder. Without one, `save_random_model` makes a model of `shape`."""
    shape: dict[str, Any] = field(default_factory=lambda: QWEN3_4B)
    """It also gives the shape of the head in the `objective` benchmarks."""
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    prompt_tokens: int = 1024
    responses: int = 14
    """The number of responses to each prompt."""
    response_tokens: int = 96
    peer_rows: int = 1
    """A peer's batch size in training."""
    peer_audit_rows: int = 2
    """A peer's batch size in an audit."""
    peer_slots: int = 1
    """The number of requests that llama.cpp takes at once. Each reads the shared prefix for itself."""
    peer_flash_attention: int = 0
    """1 turns on flash attention in llama.cpp."""
    peer_compiles: int = 0
    """1 lets vLLM compile the model."""
    orders: int = 24
    lists: int = 50
    """The number of questions with a list of passages."""
    sums: int = 48
    """The number of questions with a worked answer."""
    questions: int = 200
    objective_tokens: tuple[int, ...] = (512, 2048, 20_480)
    sst2: Path | None = None
    passages: Path | None = None
    mawps: Path | None = None
    gguf: str | None = None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def load_model(self) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=self.dtype, device_map=self.device)

    def load_policy(self) -> Policy:
        policy = Policy(self.load_model(), self.adapter)
        if self.memory.checkpointing:
            policy.backbone.checkpoint_layers()
        return policy


SIZES = {
    "cpu": BenchmarkSize("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpu": BenchmarkSize(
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
    "tiny": BenchmarkSize(
        shape=_TINY_SHAPE,
        prompt_tokens=24,
        responses=4,
        response_tokens=6,
        orders=2,
        questions=10,
        objective_tokens=(16, 64),
    ),
}


def random_model(size: BenchmarkSize) -> PreTrainedModel:
    torch.manual_seed(0)
    with torch.device(size.device):
        return AutoModelForCausalLM.from_config(Qwen3Config(**size.shape, eos_token_id=0), dtype=size.dtype)


def save_random_model(size: BenchmarkSize, folder: Path) -> str:
    """Its tokenizer is fitted to SST-2 if the size names that, so that prompts have a realistic length."""
    random_model(size).save_pretrained(folder)
    corpus = ["Input Output: negative positive"] * 1000  # repeated, so that each word becomes one token
    if size.sst2 is not None:
        corpus += (size.sst2 / "train.jsonl").read_text().splitlines()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        corpus, size.shape["vocab_size"], special_tokens=["</s>"], show_progress=False
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return str(folder)


def random_sequences(count: int, length: int, seed: int = 0) -> list[TokenIds]:
    """Returns sequences that share no prefix, which is the worst case for sio."""
    rng = random.Random(seed)
    first_tokens = _ORDINARY_TOKENS[:count]
    return [(first, *rng.choices(_ORDINARY_TOKENS, k=length - 1)) for first in first_tokens]
