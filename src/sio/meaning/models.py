"""Runs the two small pretrained models behind the local comparer, on the CPU.

Each is loaded when it is first needed, so importing this module imports neither torch nor transformers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from sio.support.errors import UserError
from sio.support.progress import bar

BATCH_SIZE = 32
Result = TypeVar("Result")


class Checkpoint(NamedTuple):
    name: str
    revision: str
    auto_class: str


class Inference(NamedTuple):
    """The probabilities that a premise entails and that it contradicts a hypothesis."""

    entailment: float
    contradiction: float


class AnswerSpan(NamedTuple):
    """Where in a text its answer is, in characters."""

    start: int
    end: int


class TextPairModel(ABC, Generic[Result]):
    """A model that reads two texts. It sees each distinct input once, in batches of similar length."""

    checkpoint: Checkpoint
    activity: str

    def __init__(self) -> None:
        self.results: dict[tuple[str, str], Result] = {}

    def run(self, inputs: Iterable[tuple[str, str]]) -> None:
        """Adds these inputs to `results`."""
        pending = sorted(set(inputs) - self.results.keys(), key=lambda texts: (len("".join(texts)), texts))
        if not pending:
            return
        tokenizer, model = _load(self.checkpoint)
        with bar(self.activity, len(pending)) as advance:
            for start in range(0, len(pending), BATCH_SIZE):
                batch = pending[start : start + BATCH_SIZE]
                firsts, seconds = map(list, zip(*batch, strict=True))
                self.results.update(
                    zip(batch, self._run_batch(tokenizer, model, firsts, seconds), strict=True)
                )
                advance(len(batch))

    @abstractmethod
    def _run_batch(
        self, tokenizer: Any, model: Any, firsts: list[str], seconds: list[str]
    ) -> Sequence[Result]:
        """One result for each pair of texts."""


class EntailmentModel(TextPairModel[Inference]):
    """Natural language inference (NLI) on a premise and a hypothesis."""

    checkpoint = Checkpoint(
        "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli",
        "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
        "AutoModelForSequenceClassification",
    )
    activity = "Comparing answers"

    def _run_batch(
        self, tokenizer: Any, model: Any, firsts: list[str], seconds: list[str]
    ) -> list[Inference]:
        # DeBERTa's positions are relative, so nothing has to be cut off.
        inputs = tokenizer(firsts, seconds, padding=True, split_special_tokens=True, return_tensors="pt")
        columns = [model.config.label2id[label] for label in Inference._fields]
        return [Inference(*row) for row in model(**inputs).logits.softmax(dim=-1)[:, columns].tolist()]


class AnswerExtractor(TextPairModel[AnswerSpan]):
    """Extractive question answering: finds the few words of a text that answer a question."""

    checkpoint = Checkpoint(
        "distilbert/distilbert-base-cased-distilled-squad",
        "564e9b582944a57a3e586bbb98fd6f0a4118db7f",
        "AutoModelForQuestionAnswering",
    )
    activity = "Reading answers"
    WINDOW_TOKENS = 512
    WINDOW_OVERLAP = 64
    MAX_SPAN_TOKENS = 20

    def _run_batch(
        self, tokenizer: Any, model: Any, firsts: list[str], seconds: list[str]
    ) -> list[AnswerSpan]:
        windows = tokenizer(
            firsts,
            seconds,
            truncation="only_second",
            max_length=self.WINDOW_TOKENS,
            stride=self.WINDOW_OVERLAP,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            split_special_tokens=True,
            padding=True,
            return_tensors="pt",
        )
        spans = [AnswerSpan(0, len(text)) for text in seconds]
        best_scores = [0.0] * len(seconds)
        for window, text_index in enumerate(windows["overflow_to_sample_mapping"].tolist()):
            in_text = [index for index, part in enumerate(windows.sequence_ids(window)) if part == 1]
            if not in_text:
                continue
            # One window at a time, so that memory does not grow with a text's length.
            outputs = model(windows["input_ids"][window : window + 1, : in_text[-1] + 2])
            scores = outputs.start_logits[0, in_text, None].double() + outputs.end_logits[0, None, in_text]
            scores = scores.exp().triu().tril(self.MAX_SPAN_TOKENS)
            if scores.max() > best_scores[text_index]:
                best_scores[text_index] = float(scores.max())
                first_token, last_token = divmod(int(scores.argmax()), len(in_text))
                offsets = windows["offset_mapping"][window, in_text].tolist()
                spans[text_index] = AnswerSpan(offsets[first_token][0], offsets[last_token][1])
        return spans


@cache
def _load(checkpoint: Checkpoint) -> tuple[Any, Any]:
    import torch
    import transformers

    options = {"revision": checkpoint.revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.name, **options)
        model = getattr(transformers, checkpoint.auto_class).from_pretrained(
            checkpoint.name, dtype=torch.float32, use_safetensors=True, **options
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Comparing free text needs the model {checkpoint.name}, which cannot be loaded: {reason} "
            f"Fetch it with `hf download {checkpoint.name} --revision {checkpoint.revision}`, "
            "or give --judge MODEL."
        ) from None
    return tokenizer, model.eval().requires_grad_(False)
