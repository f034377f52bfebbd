"""Applies a model's chat template, and finds out what it writes around a response.

Templates differ in what comes before the answer, how a thought is marked, which token ends a turn and how
tools are called, and none declares any of it. So `ChatTemplate` renders small conversations that hold
placeholders, and reads what surrounds them.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property
from typing import Any

from jinja2 import TemplateError

from sio.answers.calls import canonical_calls
from sio.answers.kinds import THOUGHTS, ToolKind
from sio.data.task import Task
from sio.model.packed.prefix_tree import TokenIds
from sio.model.source import ModelSource
from sio.prompts.question import Question
from sio.prompts.variant import SYSTEM_ROLES, Variant, fold_system
from sio.support.errors import UserError

Json = Mapping[str, Any]

# Some chat templates write today's date into the prompt. They get a fixed one, so that results repeat.
_TODAY_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2024, 7, 26)

_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+]")
_TRAILING_THOUGHT_START = re.compile(
    r"([<\[◁]\|?(?:\w+:|(?:start|begin)\w*_)?(?:think|thought|reason)(?!\w*end)[\w:]*\|?[>\]▷]|<\|channel>thought)"
    r"\s*\Z",
    re.IGNORECASE,
)
"""Matches a tag such as <think>, [THINK] or <|begin_of_thought|> at the end of a prompt."""
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""The fields of a message that templates read a thought from."""

_PROBE_THOUGHT = "SIO-THOUGHT"
_PROBE_RESPONSE = "SIO-RESPONSE"
_PROBE_TOOL = "sio_tool"
_PROBE_CALL = {"name": _PROBE_TOOL, "arguments": {"text": "a"}}
_PROBE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": _PROBE_TOOL, "description": "Any.", "parameters": _PROBE_SCHEMA},
    }
]


class ChatTemplate:
    """A model's chat template, as one task uses it.

    Attributes:
        chat: Whether a template is used. Without one, or with `--raw`, a response follows after a space.
        lead: The text between the prompt and the answer in a finished turn, such as an empty thought.
        prompt_lead: A lead that is made part of the prompt, since a choice task leaves no room to think.
        thought_start: The tag that starts a thought, if the prompt itself ends with it.
        thought_end: The text that ends a thought, if the template has thoughts.
        end: The token that ends the assistant's turn, as a tuple of at most one id.
        stop_ids: Every token that ends a response.
    """

    def __init__(self, source: ModelSource, task: Task) -> None:
        self.tokenizer = source.tokenizer
        self.task = task
        self.chat = task.chat and self.tokenizer.chat_template is not None
        self.lead = " "
        self.prompt_lead = ""
        self.thought_start = ""
        self.thought_end = ""
        self.end: TokenIds = ()
        self.stop_ids = source.stop_ids()
        self._jinja = cache(self._jinja_with_fixed_date)
        self._probe_messages = Variant.of(task.frame, (), Question("Q")).messages()
        if self.chat:
            prompt = self.apply(self._probe_messages)
            before_answer, _, after_answer = self._probe_conversation().rpartition(_PROBE_RESPONSE)
            self._find_lead(prompt, before_answer)
            self._find_stop_ids(after_answer)

    def apply(self, messages: Sequence[Any], tools: Sequence[Json] = (), open_turn: bool = True) -> str:
        """Renders the messages. With `open_turn`, the text ends where the assistant's turn begins."""
        try:
            text = self._render_with_system_turns(messages, tools, open_turn)
            if text is None:
                text = self._render(fold_system(list(messages)), tools, open_turn)
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refused the prompt ({error}). Try --raw.") from None
        return text

    def folds_system_messages(self, messages: Sequence[Any]) -> bool:
        """Returns whether `apply` has to move the system messages' text into the user's turn."""
        return self._render_with_system_turns(messages, (), open_turn=True) is None

    def response_text(self, response: str) -> str:
        """Returns the text that follows the prompt when the model gives this response."""
        replaces_empty_thought = (
            self.thought_end and self.thought_end in self.lead and self.thought_end in response
        )
        if not replaces_empty_thought:
            return self.lead + response
        return response.removeprefix(self.thought_start).lstrip() if self.thought_start else response

    def with_standard_tags(self, text: str) -> str:
        """Marks a generated thought with tags that answer kinds know, so an unfinished one is no answer."""
        if not self.thought_end:
            return text.lstrip().removeprefix(self.lead.strip())
        known_start = next((start for start, end in THOUGHTS if end == self.thought_end), None)
        thought, ended, answer = text.rpartition(self.thought_end)
        if ended:
            if known_start:
                return text
            if thought.strip() or self.task.thinking:
                return f"<think>{thought}</think>{answer}"
            return answer
        has_unknown_tag = not known_start and any(tag in text for tag in _TAG.findall(self.thought_end))
        if self.thought_start or has_unknown_tag:  # the model is still thinking
            return (known_start or "<think>") + text
        return text

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template writes the tools that it is given into the prompt."""
        with suppress(UserError):
            return self.chat and _PROBE_TOOL in self.apply(self._probe_messages, _PROBE_TOOLS)
        return False

    @cached_property
    def writes_readable_calls(self) -> bool:
        """Whether the template writes a tool call in a form that the `tool` answer kind reads."""
        text = self.tool_call_text([_PROBE_CALL])
        expected = canonical_calls(json.dumps(_PROBE_CALL))
        return text is not None and ToolKind().grade(self.with_standard_tags(text), expected).correct

    def tool_call_text(self, calls: Sequence[Json]) -> str | None:
        """Returns the text that follows the prompt when the model makes these calls, if it can be told."""
        tool_calls = [
            {"type": "function", "id": f"call{number:05d}", "function": call}
            for number, call in enumerate(calls)
        ]
        with suppress(UserError):
            conversation = self._probe_conversation(_PROBE_TOOLS, content="", tool_calls=tool_calls)
            before_answer = self._probe_conversation(_PROBE_TOOLS).partition(_PROBE_RESPONSE)[0]
            prompt = self.apply(self._probe_messages, _PROBE_TOOLS)
            if conversation.startswith(before_answer):
                return self.lead + conversation.removeprefix(before_answer)
            if conversation.startswith(prompt):
                return conversation.removeprefix(prompt)
        return None

    def _render_with_system_turns(
        self, messages: Sequence[Any], tools: Sequence[Json], open_turn: bool
    ) -> str | None:
        """Returns None if the template refuses a system turn or drops its text, as some do."""
        if "developer" not in self._jinja(bool(tools)):  # few templates know that role
            messages = [
                message | {"role": "system"} if message["role"] == "developer" else message
                for message in messages
            ]
        with suppress(TemplateError, TypeError):
            text = self._render(messages, tools, open_turn)
            system_texts = [message["content"] for message in messages if message["role"] in SYSTEM_ROLES]
            if all(system_text.strip() in text for system_text in system_texts):
                return text
        return None

    def _render(self, messages: Sequence[Any], tools: Sequence[Json], open_turn: bool) -> str:
        arguments = self.task.prompt.request.template_arguments if self.task.prompt else {}
        return self.tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            tokenize=False,
            add_generation_prompt=open_turn,
            chat_template=self._jinja(bool(tools)),
            **{**arguments, "enable_thinking": self.task.thinking},
        )

    def _find_lead(self, prompt: str, before_answer: str) -> None:
        """Sets the leads and the thought's tags, from a prompt and its finished turn up to the answer."""
        lead = before_answer.removeprefix(prompt) if before_answer.startswith(prompt) else ""
        open_thought = _TRAILING_THOUGHT_START.search(prompt)
        self.thought_start = open_thought[1] if open_thought else ""
        self.thought_end = self._find_thought_end(lead)

        lead_is_empty_thought = any("".join(lead.split()) == start + end for start, end in THOUGHTS)
        if open_thought and self.thought_end not in lead:  # the thought must be closed before an answer
            lead = f"\n{self.thought_end}\n\n" if prompt.endswith("\n") else self.thought_end
        elif lead_is_empty_thought and not self.task.thinking:
            lead = ""  # this model does not think, but has the template of one that does

        if self.task.kind == "choice" and lead.strip():
            self.prompt_lead = lead.rstrip(" ")
            self.thought_start = ""
            self.thought_end = ""
        self.lead = lead.removeprefix(self.prompt_lead)

    def _find_thought_end(self, lead: str) -> str:
        after_thought = ""
        with suppress(UserError):
            fields: dict[str, Any] = dict.fromkeys(_THOUGHT_FIELDS, _PROBE_THOUGHT)
            before_answer = self._probe_conversation(**fields).rpartition(_PROBE_RESPONSE)[0]
            after_thought = before_answer.partition(_PROBE_THOUGHT)[2].strip()

        for start, end in THOUGHTS:
            if start == self.thought_start or end in lead or end in after_thought:
                return end
        for candidate in (lead.strip(), after_thought):
            if _TAG.search(candidate):
                return candidate
        if not self.thought_start:
            return ""
        if not re.fullmatch(r".[\w:]+.", self.thought_start):
            raise UserError(
                f"The model's chat template opens a thought with {self.thought_start}, and does not show how "
                "one ends. Try --raw."
            )
        return f"{self.thought_start[0]}/{self.thought_start[1:]}"  # <reason> is closed by </reason>

    def _find_stop_ids(self, after_answer: str) -> None:
        """Adds the token that ends an answer's turn, and any other one that ends a tool call's."""
        candidates = self._special_ids(after_answer) or sorted(self.stop_ids)
        self.end = tuple(candidates[:1])
        self.stop_ids.update(self.end)
        if self.task.answer == "tool" and self.takes_tools and self.writes_readable_calls:
            call_ids = self._special_ids(self.tool_call_text([_PROBE_CALL]) or "")
            if self.stop_ids.isdisjoint(call_ids):
                self.stop_ids.update(call_ids[-1:])

    def _probe_conversation(self, tools: Sequence[Json] = (), **fields: Any) -> str:
        """Renders the probe question with a finished reply, whose message has these fields."""
        reply = {"role": "assistant", "content": _PROBE_RESPONSE} | fields
        return self.apply([*self._probe_messages, reply], tools, open_turn=False)

    def _special_ids(self, text: str) -> list[int]:
        """Returns the special tokens in the text, in order, except those that are only white space."""
        special = self.stop_ids | set(self.tokenizer.added_tokens_decoder)
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return [token for token in ids if token in special and self.tokenizer.decode([token]).strip()]

    def _jinja_with_fixed_date(self, with_tools: bool) -> str:
        """Returns the template's source. A model may have a second one for prompts with tools."""
        jinja = self.tokenizer.get_chat_template(tools=_PROBE_TOOLS if with_tools else None)
        return _TODAY_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), jinja)
