"""Reads an input cell that holds chat turns, as in BFCL, or a whole request, as in a Batch file."""

from typing import Any, NamedTuple

from sio.data.shapes import holds_turns, read_turns
from sio.data.tables import cell_text, parse_cell
from sio.prompts.question import Message
from sio.support.errors import InvalidRow


class Conversation(NamedTuple):
    system: str
    history: tuple[Message, ...]
    question: str
    """The last user turn."""


def holds_request(cell: Any) -> bool:
    request = parse_cell(cell)
    return isinstance(request, dict) and holds_turns(request.get("messages"))


def read_conversation(place: str, cell: Any) -> Conversation | None:
    """Returns None unless the cell is a conversation that ends with a user turn, and so awaits a reply."""
    turns = parse_cell(cell)
    if holds_request(turns):
        turns = turns["messages"]
    elif isinstance(turns, list) and turns and all(map(holds_turns, turns)):  # a list of turns for each round
        if len(turns) > 1:
            raise InvalidRow(f"{place} has {len(turns)} rounds of turns, and a question has one.")
        turns = turns[0]
    turns = parse_cell(turns)
    if not holds_turns(turns):
        return None
    if cell_text(turns[-1].get("role") or turns[-1].get("from")).lower() not in ("user", "human"):
        return None
    messages = read_turns(place, turns)
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    *history, question = (message for message in messages if message["role"] != "system")
    return Conversation(system, tuple(history), question["content"])
