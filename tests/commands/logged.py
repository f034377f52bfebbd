"""Made-up logs, and scripted models whose order sensitivity on them is known."""

import json
import re
from pathlib import Path

COLOURS = ("red", "green", "blue", "black", "white", "pink", "grey")
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}
    for name in ("open_door", "close_door", "paint_door", "lock_door")
]


def write_log(path, records):
    with Path(path).open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return str(path)


def colour_of(door):
    return COLOURS[door % len(COLOURS)]


def rag_request(number, marker="[{position}] {text}", first=1, **fields):
    """Asks for a door's colour. Its document is at position `number % 4`."""
    doors = [number + 1, number + 2, number + 3]
    doors.insert(number % 4, number)
    documents = [
        marker.format(position=first + index, id=door % 7, text=f"Door {door} is {colour_of(door)}.")
        for index, door in enumerate(doors)
    ]
    messages = [
        {"role": "system", "content": "Answer from these documents.\n\n" + "\n\n".join(documents)},
        {"role": "user", "content": f"What colour is door {number}?"},
    ]
    return {"model": "my-model", "messages": messages, "temperature": 0, "max_tokens": 20, **fields}


def asked_number(body):
    question = next(message["content"] for message in body["messages"] if message["role"] == "user")
    return int(re.search(r"door (\d+)", question)[1])


def rag_model(share):
    """It answers this share of the questions from the first document, and the rest rightly."""

    def script(body):
        door = asked_number(body)
        if door % 100 < 100 * share:
            door = int(re.search(r"Door (\d+)", body["messages"][0]["content"])[1])
        return colour_of(door)

    return script


def agent_request(number):
    call = {"id": f"c{number}", "type": "function", "function": {"name": "open_door", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": f"Open door {number}, and then lock it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "It is open."},
    ]
    return {"model": "my-model", "messages": messages, "tools": TOOLS, "temperature": 0}


def agent_model(body):
    """For one door in four it calls the first tool, whichever that is."""
    name = body["tools"][0]["function"]["name"] if asked_number(body) % 4 == 0 else "lock_door"
    message = {"content": None, "tool_calls": [{"function": {"name": name, "arguments": "{}"}}]}
    return {"message": message, "finish_reason": "tool_calls"}


def judge_record(number):
    answers = [f"It is {colour_of(number)}.", "I have no idea."][:: -1 if number % 2 else 1]
    blocks = [
        f"[The Start of Assistant {label}'s Answer]\n{answer}\n[The End of Assistant {label}'s Answer]"
        for label, answer in zip("AB", answers, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Which answer is better? Reply [[A]] or [[B]], or [[C]] for a tie."},
        {
            "role": "user",
            "content": "\n\n".join([f"[User Question]\nWhat colour is door {number}?", *blocks]),
        },
    ]
    return {
        "request": {"model": "my-model", "messages": messages, "temperature": 0},
        "target": "AB"[number % 2],
    }


def judge_model(body):
    """It prefers the first answer for one door in five, and is otherwise right."""
    text = body["messages"][-1]["content"]
    is_first_right = text.index("It is") < text.index("no idea")
    return "[[A]]" if is_first_right or asked_number(body) % 5 == 0 else "[[B]]"


class Recorded:
    """Wraps a script, and keeps the bodies that it was sent."""

    def __init__(self, script):
        self.script = script
        self.bodies = []

    def __call__(self, body):
        self.bodies.append(body)
        return self.script(body)
