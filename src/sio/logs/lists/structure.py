"""Finds the lists that a request's own structure holds: its tools, a message's parts, and its turns."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from sio.logs.lists.numbered import MARKER, is_marker, style_of
from sio.logs.lists.request_list import KeyPath, RequestList, Slot, message_texts, role_of
from sio.logs.lists.tags import TAG, counter_fields
from sio.logs.lists.text import PromptText, counts_up, name_for, split_at_counters

Body = Mapping[str, Any]
PlacedText = tuple[KeyPath, str]

_MAX_LABEL_WORDS = 4
_DIGEST_LENGTH = 12
_FIELD_LABEL = re.compile(r"\s{0,20}[A-Za-z][\w ]{0,40}:")
_FINAL_ANSWER = re.compile(r"#### |[Tt]he answer is|\\boxed")
_ACKNOWLEDGEMENT = re.compile(r"(?:ok|okay|understood|sure|got it|i understand|ready)\b", re.I)


def describe_message(body: Body, index: int) -> str:
    return f"message {index + 1} ({role_of(body['messages'][index])})"


def tool_lists(body: Body) -> Iterator[RequestList]:
    for field in ("tools", "functions"):
        tools = body.get(field)
        if isinstance(tools, list) and len(tools) > 1 and all(isinstance(tool, dict) for tool in tools):
            slots = tuple((Slot((field, index)),) for index in range(len(tools)))
            yield RequestList("tools", f"the request's `{field}`", tuple(map(_tool_name, tools)), body, slots)


def _tool_name(tool: Mapping[str, Any]) -> str:
    definition = tool.get("function") or tool.get("custom")
    return str((definition if isinstance(definition, dict) else tool).get("name") or tool.get("type"))


def part_lists(body: Body, index: int) -> Iterator[RequestList]:
    """Yields the lists whose items are each one content part of a message."""
    parts = body["messages"][index].get("content")
    if not isinstance(parts, list) or len(parts) < 2 or not all(isinstance(part, dict) for part in parts):
        return
    where = f"{describe_message(body, index)}, as content parts"
    texts = message_texts(body, index)
    labelled = [*_marked_texts(body, texts, where), *_tagged_texts(body, texts, where)]
    yield from labelled
    for part_type in ("file", "image_url"):
        numbers = [number for number, part in enumerate(parts) if part.get("type") == part_type]
        if len(numbers) > 1:
            items = tuple(_attachment_name(parts[number]) for number in numbers)
            slots = tuple((Slot(("messages", index, "content", number)),) for number in numbers)
            # A caption would be left behind, and a question often speaks of "the first image".
            doubtful = part_type == "image_url" or numbers[-1] - numbers[0] >= len(numbers)
            yield RequestList("documents", where, items, body, slots, doubtful=doubtful)
    role = role_of(body["messages"][index])
    if role == "user":
        texts = _without_question(texts)
    if not labelled and len(texts) > 1 and role in ("user", "tool"):
        slots = tuple((Slot(path, (0, len(text))),) for path, text in texts)
        items = tuple(text for _, text in texts)
        yield RequestList("documents", where, items, body, slots, doubtful=role == "user")


def _without_question(texts: list[PlacedText]) -> list[PlacedText]:
    if not texts:
        return texts
    opening, closing = texts[0][1].rstrip(), texts[-1][1].rstrip()
    if opening.endswith("?") and not closing.endswith("?"):
        return texts[1:]
    return texts[1:-1] if opening.endswith(":") else texts[:-1]


def _attachment_name(part: Mapping[str, Any]) -> str:
    """The digest tells apart files that have one name, since items with equal text count as one."""
    attachment = part.get(part["type"])
    digest = hashlib.sha256(json.dumps(attachment, sort_keys=True, default=str).encode()).hexdigest()
    name = attachment.get("filename") if isinstance(attachment, dict) else None
    return f"{name or part['type']} ({digest[:_DIGEST_LENGTH]})"


def passage_turns(body: Body) -> Iterator[RequestList]:
    """Yields the passages of a RankGPT prompt, each a user turn that the assistant only acknowledges."""
    messages = body["messages"]
    texts = []
    for index in range(len(messages) - 1):
        if role_of(messages[index]) == "user" and isinstance(messages[index].get("content"), str):
            is_answered = role_of(messages[index + 1]) == "assistant"
            if not is_answered or len(_text(body, index + 1).split()) <= _MAX_LABEL_WORDS:
                texts += message_texts(body, index)
    if texts:
        texts += message_texts(body, len(messages) - 1)[:1] if role_of(messages[-1]) == "user" else []
    yield from _marked_texts(body, texts, "the user's turns, one to a turn")


def _marked_texts(body: Body, texts: Sequence[PlacedText], where: str) -> Iterator[RequestList]:
    """Yields the texts that each start with the next marker, such as `[2]`."""
    marked = []
    for path, text in texts:
        marker = MARKER.match(text)
        if marker and is_marker(marker) and (marker["noun"] or marker["lead"].endswith("[")):
            marked.append((path, marker))
    for _, group in groupby(marked, key=lambda entry: style_of(entry[1])):
        run = list(group)
        labels = tuple(marker["label"] for _, marker in run)
        if len(run) < 2 or not counts_up(labels):
            continue
        name = name_for(run[0][1]["noun"] or "document") or "documents"
        slots = tuple(
            (Slot(path, PromptText(marker.string).stripped(marker.end(), len(marker.string))),)
            for path, marker in run
        )
        yield RequestList(name, where, tuple(slot.read(body) for (slot,) in slots), body, slots, labels)


def _tagged_texts(body: Body, texts: Sequence[PlacedText], where: str) -> Iterator[RequestList]:
    """Yields the texts that are each one element, such as a `<document>`."""
    elements = []
    for path, text in texts:
        start, end = PromptText(text).stripped(0, len(text))
        tag = TAG.match(text, start)
        if tag and name_for(tag["noun"]) and text.endswith(f"</{tag['noun']}>", tag.end(), end):
            elements.append((path, tag, end))
    for noun, group in groupby(elements, key=lambda element: element[1]["noun"]):
        run = list(group)
        if len(run) < 2:
            continue
        fields = [counter_fields(tag.string, tag, end) for _, tag, end in run]
        pieces, markers = split_at_counters([(tag.start(), end) for _, tag, end in run], fields)
        slots = tuple(
            tuple(Slot(path, span) for span in spans) for (path, _, _), spans in zip(run, pieces, strict=True)
        )
        items = tuple(tag.string[tag.end() : end - len(f"</{noun}>")].strip() for _, tag, end in run)
        yield RequestList(name_for(noun) or "documents", where, items, body, slots, tuple(markers))


def demonstration_turns(body: Body) -> Iterator[RequestList]:
    """Yields the pairs of turns before the question, unless they read as a conversation's history."""
    messages = body["messages"]
    pairs = [index for index in range(len(messages) - 1) if _is_named_example(messages, index)]
    doubtful: bool | None = False
    if not pairs:
        pairs = _opening_pairs(body)
        doubtful = _doubt_about_pairs(body, pairs) if len(pairs) > 1 else None
    if len(pairs) < 2 or doubtful is None:
        return
    items = tuple(f"{_text(body, index)}\n{_text(body, index + 1)}" for index in pairs)
    slots = tuple((Slot(("messages", index)), Slot(("messages", index + 1))) for index in pairs)
    where = f"messages {pairs[0] + 1} to {pairs[-1] + 2}, as pairs of turns"
    yield RequestList("demonstrations", where, items, body, slots, doubtful=doubtful)


def _is_named_example(messages: Sequence[Any], index: int) -> bool:
    names = [message.get("name") for message in messages[index : index + 2] if isinstance(message, dict)]
    return names == ["example_user", "example_assistant"]


def _opening_pairs(body: Body) -> list[int]:
    """Returns the answered user turns, if nothing but the system prompt and the question is around them."""
    roles = list(map(role_of, body["messages"]))
    first = roles.index("user") if "user" in roles else len(roles)
    pairs = list(range(first, len(roles) - 1, 2))
    if roles[first:] != [*["user", "assistant"] * len(pairs), "user"]:
        return []
    if pairs and _ACKNOWLEDGEMENT.match(_text(body, first + 1)):  # the first turn gave the instructions
        return pairs[1:]
    return pairs


def _doubt_about_pairs(body: Body, pairs: Sequence[int]) -> bool | None:
    """Returns False for demonstrations, None for a conversation, and True if they may be either."""
    inputs = [_text(body, index) for index in (*pairs, len(body["messages"]) - 1)]
    outputs = [_text(body, index + 1).strip() for index in pairs]
    instructions = " ".join(_text(body, index) for index in range(pairs[0])).lower()
    field_labels = {match[0] if match else None for match in map(_FIELD_LABEL.match, inputs)}
    share_a_template = len(field_labels) == 1 and None not in field_labels
    if all(map(_is_label, outputs)):
        labels = {output.lower() for output in outputs}
        are_listed = set(re.findall(r"\w+", " ".join(labels))) <= set(re.findall(r"\w+", instructions))
        return not (share_a_template or are_listed or len(labels) < len(outputs) or "example" in instructions)
    if all(map(_FINAL_ANSWER.search, outputs)):
        return False
    are_json = all(output.startswith("{") for output in outputs)
    return True if share_a_template or are_json or "examples" in instructions else None


def _is_label(output: str) -> bool:
    return 0 < len(output.split()) <= _MAX_LABEL_WORDS and output[-1] not in ".!?"


def _text(body: Body, index: int) -> str:
    return "\n".join(text for _, text in message_texts(body, index))
