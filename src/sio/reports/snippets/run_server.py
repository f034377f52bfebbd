"""Answers each line of standard input, with vLLM's or llama.cpp's server: run_server.py URL [MODEL]."""

import json
import sys
from urllib.request import Request, urlopen

from prompt_format import TASK, Row, choices, cut_off, filled, rows, show, tools

IS_CHAT = "messages" in TASK


def answer(row: Row, url: str, model: str | None = None) -> str:
    route = url.rstrip("/") + ("/chat/completions" if IS_CHAT else "/completions")
    request = Request(route, _body(row, model).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as reply:
        (choice,) = json.load(reply)["choices"]
    message = choice["message"] if IS_CHAT else {"content": choice["text"]}
    calls = message.get("tool_calls")
    text = json.dumps(calls) if calls else (message["content"] or "").strip()
    labels = [label.strip() for label in choices(row)]
    if labels and text not in labels:
        raise ValueError(f"The server did not keep to the labels, and said {text!r}.")
    if not labels and choice.get("finish_reason") == "length":
        return cut_off()
    return text


def _body(row: Row, model: str | None) -> str:
    body = {
        "messages" if IS_CHAT else "prompt": filled(row),
        "model": model,
        "temperature": 0,
        "repetition_penalty": 1.0,
        "max_tokens": TASK["max_new_tokens"],
        "chat_template_kwargs": TASK["chat_template_kwargs"],
        "tools": tools(row),
        "stop": TASK["stop"],
        "stop_token_ids": TASK["stop_token_ids"],
    }
    labels = choices(row)
    if labels:  # vLLM reads the first field and llama.cpp the second, and each ignores the other
        body["structured_outputs"] = {"choice": labels}
        body["grammar"] = "root ::= " + " | ".join(json.dumps(label, ensure_ascii=False) for label in labels)
    return json.dumps({name: value for name, value in body.items() if value not in (None, [], {})})


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    for row in rows():
        show(answer(row, *sys.argv[1:]))
