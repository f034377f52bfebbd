"""Names the architectures that serving engines run only with the head tied to the embeddings.

vLLM refuses such a model with a head of its own, or drops that head, and llama.cpp drops it. A value head is
merged into the head, so it would be lost.
"""

_MODEL_TYPES = ("cohere", "cohere2", "gemma", "gemma2")


def is_served_tied(model_type: str) -> bool:
    return model_type in _MODEL_TYPES
