"""Tiny random models of real classes, and a tokenizer for them."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from sio.model.packed.scoring import ScoringGroup, response_log_probs
from sio.model.policy import Policy
from sio.model.settings import AdapterConfig

VOCABULARY = 352  # more than the tokenizer has, as in Qwen
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
ALWAYS_THINKS = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
CHANNELS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}"
    "{% if m.role == 'assistant' %}<channel>final{% endif %}<message>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{% endif %}"
)

_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_SHAPE = _IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
}
_WINDOWED = _SHAPE | {
    "head_dim": 8,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DELTA_NET = _SHAPE | {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHORT_CONTEXT = 36
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_SHAPE, tie_word_embeddings=True, attention_dropout=0.3),
    "qwen3": lambda: hf.Qwen3Config(**_SHAPE, head_dim=8),
    "gemma3": lambda: hf.Gemma3TextConfig(**_WINDOWED),
    "gemma3_multimodal": lambda: hf.Gemma3Config(
        text_config=_WINDOWED,
        vision_config=_VISION | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    ),
    "gpt2": lambda: hf.GPT2Config(**_IDS, n_embd=32, n_layer=2, n_head=4, initializer_range=0.15),
    "gemma2": lambda: hf.Gemma2Config(**_WINDOWED, final_logit_softcapping=2.0, attn_logit_softcapping=0.5),
    "granite": lambda: hf.GraniteConfig(**_SHAPE, logits_scaling=3.0),
    "cohere": lambda: hf.CohereConfig(**_SHAPE, logit_scale=0.3),
    "mistral": lambda: hf.MistralConfig(**_SHAPE, sliding_window=5),
    "phi3": lambda: hf.Phi3Config(
        **_SHAPE, original_max_position_embeddings=SHORT_CONTEXT, rope_parameters=dict(_LONG_ROPE)
    ),
    # These cannot share prefixes: they have attention code of their own, convolutions, chunks or recurrence.
    "llama4": lambda: hf.Llama4TextConfig(
        **_SHAPE, head_dim=8, intermediate_size_mlp=48, num_local_experts=2
    ),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(**_DELTA_NET),
    "qwen3_next": lambda: hf.Qwen3NextConfig(**_DELTA_NET, **_EXPERTS, experts_implementation="eager"),
    "bloom": lambda: hf.BloomConfig(**_IDS, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.15),
    "lfm2": lambda: hf.Lfm2Config(**_SHAPE, layer_types=["conv", "full_attention"], block_multiple_of=16),
}
MAIN_FAMILIES = ["llama", "qwen3", "gemma3", "gemma3_multimodal", "gpt2"]
UNSHARED = ["bloom", "lfm2", "llama4", "qwen3_5", "qwen3_next"]
ADAPTER = AdapterConfig(rank=4, alpha=3)


def model(family, dtype=torch.float32, **shape):
    torch.manual_seed(0)
    config = CONFIGS[family]()
    config.update(shape)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(dtype).eval()


def policy(family, adapter=ADAPTER, dtype=torch.float32, device="cpu"):
    """With adapters far from zero, where a mistake in any of them shows."""
    built = Policy(model(family, dtype).to(device), adapter)
    nudge(built, 0.1, seed=1)
    return built


@torch.no_grad()
def nudge(policy, size, seed):
    generator = torch.Generator().manual_seed(seed)
    for tensor in policy.trainable().values():
        tensor += size * torch.randn(tensor.shape, generator=generator).to(tensor.device)


def tokenizer(chat_template=CHAT_TEMPLATE):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    corpus = ["user assistant system Input: Output: the hello good bad is it 10 Label text as one of\n\n"] * 3
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "</s>", "<turn>", "<end>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(corpus, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=chat_template,
    )


def save(folder, family="llama", chat_template=CHAT_TEMPLATE, stop_ids=None, **shape):
    """`stop_ids` makes a random model end its responses soon."""
    built = model(family, **shape)
    if stop_ids is not None:
        built.generation_config.eos_token_id = list(stop_ids)
    built.save_pretrained(folder)
    tokenizer(chat_template).save_pretrained(folder)
    return folder


def save_encoder(folder):
    """Its vectors are little more than bags of tokens."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = hf.BertModel(hf.BertConfig(**_VISION | {"hidden_size": 64}, vocab_size=VOCABULARY))
    torch.nn.init.zeros_(built.embeddings.position_embeddings.weight)
    built.save_pretrained(folder)
    tokenizer(chat_template=None).save_pretrained(folder)
    return folder


def one_token_later(phi3):
    """Moves LongRoPE's switch, for an oracle that also reads the token that it predicts."""
    config = phi3.config
    config.original_max_position_embeddings += 1
    config.rope_parameters["original_max_position_embeddings"] += 1


def ids(rng, length):
    return tuple(rng.randrange(4, VOCABULARY) for _ in range(length))


class NoFloat64(torch.Tensor):
    """As on Apple's GPUs, nothing built from it may be float64 until it has gone to the CPU."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, cls) and result.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        return result


def label_log_probs(policy, prompts, labels, budget):
    """Each label's log-prob after each prompt, by the packed path."""
    return response_log_probs(policy, [ScoringGroup(prompts, labels)], budget)[0]
