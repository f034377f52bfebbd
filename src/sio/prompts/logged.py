"""A request from a log is a prompt that is already worded. Its variants differ only in its list's order."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from sio.answers.references import NO_ITEMS, ShownItems
from sio.logs import RequestList
from sio.logs.lists.request_list import message_texts
from sio.prompts.message_template import PART_SEPARATOR, Json
from sio.support.seeds import digest

_ID = re.compile(
    r"""(?:(?:\b|_)(?:id|index|idx|number|ref)\\?["']?\s{0,4}[=:>]\s{0,4}\\?["']?|\A\W{0,4})"""
    r"""(?:[A-Za-z]{1,12}[_ -]?)?(\d{1,4})(?=\\?["'\]<>,}:]|\s*$)""",
    re.IGNORECASE | re.MULTILINE,
)
"""Matches the number in `id="17"`, `"doc_id": "doc_17"`, `[17]` or `<doc17>`."""

_KINDS_THAT_CITE_BY_MARKER = ("text", "span", "meaning", "ranking")


@dataclass(frozen=True)
class NamedItems(ShownItems):
    """A list whose positions a reply calls by other names than the numbers from 1."""

    names: Sequence[str] = ()

    def position_named(self, name: str) -> int | None:
        return self.names.index(name) if name in self.names else None


@dataclass(frozen=True, eq=False)
class LoggedPrompt:
    """A chat completion body, with the list in it that may be reordered."""

    body: Json
    request_list: RequestList | None
    given_order: tuple[int, ...] = ()
    """If the list has been shuffled since it was logged, the logged item that stands at each position."""

    @cached_property
    def key(self) -> str:
        """A digest of what the model reads, whatever order the items come in."""
        body = self.body
        if self.request_list is not None:
            items = self.request_list.items
            body = self.request_list.reordered(sorted(range(len(items)), key=items.__getitem__))
        return digest(json.dumps([body["messages"], body.get("tools")], sort_keys=True))

    @property
    def is_demonstrations(self) -> bool:
        return self.request_list is not None and self.request_list.name == "demonstrations"

    @cached_property
    def ids(self) -> tuple[str, ...]:
        """The logged items' numeric ids, if they have such ids and no markers. An id moves with its item."""
        if self.request_list is None or self.request_list.markers or self.request_list.name != "documents":
            return ()
        ids = []
        for slots in self.request_list.slots:
            contents = (slot.read(self.body) for slot in slots)
            texts = [each if isinstance(each, str) else json.dumps(each) for each in contents]
            match = _ID.search("".join(texts))
            if match is None or match[1] in ids:
                return ()
            ids.append(match[1])
        return tuple(ids)

    def arranged(self, order: Sequence[int]) -> Json:
        """Returns the body with item `order[p]` at position `p`."""
        if self.request_list is None:
            return self.body
        return self.request_list.reordered(self._logged_items(order))

    def shuffled(self, order: Sequence[int]) -> Self:
        """Returns the prompt as if it had been logged with its items in this order."""
        return replace(self, given_order=tuple(self._logged_items(order)))

    def name_positions(self, shown: ShownItems, answer: str | None) -> ShownItems:
        """Adds what a reply calls each position, for reading answers of the kind `answer`."""
        if self.request_list is None or self.is_demonstrations:
            return NO_ITEMS
        markers = self.request_list.markers
        names = [self.ids[item] for item in self._logged_items(shown.order)] if self.ids else markers
        if shown.positions or not names or markers[:1] == ("1",):
            return shown
        # As `positions`, the names are written back too. Under other kinds they would be taken for labels.
        are_written = answer == "ranking" or (markers and answer in _KINDS_THAT_CITE_BY_MARKER)
        return NamedItems(shown.order, shown.items, names if are_written else (), names)

    def _logged_items(self, order: Sequence[int]) -> list[int]:
        return [self.given_order[index] for index in order] if self.given_order else list(order)


def has_media(body: Json) -> bool:
    """Whether a message has a part that is not text, such as an image."""
    for index, message in enumerate(body["messages"]):
        content = message.get("content")
        if isinstance(content, list) and len(message_texts(body, index)) < len(content):
            return True
    return False


def plain_messages(body: Json) -> list[dict[str, Any]]:
    """Returns the messages as chat templates take them: one text each, and tools' arguments as objects."""
    messages = []
    for index, logged in enumerate(body["messages"]):
        message = {field: logged[field] for field in ("role", "name", "tool_call_id") if logged.get(field)}
        message["content"] = PART_SEPARATOR.join(text for _, text in message_texts(body, index))
        if isinstance(logged.get("tool_calls"), list) and logged["tool_calls"]:
            message["tool_calls"] = list(map(_with_parsed_arguments, logged["tool_calls"]))
        messages.append({"role": "user"} | message)
    return messages


def last_user_text(body: Json) -> str:
    texts = [message["content"] for message in plain_messages(body) if message["role"] == "user"]
    return texts[-1] if texts else ""


def without_tool_turns(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Writes tools' calls and results as the text of ordinary turns, for a template that would drop them."""
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = message["role"]
        texts = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            texts.append(f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>")
        content = "\n".join(texts)
        if role in ("tool", "function"):
            role = "user"
            content = f"<tool_response>{content}</tool_response>"
            if turns and turns[-1]["role"] == role:
                content = f"{turns.pop()['content']}\n{content}"
        turns.append({"role": role, "content": content})
    return turns


def transcript(messages: Sequence[Any]) -> str:
    """Returns the messages as plain text, each after its role."""
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in without_tool_turns(messages))


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("function"), dict):
        return {"type": "function", "function": {"name": "", "arguments": call}}
    arguments = call["function"].get("arguments")
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}
