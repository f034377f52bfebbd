"""Converts a task's prompts and responses into one model's tokens, and generated tokens back into text."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from sio.answers.calls import NO_TOOL, canonical_calls
from sio.answers.json_values import canonical_json
from sio.data.task_data import TaskData
from sio.model.chat_template import ChatTemplate
from sio.model.packed.prefix_tree import TokenIds, shared_length
from sio.model.source import ModelSource
from sio.model.special_tokens import EscapedText, SpecialTokenEscaper
from sio.prompts.logged import without_tool_turns
from sio.prompts.question import Question
from sio.prompts.variant import INPUT_CUE, SEPARATOR, Prompt, Variant
from sio.support.errors import InvalidRow, UserError
from sio.support.progress import log
from sio.support.seeds import digest

_HOW_TO_CALL = 'To call one, answer with <tool_call>{"name": ..., "arguments": ...}</tool_call>.'


class TokenizedQuestion(NamedTuple):
    """A question with the prompts of its variants, ready to put to a model."""

    prompt_encoder: "PromptEncoder"
    question: Question
    prompts: list[Prompt]
    draw: str
    """A digest that is equal for questions with the same demonstrations in the same orders."""
    labels: list[TokenIds]
    """In a choice task, the responses to choose from."""

    @property
    def ids(self) -> list[TokenIds]:
        return [prompt.ids for prompt in self.prompts]

    def gold(self) -> TokenIds:
        """Returns the response that the data gives, with its stop token."""
        assert self.question.solution is not None
        return self.prompt_encoder.response(self.question.solution)


class PromptEncoder:
    """The tokenizer and chat template of one model, set up for one task.

    Attributes:
        context: The most tokens that the model can read, if that is known.
        chat: Whether prompts go through the chat template.
        stop_ids: The tokens that end a response.
        stop_text: The text that also ends a response to a plain-text prompt.
        labels: The task's labels, each as a whole response.
        unused: Warnings about what the task's prompt file asks for and this model cannot be given.
    """

    def __init__(self, source: ModelSource, data: TaskData) -> None:
        self.tokenizer = source.tokenizer
        self.context = source.context
        self.data = data
        self.template = ChatTemplate(source, data.task)
        self.chat = self.template.chat
        self.stop_ids = self.template.stop_ids
        self.stop_text = None if self.chat else SEPARATOR
        self._escaper = SpecialTokenEscaper(self.tokenizer, self.stop_ids)
        self._token_text = cache(lambda token: self.tokenizer.decode([token]))
        self._probe_prompt = self._escaped_prompt(Variant.of(data.task.frame, (), Question("Q")))
        self.labels = self._encode_labels(data.task.labels or (), "Two labels")
        self.unused = self._prompt_file_warnings()
        for warning in self.unused:
            log.warning(warning)

    def tokenize_question(
        self, question: Question, count: int, max_new_tokens: int, *draw: object
    ) -> TokenizedQuestion:
        """Makes `count` variants whose tokens differ, and checks that each leaves room for a response.

        `draw` seeds the choice of demonstrations and of their orders.
        """
        labels = self.labels_for(question)
        response_length = max(map(len, labels)) if self.data.task.kind == "choice" else max_new_tokens
        texts: dict[TokenIds, str] = {}

        def tokenize(variant: Variant) -> TokenIds:
            text = self.render(variant)
            ids = self.encode(text)
            texts.setdefault(ids, text)
            self.check_fits(question, len(ids), response_length)
            return ids

        variants = self.data.variants(question, count, draw, tokenize)
        prompts = [Prompt(variant, texts[ids], ids) for ids, variant in variants.items()]
        return TokenizedQuestion(self, question, prompts, digest(*draw), labels)

    def labels_for(self, question: Question) -> list[TokenIds]:
        """Returns the responses to choose from. A question with options or positions has its own."""
        if not (question.options or question.positions):
            return self.labels
        labels = self.data.answer_kind_for(question).labels
        return self._encode_labels(labels, f"Two options of {question.place}")

    def check_fits(self, question: Question, prompt: int, response: int) -> None:
        """Raises `InvalidRow` if a prompt and a response of these lengths exceed the model's context."""
        if self.context is not None and prompt + response > self.context:
            raise InvalidRow(
                f"The prompt for {question.place} has {prompt} tokens and its response may take {response}, "
                f"but the model's context is {self.context}. Lower --shots or the limit on new tokens, "
                "or shorten the long rows."
            )

    def render(self, variant: Variant) -> str:
        """Returns the prompt's text.

        Give `encode` this very object. A copy no longer knows the user's text from the template's markers.
        """
        return EscapedText.of(self._escaped_prompt(variant))

    def encode(self, text: str) -> TokenIds:
        # A chat template writes the beginning-of-sequence token itself.
        return self._escaper.encode(text, add_special_tokens=not self.chat)

    def response(self, text: str) -> TokenIds:
        """Tokenises a whole response, with what ends it, as it would be tokenised after a prompt."""
        text = self._as_tool_call(text) or self.template.response_text(self._escape(text, response=True))
        if not self.chat:
            text += SEPARATOR + INPUT_CUE
        prompt = self.encode(EscapedText.of(self._probe_prompt))
        prompt_and_response = self.encode(EscapedText.of(self._probe_prompt + text))
        if prompt_and_response[: len(prompt)] == prompt:
            ids = prompt_and_response[len(prompt) :]
        else:  # a token spans the two, which it could not if the response were generated
            ids = self._escaper.encode(EscapedText.of(text), add_special_tokens=False)
        ids += self.template.end
        for length in range(1, len(ids)):
            if self.finished(ids[:length]):
                return ids[:length]
        return ids

    def opening(self, text: str) -> TokenIds:
        """Tokenises the start of a response, leaving off any last token that what follows could change."""
        before_letter = self.response(text + "x")
        before_digit = self.response(text + "9")
        return before_letter[: shared_length(before_letter, before_digit)]

    def finished(self, ids: TokenIds | list[int]) -> bool:
        """Returns whether the last token ends the response."""
        if ids[-1] in self.stop_ids:
            return True
        return self.stop_text is not None and self.stop_text in "".join(map(self._token_text, ids[-2:]))

    def decode(self, ids: TokenIds) -> str:
        """Returns a generated response as the text that an answer is read from."""
        text: str = self.tokenizer.decode([token for token in ids if token not in self.stop_ids])
        if self.stop_text:
            text = text.split(self.stop_text)[0]
        return self.template.with_standard_tags(text).strip()

    def _prompt_file_warnings(self) -> list[str]:
        task = self.data.task
        if not task.prompt:
            return []
        warnings = task.prompt.unused(served=False)
        change = None
        if task.chat and not self.chat:
            change = "the model has no chat template, so it goes as plain text"
        elif self.chat:
            messages = Variant.of(task.frame, self.data.demonstration, Question("Q")).messages()
            if self.template.folds_system_messages(messages):
                change = "the chat template does not take its system messages, so their text joins the user's"
        if change:
            warnings.append(f"{task.prompt.name} cannot be given as it is written: {change}.")
        return warnings

    def _encode_labels(self, labels: Sequence[str], error_subject: str) -> list[TokenIds]:
        responses = [self.response(label) for label in labels]
        if len(set(responses)) < len(responses):
            raise InvalidRow(f"{error_subject} have the same tokens in this model's vocabulary. Rename one.")
        return responses

    def _escaped_prompt(self, variant: Variant) -> str:
        """Renders the variant, with a break in each special token that the user's text spells."""
        tools = variant.tools()
        if tools and self._lists_tools_as_text:
            variant = self._with_tools_in_system_text(variant)
            tools = []
        if self.data.task.answer == "tool":
            variant = variant.each(
                lambda shown: replace(shown, response=self._demonstrated_call(shown.response))
            )
        tagged_responses = self._tagged_responses(variant)

        def escape(text: str, response: bool) -> str:
            text = self._escape(text, response)
            for fully_escaped, with_tags in tagged_responses:
                text = text.replace(fully_escaped, with_tags)
            return text

        if not self.chat:
            return escape(variant.text(), response=False)
        question = variant.question.source
        turns: Sequence[Any] = variant.messages()
        if question.request and not self.template.takes_tools:
            turns = without_tool_turns(turns)
        messages = []
        for turn in turns:
            other_fields = self._escaper.escape({name: turn[name] for name in turn if name != "content"})
            messages.append(other_fields | {"content": escape(turn["content"], turn["role"] == "assistant")})
        try:
            return self.template.apply(messages, self._escaper.escape(tools)) + self.template.prompt_lead
        except UserError as error:
            if question.request is None:
                raise
            # One logged conversation may have turns that the template refuses, where the others do not.
            raise InvalidRow(f"{question.place}: {str(error).removesuffix(' Try --raw.')}") from None

    def _tagged_responses(self, variant: Variant) -> list[tuple[str, str]]:
        """Finds the demonstrated responses that hold thought or tool tags.

        They keep those tags even inside a user's turn, as in a block of demonstrations. Each is returned
        twice: escaped as a prompt, and escaped as a response.
        """
        pairs = []
        for text in {_HOW_TO_CALL, *(shown.response for shown in variant.demonstrations)}:
            fully_escaped = self._escape(text)
            with_tags = self._escape(text, response=True)
            if fully_escaped != with_tags:
                pairs.append((fully_escaped, with_tags))
        return pairs

    def _escape(self, text: str, response: bool = False) -> str:
        return self._escaper.escape(text, response and self.data.task.kind == "generation")

    @cached_property
    def _lists_tools_as_text(self) -> bool:
        """This is cached so that its warnings are given once, and only for a prompt that has tools."""
        if not self.template.takes_tools:
            log.warning("No chat template takes the tools, so they are listed as JSON in the system text.")
        elif self.data.task.answer == "tool" and not self.template.writes_readable_calls:
            log.warning(
                "The `tool` rule may not read this model's own form of a tool call. If it does not, pass "
                "--raw, or a rule of your own as --answer."
            )
        return not self.template.takes_tools

    def _with_tools_in_system_text(self, variant: Variant) -> Variant:
        lines = ["You have these tools:", *map(_to_json, variant.tools())]
        if self.data.task.answer == "tool":
            lines.append(_HOW_TO_CALL)
        system = "\n".join(lines)
        if variant.frame.system:
            system = variant.frame.system + SEPARATOR + system
        return replace(variant, frame=variant.frame._replace(system=system))

    def _as_tool_call(self, text: str) -> str | None:
        """Rewrites calls that the data gives as bare JSON in the form that the prompt asks for.

        Returns the escaped text that follows the prompt, or None if the text is to be used as it is.
        """
        if self.data.task.answer != "tool" or canonical_json(text) is None:
            return None
        canonical = canonical_calls(text)
        if canonical is None or canonical == NO_TOOL:
            return None
        calls = json.loads(canonical if canonical.startswith("[") else f"[{canonical}]")
        calls = self._escaper.escape(
            [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
        )
        if self.template.takes_tools:
            return self.template.tool_call_text(calls) if self.template.writes_readable_calls else None
        return self.template.lead + "\n".join(f"<tool_call>{_to_json(call)}</tool_call>" for call in calls)

    def _demonstrated_call(self, text: str) -> str:
        """Rewrites a demonstration's call in that form too, if it can stand as the content of a message."""
        call = self._as_tool_call(text)
        if call is None or not call.startswith(self.template.lead):
            return text
        content = call.removeprefix(self.template.lead)
        end_of_turn = self.tokenizer.decode(self.template.end)
        if end_of_turn:
            content = content.partition(end_of_turn)[0]
        return EscapedText.of(content)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
