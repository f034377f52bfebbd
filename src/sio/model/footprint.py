"""How much memory training takes, estimated from a model's config alone."""

from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig

from sio.model.adapters import lora_config
from sio.model.config import Adapter, Memory


def training_gigabytes(
    config: PreTrainedConfig, adapter: Adapter, memory: Memory, prompt: int, response: int, variants: int
) -> dict[str, float]:
    """For one process in bfloat16, given the longest prompt and response in tokens."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    model.tie_weights()
    text = config.get_text_config()
    width, layers, heads = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
    adapted = [model.get_submodule(name) for name in lora_config(model, adapter).target_modules]
    adapted += [model.get_output_embeddings()] if adapter.value_head else []
    trained = adapter.rank * sum(sum(module.weight.shape) for module in adapted)
    head_size = getattr(text, "head_dim", None) or width // heads
    cached = 2 * layers * getattr(text, "num_key_value_heads", heads) * head_size  # numbers a token
    a_layer = 16 * width + 4 * (getattr(text, "intermediate_size", None) or 4 * width)
    kept = layers * width + a_layer if memory.checkpointing else layers * a_layer
    tokens = max(memory.batch_tokens, variants * response) + max(memory.batch_tokens, variants * prompt)
    sizes = {
        "weights": 2 * sum(parameter.numel() for parameter in model.parameters()),
        "adapters and optimiser": 16 * trained,
        # The prompts' keys are held in bfloat16, and in float32 beside their gradient.
        "update": 2 * kept * tokens + 10 * cached * max(memory.batch_tokens, variants * prompt),
        "logit chunks": 4 * 16 * 2**27,
        "sampling (between updates)": 2 * cached * (memory.sampling_rows * response + 2 * variants * prompt),
    }
    return {name: size / 2**30 for name, size in sizes.items()}
