"""Separates a reasoning model's thought from the answer that follows it."""

THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("<|channel|>", "<|channel|>final<|message|>"),  # gpt-oss: every channel but the final one
)
"""The tag that opens a thought and the tag that closes it, for each family of models."""


def after_thought(response: str, thinking: bool = False) -> str | None:
    """Returns the text after the last thought, or None if a thought never ends.

    `thinking` says that the chat template opened a thought, which the response must then close.
    """
    ends = [response.rfind(closer) + len(closer) for _, closer in THOUGHTS if closer in response]
    if thinking and not ends:
        return None
    text = response[max(ends, default=0) :]
    if any(opener in text for opener, _ in THOUGHTS):
        return None
    return text.strip().removesuffix("<|return|>").removesuffix("<|end|>").strip()
