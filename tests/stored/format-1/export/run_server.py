"""Answers each line of standard input, with vLLM's or llama.cpp's server: run_server.py URL [MODEL]."""

import json
import sys
from urllib.request import Request, urlopen

from prompt_format import TASK, Row, choices, filled, rows, show, tools


def answer(row: Row, url: str, model: str | None = None) -> str:
    chat, labels = "messages" in TASK, choices(row)
    body = {"messages" if chat else "prompt": filled(row), "model": model, "temperature": 0}
    body |= {"max_tokens": TASK["max_new_tokens"], "repetition_penalty": 1.0}
    body |= {"chat_template_kwargs": TASK["chat_template_kwargs"], "tools": tools(row)}
    body |= {"stop": TASK["stop"], "stop_token_ids": TASK["stop_token_ids"]}
    if labels:  # each server reads its own field, and passes over the other's
        body["structured_outputs"] = {"choice": labels}
        body["grammar"] = "root ::= " + " | ".join(json.dumps(own, ensure_ascii=False) for own in labels)
    sent = json.dumps({name: value for name, value in body.items() if value not in (None, [], {})})
    route = url.rstrip("/") + ("/chat/completions" if chat else "/completions")
    with urlopen(Request(route, sent.encode(), {"Content-Type": "application/json"})) as reply:
        (choice,) = json.load(reply)["choices"]
    said = choice["message"] if chat else {"content": choice["text"]}
    text = json.dumps(said["tool_calls"]) if said.get("tool_calls") else (said["content"] or "").strip()
    if labels and text not in map(str.strip, labels):
        raise ValueError(f"The server did not keep to the labels, and said {text!r}.")
    return text


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    for row in rows():
        show(answer(row, *sys.argv[1:]))
