"""Between a task's text and one model's tokens."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from sio.answers.calls import NO_TOOL, canonical_calls, canonical_json
from sio.data.dataset import TaskData
from sio.model.chat_template import ChatTemplate
from sio.model.packed.prefix_tree import TokenIds, shared_length
from sio.model.source import ModelSource
from sio.model.special_tokens import EscapedText, SpecialTokenEscaper
from sio.prompts.question import Question
from sio.prompts.variant import INPUT_CUE, SEPARATOR, Prompt, Variant
from sio.support.errors import InvalidRow
from sio.support.progress import log
from sio.support.seeds import digest

_HOW_TO_CALL = 'To call one, answer with <tool_call>{"name": ..., "arguments": ...}</tool_call>.'


class TokenizedQuestion(NamedTuple):
    """A question, ready to put to a model."""

    prompt_encoder: "PromptEncoder"
    question: Question
    prompts: list[Prompt]
    draw: str
    """The same for problems that have the same demonstrations in the same orders."""
    labels: list[TokenIds]
    """In a choice task, the responses to choose from."""

    @property
    def ids(self) -> list[TokenIds]:
        return [prompt.ids for prompt in self.prompts]

    def gold(self) -> TokenIds:
        """The response that the data gives, with its terminator."""
        assert self.question.solution is not None
        return self.prompt_encoder.response(self.question.solution)


class PromptEncoder:
    def __init__(self, source: ModelSource, data: TaskData) -> None:
        self.tokenizer, self.context, self.data = source.tokenizer, source.context, data
        self.template = ChatTemplate(source, data.task)
        self.chat, self.stop_ids = self.template.chat, self.template.stop_ids
        self.stop_text = None if self.chat else SEPARATOR
        self._literals = SpecialTokenEscaper(self.tokenizer, self.stop_ids)
        self._plain_text = cache(lambda token: self.tokenizer.decode([token]))
        self._probe = self._escaped_prompt(Variant.of(data.task.frame, (), Question("Q")))
        self.labels = self._distinct(data.task.labels or (), "Two labels")
        self.unused = data.task.prompt.unused(served=False) if data.task.prompt else []
        """Warnings of what the task's prompt file asks for, and this model is not given."""
        if data.task.prompt and (change := self._departure()):
            self.unused.append(f"{data.task.prompt.name} cannot be given as it is written: {change}.")
        for warning in self.unused:
            log.warning(warning)

    def tokenize_question(
        self, question: Question, count: int, max_new_tokens: int, *draw: object
    ) -> TokenizedQuestion:
        """`count` renderings that differ as the model sees them, each leaving room to respond."""
        labels = self.labels_for(question)
        room = max(map(len, labels)) if self.data.task.kind == "choice" else max_new_tokens
        texts: dict[TokenIds, str] = {}

        def tokens(variant: Variant) -> TokenIds:
            ids = self.encode(text := self.render(variant))
            texts.setdefault(ids, text)
            self.check_fits(question, len(ids), room)
            return ids

        found = self.data.variants(question, count, draw, tokens)
        prompts = [Prompt(variant, texts[ids], ids) for ids, variant in found.items()]
        return TokenizedQuestion(self, question, prompts, digest(*draw), labels)

    def labels_for(self, question: Question) -> list[TokenIds]:
        if not (question.options or question.positions):
            return self.labels
        return self._distinct(self.data.answer_kind_for(question).labels, f"Two options of {question.place}")

    def check_fits(self, question: Question, prompt: int, response: int) -> None:
        if self.context is not None and prompt + response > self.context:
            raise InvalidRow(
                f"The prompt for {question.place} has {prompt} tokens and its response may take {response}, "
                f"but the model's context is {self.context}. Lower --shots or the limit on new tokens, "
                "or shorten the long rows."
            )

    def render(self, variant: Variant) -> str:
        """Give `encode` this very object: a copy no longer knows the user's text from the template's."""
        return EscapedText.of(self._escaped_prompt(variant))

    def encode(self, text: str) -> TokenIds:
        # A chat template writes its own BOS.
        return self._literals.encode(text, add_special_tokens=not self.chat)

    def response(self, text: str) -> TokenIds:
        """A whole response with its terminator, tokenised as it would be after a prompt."""
        text = self._calling(text) or self.template.turn(self._escape(text, response=True))
        text += "" if self.chat else SEPARATOR + INPUT_CUE
        prompt, whole = (self.encode(EscapedText.of(self._probe + own)) for own in ("", text))
        ids = whole[len(prompt) :]
        if whole[: len(prompt)] != prompt:
            ids = self._literals.encode(EscapedText.of(text), add_special_tokens=False)
        ids += self.template.end
        return next((ids[:n] for n in range(1, len(ids)) if self.finished(ids[:n])), ids)

    def opening(self, text: str) -> TokenIds:
        """The start of a response, for the model to go on from: the tokens that no sequel changes."""
        one, other = self.response(text + "x"), self.response(text + "9")
        return one[: shared_length(one, other)]

    def finished(self, ids: TokenIds | list[int]) -> bool:
        """Whether the last token ends the response."""
        if ids[-1] in self.stop_ids:
            return True
        return self.stop_text is not None and self.stop_text in "".join(map(self._plain_text, ids[-2:]))

    def decode(self, ids: TokenIds) -> str:
        text: str = self.tokenizer.decode([token for token in ids if token not in self.stop_ids])
        return self.template.readable(text.split(self.stop_text)[0] if self.stop_text else text).strip()

    def _departure(self) -> str | None:
        if not self.chat:
            return "the model has no chat template, so it goes as plain text" if self.data.task.chat else None
        if self.template.folds(
            Variant.of(self.data.task.frame, self.data.demonstration, Question("Q")).messages()
        ):
            return "the chat template does not take its system messages, so their text joins the user's"
        return None

    def _distinct(self, labels: Sequence[str], subject: str) -> list[TokenIds]:
        responses = [self.response(label) for label in labels]
        if len(set(responses)) < len(responses):
            raise InvalidRow(f"{subject} have the same tokens in this model's vocabulary. Rename one.")
        return responses

    def _escaped_prompt(self, variant: Variant) -> str:
        tools = variant.tools()
        if tools and self._lists_tools:
            variant, tools = self._with_listing(variant), []
        if self.data.task.answer == "tool":
            variant = variant.each(lambda shown: replace(shown, response=self._shown_call(shown.response)))
        # These keep their tags even inside another turn, as in a block of demonstrations.
        responses = {_HOW_TO_CALL, *(shown.response for shown in variant.demonstrations)}
        kept = [(a, b) for text in responses if (a := self._escape(text)) != (b := self._escape(text, True))]

        def escape(text: str, response: bool = False) -> str:
            text = self._escape(text, response)
            for plain, tagged in kept:
                text = text.replace(plain, tagged)
            return text

        if not self.chat:
            return escape(variant.text())
        turns = [m | {"content": escape(m["content"], m["role"] == "assistant")} for m in variant.messages()]
        return self.template.apply(turns, self._literals.escape(tools)) + self.template.prompt_lead

    def _escape(self, text: str, response: bool = False) -> str:
        return self._literals.escape(text, response and self.data.task.kind == "generation")

    @cached_property
    def _lists_tools(self) -> bool:
        if not self.template.takes_tools:
            log.warning("No chat template takes the tools, so they are listed as JSON in the system text.")
        elif self.data.task.answer == "tool" and not self.template.writes_calls:
            log.warning(
                "The `tool` rule may not read this model's own form of a tool call. If it does not, pass "
                "--raw, or a rule of your own as --answer."
            )
        return not self.template.takes_tools

    def _with_listing(self, variant: Variant) -> Variant:
        lines = ["You have these tools:", *map(_json, variant.tools())]
        lines += [_HOW_TO_CALL] if self.data.task.answer == "tool" else []
        system = SEPARATOR.join(filter(None, [variant.frame.system, "\n".join(lines)]))
        return replace(variant, frame=variant.frame._replace(system=system))

    def _calling(self, text: str) -> str | None:
        """Calls that are given as bare JSON, as a turn in the form that the prompt asks for."""
        is_json = self.data.task.answer == "tool" and canonical_json(text) is not None
        if not is_json or (found := canonical_calls(text)) in (None, NO_TOOL):
            return None
        calls = json.loads(found if found.startswith("[") else f"[{found}]")
        calls = self._literals.escape([{"name": c["name"], "arguments": c["arguments"]} for c in calls])
        if self.template.takes_tools:
            return self.template.calling(calls) if self.template.writes_calls else None
        return self.template.lead + "\n".join(f"<tool_call>{_json(call)}</tool_call>" for call in calls)

    def _shown_call(self, text: str) -> str:
        """A demonstration's call in that form, if it can stand as the content of a turn."""
        turn, lead = self._calling(text), self.template.lead
        if turn is None or not turn.startswith(lead):
            return text
        end = self.tokenizer.decode(self.template.end)
        return EscapedText.of(turn.removeprefix(lead).partition(end)[0] if end else turn.removeprefix(lead))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
