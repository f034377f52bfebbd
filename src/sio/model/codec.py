"""Between a task's text and one model's tokens."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import NamedTuple

from jinja2 import TemplateError

from sio.data.dataset import TaskData
from sio.data.odd import OddRow
from sio.model.packed.forest import Ids
from sio.model.source import Source
from sio.prompts.question import Message, Question
from sio.prompts.variant import INPUT_CUE, SEPARATOR, Prompt, Variant, fold_system
from sio.support.errors import UserError
from sio.support.seeds import digest

# Some chat templates write today's date into the prompt. They get a fixed one.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2024, 7, 26)


class Problem(NamedTuple):
    """A question, ready to put to a model."""

    codec: "Codec"
    question: Question
    prompts: list[Prompt]
    draw: str
    """The same for problems that have the same demonstrations in the same orders."""
    labels: list[Ids]
    """In a choice task, the responses to choose from."""

    @property
    def ids(self) -> list[Ids]:
        return [prompt.ids for prompt in self.prompts]

    def gold(self) -> Ids:
        """The response that the data gives, with its terminator."""
        assert self.question.solution is not None
        return self.codec.response(self.question.solution)


class Codec:
    def __init__(self, source: Source, data: TaskData) -> None:
        self.tokenizer, self.context, self.data = source.tokenizer, source.context, data
        self.chat = data.task.chat and self.tokenizer.chat_template is not None
        template = self.tokenizer.get_chat_template() if self.chat else ""
        self._template = _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template)
        self.stop_ids = source.stop_ids()
        self.stop_text = None if self.chat else SEPARATOR
        self._plain_text = cache(lambda token: self.tokenizer.decode([token]))
        self._probe = self.render(Variant.of(data.task.frame, (), Question("Q")))
        self._lead, self._end = self._around_a_turn() if self.chat else (" ", ())
        self.stop_ids.update(self._end)
        self.labels = self._distinct(data.task.labels or (), "Two labels")

    def problem(self, question: Question, count: int, max_new_tokens: int, *draw: object) -> Problem:
        """`count` renderings that differ as the model sees them, each leaving room to respond."""
        labels = self.labels_for(question)
        room = max(map(len, labels)) if self.data.task.kind == "choice" else max_new_tokens

        def tokens(variant: Variant) -> Ids:
            ids = self.encode(self.render(variant))
            self.check_fits(question, len(ids), room)
            return ids

        found = self.data.variants(question, count, draw, tokens)
        prompts = [Prompt(variant, self.render(variant), ids) for ids, variant in found.items()]
        return Problem(self, question, prompts, digest(*draw), labels)

    def labels_for(self, question: Question) -> list[Ids]:
        if not (question.options or question.positions):
            return self.labels
        return self._distinct(self.data.rule_for(question).labels, f"Two options of {question.place}")

    def check_fits(self, question: Question, prompt: int, response: int) -> None:
        if self.context is not None and prompt + response > self.context:
            raise OddRow(
                f"The prompt for {question.place} has {prompt} tokens and its response may take {response}, "
                f"but the model's context is {self.context}. Lower --shots or the limit on new tokens, "
                "or shorten the long rows."
            )

    def render(self, variant: Variant) -> str:
        return self._apply_template(variant.messages(), open_turn=True) if self.chat else variant.text()

    def encode(self, text: str) -> Ids:
        # A chat template writes its own BOS.
        return tuple(self.tokenizer(text, add_special_tokens=not self.chat, verbose=False)["input_ids"])

    def response(self, text: str) -> Ids:
        """A whole response with its terminator, tokenised as it would be after a prompt."""
        text = self._lead + (text if self.chat else text + SEPARATOR + INPUT_CUE)
        prompt, whole = self.encode(self._probe), self.encode(self._probe + text)
        ids = whole[len(prompt) :]
        if whole[: len(prompt)] != prompt:
            ids = tuple(self.tokenizer(text, add_special_tokens=False)["input_ids"])
        ids += self._end
        return next((ids[:n] for n in range(1, len(ids)) if self.finished(ids[:n])), ids)

    def finished(self, ids: Ids | list[int]) -> bool:
        """Whether the last token ends the response."""
        if ids[-1] in self.stop_ids:
            return True
        return self.stop_text is not None and self.stop_text in "".join(map(self._plain_text, ids[-2:]))

    def decode(self, ids: Ids) -> str:
        text: str = self.tokenizer.decode([token for token in ids if token not in self.stop_ids])
        return (text.split(self.stop_text)[0] if self.stop_text else text).strip()

    def _distinct(self, labels: Sequence[str], subject: str) -> list[Ids]:
        responses = [self.response(label) for label in labels]
        if len(set(responses)) < len(responses):
            raise OddRow(f"{subject} have the same tokens in this model's vocabulary. Rename one.")
        return responses

    def _apply_template(self, messages: list[Message], open_turn: bool) -> str:
        def apply(turns: list[Message]) -> str:
            return self.tokenizer.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=open_turn,
                enable_thinking=self.data.task.thinking,
                chat_template=self._template,
            )

        try:
            text = apply(messages)
            if messages[0]["content"] in text:
                return text
        except TemplateError:
            pass  # some templates refuse a system turn, and others drop it
        try:
            return apply(fold_system(messages))
        except TemplateError as error:
            raise UserError(f"The model's chat template refused the prompt ({error}). Try --raw.") from None

    def _around_a_turn(self) -> tuple[str, Ids]:
        """The white space that the template puts before a response, and the token that it ends one with."""
        marker = "SIO-RESPONSE"
        turns = [
            *Variant.of(self.data.task.frame, (), Question("Q")).messages(),
            Message(role="assistant", content=marker),
        ]
        before, _, after = self._apply_template(turns, open_turn=False).rpartition(marker)
        lead = before.removeprefix(self._probe)
        special = self.stop_ids | set(self.tokenizer.added_tokens_decoder)
        closing = [t for t in self.encode(after) if t in special and self._plain_text(t).strip()]
        return lead if lead.isspace() else "", tuple((closing or sorted(self.stop_ids))[:1])
