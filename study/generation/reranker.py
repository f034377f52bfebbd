"""A cross-encoder, as a baseline and as a source of harder distractors."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class Reranker:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSequenceClassification.from_pretrained(name)

    @torch.no_grad()
    def ranked(self, question: str, passages: Sequence[str]) -> list[int]:
        """Their indices, the most relevant first."""
        pairs = self.tokenizer([question] * len(passages), list(passages), padding=True, return_tensors="pt")
        order: list[int] = self.model(**pairs).logits[:, 0].argsort(descending=True).tolist()
        return order
