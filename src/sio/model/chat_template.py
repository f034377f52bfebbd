"""What a model's chat template writes around a task's text, found by trying it."""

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

# Some chat templates write today's date into the prompt. They get a fixed one.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = date(2024, 7, 26)

_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+]")
_OPENER = re.compile(
    r"([<\[◁]\|?(?:\w+:|(?:start|begin)\w*_)?(?:think|thought|reason)(?!\w*end)[\w:]*\|?[>\]▷]|<\|channel>thought)"
    r"\s*\Z",
    re.IGNORECASE,
)
_THOUGHT, _RESPONSE = "SIO-THOUGHT", "SIO-RESPONSE"
_CALL = {"name": "sio_tool", "arguments": {"text": "a"}}
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
_TOOLS = [
    {"type": "function", "function": {"name": "sio_tool", "description": "Any.", "parameters": _SCHEMA}}
]


class ChatTemplate:
    """Without one, or with `--raw`, `chat` is false and a response follows its cue after a space."""

    def __init__(self, source: ModelSource, task: Task) -> None:
        self.tokenizer, self.task = source.tokenizer, task
        self.chat = task.chat and self.tokenizer.chat_template is not None
        self.stop_ids = source.stop_ids()
        self.lead = " "
        """What stands between the prompt and the answer in a finished turn."""
        self.prompt_lead = ""
        """A choice task leaves no room to think, so there the lead is part of the prompt."""
        self.opener = self.ender = ""
        """Of a thought. There is an opener only if the prompt holds it."""
        self.end: TokenIds = ()
        self._jinja = cache(self._dated)
        self._question = Variant.of(task.frame, (), Question("Q")).messages()
        if self.chat:
            self._read_a_turn()

    def apply(self, messages: Sequence[Any], tools: Sequence[Json] = (), open_turn: bool = True) -> str:
        try:
            text = self._unfolded(messages, tools, open_turn)
            return self._apply(fold_system(list(messages)), tools, open_turn) if text is None else text
        except (TemplateError, TypeError) as error:
            raise UserError(f"The model's chat template refused the prompt ({error}). Try --raw.") from None

    def folds(self, messages: Sequence[Any]) -> bool:
        return self._unfolded(messages, (), True) is None

    def turn(self, text: str) -> str:
        """What follows the prompt, to give this response. It may bring a thought of its own."""
        if self.ender and self.ender in self.lead and self.ender in text:
            return text.removeprefix(self.opener).lstrip() if self.opener else text
        return self.lead + text

    def readable(self, turn: str) -> str:
        """With its thought marked as the answer rules know it, so that an unfinished one is no answer."""
        if not self.ender:
            return turn.lstrip().removeprefix(self.lead.strip())
        known = next((opener for opener, ender in THOUGHTS if ender == self.ender), None)
        thought, ended, answer = turn.rpartition(self.ender)
        if ended:
            marked = thought.strip() or self.task.thinking
            return turn if known else f"<think>{thought}</think>{answer}" if marked else answer
        unfinished = self.opener or (not known and any(tag in turn for tag in _TAG.findall(self.ender)))
        return (known or "<think>") + turn if unfinished else turn

    @cached_property
    def takes_tools(self) -> bool:
        with suppress(UserError):
            return self.chat and "sio_tool" in self.apply(self._question, _TOOLS)
        return False

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it writes a tool call in a form that the `tool` rule reads."""
        turn, meant = self.calling([_CALL]), canonical_calls(json.dumps(_CALL))
        return turn is not None and ToolKind().grade(self.readable(turn), meant).correct

    def calling(self, calls: Sequence[Json]) -> str | None:
        """What follows the prompt in a turn that makes these calls, up to the token that ends it."""
        made = [{"type": "function", "id": f"call{n:05d}", "function": call} for n, call in enumerate(calls)]
        with suppress(UserError):
            whole = self._finished(_TOOLS, content="", tool_calls=made)
            answering = self._finished(_TOOLS).partition(_RESPONSE)[0]
            for start, lead in ((answering, self.lead), (self.apply(self._question, _TOOLS), "")):
                if whole.startswith(start):
                    return lead + whole.removeprefix(start)
        return None

    def _unfolded(self, messages: Sequence[Any], tools: Sequence[Json], open_turn: bool) -> str | None:
        """Some templates refuse a system turn, and others drop it. Few know the developer role."""
        if "developer" not in self._jinja(bool(tools)):
            messages = [own | {"role": "system"} if own["role"] == "developer" else own for own in messages]
        with suppress(TemplateError, TypeError):
            text = self._apply(messages, tools, open_turn)
            if all(own["content"].strip() in text for own in messages if own["role"] in SYSTEM_ROLES):
                return text
        return None

    def _apply(self, messages: Sequence[Any], tools: Sequence[Json], open_turn: bool) -> str:
        arguments = self.task.prompt.request.template_arguments if self.task.prompt else {}
        return self.tokenizer.apply_chat_template(
            messages,
            tools=list(tools) or None,
            tokenize=False,
            add_generation_prompt=open_turn,
            chat_template=self._jinja(bool(tools)),
            **{**arguments, "enable_thinking": self.task.thinking},
        )

    def _read_a_turn(self) -> None:
        prompt = self.apply(self._question)
        before, _, after = self._finished().rpartition(_RESPONSE)
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        opened = _OPENER.search(prompt)
        self.opener = opened[1] if opened else ""
        self.ender = self._find_ender(lead)
        if opened and self.ender not in lead:
            lead = f"\n{self.ender}\n\n" if prompt.endswith("\n") else self.ender
        elif not self.task.thinking and any("".join(lead.split()) == "".join(tags) for tags in THOUGHTS):
            lead = ""  # a model that does not think, with the template of one that does
        if self.task.kind == "choice" and lead.strip():
            self.prompt_lead, self.opener, self.ender = lead.rstrip(" "), "", ""
        self.lead = lead.removeprefix(self.prompt_lead)
        self.end = tuple((self._markers(after) or sorted(self.stop_ids))[:1])
        self.stop_ids.update(self.end)
        if self.task.answer == "tool" and self.takes_tools and self.writes_calls:
            markers = self._markers(self.calling([_CALL]) or "")
            self.stop_ids.update(markers[-1:] if self.stop_ids.isdisjoint(markers) else ())

    def _find_ender(self, lead: str) -> str:
        thoughts: dict[str, Any] = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        between = ""
        with suppress(UserError):
            between = self._finished(**thoughts).rpartition(_RESPONSE)[0].partition(_THOUGHT)[2].strip()
        for opener, ender in THOUGHTS:
            if opener == self.opener or ender in lead or ender in between:
                return ender
        ender = next((text for text in (lead.strip(), between) if _TAG.search(text)), "")
        if self.opener and not ender:
            if not re.fullmatch(r".[\w:]+.", self.opener):
                raise UserError(
                    f"The model's chat template opens a thought with {self.opener}, and does not show how "
                    "one ends. Try --raw."
                )
            return f"{self.opener[0]}/{self.opener[1:]}"
        return ender

    def _finished(self, tools: Sequence[Json] = (), **fields: Any) -> str:
        turn = {"role": "assistant", "content": _RESPONSE} | fields
        return self.apply([*self._question, turn], tools, open_turn=False)

    def _markers(self, text: str) -> list[int]:
        special = self.stop_ids | set(self.tokenizer.added_tokens_decoder)
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        return [token for token in ids if token in special and self.tokenizer.decode([token]).strip()]

    def _dated(self, with_tools: bool) -> str:
        """A model may have a second template for prompts with tools."""
        jinja = self.tokenizer.get_chat_template(tools=_TOOLS if with_tools else None)
        return _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), jinja)
